"""Every command that the manual shows is run: here, or by the test that ELSEWHERE names for it.

The exceptions are in NOT_RUN, with their reasons, and are still parsed. A command is a line of an
`sh` block, or a quoted call of one of PROGRAMS. A quoted `mrc ...` is only a name.
"""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from operator import methodcaller
from pathlib import Path

import pytest
import typer
from served import served

from mrc_cli.main import app
from mrc_driver.trace import RequestorEvent, ResponderEvent
from mrc_driver.verdict import Verdict

ROOT = Path(__file__).parents[2]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for path in sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
}
PROGRAMS = r"(?:\.env/bin/)?(?:make|python|pip|pytest|pre-commit)"
# Refused unless they are listed, so that no page adds minutes to the tests unnoticed.
SLOW = r"mrc (synth|build)|make (?!demo)|pip |pytest |python (benchmarks/|-m verification \w)"

# These have a test of their own below, which runs their commands in order.
RUN = [
    "README.md",
    "docs/design/one-write.md",
    "docs/program/c.md",
    "docs/program/serving.md",
    "docs/program/verbs.md",
    "docs/reference/commands.md",
    "docs/reference/scenarios.md",
    "docs/results/htsim.md",
    "docs/start/mrc.md",
    "docs/start/tutorial.md",
    "docs/test/captures.md",
    "docs/test/lockstep.md",
    "docs/test/why.md",
]
ELSEWHERE = {
    "test_the_default_cosimulation_leaves_traces_that_diff_accepts": [
        "mrc cosim",
        "mrc diff out/cosim/host0.trace.jsonl",
    ],
    "test_the_wheel_needs_no_outside_tool_for_verilog_run_diff_and_the_examples": [
        "mrc verilog --preset tiny --set planes=1 --out build",  # into another folder
    ],
    "test_two_configurations_share_a_design_by_a_prefix": [
        "mrc verilog --preset tiny --prefix west_ --out west",  # with one plane
    ],
    "test_a_git_url_installs_the_same": ["pip install ."],  # pip builds a clone of the same files
    "test_a_users_congestion_control_runs_in_lockstep": [
        "python examples/custom_cc/run.py",  # on Icarus, which saves compiling another NIC
    ],
    "test_a_users_own_test_runs_on_the_model_and_in_lockstep": [
        "mrc examples test_my_nic",
        "pytest test_my_nic.py",
    ],
    "test_link_partners_repair_what_a_users_design_and_a_hook_lose": [
        "mrc examples link_partner",
        "python link_partner/run.py",
    ],
    "test_our_rtl_passes_the_whole_suite_in_lockstep": ["mrc conform"],
    "test_the_example_passes_outside_the_checkout": [
        "mrc examples conform",
        "mrc conform conform/responder.v --top responder --adapter conform/adapter.py --sim icarus",
    ],
    "test_in_namespaces": [
        "mrc serve --attach 0=p0 --attach 1=p1 --address fd00::a"
        " --gateway 0=fe80::1 --gateway 1=fe80::1",
        "mrc conform --attach 0=veth0 --adapter conform/served_peer.py",
    ],
    "test_vfio_in_a_guest": ["make test-vfio"],
    "test_a_block_runs_in_amaranths_simulator": [
        "mrc examples amaranth_block",
        "python amaranth_block.py",
    ],
    "test_every_opcode_in_every_encapsulation": [
        # It reads the field, and does not filter by it. Only `make test-tshark` has tshark.
        "tshark -X lua_script:mrc.lua -r wire.pcapng -Y 'mrc.bth.rtx == 1'",
    ],
}
NOT_RUN = {
    "these tests themselves, and the other steps of .ci/run": [
        "make env",
        "make lint",
        "make test",
        "make test-browser",
        "make test-long",
        "make test-namespaces",
        "make test-tshark",
        ".env/bin/pytest driver/tests/test_verbs.py",
        "pytest rtl/tests/test_datapath_*.py",
    ],
    "would change the environment or the checkout that the tests run in": [
        "pip install pytest",
        "pip install '.[dask]'",
        "pre-commit install",
    ],
    "synthesis or routing": [
        "mrc synth --preset 100g",
        "mrc synth --preset tiny --family ecp5 --seeds 3",
        "mrc build --board ecpix5",
    ],
    "the export of a large preset, which is long, and its lint; the tests do both on tiny": [
        "mrc verilog --preset 100g --set qps=256 --out mrc_nic",
        "fusesoc --cores-root mrc_nic run --target lint mrc:nic:mrc_nic",
        "mrc build --board u55c",
    ],
    "needs a board or Vivado": [
        "mrc serve --vfio 0000:3b:00.0 --address fd00::a",
        "openFPGALoader -b ecpix5 out/build/mrc_ecpix5.bit",
        "vivado -mode batch -source out/build/mrc_u55c.tcl",
    ],
    "benchmarks and experiments": [
        "make targets",
        "make fpga-targets",
        "make fpga-targets ARGS=ecp5",
        "make experiments",
        "make check-speed",
        "python benchmarks/targets.py line_rate t1_down",
        "python benchmarks/targets.py --sim icarus hostile",
        "python benchmarks/experiments.py victim gray",
        "python benchmarks/speed.py",
        "mrc run examples/experiments/gray.toml",
    ],
    "regressions, coverage, mutation and proofs": [
        "make regress",
        'make regress ARGS="--seeds 50 --build tiny"',
        'make regress ARGS="--only crowd --first 480 --seeds 1"',
        "make bad-frames",
        'make bad-frames ARGS="--build tiny"',
        "make coverage",
        "make mutate",
        "make mutate ARGS=--banked",
        "make prove",
        "make prove-export",
        "python -m verification replay FILE",
    ],
}
LISTED = {command for group in (*ELSEWHERE.values(), *NOT_RUN.values()) for command in group}

MY_TOML = '[nic]\npreset = "tiny"\nrtl_hosts = [1]\n[[flow]]\nsrc = 0\ndst = 1\nbytes = 300\n'
RELEASED = ROOT / "sim/tests/data/released"


def blocks(page):
    """Each command with its exit status. One that is meant to fail says `exits with 1`."""
    found = re.findall(r"^ *```(?:sh|bash|shell|console)\n(.*?)^ *```", PAGES[page], re.S | re.M)
    lines = "".join(found).replace("\\\n", " ").splitlines()
    pairs = [(re.sub(r"(^|\s)#.*", "", line).strip(), "exits with 1" in line) for line in lines]
    return [(command, int(fails)) for command, fails in pairs if command]


def quoted(programs):
    return sorted(set(re.findall(rf"`({programs} [^`\n]+)`", "".join(PAGES.values()))))


IN_BLOCKS = {command for page in PAGES for command, _ in blocks(page)}
SHOWN = IN_BLOCKS | set(quoted(PROGRAMS))


def run(command, folder, status=0, **environment):
    assert not re.search(SLOW, command), f"list `{command}` in ELSEWHERE or NOT_RUN"
    path = [str(folder / "bin"), os.path.dirname(sys.executable), os.environ["PATH"]]
    done = subprocess.run(
        ["sh", "-c", command],
        cwd=folder,
        env=os.environ | {"PATH": os.pathsep.join(path), "MAKEFLAGS": ""} | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == status, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.fixture
def run_page(tmp_path):
    """Gives what each command printed. The folder holds the reader's `my.toml`."""
    (tmp_path / "my.toml").write_text(MY_TOML)

    def run_page(page, edit=str, **environment):
        assert page in RUN
        todo = [(command, status) for command, status in blocks(page) if command not in LISTED]
        printed = []
        with ExitStack() as second_terminal:
            for command, status in todo:
                if command.startswith("mrc serve"):
                    server = second_terminal.enter_context(served(*command.split()[2:]))
                    environment["MRC_SERVER"] = str(server.socket)
                else:
                    printed.append(run(edit(command), tmp_path, status, **environment))
        return printed

    return run_page


def test_no_command_is_left_out_and_none_is_listed_in_vain():
    others = {command for page in PAGES.keys() - RUN for command, _ in blocks(page)}
    assert not others - LISTED, "run their page, or list them in ELSEWHERE or NOT_RUN"
    assert not LISTED - SHOWN, "no page shows these any more"
    assert [page for page in RUN if f'run_page("{page}"' not in Path(__file__).read_text()] == []
    source = "".join(path.read_text() for path in ROOT.glob("*/*tests/test_*.py"))
    assert [test for test in ELSEWHERE if f"def {test}(" not in source] == []


@pytest.mark.parametrize("command", sorted(LISTED))
def test_a_listed_command_is_well_formed(command):
    program, *words = shlex.split(command)
    if program == "mrc":
        typer.main.get_command(app).commands[words[0]].make_context(words[0], words[1:])
    elif program == "make":
        subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)
    elif words[0] == "-m":
        assert (ROOT / words[1]).is_dir() or find_spec(words[1])
    elif program.endswith(("python", "pytest")):
        assert [*ROOT.glob(words[0]), *(ROOT / "examples").glob(words[0])]
    else:
        assert program in ("pip", "pre-commit", "tshark", "fusesoc", "openFPGALoader", "vivado")


def test_the_subcommands_and_options_that_the_text_names_exist():
    group = typer.main.get_command(app)
    for name in quoted("mrc"):
        words = name.split()[1:]
        command = group if words[0].startswith("-") else group.commands[words[0]]
        known = {"--help"}.union(*(p.opts + p.secondary_opts for p in command.params))
        assert {word for word in words if word.startswith("--")} <= known, name


def test_the_commands_in_the_text(tmp_path):
    (tmp_path / "verification").symlink_to(ROOT / "verification")
    (tmp_path / "docs/reference").mkdir(parents=True)
    shutil.copy(ROOT / "docs/reference/scenarios.md", tmp_path / "docs/reference")
    for command in sorted(SHOWN - IN_BLOCKS - LISTED):
        run(command, tmp_path)
    for name in (
        "docs/reference/qp-fields.md",
        "docs/reference/registers.md",
        "docs/reference/scenarios.md",
        "docs/reference/steps.md",
        "docs/scenario.schema.json",
    ):
        assert (tmp_path / name).read_text() == (ROOT / name).read_text()


def test_the_readme(run_page, tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    # Oldest first, so that make takes the environment as built, and uses ours from the PATH.
    (tmp_path / ".env").mkdir()
    for name in ("environment.yml", "pyproject.toml", ".env/.tools", ".env/.ready"):
        (tmp_path / name).touch()
    printed = "".join(run_page("README.md"))
    assert " 0 mismatches" in printed and "equal: True" in printed
    assert "Hello over MRC" in printed
    assert (tmp_path / "out/plane/report.html").exists()
    assert "module mrc_nic(" in (tmp_path / "out/verilog/mrc_nic.v").read_text()


def test_the_page_of_captures(run_page, tmp_path):
    """A stand-in for tcpdump plays the same capture, as there is no such traffic to listen to."""
    run("mrc run my.toml --pcap --out .", tmp_path)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/tcpdump").write_text("#!/bin/sh\ncat wire.pcapng\n")
    (tmp_path / "bin/tcpdump").chmod(0o755)
    summary, as_json, _ = run_page("docs/test/captures.md")
    assert "1 packets, 300 bytes" in summary and '"payload_bytes": 300' in as_json
    assert "Proto(" in (tmp_path / "mrc.lua").read_text()


def test_the_page_of_commands(run_page, tmp_path):
    _, _, _, icarus, _, rtl, sweep = run_page("docs/reference/commands.md")
    assert " 0 mismatches" in icarus and " 0 mismatches" in rtl and "12 SUCCESS" in sweep
    assert (tmp_path / "mine/hostile.toml").exists()
    assert [path.name for path in (tmp_path / "out/mine").glob("host*")] == ["host1.trace.jsonl"]
    assert (tmp_path / "out/mine/waves.fst").stat().st_size > 10_000


def test_the_page_of_lockstep(run_page, tmp_path):
    for name in ("before", "after"):
        (tmp_path / name).symlink_to(RELEASED)
    assert "events compared, 0 mismatches" in run_page("docs/test/lockstep.md")[0]
    for name in ("mrc_nic.v", "mrc_trace_monitor.v"):
        assert "trace_valid" in (tmp_path / name).read_text()


def test_mrc_in_five_minutes(run_page, tmp_path):
    assert "SUCCESS" in run_page("docs/start/mrc.md")[0]
    assert (tmp_path / "out/t1/report.html").exists()


def test_one_write_takes_the_cycles_that_its_page_gives(run_page, tmp_path):
    summary, tail = run_page("docs/design/one-write.md")
    assert " 0 mismatches" in summary
    doorbell = json.loads(tail.splitlines()[0])["cycle"]
    names = {"requestor": RequestorEvent, "responder": ResponderEvent, "lane0": Verdict}
    happened = []
    for host in (0, 1):
        lines = (tmp_path / f"out/one/host{host}.trace.jsonl").read_text().splitlines()
        for record in map(json.loads, lines[1:]):
            kind, cycle = record["kind"], record["cycle"] - doorbell
            if cycle >= 0 and kind not in ("reg_read", "end"):
                number = record.get("event", record.get("verdict"))
                event = f" {names[kind](number).name}" if kind in names else ""
                happened.append((cycle, host, f"`{kind}`{event}"))
    rows = re.findall(r"^\| (\d+) \| (\d) \| (.+?) \|", PAGES["docs/design/one-write.md"], re.M)
    assert [(int(cycle), int(host), what) for cycle, host, what in rows] == sorted(happened)


def test_the_page_of_scenarios(run_page, tmp_path):
    run_page("docs/reference/scenarios.md")
    schema = "scenario.schema.json"
    assert (tmp_path / schema).read_text() == (ROOT / "docs" / schema).read_text()


def test_the_page_of_c(run_page):
    with served() as server, socket.socket() as held:
        # Bound and not listening, so the port is ours and the benchmark can still take it.
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        ours = methodcaller("replace", "18515", str(held.getsockname()[1]))
        *_, example, benchmark = run_page("docs/program/c.md", ours, MRC_SERVER=str(server.socket))
    assert "Hello over MRC" in example
    assert len(re.findall(r"^ 65536 +20 ", benchmark, re.M)) == 2


def test_the_page_of_serving(run_page):
    assert "arrived with exact data" in run_page("docs/program/serving.md")[-1]


def test_the_page_of_htsim(run_page):
    _, rtl, golden = run_page("docs/results/htsim.md")
    assert " 0 mismatches" in rtl and rtl.count("SUCCESS") == golden.count("SUCCESS") == 6


def test_the_page_of_causes_shows_what_is_printed(run_page):
    shown = re.search(r"```text\n(.*?)\n```", PAGES["docs/test/why.md"], re.S)[1]
    assert shown.replace("\n", " ") in run_page("docs/test/why.md")[0]


def test_the_page_of_verbs(run_page, tmp_path):
    assert "equal: True" in run_page("docs/program/verbs.md")[-1]
    assert (tmp_path / "out/devices/host1.trace.jsonl").exists()


def test_the_tutorial_finds_its_bug(run_page, tmp_path):
    rtl = shutil.copytree(ROOT / "rtl/mrc_rtl", tmp_path / "rtl/mrc_rtl").parent
    path = os.pathsep.join(filter(None, [str(rtl), os.environ.get("PYTHONPATH")]))
    good, _, bug, diff, _, mended = run_page("docs/start/tutorial.md", PYTHONPATH=path)
    assert " 0 mismatches" in good and " 1 mismatch" in bug and " 0 mismatches" in mended
    assert "responder state max_rcv" in diff
    model, found = (int(re.search(rf"{who}: +(\d+)", diff)[1]) for who in ("model", "RTL"))
    assert found < model
    assert (tmp_path / "out/bug/waves.fst").stat().st_size > 10_000
