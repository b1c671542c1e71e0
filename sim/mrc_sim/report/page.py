"""The page round the plots."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from plotly.offline import get_plotlyjs

from mrc_sim.lockstep import Mismatch
from mrc_sim.outputs import atomic
from mrc_sim.report.figures import Figure, figures
from mrc_sim.report.recorder import Details
from mrc_sim.result import FlowResult, Result
from mrc_sim.scenario import Scenario

_MOST_ROWS, _MOST_LINKS = 32, 12
_MENUS = {"qp": "QP, slowest first:", "plane": "Show:"}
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
.plot { height: 290px } select { font: inherit; max-width: 100% }
p.finding { color: #1d232b; font-size: 15px; margin: 8px 0 0; padding: 6px 10px;
            background: #f3f6fa; border-left: 3px solid #2a6fdb; overflow-wrap: anywhere }
.links { overflow-x: auto } .links :is(td, th) { white-space: nowrap; padding-right: 9px }
#plot8 { height: 380px }
.flows td { white-space: nowrap; vertical-align: top }
.flows :is(td, th):nth-last-child(-n+2) { text-align: left; white-space: normal }
"""
_SCRIPT = """
const read = id => JSON.parse(document.getElementById(id).textContent), choices = read("choices");
read("figures").forEach(([id, data, layout]) =>
  Plotly.newPlot(id, data, layout, {responsive: true, displaylogo: false, showSendToCloud: false}));
for (const menu of document.querySelectorAll("select")) menu.onchange = () => {
  const chosen = menu.selectedIndex;
  for (const twin of document.getElementsByClassName(menu.className)) twin.selectedIndex = chosen;
  for (const [id, name, data] of choices)
    if (name == menu.className) Plotly.react(id, data[chosen], document.getElementById(id).layout);
};
"""
_NO_DATA = "Nothing to show: it needs MRC traffic from a golden NIC, or from RTL in lockstep."


def _table(head: Sequence[str], rows: Iterable[tuple[bool, Sequence[object]]]) -> str:
    """Each row comes with whether it is to stand out."""
    lines = ["<tr>" + "".join(f"<th>{name}</th>" for name in head) + "</tr>"]
    for failed, cells in rows:
        text = "".join(f"<td>{escape(str(cell))}</td>" for cell in cells)
        lines.append(f'<tr class="failed">{text}</tr>' if failed else f"<tr>{text}</tr>")
    return f"<table>{''.join(lines)}</table>"


def _shares(flow: FlowResult) -> str:
    shares = sorted((flow.limited_by or {}).items(), key=lambda item: -item[1])
    return ", ".join(f"{cause} {share:.0%}" for cause, share in shares if share >= 0.005)


def _flows(result: Result) -> str:
    flows, note = result.worst_first(), ""
    if len(flows) > _MOST_ROWS:
        note = f"<p>The {_MOST_ROWS} slowest of {len(flows):,} flows; result.json has all.</p>"
    head = ("flow", "status", "data", "messages", "finish, us", "Gb/s", "steady", "packets")
    rows = (
        (
            not f.ok,
            (
                name,
                f.status,
                {True: "ok", False: "wrong", None: "unchecked"}[f.data_ok],
                f"{f.completed:,}",
                *(f"{value:,.1f}" for value in (f.finish_us, f.goodput_gbps, f.steady_gbps)),
                f"{f.packets:,}",
                f"{f.retransmits:,}",
                _shares(f),
                f.why,
            ),
        )
        for name, f in flows[:_MOST_ROWS]
    )
    table = _table((*head, "resent", "limited by", "why"), rows)
    return f'<h2>Flows, worst first</h2>{note}<div class="flows">{table}</div>'


def _links(result: Result) -> str:
    head = ("link", "target", "Gb/s", "load", "queue, KiB", "marks", "trims", "drops")
    rows = (
        (
            bool(link.drops),
            (
                *(link.name, link.target, f"{link.gbps:g}", f"{link.load:.0%}"),
                f"{link.peak_queue_bytes / 1024:,.0f}",
                *(f"{count:,}" for count in (link.marks, link.trims, link.drops)),
            ),
        )
        for link in result.links[:_MOST_LINKS]
    )
    note = "<p>Those that lost packets, and then the busiest, with their deepest queues.</p>"
    return f'<section class="links"><h2>Hottest links</h2>{note}{_table(head, rows)}</section>'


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
    findings = "".join(f'<p class="finding">{escape(text)}</p>' for text in result.findings())
    return f"<h1>MRC simulation: {verdict}</h1><p>{escape('; '.join(facts))}</p>{findings}"


def _errors(result: Result, mismatch: Mismatch | None) -> str:
    parts = []
    if mismatch:
        rows = ((model != rtl, (name, model, rtl)) for name, model, rtl in mismatch.sides)
        parts += ["<h2>The first mismatch</h2>", _table(("", "model", "RTL"), rows)]
    return "".join(parts + [f"<pre>{escape(error)}</pre>" for error in result.errors[:_MOST_ROWS]])


def _data(name: str, value: object) -> str:
    # So that no name can end the script element.
    text = json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
    return f'<script id="{name}" type="application/json">{text}</script>'


def _menu(figure: Figure) -> str:
    options = "".join(f"<option>{escape(name)}</option>" for name in figure.choices)
    label = _MENUS[figure.menu]
    return f'<label>{label} <select class="{figure.menu}">{options}</select></label>'


def write_report(
    path: Path, scenario: Scenario, result: Result, details: Details, mismatch: Mismatch | None
) -> None:
    sections, plots, choices = [], [], []
    for n, figure in enumerate(figures(scenario, result, details)):
        body = f"<p>{_NO_DATA}</p>"
        if any(trace["x"] for data in (figure.data, *figure.choices.values()) for trace in data):
            menu = _menu(figure) if figure.menu else ""
            body = f'<p>{figure.note}</p>{menu}<div class="plot" id="plot{n}"></div>'
            plots.append((f"plot{n}", figure.data, figure.layout))
            choices.append((f"plot{n}", figure.menu, list(figure.choices.values())))
        sections.append(f"<section><h2>{figure.title}</h2>{body}</section>")
    page = (
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<link rel="icon" href="data:,"><title>MRC simulation</title><style>{_STYLE}</style>'
        f"</head><body>{_summary(scenario, result)}{_errors(result, mismatch)}"
        f"<main>{''.join(sections)}{_links(result)}</main>{_flows(result)}"
        f"{_data('figures', plots)}{_data('choices', choices)}"
        f"<script>{get_plotlyjs()}</script><script>{_SCRIPT}</script></body></html>\n"
    )
    with atomic(path) as file:
        file.write(page.encode())
