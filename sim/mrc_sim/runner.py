"""Running a scenario's flows from set-up to `result.json`, on any engine."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path

from mrc_driver import DriverError
from mrc_sim import outputs
from mrc_sim.captures.writer import Capture
from mrc_sim.engines.engine import Engine, rtl_hosts_of
from mrc_sim.engines.verilated.engine import open_engine
from mrc_sim.errors import InputError, Violation
from mrc_sim.findings.causes import Explainer
from mrc_sim.findings.expectations import with_expectations
from mrc_sim.findings.links import hottest, link_results
from mrc_sim.lockstep import Mismatch
from mrc_sim.rc.network import RcNetwork
from mrc_sim.report import Details, Recorder, Sender, slowest_qps, write_report
from mrc_sim.result import SUCCESS, HostResult, LinkResult, OnProgress, Progress, Result
from mrc_sim.scenario import Scenario, defaults
from mrc_sim.scenario.links import LinkName
from mrc_sim.traffic.flows import Traffic
from mrc_sim.traffic.meter import bin_edges_us
from mrc_sim.traffic.network import Network

_PROGRESS_EVERY_S = 0.25


def simulate(
    scenario: Scenario, out: Path, *, pcap: bool = False, on_progress: OnProgress = lambda _: None
) -> Result:
    """`mrc run`: every NIC is the golden model."""
    return run_flows(Engine(scenario), on_progress, out=outputs.prepare(out), pcap=pcap)


def simulate_rtl(
    scenario: Scenario,
    out: Path,
    *,
    check: bool = False,
    pcap: bool = False,
    announce: Callable[[str], None] = lambda _: None,
    on_progress: OnProgress = lambda _: None,
) -> Result:
    """`mrc run --engine rtl`. The traces are always written, and with `check` checked too."""
    rtl_hosts_of(scenario)
    with closing(open_engine(scenario, out, check, announce)) as engine:
        announce("Setting up the hosts")
        return run_flows(engine, on_progress, out=out.absolute(), pcap=pcap)


def run_flows(engine: Engine, on_progress: OnProgress, *, out: Path, pcap: bool) -> Result:
    with rare_collections(), ExitStack() as files:
        file = files.enter_context(outputs.atomic(out / outputs.CAPTURE)) if pcap else None
        network = RcNetwork if engine.scenario.nic.transport == "rc" else Network
        run = _Run(network(engine, Capture(file) if file else None), on_progress)
        result = run.result()
    run.report(out / outputs.REPORT, result)
    result.write(out / outputs.RESULT)
    return result


@contextmanager
def rare_collections() -> Iterator[None]:
    """Packets form no cycles, and the collector would walk those in flight again and again."""
    before = gc.get_threshold()
    gc.set_threshold(200_000, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)


class _Run:
    def __init__(self, network: Network, on_progress: OnProgress) -> None:
        self._network, self._on_progress = network, on_progress
        self._traffic = Traffic(network)
        self._began_s = self._report_at_s = time.monotonic()
        self._recorder = Recorder(network, self._traffic.tally.meters)
        self._mismatch: Mismatch | None = None
        self._started = False
        self._sim_time_us = 0.0
        self._hosts: list[HostResult] = []
        self._links: dict[LinkName, LinkResult] = {}

    def result(self) -> Result:
        network, traffic = self._network, self._traffic
        errors, mismatches = [], 0
        try:
            self._set_up()
            self._run()
        except (Mismatch, Violation) as error:
            errors, mismatches = [str(error)], int(isinstance(error, Mismatch))
            self._mismatch = error if isinstance(error, Mismatch) else None
            network.engine.abandon()
            self._stop()
        traffic.check_memory()
        broken, errors = bool(errors), errors + traffic.tally.errors
        edges_us = bin_edges_us(self._sim_time_us)
        self._links = links = link_results(network.fabric, self._sim_time_us)
        explainer = Explainer(network, traffic.flows, self._hosts, links, broken=broken)
        flows, jobs = traffic.results(edges_us, explainer.why)
        statuses = {flow.status for flow in flows} | {job.status for job in jobs}
        result = Result(
            ok=not errors and statuses <= {SUCCESS},
            sim_time_us=self._sim_time_us,
            wall_s=round(time.monotonic() - self._began_s, 3),
            events_checked=network.engine.events_checked,
            mismatches=mismatches,
            fabric=asdict(network.fabric.counts),
            flows=flows,
            jobs=jobs,
            hosts=self._hosts,
            errors=errors,
            bin_us=edges_us[1],
            t1_packets=self._t1_packets(edges_us),
            links=hottest(links),
        )
        return with_expectations(result, network.scenario.expect)

    def report(self, path: Path, result: Result) -> None:
        traffic = self._traffic
        qps = slowest_qps(
            Sender(f"{f.spec.src} > {f.spec.dst}", f.meter, f.start_us or 0, bool(f.failure))
            for f in traffic.flows
        )
        details = Details(self._recorder, qps, self._links, traffic.tally.durations_us)
        write_report(path, self._network.scenario, result, details, self._mismatch)

    def _t1_packets(self, edges_us: list[float]) -> dict[str, list[int]]:
        fabric, counts = self._network.fabric, {}
        for fault in self._network.scenario.fault:
            kind, numbers = fault.where
            if kind == "t1":
                plane, t1 = numbers
                counts[fault.target] = [
                    fabric.t1_packets(plane, t1, *s) for s in pairwise(edges_us)
                ]
        return counts

    def _set_up(self) -> None:
        network = self._network
        try:
            network.open_hosts(network.scenario.flow_hosts)
            self._traffic.set_up()
        except DriverError as error:
            raise InputError(f"the driver refuses this scenario: {error}") from None
        network.start()
        self._started = True

    def _run(self) -> None:
        network, traffic = self._network, self._traffic
        traffic.start()
        self._recorder.start()
        self._report_progress()
        network.fabric.hooks.append(self._report_progress)
        ended = network.advance(
            lambda: not traffic.tally.running, defaults.limit_us(network.scenario)
        )
        network.fabric.hooks.remove(self._report_progress)
        self._stop()
        if ended:
            network.drain()
        self._hosts = [HostResult(*host) for host in network.counters().items()]
        if ended:
            # Reading the counters took time, in which a timer may have sent something.
            network.drain()
        network.engine.finish(drained=ended)

    def _report_progress(self, _: object = None) -> None:
        if (now_s := time.monotonic()) >= self._report_at_s:
            self._report_at_s = now_s + _PROGRESS_EVERY_S
            self._on_progress(Progress(self._network.now_us, self._traffic.share_done()))

    def _stop(self) -> None:
        self._recorder.stop()
        if not self._traffic.tally.stopped:
            self._sim_time_us = self._network.now_us if self._started else 0.0
            self._traffic.stop(self._sim_time_us)
