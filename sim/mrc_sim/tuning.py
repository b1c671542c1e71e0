"""QP options that suit a fabric, so that a short scenario performs well."""

from __future__ import annotations

from mrc_driver import FixedWindow, Nscc, QpOptions
from mrc_driver.config import MAX_MTU
from mrc_driver.congestion import MAX_WINDOW, CongestionProfile
from mrc_sim.fabric.timing import links_on_longest_path
from mrc_sim.scenario import Scenario

_OVERHEAD = 128  # headers, FCS, preamble and gap of a frame, roughly
_CYCLES_PER_SACK = 160
_BACKLOG_CYCLES = 2000  # that replies can wait in the engines' queues
_PIPELINE_CYCLES = 100  # through both NICs, there and back
# Far fewer than the driver's, so that a run with a dead link ends soon.
_RETRY_LINEAR, _RETRY_EXPONENTIAL = 7, 3


def _base_rtt_ns(scenario: Scenario) -> float:
    """From the requestor's decision to send a full packet to its SACK, with no queue anywhere."""
    config, mtu = scenario.nic.config, scenario.nic.mtu
    frame_ns = (mtu + _OVERHEAD) * 8 / config.link_gbps
    reply_ns = 1.5 * _OVERHEAD * 8 / config.link_gbps
    cycles = _PIPELINE_CYCLES + 2 * mtu / config.data_bytes  # a payload is buffered at each end
    link_ns = 2 * scenario.fabric.link_delay_ns + frame_ns + reply_ns
    return (
        links_on_longest_path(scenario) * link_ns
        + 2 * scenario.nic.host_latency_ns
        + cycles * 1000 / config.clock_mhz
    )


def qp_options(scenario: Scenario, queue_ns: float) -> QpOptions:
    """`queue_ns` is the longest wait in one switch queue."""
    nic, fabric = scenario.nic, scenario.fabric
    config, mtu = nic.config, nic.mtu
    gbps = config.planes * config.link_gbps
    rtt = _base_rtt_ns(scenario)
    # One SACK for two packets of each plane, or for more if that is too often for the engines.
    packet_cycles = (mtu + _OVERHEAD) * 8 / gbps * config.clock_mhz / 1000
    packets_per_sack = max(2 * config.planes, min(16, int(_CYCLES_PER_SACK / packet_cycles)))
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
