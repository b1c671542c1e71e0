"""The report's plots, as Plotly's JSON. Its Python classes take seconds to check the same."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape
from types import MappingProxyType
from typing import Any, NamedTuple

from mrc_sim.kernel import US
from mrc_sim.report.heat_map import heat_maps
from mrc_sim.report.recorder import Details
from mrc_sim.result import FlowResult, Result
from mrc_sim.scenario import Scenario
from mrc_sim.traffic.meter import Meters, QpMeter, Thinned

Trace = dict[str, Any]

_COLOURS = ("#2a6fdb", "#e8871a", "#2e9e6b", "#8a5cd6", "#14a3b8", "#b8860b", "#d6569b", "#66717e")
_RED = "#d1342b"
_MOST_LINES = 8
_MOST_FAULT_MARKS = 40
_TIME = "time, us"


class Figure(NamedTuple):
    title: str
    note: str
    data: list[Trace]
    layout: dict[str, Any]
    menu: str = ""
    """The menu whose choice replaces `data`, if any."""
    choices: Mapping[str, list[Trace]] = MappingProxyType({})


def _line(name: str, x: Sequence[float], y: Sequence[float | None], **more: Any) -> Trace:
    # Plotly reads a few HTML tags in a name.
    values = [None if value is None else round(value, 3) for value in y]
    return {"name": escape(name), "x": list(x), "y": values, "mode": "lines", **more}


def _layout(x: str, y: str, **more: Any) -> dict[str, Any]:
    return {
        "xaxis": {"title": {"text": x}, "gridcolor": "#eef0f3", "rangemode": "tozero"},
        "yaxis": {"title": {"text": y}, "gridcolor": "#eef0f3", "rangemode": "tozero"},
        "margin": {"l": 60, "r": 15, "t": 30, "b": 45},
        "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
        "colorway": _COLOURS,
        "showlegend": True,
        **more,
    }


def _fault_marks(scenario: Scenario, end_us: float, *, labelled: bool) -> list[dict[str, Any]]:
    marks = []
    for fault in scenario.fault:
        for n in range(min(fault.count, _MOST_FAULT_MARKS)):
            start = fault.at_us + n * (fault.period_us or 0)
            if start < end_us:
                text = f"{fault.target} {fault.kind}" if labelled and not n else ""
                span = {"x0": start, "x1": min(start + (fault.for_us or end_us), end_us)}
                look = {"fillcolor": "rgba(209,52,43,0.08)", "line": {"width": 0}, "layer": "below"}
                label = {"text": text, "textposition": "bottom left", "font": {"color": _RED}}
                marks.append(
                    {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "label": label}
                    | span
                    | look
                )
    return marks[:_MOST_FAULT_MARKS]


def _goodput(result: Result) -> list[Trace]:
    groups: list[tuple[str, list[FlowResult]]] = [(f"{f.src} > {f.dst}", [f]) for f in result.flows]
    if len(groups) > _MOST_LINES:
        groups = [(f"all {len(groups)} flows", result.flows)]
    groups += [(job.name, job.flows) for job in result.jobs]
    if any(len(flows) > 1 for _, flows in groups):
        name, slowest = result.worst_first()[0]
        groups.insert(min(len(groups), 2 * _MOST_LINES - 1), (f"slowest, {name}", [slowest]))
    lines = []
    for name, flows in groups[: 2 * _MOST_LINES]:
        rates = [sum(column) for column in zip(*(flow.gbps_by_bin for flow in flows), strict=True)]
        lines.append(_line(name, [(n + 0.5) * result.bin_us for n in range(len(rates))], rates))
    return lines


def _planes(meters: Meters, result: Result) -> list[Trace]:
    bin_us, planes = meters.plane_gbps(result.bin_us)
    count = int(result.sim_time_us // bin_us) + 1
    times = [(n + 0.5) * bin_us for n in range(count)]
    return [
        _line(str(plane), times, rates[:count], stackgroup="planes", line={"width": 0.5})
        for plane, rates in enumerate(planes)
    ]


def _psns(qp: QpMeter) -> list[Trace]:
    def points(name: str, kept: Thinned[tuple[int, int]], **marker: Any) -> Trace:
        name += f" (1 in {kept.stride})" * (kept.stride > 1)
        times = [round(time_ps / US, 3) for time_ps, _ in kept.items]
        return _line(name, times, [psn for _, psn in kept.items], mode="markers", marker=marker)

    return [
        points("first transmission", qp.first_sends, size=3, color=_COLOURS[0]),
        points("resend", qp.resends, size=5, color=_RED, symbol="x"),
    ]


def _sampled(qp: QpMeter, name: str, field: str, scale: float = 1, **more: Any) -> Trace:
    samples = qp.samples.items
    values = [(value := getattr(sample, field)) and value * scale for sample in samples]
    return _line(name, [sample.time_us for sample in samples], values, **more)


def _ev_states(qp: QpMeter) -> list[Trace]:
    states = (
        ("good", "GOOD", "#2e9e6b"),
        ("skip", "SKIP", "#e8871a"),
        ("bad", "ASSUMED_BAD", _RED),
    )
    return [
        _sampled(qp, name, field, stackgroup="evs", line={"color": colour, "width": 0.5})
        for field, name, colour in states
    ]


def _windows(qp: QpMeter) -> list[Trace]:
    dashed = {"color": _RED, "dash": "dash"}
    return [
        _sampled(qp, "congestion window", "cwnd", 1 / 1024),
        _sampled(qp, "MPR limit", "mpr_bytes", 1 / 1024, line=dashed),
    ]


def _completion_times(durations_us: Sequence[float]) -> list[Trace]:
    ordered = sorted(durations_us)
    ranks = sorted({*range(0, len(ordered), len(ordered) // 1000 + 1), *range(len(ordered))[-50:]})
    shares = [100 * (rank + 1) / len(ordered) for rank in ranks]
    times = [round(ordered[rank], 3) for rank in ranks]
    name = f"{len(ordered):,} messages"
    return (
        [_line(name, times, shares, mode="lines+markers", line={"shape": "hv"}, marker={"size": 4})]
        if ranks
        else []
    )


def figures(scenario: Scenario, result: Result, details: Details) -> Iterator[Figure]:
    def over_time(
        title: str, note: str, data: list[Trace], unit: str, labelled: bool = False
    ) -> Figure:
        marks = _fault_marks(scenario, result.sim_time_us, labelled=labelled)
        layout = _layout(_TIME, unit, shapes=marks)
        layout["xaxis"]["range"] = [0, max(result.sim_time_us, 1)]
        return Figure(title, note, data, layout)

    def of_qp(title: str, note: str, draw: Callable[[QpMeter], list[Trace]], unit: str) -> Figure:
        choices = {name: draw(qp) for name, qp in details.qps.items()}
        first = next(iter(choices.values()), [])
        return over_time(title, note, first, unit)._replace(menu="qp", choices=choices)

    samples = details.recorder.samples
    queues = [
        _line(name, [s.time_us for s in samples], [s.queues[n] / 1024 for s in samples])
        for n, name in enumerate(("between switches", "towards a host"))
    ]
    yield over_time(
        "Goodput",
        "New payload reaching the receivers' ports. Faults are shaded.",
        _goodput(result),
        "Gb/s",
        True,
    )
    planes = _planes(details.recorder.meters, result)
    yield over_time("Load per plane", "Payload leaving all NICs, stacked.", planes, "Gb/s")
    yield of_qp("PSN against time", "Counted from the QP's first PSN.", _psns, "PSN")
    yield of_qp("EV states", "Stacked. Idle backups are left out.", _ev_states, "EVs")
    lower = "The lower one limits the QP. The MPR limit is for packets of one MTU."
    windows = of_qp("Windows", lower, _windows, "KiB")
    windows.layout["yaxis"]["type"] = "log"  # one is often a hundred times the other
    yield windows
    recent = "The slowest recent sample."
    yield of_qp("RTT", recent, lambda qp: [_sampled(qp, "RTT", "rtt_us")], "us")
    yield over_time("Queue depth", "The deepest data queue of any switch.", queues, "KiB")
    yield Figure(
        "Completion time",
        "From posting a message to its successful completion.",
        _completion_times(details.durations_us),
        _layout("us", "% of messages within"),
    )
    maps = heat_maps(scenario, details.links)
    hottest = f"plane {result.links[0].plane if result.links else 0}"
    axes = {"automargin": True, "showgrid": False, "type": "category"}
    yield Figure(
        "Load of each link",
        "The share of the run for which it was sending. Point at a cell for its counts.",
        maps[hottest],
        {"xaxis": axes, "yaxis": axes | {"autorange": "reversed"}, "margin": {"t": 30, "r": 15}},
        "plane",
        {hottest: maps.pop(hottest), **maps},
    )
