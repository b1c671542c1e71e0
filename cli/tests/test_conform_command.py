"""`mrc conform`, as a user runs it: in a folder of their own."""

import json
from contextlib import chdir
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from mrc_cli.main import app
from mrc_cocotb.conform.cases import CASES
from mrc_sim.captures import check_capture

EXAMPLE = Path(__file__).parents[2] / "examples/conform"
OWN = ["conform/responder.v", "--top", "responder", "--adapter", "conform/adapter.py"]
ICARUS = [*OWN, "--sim", "icarus"]
# They run in this order. The first sends a probe, and the second does not.
TWO = ["--only", "probe_is_answered_with_its_id", "--only", "sack_copies_rtx"]


def mrc(folder, *arguments, status=0):
    with chdir(folder):
        done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == status, done.output
    assert "Traceback" not in done.output
    return done


def copy_example(folder, file="", old="", new=""):
    (folder / "conform").mkdir()
    for path in EXAMPLE.glob("*.*"):
        text = path.read_text()
        if path.name == file:
            assert old in text
            text = text.replace(old, new)
        (folder / "conform" / path.name).write_text(text)


def test_our_rtl_passes_the_whole_suite_in_lockstep(tmp_path):
    report = json.loads(mrc(tmp_path, "conform", "--json").stdout)
    assert report == json.loads((tmp_path / "out/conform/conform.json").read_text())
    assert report["version"] == 1 and len(report["tests"]) == len(CASES) >= 60
    others = {t["name"]: t["reason"] for t in report["tests"] if t["verdict"] != "pass"}
    assert others == {"dynamic_mpr_shrinks_the_window": "needs mpr >= 256"}


def test_the_example_passes_outside_the_checkout(tmp_path):
    mrc(tmp_path, "examples", "conform")
    table = mrc(tmp_path, "conform", *ICARUS).stdout
    assert "OK: responder: 69 pass, 0 fail, 104 skipped, 0 inconclusive" in table
    assert "\n6.4         1     .        .             .\n" in table
    assert "64 skipped: needs requestor" in table
    suite = ElementTree.parse(tmp_path / "out/conform/junit.xml").find("testsuite")
    assert (len(suite), len(suite.findall("*/skipped")), suite.get("failures")) == (173, 104, "0")


@pytest.mark.parametrize("sim", ["icarus", pytest.param("verilator", marks=pytest.mark.long)])
def test_a_fault_is_reported_with_its_capture(tmp_path, sim):
    copy_example(tmp_path, "responder.v", "{8'h1F, msn}", "{8'h05, msn}")
    out = tmp_path / "my results"
    arguments = [*OWN, "--sim", sim, *TWO, "--only", "6.4", "--out", out]
    table = mrc(tmp_path, "conform", *arguments, status=1).stdout
    assert "fail: ack_offers_no_credits (clause 6.4)\n  the ACK's syndrome is 5, not 0x1f" in table
    failed, *others = json.loads((out / "conform.json").read_text())["tests"]
    assert [test["verdict"] for test in others] == ["pass", "pass"]
    assert list((out / "failures").iterdir()) == [out / failed["capture"]]
    with check_capture(out / failed["capture"]) as capture:
        assert capture.mrc_frames == 3
    (failure,) = ElementTree.parse(out / "junit.xml").iter("failure")
    assert failure.get("message") == failed["reason"]

    mrc(tmp_path, "conform", *ICARUS, "--only", "requestor", "--out", out, status=1)
    assert not list((out / "failures").iterdir())


def test_a_run_that_judges_nothing_is_no_success(tmp_path):
    copy_example(tmp_path)
    done = mrc(tmp_path, "conform", *ICARUS, "--only", "requestor", "--json", status=1)
    assert "nothing was judged" in done.stderr.splitlines()[-1]
    report = json.loads(done.stdout)
    assert report["counts"]["skipped"] == len(report["tests"])
    mrc(tmp_path, "conform", *ICARUS, "--only", "requestor", "--only", "6.4")


PROBED = "sack(1, get(78, 2));"


@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        ("responder.v", PROBED, "$finish;", "the simulator stopped"),
        ("responder.v", PROBED, "while (running) n = n + 1;", "the simulator hung for 3 s"),
        ("responder.v", PROBED, "sack(1, 16'hx);", "tx_tdata has unknown bits"),
        ("responder.v", PROBED, "reply(8'h64, 0, 0, 4);", "0x64 is no opcode of MRC"),
        (
            "adapter.py",
            "        return 0x11",
            "        while not hasattr(self, 'hung'):\n"
            "            self.hung = True\n"
            "            await RisingEdge(dut.rst)\n"
            "        return 0x11",
            "the adapter's `connect` did not return in 200 us",
        ),
    ],
    ids=["finish", "loop", "unknown", "garbage", "adapter"],
)
def test_a_wreck_fails_one_test_and_spares_the_next(tmp_path, file, old, new, reason):
    copy_example(tmp_path, file, old, new)
    done = mrc(
        tmp_path,
        "conform",
        *ICARUS,
        *TWO,
        "--hang-after",
        "3" if "hung for" in reason else "60",
        "--json",
        status=1,
    )
    first, second = json.loads(done.stdout)["tests"]
    assert reason in first["reason"] and (first["verdict"], second["verdict"]) == ("fail", "pass")
    assert (tmp_path / "out/conform" / first["capture"]).exists()


def test_a_users_text_stays_text(tmp_path):
    raises = "print('hello'); raise ValueError('<a> & [red] \\x1b[2J \\x00')"
    copy_example(tmp_path, "adapter.py", "return 0x11", raises)
    wanted = "ValueError: <a> & [red] \\x1b[2J \\x00 (line 26)"
    assert wanted in mrc(tmp_path, "conform", *ICARUS, "--only", "6.4", status=1).stdout
    (failure,) = ElementTree.parse(tmp_path / "out/conform/junit.xml").iter("failure")
    assert failure.get("message").endswith(wanted)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("adapter.py", "cocotb.triggers", "nowhere", "does not import: ModuleNotFoundError"),
        ("adapter.py", "(Adapter)", "", "must define one subclass"),
        ("adapter.py", "def read", "def peek", "lacks the method `read`"),
        ("adapter.py", '("responder",)', '("responder", "trim")', "`features` = "),
        ("adapter.py", "= 0.2", '= "soon"', "`patience_us` = 'soon'"),
        ("adapter.py", '"tx")', '"out")', "has no signal out_tdata"),
        ("responder.v", "endmodule", "", "responder does not compile"),
    ],
)
def test_a_faulty_file_gets_one_message(tmp_path, file, old, new, message):
    copy_example(tmp_path, file, old, new)
    done = mrc(tmp_path, "conform", *ICARUS, status=2)
    assert message in done.stderr.splitlines()[-1] and not done.stdout
    assert not (tmp_path / "out/conform/conform.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (OWN[:1], "also needs --top and --adapter"),
        (["gone.v", *OWN[1:]], "cannot read the source gone.v"),
        ([*OWN[:-1], "gone.py"], "cannot read the adapter gone.py"),
        ([*ICARUS, "--top", "other"], "other does not compile"),
        (["--only", "nothing"], "no test matches 'nothing'"),
        (["--out", OWN[0]], "it is not a folder"),
    ],
)
def test_bad_arguments_get_one_message(tmp_path, arguments, message):
    copy_example(tmp_path)
    assert message in mrc(tmp_path, "conform", *arguments, status=2).stderr.splitlines()[-1]


def test_the_list_names_tests_and_runs_none(tmp_path):
    listed = mrc(tmp_path, "conform", "--list", "--only", "6.4").stdout
    assert listed == "6.4      responder  ack_offers_no_credits\n" and not list(tmp_path.iterdir())
