"""What each end of a connection chooses, and what it tells the other."""

from __future__ import annotations

from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address

from mrc_driver.config import MAX_WIMM, MPR_UNIT, MTUS, NicConfig
from mrc_driver.congestion import AssumedRtt, CongestionProfile, FixedWindow, Nscc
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
    first_psn: int = AUTO_PSN
    """By default the driver chooses one that no packet of an old connection fits."""
    first_msn: int = 1
    mpr: int | None = None
    """Our window as a responder, in packets; the NIC's largest by default."""
    max_wimm: int = 0
    """Writes with Immediate that we take at once."""
    sack_threshold: int = 16384
    dynamic_mpr: bool = False
    trim_nack: bool = True
    service_time: bool = True

    base_rtt_ns: float = ASSUMED_RTT
    """The unloaded RTT; by default the NIC measures it. The times left as None follow from it."""
    timeout_ns: float | None = None
    """Rounded up to 1.024 us times a power of two."""
    reorder_ns: float | None = None
    tail_probe_ns: float | None = None
    probe_interval_ns: float | None = None
    retry_linear: int = 7
    retry_exponential: int = 16
    """Enough for an outage of a second, at any timeout from 8 us up."""
    congestion: CongestionProfile | None = None
    """NSCC at the NIC's full rate by default."""
    trimming: bool = False
    penalty: bool = True
    check_length: bool = False
    ev_events: bool = False

    def __post_init__(self) -> None:
        plain_fields(self)
        if isinstance(self.congestion, Nscc | FixedWindow):
            plain_fields(self.congestion)

    @property
    def timeout(self) -> int:
        """The specification's exponent."""
        wanted = 2.5 * self.base_rtt_ns if self.timeout_ns is None else self.timeout_ns
        return max(0, -int(-wanted // 1024) - 1).bit_length()

    def check(self, config: NicConfig) -> None:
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
        ):
            value = getattr(self, name)
            if not 0 <= value <= most or value != int(value):
                raise DriverError(f"{name} must be from 0 to {most}, not {value}")


@dataclass(frozen=True)
class QpAddress:
    """What the two ends exchange out of band."""

    mac: int
    ip: IPv4Address | IPv6Address
    qp: int
    first_psn: int
    first_msn: int
    mtu: int
    mpr: int
    max_wimm: int
    sack_threshold: int
    dynamic_mpr: bool
    trim_nack: bool
    service_time: bool
    peer_sid: int = 0
    """SRv6: the bits that lead to this end, which the connecting side ORs into each of its EVs."""

    def __post_init__(self) -> None:
        plain_fields(self)

    def check(self, config: NicConfig) -> None:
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
