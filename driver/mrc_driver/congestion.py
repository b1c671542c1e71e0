"""Congestion-control profiles, and the fixed-point constants that the NIC takes for them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from mrc_driver.commands import Algorithm
from mrc_driver.config import TICK_NS

MAX_WINDOW = (1 << 24) - 1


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

    def fields(self) -> dict[str, int]:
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
