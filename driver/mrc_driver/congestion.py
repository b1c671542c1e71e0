"""Congestion-control profiles, and the fixed-point constants that the NIC takes for them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from mrc_driver.commands import CC, Algorithm
from mrc_driver.config import TICK_NS
from mrc_driver.device import DriverError
from mrc_driver.profile_state import Profile, ProfileState
from mrc_driver.scalars import plain_fields

MAX_WINDOW = (1 << 24) - 1
# For each of NSCC's optional parameters: its field, the field's unit and its least value.
_CHOSEN = {
    "max_cwnd": ("max_wnd", 1, 1),
    "eta": ("eta", 1, 0),
    "fi": ("fi", 1, 0),
    "fi_scale": ("fi_scale", 1 / 256, 0),
    "qa_threshold_ns": ("qa_threshold", TICK_NS, 0),
    "adjust_bytes_threshold": ("adjust_bytes", 1, 0),
    "adjust_period_threshold_ns": ("adjust_period", TICK_NS, 0),
}


class AssumedRtt(float):
    """A base RTT that nobody has set, which the NIC replaces with what it measures."""


def ticks(nanoseconds: float) -> int:
    """Rounded to the NIC's clock, and kept within a 16-bit field."""
    return max(1, min(0xFFFF, round(nanoseconds / TICK_NS)))


class CongestionProfile(Protocol):
    def fields(self) -> dict[str, int]:
        """Values for `commands.CC`."""


@dataclass(frozen=True)
class FixedWindow:
    """At most `cwnd` nominal bytes in flight."""

    cwnd: int

    def __post_init__(self) -> None:
        plain_fields(self)

    def fields(self) -> dict[str, int]:
        return {"algorithm": Algorithm.FIXED, "cwnd": self.cwnd}


@dataclass(frozen=True)
class Nscc:
    """NSCC. What is left as None takes the specification's default."""

    base_rtt_ns: float
    """The unloaded RTT of a full packet on the longest path."""
    gbps: float
    """The slower end's rate over all planes."""
    mtu: int = 4096
    trimming: bool = False
    target_qdelay_ns: float | None = None
    initial_cwnd: int | None = None
    gamma: float = 0.8
    max_md_jump: float = 0.5
    qa_gate: int = 3
    disable_qa: bool = False
    sack_bytes: int = 16384
    """Bytes that one SACK covers, so that the average delay can span one RTT."""
    max_cwnd: int | None = None
    """Bytes. By default it is 1.5 times the product of rate and base RTT."""
    eta: float | None = None
    """Bytes that the window gains in each `adjust_period_threshold_ns`."""
    fi: float | None = None
    """The fair increase, in bytes for each window that is acknowledged."""
    fi_scale: float | None = None
    """The fast increase, in bytes for each byte that is acknowledged."""
    qa_threshold_ns: float | None = None
    """The delay that arms quick adapt. By default it is four targets, or off with trimming."""
    adjust_bytes_threshold: int | None = None
    adjust_period_threshold_ns: float | None = None
    """The increase is applied after so many bytes, or after this time."""

    def __post_init__(self) -> None:
        plain_fields(self)

    def fields(self) -> dict[str, int]:
        fields = self._defaults()
        for name, (field, unit, least) in _CHOSEN.items():
            if (value := getattr(self, name)) is not None:
                most = (1 << CC.fields[field].bits) - 1
                if not least <= value / unit <= most:
                    raise DriverError(
                        f"{name} must be from {least * unit:g} to {most * unit:g}, not {value}"
                    )
                fields[field] = round(value / unit)
        if self.max_cwnd is not None:
            if self.max_cwnd < max(self.mtu, self.initial_cwnd or 0):
                raise DriverError(f"max_cwnd is {self.max_cwnd}: less than mtu or initial_cwnd")
            # A lower RTT still lowers it in proportion. A higher one must not raise it.
            per_tick = min(fields["max_wnd"] // fields["base_rtt"], 0xFFFF)
            cwnd = self.initial_cwnd or fields["max_wnd"]
            fields |= {"cwnd": cwnd, "wnd_per_tick": per_tick, "measure_base": False}
        return fields

    def _defaults(self) -> dict[str, int]:
        bdp = self.base_rtt_ns * self.gbps / 8
        scale = bdp / 150_000
        target = self.target_qdelay_ns or self.base_rtt_ns * (0.75 if self.trimming else 1)

        def fit(value: float, bits: int) -> int:
            return max(1, min(round(value), (1 << bits) - 1))

        max_wnd = fit(max(1.5 * bdp, self.mtu), 24)
        return {
            "algorithm": Algorithm.NSCC,
            "cwnd": self.initial_cwnd or max_wnd,
            "max_wnd": max(max_wnd, self.initial_cwnd or 0),
            "mtu": self.mtu,
            "base_rtt": ticks(self.base_rtt_ns),
            "target_qdelay": ticks(target),
            "wnd_per_tick": fit(1.5 * self.gbps / 8 * TICK_NS, 16),
            "alpha": fit(scale * self.mtu * TICK_NS / 3000, 16),
            "eta": fit(0.15 * scale * self.mtu, 16),
            "fi": fit(5 * scale * self.mtu, 20),
            "fi_scale": fit(0.25 * scale * 256, 16),
            "gamma": fit(self.gamma * 256, 8),
            "max_cut": fit((1 - self.max_md_jump) * 256, 8),
            "qa_gate": self.qa_gate,
            "disable_qa": self.disable_qa,
            "qa_threshold": 0xFFFF if self.trimming else ticks(4 * target),
            "adjust_bytes": 8 * self.mtu,
            "adjust_period": ticks(self.base_rtt_ns),
            "avg_shift": min(6, max(2, int(bdp / self.sack_bytes).bit_length() - 1)),
            "least_cwnd": max(1, self.mtu // 1024),
            "measure_base": isinstance(self.base_rtt_ns, AssumedRtt),
        }


class CcProfile(Profile):
    """Congestion control that a controller sets up in steps, for the QPs that name it.

    An `Nscc` or a `FixedWindow` that is given to a QP directly is ONLINE for as long as it is used.
    """

    def __init__(self) -> None:
        super().__init__()
        self._fields: dict[str, int] = {}

    def configure(self, algorithm: CongestionProfile) -> None:
        self._need("configure", ProfileState.INIT, ProfileState.OFFLINE)
        self._fields, self.state = algorithm.fields(), ProfileState.OFFLINE

    def fields(self) -> dict[str, int]:
        self.check_online()
        return dict(self._fields)
