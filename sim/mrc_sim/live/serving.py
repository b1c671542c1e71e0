"""`mrc serve` on simulated NICs, from set-up to `result.json`."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path

from mrc_driver import DriverError
from mrc_sim import outputs
from mrc_sim.captures.writer import Capture
from mrc_sim.engines.engine import Engine
from mrc_sim.engines.verilated.engine import open_engine
from mrc_sim.errors import InputError, Violation
from mrc_sim.findings.links import hottest, link_results
from mrc_sim.live.attached import AttachedWorld
from mrc_sim.live.listener import claim
from mrc_sim.live.server import Server
from mrc_sim.live.simulated import SimulatedWorld
from mrc_sim.lockstep import Mismatch
from mrc_sim.report import Details, Recorder, slowest_qps, write_report
from mrc_sim.result import HostResult, Result
from mrc_sim.runner import rare_collections
from mrc_sim.scenario import Scenario
from mrc_sim.traffic.meter import bin_edges_us

MOST_HOSTS = 1024

MakeWorld = Callable[[Engine, Capture | None], SimulatedWorld | AttachedWorld]


def serve(
    scenario: Scenario,
    path: Path,
    out: Path,
    *,
    rtl: bool = False,
    check: bool = False,
    pcap: bool = True,
    make_world: MakeWorld = SimulatedWorld,
    announce: Callable[[str], None] = lambda _: None,
) -> Result:
    """Serve at the socket `path` until a signal comes, or until lockstep finds a mismatch."""
    if scenario.nic.transport != "mrc":
        raise InputError('nic.transport: the driver speaks only "mrc"')
    if (hosts := scenario.fabric.hosts) > MOST_HOSTS:
        raise InputError(f"fabric.hosts: a server has at most {MOST_HOSTS} devices, not {hosts}")
    if rtl and not scenario.nic.rtl_hosts:
        raise InputError("nic.rtl_hosts: it is empty, so no RTL would run")
    claim(path)
    with rare_collections(), ExitStack() as stack:
        out = outputs.prepare(out)
        engine = Engine(scenario)
        if rtl:
            engine = stack.enter_context(closing(open_engine(scenario, out, check, announce)))
        file = stack.enter_context(outputs.atomic(out / outputs.CAPTURE)) if pcap else None
        world = make_world(engine, Capture(file) if file else None)
        recorder = Recorder(world.network, world.ledger.meters)
        result, mismatch = _run(world, recorder, path, announce, stack)
    links = link_results(world.network.fabric, result.sim_time_us)
    result = replace(result, links=hottest(links))
    details = Details(recorder, slowest_qps(world.ledger.senders()), links)
    write_report(out / outputs.REPORT, scenario, result, details, mismatch)
    result.write(out / outputs.RESULT)
    return result


def _run(
    world: SimulatedWorld | AttachedWorld,
    recorder: Recorder,
    path: Path,
    announce: Callable[[str], None],
    stack: ExitStack,
) -> tuple[Result, Mismatch | None]:
    network, began_s = world.network, time.monotonic()
    hosts: list[HostResult] = []
    failure: Mismatch | Violation | None = None
    try:
        try:
            world.open(stack)
        except DriverError as error:
            raise InputError(f"the driver refuses: {error}") from None
        recorder.start()
        Server(world, announce).serve(path)
        recorder.stop()
        network.drain()
        hosts = [HostResult(n, station.nic.counters()) for n, station in enumerate(world.stations)]
        network.drain()
        network.engine.finish(drained=True)
    except (Mismatch, Violation) as error:
        failure = error
        network.engine.abandon()
    edges_us = bin_edges_us(network.now_us)
    result = Result(
        ok=not failure,
        sim_time_us=network.now_us,
        wall_s=round(time.monotonic() - began_s, 3),
        events_checked=network.engine.events_checked,
        mismatches=int(isinstance(failure, Mismatch)),
        fabric=asdict(network.fabric.counts),
        flows=world.ledger.results(edges_us),
        jobs=[],
        hosts=hosts,
        errors=[str(failure)] if failure else [],
        bin_us=edges_us[1],
        t1_packets={},
    )
    return result, failure if isinstance(failure, Mismatch) else None
