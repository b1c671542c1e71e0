"""The page round the plots."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from plotly.offline import get_plotlyjs

from mrc_sim.lockstep import Mismatch
from mrc_sim.outputs import atomic
from mrc_sim.report.figures import figures
from mrc_sim.report.recorder import Recorder
from mrc_sim.result import Result
from mrc_sim.scenario import Scenario

_MOST_ROWS = 32
_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #1d232b; margin: 24px auto; max-width: 1400px;
       padding: 0 20px; background: #fff }
h1 { font-size: 22px; margin: 0 } h2 { font-size: 16px; margin: 18px 0 0 }
p { margin: 2px 0; color: #5a6470 } .ok { color: #22794f } .failed { color: #d1342b }
table { border-collapse: collapse; margin: 10px 0; font-variant-numeric: tabular-nums }
th, td { padding: 3px 14px 3px 0; text-align: right; border-bottom: 1px solid #e3e6ea }
th:first-child, td:first-child { text-align: left; overflow-wrap: anywhere }
tr.failed { font-weight: 600; background: #fdf0ef }
pre { background: #f5f6f8; padding: 10px; overflow-x: auto; font-size: 12px }
main { display: grid; gap: 0 24px;
       grid-template-columns: repeat(auto-fit, minmax(min(560px, 100%), 1fr)) }
.plot { height: 290px }
"""
_SCRIPT = """
JSON.parse(document.getElementById("figures").textContent).forEach(([id, data, layout]) =>
  Plotly.newPlot(id, data, layout, {responsive: true, displaylogo: false, showSendToCloud: false}));
"""
_NO_DATA = "Nothing to show: it needs MRC traffic from a golden NIC, or from RTL in lockstep."


def _table(head: Sequence[str], rows: Iterable[tuple[bool, Sequence[object]]]) -> str:
    """Each row comes with whether it is to stand out."""
    lines = ["<tr>" + "".join(f"<th>{name}</th>" for name in head) + "</tr>"]
    for failed, cells in rows:
        text = "".join(f"<td>{escape(str(cell))}</td>" for cell in cells)
        lines.append(f'<tr class="failed">{text}</tr>' if failed else f"<tr>{text}</tr>")
    return f"<table>{''.join(lines)}</table>"


def _flows(result: Result) -> str:
    flows = [(f"{f.src} > {f.dst}", f) for f in result.flows]
    flows += [(f"{job.name}: {f.src} > {f.dst}", f) for job in result.jobs for f in job.flows]
    note = ""
    if len(flows) > _MOST_ROWS:
        note = f"<p>The {_MOST_ROWS} slowest of {len(flows):,} flows; result.json has all.</p>"
        flows = sorted(flows, key=lambda named: named[1].goodput_gbps)[:_MOST_ROWS]
    head = (
        "flow",
        "status",
        "data",
        "messages",
        "finish, us",
        "Gb/s",
        "steady",
        "packets",
        "resent",
    )
    rows = (
        (
            f.status != "SUCCESS" or f.data_ok is False,
            (
                name,
                f.status,
                {True: "ok", False: "wrong", None: "unchecked"}[f.data_ok],
                f"{f.completed:,}",
                *(f"{value:,.1f}" for value in (f.finish_us, f.goodput_gbps, f.steady_gbps)),
                f"{f.packets:,}",
                f"{f.retransmits:,}",
            ),
        )
        for name, f in flows
    )
    return note + _table(head, rows)


def _summary(scenario: Scenario, result: Result) -> str:
    nic, fabric = scenario.nic, scenario.fabric
    verdict = '<span class="ok">OK</span>' if result.ok else '<span class="failed">Failed</span>'
    facts = [
        f"preset {nic.preset}, {nic.transport}, {fabric.routing}, {fabric.hosts:,} hosts",
        f"{result.sim_time_us:,.1f} us simulated",
        *(f"{count:,} {what}" for what, count in result.fabric.items() if count),
    ]
    if result.events_checked:
        facts.append(
            f"{result.events_checked:,} RTL events checked, {result.mismatches} mismatches"
        )
    return f"<h1>MRC simulation: {verdict}</h1><p>{escape('; '.join(facts))}</p>"


def _errors(result: Result, mismatch: Mismatch | None) -> str:
    parts = []
    if mismatch:
        rows = ((model != rtl, (name, model, rtl)) for name, model, rtl in mismatch.sides)
        parts += ["<h2>The first mismatch</h2>", _table(("", "model", "RTL"), rows)]
    return "".join(parts + [f"<pre>{escape(error)}</pre>" for error in result.errors[:_MOST_ROWS]])


def write_report(
    path: Path,
    scenario: Scenario,
    result: Result,
    recorder: Recorder,
    durations_us: Sequence[float],
    mismatch: Mismatch | None,
) -> None:
    sections, plots = [], []
    for n, figure in enumerate(figures(scenario, result, recorder, durations_us)):
        body = f"<p>{_NO_DATA}</p>"
        if any(trace["x"] for trace in figure.data):
            body = f'<p>{figure.note}</p><div class="plot" id="plot{n}"></div>'
            plots.append((f"plot{n}", figure.data, figure.layout))
        sections.append(f"<section><h2>{figure.title}</h2>{body}</section>")
    # So that no name can end the script element.
    data = json.dumps(plots, separators=(",", ":")).replace("<", "\\u003c")
    page = (
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<link rel="icon" href="data:,"><title>MRC simulation</title><style>{_STYLE}</style>'
        f"</head><body>{_summary(scenario, result)}{_errors(result, mismatch)}"
        f"<main>{''.join(sections)}</main><h2>Flows</h2>{_flows(result)}"
        f'<script id="figures" type="application/json">{data}</script>'
        f"<script>{get_plotlyjs()}</script><script>{_SCRIPT}</script></body></html>\n"
    )
    with atomic(path) as file:
        file.write(page.encode())
