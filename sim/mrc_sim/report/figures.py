"""The report's plots, as Plotly's JSON. Its Python classes take seconds to check the same."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape
from itertools import pairwise
from typing import Any, NamedTuple

from mrc_sim.report.recorder import Recorder, Thinned
from mrc_sim.result import FlowResult, Result
from mrc_sim.scenario import Scenario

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
    lines = []
    for name, flows in groups[: 2 * _MOST_LINES]:
        rates = [sum(column) for column in zip(*(flow.gbps_by_bin for flow in flows), strict=True)]
        lines.append(_line(name, [(n + 0.5) * result.bin_us for n in range(len(rates))], rates))
    return lines


def _planes(recorder: Recorder, planes: int) -> list[Trace]:
    # Wider steps, or a sample would hold so few frames that their number is all that shows.
    samples = recorder.samples[:: max(len(recorder.samples) // 50, 1)]
    steps = [(a, b) for a, b in pairwise(samples) if b.time_us > a.time_us]
    times = [(a.time_us + b.time_us) / 2 for a, b in steps]
    return [
        _line(
            str(plane),
            times,
            [
                (b.plane_bytes[plane] - a.plane_bytes[plane]) / (b.time_us - a.time_us) / 125
                for a, b in steps
            ],
            stackgroup="planes",
            line={"width": 0.5},
        )
        for plane in range(planes)
    ]


def _points(name: str, points: Thinned[tuple[float, int]], **marker: Any) -> Trace:
    name += f" (1 in {points.stride})" * (points.stride > 1)
    times, psns = [round(time, 3) for time, _ in points.items], [psn for _, psn in points.items]
    return _line(name, times, psns, mode="markers", marker=marker)


def _per_qp(recorder: Recorder, field: str, scale: float = 1) -> list[Trace]:
    lines = []
    for n, name in enumerate(recorder.qp_names):
        samples = [sample for sample in recorder.samples if n < len(sample.qps)]
        values = [getattr(sample.qps[n], field) for sample in samples]
        scaled = [None if value is None else value * scale for value in values]
        lines.append(_line(name, [sample.time_us for sample in samples], scaled))
    return lines


def _ev_states(recorder: Recorder) -> list[Trace]:
    states = (
        ("good", "GOOD", "#2e9e6b"),
        ("skip", "SKIP", "#e8871a"),
        ("bad", "ASSUMED_BAD", _RED),
    )
    return [
        line | {"name": name, "stackgroup": "evs", "line": {"color": colour, "width": 0.5}}
        for field, name, colour in states
        for line in _per_qp(recorder, field)[:1]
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


def figures(
    scenario: Scenario, result: Result, recorder: Recorder, durations_us: Sequence[float]
) -> Iterator[Figure]:
    def over_time(
        title: str, note: str, data: list[Trace], unit: str, labelled: bool = False
    ) -> Figure:
        marks = _fault_marks(scenario, result.sim_time_us, labelled=labelled)
        layout = _layout(_TIME, unit, shapes=marks)
        layout["xaxis"]["range"] = [0, max(result.sim_time_us, 1)]
        return Figure(title, note, data, layout)

    times = [sample.time_us for sample in recorder.samples]
    queues = [
        _line(name, times, [sample.queues[n] / 1024 for sample in recorder.samples])
        for n, name in enumerate(("between switches", "towards a host"))
    ]
    psns = [
        _points("first transmission", recorder.first_sends, size=3, color=_COLOURS[0]),
        _points("resend", recorder.resends, size=5, color=_RED, symbol="x"),
    ]
    planes, watched = (
        _planes(recorder, scenario.nic.config.planes),
        "The first QPs to send, up to eight.",
    )
    yield over_time(
        "Goodput",
        "New payload reaching the receivers' ports. Faults are shaded.",
        _goodput(result),
        "Gb/s",
        True,
    )
    yield over_time("Load per plane", "Data frames leaving all NICs, stacked.", planes, "Gb/s")
    yield over_time(
        "PSN against time", "The first QP to send, counted from its first PSN.", psns, "PSN"
    )
    yield over_time(
        "EV states",
        "One QP's EVs, stacked. Idle backups are left out.",
        _ev_states(recorder),
        "EVs",
    )
    yield over_time("Congestion window", watched, _per_qp(recorder, "cwnd", 1 / 1024), "KiB")
    yield over_time(
        "RTT", "The slowest recent sample of the same QPs.", _per_qp(recorder, "rtt_us"), "us"
    )
    yield over_time("Queue depth", "The deepest data queue of any switch.", queues, "KiB")
    yield Figure(
        "Completion time",
        "From posting a message to its successful completion.",
        _completion_times(durations_us),
        _layout("us", "% of messages within"),
    )
