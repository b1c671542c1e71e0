"""The quick check of area and depth. `benchmarks/fpga.py` has the large presets."""

import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mrc_cli.main import app

# The area is held near what has been reached, so that it is not lost.
MOST_LUTS, MOST_REGISTERS, MOST_LEVELS = 28_000, 25_000, 8
# As released, with its lists cut to one entry. It is never made again.
RELEASED = json.loads((Path(__file__).parent / "data" / "synth_version_1.json").read_text())


@pytest.mark.long
def test_tiny_keeps_its_area_and_depth(tmp_path):
    done = CliRunner().invoke(app, ["synth", "--preset", "tiny", "--out", str(tmp_path / "a b")])
    assert done.exit_code == 0, done.output
    report = json.loads((tmp_path / "a b" / "synth.json").read_text())
    assert 10_000 < report["luts"] <= MOST_LUTS
    assert 4 <= report["logic_levels"] <= MOST_LEVELS, report["paths"][0]
    assert report["luts"] == sum(block["luts"] for block in report["blocks"])
    assert 10_000 < report["ffs"] <= MOST_REGISTERS
    assert report["ram_bits"] > 4 * 8 * 16384  # the lanes' buffers
    assert "fmax_mhz" not in report
    assert "rx_lane x 2" in done.output
    assert report["paths"][0]["end"] in done.output
    assert report["fan_outs"][0]["loads"] > 1000 and report["after_rams"][0]["ram"] in done.output
    ends = [path[end] for path in report["paths"] for end in ("start", "end")]
    ends += [path[end] for path in report["after_rams"] for end in ("ram", "end")]
    assert [name for name in ends if not re.fullmatch(r"[\w.]+", name)] == []
    assert report["version"] == RELEASED["version"] and report.keys() >= RELEASED.keys()
    for name in ("blocks", "paths"):
        assert report[name][0].keys() >= RELEASED[name][0].keys()


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--seeds", "2"], "--seeds needs --family ecp5"),
        (["--family", "ECP5", "--seeds", "99"], "from 0 to 16"),
        (["--preset", "tiny", "--set", "banks=4"], "banks must be at most 2"),
        (["--family", "ecp5", "--ultra-ram"], "has no UltraRAM"),
        (["--preset", "800g", "--family", "ecp5"], "does not fit"),
    ],
)
def test_what_cannot_work_is_refused_at_once(tmp_path, arguments, says):
    done = CliRunner().invoke(app, ["synth", *arguments, "--out", str(tmp_path)])
    assert done.exit_code == 2
    assert says in done.output
    assert not list(tmp_path.iterdir())
