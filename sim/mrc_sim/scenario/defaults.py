"""What a scenario leaves out, worked out from its fabric and its traffic."""

from __future__ import annotations

import math
from collections import Counter, defaultdict

from mrc_driver import FixedWindow, Nscc, QpOptions
from mrc_driver.config import MAX_MTU
from mrc_driver.congestion import MAX_WINDOW, CongestionProfile
from mrc_sim.scenario import timing
from mrc_sim.scenario.model import Scenario
from mrc_sim.scenario.thresholds import thresholds
from mrc_sim.scenario.workloads import transfers

_OVERHEAD = 128  # headers, FCS, preamble and gap of a frame, roughly
_CYCLES_PER_SACK = 160
_BACKLOG_CYCLES = 2000  # that replies can wait in the engines' queues
_PIPELINE_CYCLES = 100  # through both NICs, there and back
# Far fewer than the driver's, so that a run with a dead link ends soon.
_RETRY_LINEAR, _RETRY_EXPONENTIAL = 7, 3
# How much slower than the estimate a run may be before it counts as stuck.
_PATIENCE = 10
_RETRY_TIMEOUTS = 25
_SLOWEST_PACKET_NS = 100
# A paused queue drains only as fast as the many behind it.
_PAUSED_QUEUES = 16
# DCQCN can leave a QP far below its share for milliseconds, and go-back-N wastes most of a link.
_RC_PATIENCE = 20


def qp_options(scenario: Scenario) -> QpOptions:
    """Options that suit the fabric, so that a short scenario performs well."""
    nic, fabric, queue_ns = scenario.nic, scenario.fabric, _queue_ns(scenario)
    config, mtu = nic.config, nic.mtu
    gbps = config.planes * config.link_gbps
    rtt = _base_rtt_ns(scenario)
    # One SACK for two packets of each plane, or for more if that is too often for the engines.
    packet_cycles = (mtu + _OVERHEAD) * 8 / gbps * config.clock_mhz / 1000
    packets_per_sack = max(2 * config.planes, min(32, int(_CYCLES_PER_SACK / packet_cycles)))
    # Small packets count as 1,024 bytes.
    threshold = packets_per_sack * max(mtu, 1024) - 1
    # A busy QP's packets also wait in the lane, and for the packet that draws their SACK.
    waits_ns = (packets_per_sack * mtu / config.planes + MAX_MTU) * 8 / config.link_gbps
    loaded = rtt + waits_ns + 2 * fabric.jitter_ns
    longest = loaded + max(loaded, _BACKLOG_CYCLES * 1000 / config.clock_mhz)
    congestion: CongestionProfile
    if nic.cc == "fixed":
        congestion = FixedWindow(nic.cwnd or min(MAX_WINDOW, round(1.5 * loaded * gbps / 8)))
    else:
        congestion = Nscc(
            rtt + fabric.jitter_ns,
            gbps,
            mtu,
            fabric.trimming,
            initial_cwnd=nic.cwnd,
            sack_bytes=packets_per_sack * mtu,
        )
    # In a crowd each trim is a retry too, and with no fault there is no dead link to give up on.
    faultless = not (scenario.fault or fabric.loss or fabric.corrupt)
    retries = QpOptions().retry_exponential if queue_ns and faultless else _RETRY_EXPONENTIAL
    return QpOptions(
        mtu=mtu,
        first_psn=nic.first_psn,
        mpr=nic.mpr,
        sack_threshold=threshold,
        base_rtt_ns=loaded,
        timeout_ns=1000 * nic.timeout_us if nic.timeout_us else longest + 1.5 * queue_ns,
        probe_interval_ns=1.25 * loaded + queue_ns,
        retry_linear=_RETRY_LINEAR if nic.retry_linear is None else nic.retry_linear,
        retry_exponential=retries if nic.retry_exponential is None else nic.retry_exponential,
        congestion=congestion,
        trimming=fabric.trimming,
    )


def _base_rtt_ns(scenario: Scenario) -> float:
    """From the requestor's decision to send a full packet to its SACK, with no queue anywhere."""
    config, mtu = scenario.nic.config, scenario.nic.mtu
    cycles = _PIPELINE_CYCLES + 2 * mtu / config.data_bytes  # a payload is buffered at each end
    return (
        timing.round_trip_ns(scenario, mtu + 2.5 * _OVERHEAD)
        + 2 * scenario.nic.host_latency_ns
        + cycles * 1000 / config.clock_mhz
    )


def _queue_ns(scenario: Scenario) -> float:
    """The longest wait at one port, if a queue can build up at all."""
    fabric = scenario.fabric
    senders: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
    for flow, *_ in transfers(scenario):
        senders["into", flow.dst // fabric.hosts_per_t0].add(flow.src)
        senders["out of", flow.src // fabric.hosts_per_t0].add(flow.src)
    host_gbps = scenario.nic.config.link_gbps
    slowest = min([host_gbps, *_link_rates(scenario)])
    slowed = slowest < host_gbps or any(fault.kind == "slow" for fault in scenario.fault)
    if not slowed and all(len(hosts) == 1 for hosts in senders.values()):
        return 0
    levels, trims = thresholds(scenario), fabric.trimming and scenario.nic.transport == "mrc"
    depth = levels.trim_resend if trims else levels.full
    return depth * 8 / slowest


def _link_rates(scenario: Scenario) -> list[float]:
    """Those that the scenario names."""
    rates = scenario.fabric.t1_link_gbps, *(link.gbps for link in scenario.link)
    return [gbps for gbps in rates if gbps]


def rc_timeout_ns(scenario: Scenario) -> int:
    """As short as the fabric allows, which flatters RC. Verbs have 4.096 us times a power of 2."""
    nic, fabric = scenario.nic, scenario.fabric
    round_ns = timing.network_rtt_ns(scenario) + nic.host_latency_ns + 2 * fabric.jitter_ns
    queues_ns = _queue_ns(scenario) * (_PAUSED_QUEUES if fabric.pfc else 1.5)
    # A QP's next packet may wait for one from each of the host's other QPs.
    qps: Counter[int] = Counter()
    for flow, *_ in transfers(scenario):
        qps[flow.src] += flow.qps
    turn_ns = max(qps.values(), default=0) * nic.mtu * 8 / nic.config.link_gbps
    wanted = 1000 * nic.timeout_us if nic.timeout_us else 2 * round_ns + queues_ns + turn_ns
    return 4096 << (math.ceil(wanted / 4096) - 1).bit_length()


def retries_ns(options: QpOptions, most_doublings: int = 10) -> float:
    """Time enough for a QP that hears nothing to give up, unless it backs off further than that."""
    backed_off = 1 + options.retry_linear + (2 << min(options.retry_exponential, most_doublings))
    return 2.0 * max(_RETRY_TIMEOUTS, backed_off) * (1024 << options.timeout)


def limit_us(scenario: Scenario) -> float:
    """The scenario's own limit, or one that only a stuck run reaches."""
    if scenario.limit_us is not None:
        return scenario.limit_us
    nic, fabric, config = scenario.nic, scenario.fabric, scenario.nic.config
    options = qp_options(scenario)
    slowed = [f.gbps for f in scenario.fault if f.gbps]
    gbps = min([config.link_gbps * config.planes, *slowed, *_link_rates(scenario)])
    gbps *= min(1, fabric.t1_per_plane / fabric.hosts_per_t0)
    delivered = (1 - fabric.loss) * (1 - fabric.corrupt)
    lossy = delivered < 1 or bool(scenario.fault)
    round_ns = options.base_rtt_ns + lossy * (1024 << options.timeout)
    window = min(nic.mpr or config.mpr, config.per_bank.wqes, (nic.cwnd or 1 << 24) // nic.mtu)

    busy_ns: Counter[int] = Counter()
    flows = transfers(scenario)
    for flow, _, _, follows in flows:
        packets = flow.qps * flow.count * max(1, -(-flow.bytes // nic.mtu))
        frame = timing.wire_bytes(min(flow.bytes, nic.mtu) + timing.header_bytes(scenario))
        packet_ns = max(8 * frame / gbps, _SLOWEST_PACKET_NS, round_ns / window)
        rounds = 1 if follows is None else flow.count
        # Flows that wait for triggers may all come one after the other.
        for host in (-1,) if scenario.trigger else (flow.src, flow.dst):
            busy_ns[host] += round(packets * packet_ns + rounds * round_ns)
    # Past one half, retries run out long before the traffic would have ended.
    traffic_ns = _PATIENCE * max(busy_ns.values(), default=0) / max(delivered, 0.5) ** 2
    waits_us = max((flow.start_us for flow, *_ in flows), default=0)
    waits_us += sum(fault.count * (fault.for_us or 0) for fault in scenario.fault)
    if nic.transport == "rc":
        traffic_ns = _RC_PATIENCE * (traffic_ns * config.planes + rc_timeout_ns(scenario))
    # A budget that the scenario names is waited out, unless it is 25: for ever.
    named = nic.retry_exponential is not None and nic.retry_exponential < 25
    given_up_ns = retries_ns(options, options.retry_exponential) if named else retries_ns(options)
    return waits_us + (traffic_ns + given_up_ns) / 1000
