"""How much host memory a scenario's messages take. The room for one message is its place."""

from __future__ import annotations

from mrc_driver.device import PAGE_BYTES
from mrc_sim.scenario.model import Scenario
from mrc_sim.scenario.workloads import transfers

MEMORY_LIMIT = 5 << 30
"""The most that a scenario's sources and targets may take: one 2 GiB message fits."""
OWN_PLACE_LIMIT = 1 << 30
"""Up to this total every message has a place of its own. Beyond it, places are used in turn."""
DEEPEST_RING = 1024
GUARD_BYTES = 64


def stride(length: int, offset: int) -> int:
    """From one message to the next: whole pages, with room for guard bytes."""
    return -(-(offset + length + GUARD_BYTES) // PAGE_BYTES) * PAGE_BYTES


def place_bytes(length: int, src_offset: int, dst_offset: int) -> int:
    """The memory that one message takes at both ends together."""
    return stride(length, src_offset) + stride(length, dst_offset)


def places_per_qp(scenario: Scenario) -> list[int]:
    """For each flow, how many of a QP's messages have separate places in memory."""
    flows = [transfer.flow for transfer in transfers(scenario)]
    sizes = [f.qps * place_bytes(f.bytes, f.src_offset, f.dst_offset) for f in flows]

    def total(most: int) -> int:
        return sum(size * min(flow.count, most) for flow, size in zip(flows, sizes, strict=True))

    most = max((flow.count for flow in flows), default=1)
    if total(most) > OWN_PLACE_LIMIT:
        most = DEEPEST_RING
        # With two places, one message can be on its way while the other is acknowledged.
        while total(most) > (OWN_PLACE_LIMIT if most > 2 else MEMORY_LIMIT):
            most //= 2
    return [min(flow.count, most) for flow in flows]
