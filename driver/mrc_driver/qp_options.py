"""What each end of a connection chooses, and what it tells the other."""

from __future__ import annotations

import math
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address

from mrc_driver.config import MAX_WIMM, MPR_UNIT, MTUS, NicConfig
from mrc_driver.congestion import AssumedRtt, CongestionProfile
from mrc_driver.device import DriverError
from mrc_driver.scalars import plain_fields


class AutoPsn(int):
    """A first PSN that is the driver's to choose.

    It is a number, so that `QueuePair.options` can show the choice. A QP that is made from those
    options gets a choice of its own.
    """


AUTO_PSN = AutoPsn()
ASSUMED_RTT = AssumedRtt(12_000)


@dataclass(frozen=True)
class QpOptions:
    """How one end of a connection behaves. The first group is negotiated with the peer."""

    mtu: int = 4096
    """The most payload bytes in a packet: 256, 512, 1024, 2048 or 4096. The smaller end's wins."""
    first_psn: int = AUTO_PSN
    """The PSN of the first packet that we send. By default the driver chooses one that no packet
    of an old connection fits."""
    first_msn: int = 1
    """The MSN of the first message that we send, and the RQMSN of the first with an immediate."""
    mpr: int | None = None
    """Our PSN window as a responder, in packets: a multiple of 128, up to the NIC's `mpr`, which
    is the default."""
    max_wimm: int = 0
    """How many Writes with Immediate the peer may have in flight to us, up to 32."""
    sack_threshold: int = 16384
    """We send a SACK unasked once more than this many payload bytes have come since the last. A
    packet counts as at least 1,024."""
    dynamic_mpr: bool = False
    """Let `set_mpr` change the PSN window of a running QP. Both ends must offer it."""
    trim_nack: bool = True
    """Answer a trimmed packet with a NACK, instead of dropping it. In the default dialect both
    ends must offer it."""
    service_time: bool = True
    """Add our own delay to each echoed timestamp, so that the peer's RTT leaves that delay out.
    In the default dialect both ends must offer it."""

    base_rtt_ns: float = ASSUMED_RTT
    """The RTT of an unloaded network. By default the NIC starts from 12 us and measures it. The
    times left as None follow from it."""
    timeout_ns: float | None = None
    """The retransmission timeout, rounded up to 1.024 us times a power of two. By default it is
    2.5 times `base_rtt_ns`, and the NIC adds a measured margin if that is unset too."""
    reorder_ns: float | None = None
    """The reordering window, to which the NIC adds the spread of recent RTTs. By default it is
    half the measured RTT, and at least a quarter of `base_rtt_ns`."""
    tail_probe_ns: float | None = None
    """The wait between the last packet and a tail probe. By default it follows the measured RTT,
    and is at least 1.125 times `base_rtt_ns`. If it or `reorder_ns` is set, both are fixed."""
    probe_interval_ns: float | None = None
    """The least time between two rounds of path probes; by default 1.5 times `base_rtt_ns`."""
    retry_linear: int = 7
    """How many resends of a packet wait the plain timeout: 0 to 7."""
    retry_exponential: int = 16
    """How many further resends double the wait: 0 to 24, or 25 for no limit. The default is enough
    for an outage of a second, at any timeout from 8 us up."""
    congestion: CongestionProfile | None = None
    """An `Nscc`, a `FixedWindow` or a `CcProfile`. The default is NSCC at the NIC's full rate,
    or NSCC's first window as a fixed one if the NIC was built without NSCC."""
    trimming: bool = False
    """Our switches trim: send data with the trimmable DSCPs, and tune the default NSCC for it."""
    penalty: bool = True
    """Ask the peer for a smaller congestion window while our host memory is slow."""
    check_length: bool = False
    """Refuse a First, Middle or Last packet whose DMA length cannot be its whole message's.
    Otherwise it need only be as long as the packet's payload."""
    ev_events: bool = False
    """Give an `EvChanged` when an EV becomes ASSUMED_BAD or GOOD. `ev_state` needs this."""
    dscp: int | None = None
    """The DSCP of this QP's data and probes, in place of the registers'."""
    dscp_retx: int | None = None
    """The DSCP of its resends. By default it is `dscp` if that is set, or else the registers'."""

    def __post_init__(self) -> None:
        plain_fields(self)

    @property
    def timeout(self) -> int:
        """The specification's exponent."""
        wanted = 2.5 * self.base_rtt_ns if self.timeout_ns is None else self.timeout_ns
        return max(0, -int(-wanted // 1024) - 1).bit_length()

    def check(self, config: NicConfig) -> None:
        for name, value in vars(self).items():
            if name.endswith("_ns") and value is not None and not 0 <= value < math.inf:
                raise DriverError(f"{name} must be a time of 0 or more, not {value}")
        if self.mtu not in MTUS:
            raise DriverError(f"mtu must be one of {', '.join(map(str, MTUS))}, not {self.mtu}")
        if self.mpr is not None and self.mpr not in range(MPR_UNIT, config.mpr + 1, MPR_UNIT):
            raise DriverError(f"mpr must be a multiple of 128 up to {config.mpr}, not {self.mpr}")
        for name, most in (
            ("first_psn", (1 << 24) - 1),
            ("first_msn", (1 << 24) - 1),
            ("max_wimm", MAX_WIMM),
            ("sack_threshold", (1 << 20) - 1),
            ("retry_linear", 7),
            ("retry_exponential", 25),
            ("timeout", 24),
            *((name, 63) for name in ("dscp", "dscp_retx") if getattr(self, name) is not None),
        ):
            value = getattr(self, name)
            if not 0 <= value <= most or value != int(value):
                raise DriverError(f"{name} must be from 0 to {most}, not {value}")


@dataclass(frozen=True)
class QpAddress:
    """What the two ends exchange out of band."""

    mac: int
    """The destination MAC address, on each plane that has no next hop."""
    ip: IPv4Address | IPv6Address
    """This end's IP address. Its version is that of the connection."""
    qp: int
    """This end's QP number."""
    first_psn: int
    """The PSN of the first packet that this end sends."""
    first_msn: int
    """The MSN of the first message that this end sends."""
    mtu: int
    """The largest MTU that this end takes."""
    mpr: int
    """This end's PSN window as a responder, in packets."""
    max_wimm: int
    """How many Writes with Immediate may be in flight to this end."""
    sack_threshold: int
    """The bytes after which this end sends a SACK unasked."""
    dynamic_mpr: bool
    """Whether this end offers dynamic MPR."""
    trim_nack: bool
    """Whether this end offers NACKs for trimmed packets."""
    service_time: bool
    """Whether this end offers to add its service time to echoed timestamps."""
    peer_sid: int = 0
    """SRv6: the bits that lead to this end, which the connecting side ORs into each of its EVs."""

    def __post_init__(self) -> None:
        plain_fields(self)

    def check(self, config: NicConfig) -> None:
        if not isinstance(self.ip, IPv4Address | IPv6Address):
            raise DriverError(f"ip must be an IPv4Address or an IPv6Address, not {self.ip!r}")
        for name in ("mac", "qp", "mpr", "max_wimm", "peer_sid"):
            if (value := getattr(self, name)) % 1:
                raise DriverError(f"{name} must be a whole number, not {value}")
        QpOptions(
            self.mtu, self.first_psn, self.first_msn, sack_threshold=self.sack_threshold
        ).check(config)
        if (
            self.mpr < MPR_UNIT
            or self.max_wimm < 0
            or not 0 <= self.qp < 1 << 24
            or not 0 <= self.mac < 1 << 48
            or not 0 <= self.peer_sid < 1 << 128
        ):
            raise DriverError(f"mpr, max_wimm, QP number, MAC or peer_sid is out of range: {self}")
