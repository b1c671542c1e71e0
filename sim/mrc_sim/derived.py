"""What a scenario leaves out, worked out from its fabric and its traffic."""

from __future__ import annotations

import math
from collections import Counter, defaultdict

from mrc_driver import QpOptions
from mrc_sim import tuning
from mrc_sim.fabric import timing
from mrc_sim.fabric.packet import wire_bytes
from mrc_sim.fabric.thresholds import TRIM_RESEND_AT, thresholds
from mrc_sim.scenario import Scenario, transfers

# How much slower than the estimate a run may be before it counts as stuck.
_PATIENCE = 10
_RETRY_TIMEOUTS = 25
_SLOWEST_PACKET_NS = 100
# A paused queue drains only as fast as the many behind it.
_PAUSED_QUEUES = 16
# DCQCN can leave a QP far below its share for milliseconds, and go-back-N wastes most of a link.
_RC_PATIENCE = 20


def qp_options(scenario: Scenario) -> QpOptions:
    return tuning.qp_options(scenario, _queue_ns(scenario))


def _queue_ns(scenario: Scenario) -> float:
    """The longest wait at one port, if a queue can build up at all."""
    fabric = scenario.fabric
    senders: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
    for flow, *_ in transfers(scenario):
        senders["into", flow.dst // fabric.hosts_per_t0].add(flow.src)
        senders["out of", flow.src // fabric.hosts_per_t0].add(flow.src)
    slowed = any(fault.kind == "slow" for fault in scenario.fault)
    if not slowed and all(len(hosts) == 1 for hosts in senders.values()):
        return 0
    levels, trims = thresholds(scenario), fabric.trimming and scenario.nic.transport == "mrc"
    depth = TRIM_RESEND_AT * levels.bdp if trims else levels.full
    return depth * 8 / scenario.nic.config.link_gbps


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
    gbps = min([config.link_gbps * config.planes, *(f.gbps for f in scenario.fault if f.gbps)])
    gbps *= min(1, fabric.t1_per_plane / fabric.hosts_per_t0)
    delivered = (1 - fabric.loss) * (1 - fabric.corrupt)
    lossy = delivered < 1 or bool(scenario.fault)
    round_ns = options.base_rtt_ns + lossy * (1024 << options.timeout)
    window = min(nic.mpr or config.mpr, config.per_bank.wqes, (nic.cwnd or 1 << 24) // nic.mtu)

    busy_ns: Counter[int] = Counter()
    flows = transfers(scenario)
    for flow, _, _, follows in flows:
        packets = flow.qps * flow.count * max(1, -(-flow.bytes // nic.mtu))
        frame = wire_bytes(min(flow.bytes, nic.mtu) + timing.header_bytes(scenario))
        packet_ns = max(8 * frame / gbps, _SLOWEST_PACKET_NS, round_ns / window)
        rounds = 1 if follows is None else flow.count
        for host in (flow.src, flow.dst):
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
