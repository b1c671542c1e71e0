"""The targets for crowds, slow and dead planes, and bad neighbours."""

from __future__ import annotations

from collections.abc import Callable

from figures import Figure, Figures
from runs import Run, Runner, expected

Case = Callable[[Run, Runner], Figures]


def ends(run: Run, _: Runner) -> Figures:
    yield Figure("Last flow ends", max(flow["finish_us"] for flow in run.flows), " us")


def seven_planes_die(run: Run, _: Runner) -> Figures:
    rates = run.bins(run.flow["gbps_by_bin"], run.fault_at, run.sending_until)
    slow = [n + 1 for n, rate in enumerate(rates) if rate < 0.9 * run.limit / 8]
    after = max(slow, default=0) * run.result["bin_us"]
    # In whole bins, which is too coarse to compare within 5%.
    yield Figure("At 90% of the last plane for good after, in us", after, most=60)
    yield Figure("Ends", run.flow["finish_us"], " us")


def dead_peer(run: Run, runner: Runner) -> Figures:
    alone = runner("dead_peer", "flow.1.start_us=300").flow
    share = 100 * run.flow["goodput_gbps"] / alone["goodput_gbps"]
    yield Figure("The healthy flow's goodput, of that alone", share, "%", 90)


def mouse(run: Run, runner: Runner) -> Figures:
    # One write's time varies by a microsecond with the queues that it happens to meet.
    others = (runner("mouse", f"flow.0.start_us={us}") for us in (30, 40, 60, 70))
    times = [each.flow["finish_us"] - each.flow["start_us"] for each in (run, *others)]
    yield Figure("The small write takes, on average", sum(times) / len(times), " us", most=15)
    yield Figure("The slowest of five, in us", max(times), most=15)


def probe_storm(run: Run, _: Runner) -> Figures:
    yield Figure("Probes", run.counter("tx_probes"), most=5000)
    yield Figure("Ends in RETRY_EXC_ERR", int(run.flow["status"] == "RETRY_EXC_ERR"), least=1)
    yield Figure("After", run.flow["finish_us"], " us")


CLUSTER: dict[str, Case] = {
    "incast_128": expected,
    "incast_512": expected,
    "incast_128_drop": expected,
    "incast_many_qps": ends,
    "all_to_all_4to1": ends,
    "all_to_all_srv6": ends,
    "permutation_ecmp": expected,
    "permutation_4to1": expected,
    "slow_plane": expected,
    "slow_port": expected,
    "seven_planes_die": seven_planes_die,
    "dead_peer": dead_peer,
    "mouse": mouse,
    "long_link": expected,
    "probe_storm": probe_storm,
}

# Its two seconds would take the RTL most of a day.
_SHORTER_ON_RTL = {"probe_storm": ("nic.retry_exponential=5",)}


def beside_golden(name: str, rtl: Runner, golden: Runner) -> Figures:
    """The figures with RTL, and how far the golden NICs' rates and times are from them."""
    changes = _SHORTER_ON_RTL.get(name, ())
    if changes:
        for figure in CLUSTER[name](golden(name), golden):
            yield figure._replace(what=f"{figure.what}, on golden NICs")
    ours, theirs = (list(CLUSTER[name](run(name, *changes), run)) for run in (rtl, golden))
    for figure, twin in zip(ours, theirs, strict=True):
        yield figure._replace(what=", with ".join((figure.what, *changes)))
        if figure.unit:
            what = f"On golden NICs {twin.measured()}{twin.unit}, which differs by"
            # The two must agree wherever there is a target.
            most = None if figure.least is None and figure.most is None else 5
            yield Figure(what, 100 * abs(twin.value / figure.value - 1), "%", most=most)
        if not twin.met:
            yield twin._replace(what=f"{twin.what}, on golden NICs")
