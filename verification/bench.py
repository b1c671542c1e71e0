"""Scripted traffic on the compiled loop, in lockstep, with nothing left at a round number."""

from __future__ import annotations

import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import cast
from unittest.mock import patch

from mrc_driver import Nic, NicConfig
from mrc_driver.device import PAGE_BYTES, Numbers
from mrc_driver.ports.link import GROUP
from mrc_fpga.cache import cache_dir
from mrc_fpga.export import cached_verilog
from mrc_sim.engines.verilated.build import build
from mrc_sim.engines.verilated.engine import VerilatedEngine
from mrc_sim.errors import Violation
from mrc_sim.fabric.unencoded import Transmit
from mrc_sim.hosts.host import Card
from mrc_sim.hosts.memory import HostMemory


def export(config: NicConfig) -> Path:
    return cached_verilog(replace(config, trace=True))


def compiled(config: NicConfig, verilog: Path, *options: str) -> Path:
    log, announce = cache_dir() / "verification.log", partial(print, file=sys.stderr)
    return build(replace(config, trace=True), verilog, log, announce, options)


@cache
def library(config: NicConfig) -> Path:
    return compiled(config, export(config))


class _Guarded:
    """A host's memory as its NIC sees it. The model has no say in what may be written."""

    def __init__(self, memory: HostMemory, writable: list[range]) -> None:
        self._memory, self._writable = memory, writable
        self.axi_read = memory.axi_read

    def axi_write(self, address: int, data: bytes) -> int:
        last = address + len(data) - 1
        if not any(address in span and last in span for span in self._writable):
            raise Violation(f"{len(data)} bytes were written at {address:#x}, outside every region")
        return self._memory.axi_write(address, data)


class GuardedEngine(VerilatedEngine):
    """Its RTL NICs may write only to the spans of `writable`, by host."""

    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__(*arguments, **options)  # type: ignore[arg-type]
        self.writable: defaultdict[int, list[range]] = defaultdict(list)

    def make_card(self, host: int, memory: HostMemory, transmit: Transmit) -> Card:
        if host in self.scenario.nic.rtl_hosts:
            memory = cast(HostMemory, _Guarded(memory, self.writable[host]))
        return super().make_card(host, memory, transmit)


def wide(rng: random.Random, bits: int) -> int:
    """A number of that width: any, or one that is about to carry into its upper bits."""
    value = rng.getrandbits(bits)
    if rng.random() < 0.5:
        value = (value | (1 << rng.randint(min(8, bits), bits)) - 1) - rng.randrange(200)
    return value % (1 << bits)


class _ScatteredMemory(HostMemory):
    def __init__(self, rng: random.Random) -> None:
        super().__init__()
        self._rng, self._next = rng, wide(rng, 52) * PAGE_BYTES // 16 * 15 & -PAGE_BYTES

    def alloc(self, size: int) -> int:
        room = (2**64 - 2**40 - self._next) // PAGE_BYTES
        self._next += PAGE_BYTES * (self._rng.randrange(room) >> self._rng.randrange(2, 64))
        return super().alloc(size)


@contextmanager
def disguised(rng: random.Random, hosts: int) -> Iterator[None]:
    """Networks made inside get random addresses, settings and table entries.

    The simulator's own are small and regular, which would leave most bits of the NIC at rest.
    """
    macs = [rng.getrandbits(48) & ~GROUP for _ in range(hosts)]
    ips = [
        {4: IPv4Address(rng.getrandbits(32)), 6: IPv6Address(rng.getrandbits(128))} for _ in macs
    ]
    # The fabric's switches know only the default DSCPs, so those mostly stay.
    names = ("no_trim", "trimmable", "trimmable_retx", "trimmed", "trimmed_lasthop", "control")
    codes = rng.sample(range(64), len(names)) if rng.random() < 0.3 else []
    shared = {f"dscp_{name}": code for name, code in zip(names, codes, strict=False)}
    shared |= {"udp_port": rng.getrandbits(16), "ev_swap": rng.getrandbits(1)}
    shared["control_p_key"] = rng.choice([0, rng.getrandbits(16)])
    partition = rng.getrandbits(15)

    def open_nic(device: object, **options: object) -> Nic:
        own = {"p_key": partition | rng.getrandbits(1) << 15, "hop_limit": rng.getrandbits(8)}
        own |= {"nack_out_of_window": rng.getrandbits(1), "penalty_gain": rng.getrandbits(2)}
        own |= {"coalesce": rng.getrandbits(1), "restart_timer": rng.getrandbits(1)}
        if rng.random() < 0.5:
            own["penalty_start"] = rng.getrandbits(rng.choice([2, 4, 16]))
        return Nic(device, settings=shared | own, **options)  # type: ignore[arg-type]

    def numbers(what: str, indices: range) -> Numbers:
        return Numbers(what, cast(range, rng.sample(indices, len(indices))))

    replacements = {
        "mrc_sim.fabric.addressing.host_ip": lambda host, version: ips[host][version],
        "mrc_sim.hosts.host.host_ip": lambda host, version: ips[host][version],
        "mrc_sim.fabric.addressing.host_mac": macs.__getitem__,
        "mrc_sim.fabric.link_layer.host_mac": macs.__getitem__,
        "mrc_sim.hosts.host.host_mac": macs.__getitem__,
        "mrc_sim.hosts.host.Nic": open_nic,
        "mrc_sim.traffic.network.HostMemory": partial(_ScatteredMemory, rng),
        "mrc_driver.nic.Numbers": numbers,
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(patch(name, replacement))
        yield
