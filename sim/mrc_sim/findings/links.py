"""The links of a run, with what their ports counted."""

from __future__ import annotations

from collections.abc import Mapping
from heapq import nlargest

from mrc_sim.fabric import Fabric
from mrc_sim.kernel import US
from mrc_sim.result import LinkResult
from mrc_sim.scenario.links import LinkName

MOST_LINKS = 64


def link_results(fabric: Fabric, duration_us: float) -> dict[LinkName, LinkResult]:
    return {
        name: LinkResult(
            name=str(name),
            target=name.target,
            plane=name.plane,
            gbps=wire.gbps,
            # Frames that cross after the last completion could take it above 1.
            load=round(min(1, port.busy_ps / (duration_us * US or 1)), 4),
            peak_queue_bytes=port.peak_bytes,
            marks=port.marks,
            trims=port.trims,
            drops=port.drops,
        )
        for name, (wire, port) in fabric.cabling.ports.items()
        if port.busy_ps or port.drops
    }


def heat(link: LinkResult) -> tuple[bool, float, int]:
    """A link that lost packets comes before any that did not, however busy."""
    return bool(link.drops or link.trims), link.load, link.drops + link.trims


def hottest(links: Mapping[LinkName, LinkResult]) -> list[LinkResult]:
    return nlargest(MOST_LINKS, links.values(), key=heat)
