"""The report as a browser shows it. These need Chromium: `make test-browser`."""

import os
import re
import shutil
import subprocess

import pytest

from mrc_sim.runner import simulate
from mrc_sim.scenario import parse_scenario

NAME = "</script><img src=x onerror=document.write(1)><b>&"
SCENARIO = {
    "nic": {"preset": "200g"},
    "fabric": {"hosts": 4, "trimming": True},
    "job": [{"name": NAME, "kind": "incast", "hosts": [0, 1, 2, 3], "bytes": 1 << 20}],
    "fault": [{"target": "t1:0:1", "at_us": 20, "for_us": 30}],
}


# Notes what a plot holds before and after another QP is chosen in another plot's menu.
CHOOSE = """<script>
const held = () => JSON.stringify(document.getElementById("plot2").data[0].x);
const before = held(), menus = document.getElementsByClassName("qp");
menus[2].selectedIndex = 1; menus[2].dispatchEvent(new Event("change"));
document.body.dataset.chosen = [held() != before, menus[0].selectedIndex];
</script>"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The document after its scripts have run with no network, and the browser's log."""
    out = tmp_path_factory.mktemp("report")
    simulate(parse_scenario(SCENARIO), out)
    with (out / "report.html").open("a") as report:
        report.write(CHOOSE)
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    assert browser, "these tests need chromium on the PATH"
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync enable-logging=stderr dump-dom"
    flags += " no-sandbox" * (os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split())]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={out / 'profile'}"]
    done = subprocess.run(
        [*command, (out / "report.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    return re.sub(r"<script.*?</script>", "", done.stdout, flags=re.DOTALL), done.stderr


def test_all_plots_are_drawn_without_an_error(page):
    document, log = page
    plots = document.split('class="plot js-plotly-plot"')[1:]
    assert len(plots) == 9 and "<image" in plots.pop()  # the heat map
    assert all(re.search(r'class="(js-line|point)"', plot) for plot in plots)
    assert "t1:0:1 down" in plots[0] and "ASSUMED_BAD" in plots[3]
    assert "CONSOLE" not in log


def test_choosing_a_qp_changes_all_its_plots(page):
    assert 'data-chosen="true,1"' in page[0]


def test_a_jobs_name_stays_text(page):
    document, _ = page
    shown = "&lt;/script&gt;&lt;img src=x onerror=document.write(1)&gt;&lt;b&gt;&amp;"
    assert f">{shown}</text>" in document and f"<td>{shown}: " in document
    assert not re.search(r"<img\b[^>]*onerror", re.sub(r'"[^"]*"', "", document))
