"""All that `mrc synth` reports, as it stands in `synth.json`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

from mrc_driver.config import NicConfig
from mrc_fpga import tools
from mrc_fpga.export import TOP, cached_verilog
from mrc_fpga.synthesis import nextpnr, route, yosys
from mrc_fpga.synthesis.families import FAMILIES
from mrc_fpga.synthesis.graph import RESOURCES, Graph, LogicPath
from mrc_fpga.synthesis.hierarchy import Hierarchy

VERSION = 1
ECP5_MHZ = 80
"""What nextpnr aims for."""
_PATHS_KEPT = 100


def estimate(
    config: NicConfig,
    family_name: str = "xcup",
    *,
    seeds: Sequence[int] = (),
    jobs: int | None = None,
    ultra_ram: bool = False,
    announce: Callable[[str], None] = lambda _: None,
) -> tuple[dict[str, Any], dict[int, str]]:
    """The report, and nextpnr's log for each of `seeds`, which only ECP5 takes."""
    family = FAMILIES[family_name]
    for program in ("yosys", nextpnr.PROGRAM)[: 2 if seeds else 1]:
        tools.require(program)
    if seeds:
        route.check_buffers(config)
    announce("Exporting")
    hierarchy = Hierarchy(cached_verilog(config, ultra_ram=ultra_ram).read_text(encoding="utf-8"))
    announce("Synthesising")
    netlists = yosys.synthesise_all(hierarchy.sources(), family, jobs)
    modules = {block: yosys.read_module(path, block) for block, path in netlists.items()}
    report = {
        "version": VERSION,
        "family": family_name,
        "tool": yosys.version(),
        "config": asdict(config),
        "ultra_ram": ultra_ram,
        "ram_bits": hierarchy.ram_bits(),
        **_area_and_depth(Graph(modules, TOP, family)),
    }
    if not seeds:
        return report, {}
    route.check_area(report)
    announce("Placing and routing")
    harness = route.with_harness(hierarchy.black_box(TOP))
    netlists[route.HARNESS] = yosys.synthesise(harness, route.HARNESS, family)
    whole = yosys.link(netlists, route.HARNESS)
    with ThreadPoolExecutor(jobs or os.cpu_count()) as pool:
        results = list(pool.map(lambda seed: route.route(whole, seed, ECP5_MHZ), seeds))
    report["device"] = route.DEVICE
    report["fmax_mhz"] = min(result.fmax_mhz for result in results)
    report["routes"] = [
        {"seed": seed, "fmax_mhz": result.fmax_mhz, "critical_path": result.critical_path}
        for seed, result in zip(seeds, results, strict=True)
    ]
    return report, {seed: result.log for seed, result in zip(seeds, results, strict=True)}


def _area_and_depth(graph: Graph) -> dict[str, Any]:
    area, deepest = graph.area(), dict[str, LogicPath]()
    # One slow signal can reach hundreds of registers, and would hide the others.
    for path in graph.paths():
        deepest.setdefault(path.start, path)
    paths = list(deepest.values())
    blocks = [
        {"name": block.removeprefix(f"{TOP}_"), "instances": graph.instances[block], **area[block]}
        for block in sorted(area, key=lambda block: -area[block]["luts"])
    ]
    return {
        **{resource: sum(used[resource] for used in area.values()) for resource in RESOURCES},
        "logic_levels": paths[0].levels,
        "blocks": blocks,
        "paths": [path._asdict() for path in paths[:_PATHS_KEPT]],
        "fan_outs": [net._asdict() for net in graph.fan_outs(_PATHS_KEPT)],
        "after_rams": [path._asdict() for path in graph.after_rams()],
    }
