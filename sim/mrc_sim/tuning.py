"""QP options that suit a fabric, so that a short scenario performs well."""

from __future__ import annotations

from dataclasses import dataclass

from mrc_driver import FixedWindow, NicConfig, Nscc, QpOptions
from mrc_driver.config import MAX_MTU, MAX_WIMM
from mrc_driver.congestion import MAX_WINDOW, CongestionProfile

_OVERHEAD = 128  # headers, FCS, preamble and gap of a frame, roughly
_CYCLES_PER_SACK = 160
_BACKLOG_CYCLES = 2000  # that replies can wait in the engines' queues
_PIPELINE_CYCLES = 100  # through both NICs, there and back


@dataclass(frozen=True)
class Network:
    """What the tuning needs to know about the fabric."""

    links: int
    """On the longest path, one way."""
    link_delay_ns: float
    host_latency_ns: float
    jitter_ns: float = 0
    queue_ns: float = 0
    """The longest wait in one switch queue; 0 if no two senders can meet at a port."""
    trimming: bool = False


def base_rtt_ns(config: NicConfig, network: Network, mtu: int) -> float:
    """From the requestor's decision to send a full packet to its SACK, with no queue anywhere."""
    frame_ns = (mtu + _OVERHEAD) * 8 / config.link_gbps
    reply_ns = 1.5 * _OVERHEAD * 8 / config.link_gbps
    cycles = _PIPELINE_CYCLES + 2 * mtu / config.data_bytes  # a payload is buffered at each end
    return (
        network.links * (2 * network.link_delay_ns + frame_ns + reply_ns)
        + 2 * network.host_latency_ns
        + cycles * 1000 / config.clock_mhz
    )


def qp_options(
    config: NicConfig,
    network: Network,
    *,
    mtu: int = 4096,
    cc: str = "nscc",
    mpr: int | None = None,
    timeout_us: float | None = None,
    first_psn: int = 0,
    retry_linear: int | None = None,
    retry_exponential: int | None = None,
    cwnd: int | None = None,
    max_wimm: int = 0,
) -> QpOptions:
    """Derive whatever is None."""
    gbps = config.planes * config.link_gbps
    rtt = base_rtt_ns(config, network, mtu)
    # One SACK for two packets of each plane, or for more if that is too often for the engines.
    packet_cycles = (mtu + _OVERHEAD) * 8 / gbps * config.clock_mhz / 1000
    packets_per_sack = max(2 * config.planes, min(16, int(_CYCLES_PER_SACK / packet_cycles)))
    # Small packets count as 1,024 bytes.
    threshold = packets_per_sack * max(mtu, 1024) - 1
    # A busy QP's packets also wait in the lane, and for the packet that draws their SACK.
    waits_ns = (packets_per_sack * mtu / config.planes + MAX_MTU) * 8 / config.link_gbps
    loaded = rtt + waits_ns + 2 * network.jitter_ns
    longest = loaded + max(loaded, _BACKLOG_CYCLES * 1000 / config.clock_mhz)
    congestion: CongestionProfile
    if cc == "fixed":
        congestion = FixedWindow(cwnd or min(MAX_WINDOW, round(1.5 * loaded * gbps / 8)))
    else:
        congestion = Nscc(
            rtt + network.jitter_ns,
            gbps,
            mtu,
            network.trimming,
            initial_cwnd=cwnd,
            sack_bytes=packets_per_sack * mtu,
        )
    defaults = QpOptions()
    return QpOptions(
        mtu=mtu,
        first_psn=first_psn,
        mpr=mpr,
        max_wimm=min(max_wimm, MAX_WIMM),
        sack_threshold=threshold,
        base_rtt_ns=loaded,
        timeout_ns=1000 * timeout_us if timeout_us else longest + 1.5 * network.queue_ns,
        probe_interval_ns=1.25 * loaded + network.queue_ns,
        retry_linear=defaults.retry_linear if retry_linear is None else retry_linear,
        retry_exponential=(
            defaults.retry_exponential if retry_exponential is None else retry_exponential
        ),
        congestion=congestion,
        trimming=network.trimming,
    )
