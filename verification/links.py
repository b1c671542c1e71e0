"""The connections of a random run, and their options."""

from __future__ import annotations

import random
from dataclasses import dataclass, field
from typing import Any

from mrc_driver import FixedWindow, MemoryRegion, Nscc, QpOptions
from mrc_driver.config import MPR_UNIT, MTUS, NicConfig
from mrc_sim.traffic.script import End
from verification.bench import wide


@dataclass
class Window:
    """A region, and where it is on the bus."""

    region: MemoryRegion
    bus_address: int

    def name(self, bus_address: int) -> int:
        return self.region.address + bus_address - self.bus_address


@dataclass(eq=False)
class Link:
    """A sound link's messages must all succeed. Anything may happen to the others."""

    ends: tuple[End, End]
    sound: bool
    windows: dict[int, Window]
    """By host. Those of unsound links are in a protection domain of their own."""
    immediates: dict[End, list[tuple[int, int]]] = field(default_factory=dict)
    """Value and length of what each end should receive, in this life of the link."""


def sound_options(rng: random.Random, usual: QpOptions, config: NicConfig) -> dict[str, Any]:
    """Fields of `QpOptions` under which any traffic completes, and soon."""
    rtt, gbps = usual.base_rtt_ns, config.planes * config.link_gbps
    nscc = Nscc(
        rtt * rng.choice([0.5, 1, 3]),
        gbps * rng.choice([1, 4]),
        usual.mtu,
        rng.random() < 0.5,
        gamma=rng.random(),
        max_md_jump=rng.random(),
        qa_gate=rng.getrandbits(3),
        disable_qa=rng.random() < 0.2,
    )
    options = {
        "first_psn": wide(rng, 24),
        "first_msn": wide(rng, 24),
        "mpr": MPR_UNIT * rng.randint(1, config.mpr // MPR_UNIT),
        "max_wimm": min(rng.choice([1, 2, 3, 8, 32]), config.stash // 8),
        "sack_threshold": rng.choice([0, 3000, 16_000, 16_000, 40_000]),
        "timeout_ns": rtt * rng.choice([1, 2, 2, 4]),
        "reorder_ns": rng.choice([None, None, 200, 3000]),
        "probe_interval_ns": rtt * rng.choice([1.25, 1.5, 4]),
        "retry_linear": rng.choice([3, 7, 7]),
        "retry_exponential": 25,
        "congestion": rng.choice([nscc, FixedWindow(usual.mtu * rng.choice([8, 64, 400]))]),
        **{
            name: rng.random() < 0.6
            for name in ("dynamic_mpr", "trim_nack", "service_time", "trimming", "penalty")
        },
        **{name: rng.random() < 0.5 for name in ("check_length", "ev_events")},
    }
    return _for_build(options, config)


def wild_options(rng: random.Random, config: NicConfig) -> dict[str, Any]:
    """Some of those fields, anywhere in the range that the driver allows."""

    def scale(bits: int) -> int:
        return 1 + rng.getrandbits(rng.randint(1, bits))

    nscc = Nscc(
        scale(22),
        scale(11),
        rng.choice(MTUS),
        rng.random() < 0.5,
        target_qdelay_ns=rng.choice([None, scale(22)]),
        initial_cwnd=rng.choice([None, 4096 + scale(23)]),
        gamma=rng.random(),
        max_md_jump=rng.random(),
        qa_gate=rng.getrandbits(3),
        sack_bytes=scale(16),
    )
    options = {
        "mtu": rng.choice(MTUS),
        "sack_threshold": scale(20) - 1,
        "timeout_ns": 1024 << rng.choice([1, 2, 3, rng.randrange(25)]),
        "reorder_ns": scale(23),
        "tail_probe_ns": 500 + scale(23),
        "probe_interval_ns": 1000 + scale(23),
        "retry_linear": rng.getrandbits(3),
        "retry_exponential": rng.choice([0, 1, rng.randrange(26)]),
        "congestion": rng.choice([nscc, nscc, nscc, FixedWindow(scale(23))]),
    }
    return _for_build({k: v for k, v in options.items() if rng.random() < 0.5}, config)


def _for_build(options: dict[str, Any], config: NicConfig) -> dict[str, Any]:
    return {k: v for k, v in options.items() if config.nscc or not isinstance(v, Nscc)}
