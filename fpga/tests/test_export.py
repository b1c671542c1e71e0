"""What users may rely on in the exported Verilog. A missing tool fails its test."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from pyslang.driver import Driver
from systemrdl import RDLCompiler
from typer.testing import CliRunner

from mrc_cli.main import app
from mrc_driver.config import preset
from mrc_driver.header import c_header
from mrc_driver.registers import REGISTERS
from mrc_fpga import export
from mrc_fpga.cache import cache_dir
from mrc_fpga.modules import read_modules
from mrc_fpga.tools import find, require

TINY = preset("tiny")
REPOSITORY = Path(__file__).parents[2]


def run(*command, cwd: Path | None = None, **environment: str) -> str:
    result = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout


def modules(text: str) -> dict[str, str]:
    return dict(re.findall(r"^module (.*?)\((.*?)^endmodule", text, re.MULTILINE | re.DOTALL))


def ports(text: str, direction: str) -> list[str]:
    top = modules(text)[export.TOP]
    return re.findall(rf"^  {direction} (?:\[\d+:0\] )?(\w+);", top, re.MULTILINE)


FILES = ("mrc_nic.v", "mrc_nic_regs.h", "mrc_nic.core", "mrc_nic.md", "mrc_nic.sdc", "mrc_nic.rdl")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory) -> Path:
    folder = tmp_path_factory.mktemp("export") / "made" / "on demand"
    assert export.export(TINY, folder) == [folder / name for name in FILES[:4]]
    return folder / "mrc_nic.v"


def test_the_folder_holds_the_six_files_and_nothing_else(tiny):
    assert sorted(path.name for path in tiny.parent.iterdir()) == sorted(FILES)
    assert tiny.with_name("mrc_nic_regs.h").read_text() == c_header(TINY)


def test_the_page_lists_every_port_and_register(tiny):
    page = tiny.with_name("mrc_nic.md").read_text()
    declared = re.findall(
        r"^  (in|out)put (?:\[(\d+):0\] )?(\w+);", modules(tiny.read_text())[export.TOP], re.M
    )
    listed = re.findall(r"^\| `(\w+)` \| (in|out) \| (\d+) \|", page, re.M)
    assert sorted(listed) == sorted((n, way, str(int(top or 0) + 1)) for way, top, n in declared)
    assert [name for name in REGISTERS if f"| `{name}` |" not in page] == []
    assert "| `data_width` | 64 |" in page


def test_fusesoc_lints_the_core(tiny, tmp_path):
    require("verilator")
    (tmp_path / "fusesoc.conf").write_text(f"[main]\ncache_root = {tmp_path / 'cache'}\n")
    command = [sys.executable, "-m", "fusesoc.main", "--cores-root", tiny.parent]
    command += ["run", "--target", "lint", "mrc:nic:mrc_nic"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    assert "--lint-only" in next(tmp_path.rglob("*.vc")).read_text()


def test_a_failed_export_leaves_the_earlier_files(tmp_path, monkeypatch):
    (tmp_path / "mrc_nic.v").write_text("earlier")
    monkeypatch.setattr(export, "verilog", lambda config, prefix: "later")
    monkeypatch.setattr("mrc_driver.header.c_header", lambda config: "cannot be encoded: \ud800")
    with pytest.raises(UnicodeError):
        export.export(TINY, tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"mrc_nic.v": "earlier"}


def test_the_text_is_plain_and_names_no_machine(tiny):
    text = tiny.read_text()
    assert "`timescale 1ns / 1ps" in text
    assert not re.search(r"yosys|\(\* (?!fsm_encoding|ram_style)", text, re.IGNORECASE)
    assert str(REPOSITORY) not in text and sys.prefix not in text
    assert all(re.fullmatch(r"mrc_nic(_\w+)?", name) for name in modules(text))
    assert not re.search(r"^ +\S+ ?\[\d+\] = \d+'[hd]0+;\n +\S+ ?\[99\] = \d+'[hd]0+;", text, re.M)
    assert {"clk", "rst", "s_axil_awaddr", "s_axis_rx1_tdata"} <= set(ports(text, "input"))


def test_other_processes_cache_the_same_text_and_a_hit_needs_no_amaranth(tiny, tmp_path):
    script = (
        "import sys; from mrc_driver.config import preset; from mrc_fpga import export;"
        "print(export.cached_verilog(preset('tiny')), 'amaranth' in sys.modules)"
    )
    command = [sys.executable, "-c", script]
    environment = {"XDG_CACHE_HOME": str(tmp_path), "PATH": ""}
    racers = [
        subprocess.Popen(
            command,
            env=os.environ | environment | {"PYTHONHASHSEED": seed},
            stdout=subprocess.PIPE,
            text=True,
        )
        for seed in ("1", "2")
    ]
    answers = [racer.communicate()[0] for racer in racers]
    lock, path = sorted(path for path in (tmp_path / "mrc-nic").rglob("*") if path.is_file())
    assert lock == path.with_name("lock")
    assert all(answer.startswith(f"{path} ") for answer in answers)
    assert sorted(answer.split()[-1] for answer in answers) == ["False", "True"]  # one export
    assert path.read_bytes() == tiny.read_bytes()
    assert run(*command, **environment) == f"{path} False\n"


def test_the_cache_follows_the_configuration_and_the_sources(tmp_path, monkeypatch):
    assert {folder.name for folder in export._source_folders()} >= {"mrc_rtl", "mrc_driver"}
    source = tmp_path / "package" / "deep" / "block.py"
    source.parent.mkdir(parents=True)
    source.write_text("first")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(export, "_source_folders", lambda: [tmp_path / "package"])
    monkeypatch.setattr(export, "verilog", lambda config, **_: f"{source.read_text()} {config.qps}")
    assert export.cached_verilog(TINY).read_text() == "first 16"
    assert export.cached_verilog(replace(TINY, qps=32)).read_text() == "first 32"
    source.write_text("other")
    assert export.cached_verilog(TINY).read_text() == "other 16"


@pytest.mark.parametrize("value", ["", "relative"])
def test_an_unusable_xdg_cache_home_is_ignored(value, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", value)
    assert cache_dir() == tmp_path / ".cache" / "mrc-nic"


def slang_accepts(*files: Path) -> bool:
    driver = Driver()
    driver.addStandardArgs()
    arguments = " ".join(f'"{file}"' for file in files)
    assert driver.parseCommandLine(f"slang -Werror {arguments}") and driver.processOptions()
    return driver.parseAllSources() and driver.runFullCompilation(quiet=True)


def test_verilator_and_slang_find_nothing(tiny, tmp_path):
    assert "lint_off" not in tiny.read_text()
    run("verilator", "--lint-only", tiny)
    assert slang_accepts(tiny)
    (tmp_path / "bad.v").write_text("module bad(output y); assign y = nowhere; endmodule")
    assert not slang_accepts(tmp_path / "bad.v")


def test_nets_have_names_and_modules_say_where_they_come_from(tiny):
    text = tiny.read_text()
    nets = re.findall(r"^  (?:input|output|wire|reg) (?:\[\d+:0\] )?(\w+)", text, re.M)
    nameless = [net for net in nets if re.match(r"unnamed|_*\d|(signal|port)(_\d+)?$", net)]
    assert len(nets) > 5000 and len(nameless) <= len(nets) // 100
    heads = re.findall(r"^// \S.*\n(?://.*\n)*?// Source: (\w+) in (\S+)\nmodule ", text, re.M)
    assert len(heads) == len(modules(text))
    for name, file in heads:
        assert f"class {name}" in (REPOSITORY / "rtl" / file).read_text()
    assert "case (step_state)" in text and not re.search(r"step_state [<=]= \d", text)


@pytest.mark.long
@pytest.mark.parametrize(
    ("file", "before", "after"),
    [
        ("descriptors.py", '"raw": 1,', '"raw": 1, "spare": 3,'),
        ("requestor/state.py", "error_psn = field(24)", "error_psn = field(25)"),
        ("lib/bits.py", "if len(word) > 8:", "if len(word) > 6:"),
    ],
)
def test_a_change_of_one_line_gives_a_short_diff(tiny, tmp_path, file, before, after):
    source = shutil.copytree(REPOSITORY / "rtl/mrc_rtl", tmp_path / "mrc_rtl") / file
    source.write_text(source.read_text().replace(before, after, 1))
    path = os.pathsep.join([str(tmp_path), *sys.path])
    run(
        sys.executable,
        "-m",
        "mrc_cli",
        "verilog",
        "--preset",
        "tiny",
        "--out",
        tmp_path,
        PYTHONPATH=path,
    )
    diff = subprocess.run(["diff", tiny, tmp_path / tiny.name], capture_output=True, text=True)
    assert 0 < len(re.findall(r"^[<>]", diff.stdout, re.M)) < 200


def test_two_configurations_share_a_design_by_a_prefix(tiny, tmp_path):
    options = ["--preset", "tiny", "--set", "planes=1", "--prefix", "west_", "--json"]
    done = CliRunner().invoke(app, ["verilog", *options, "--out", str(tmp_path)])
    assert done.exit_code == 0, done.output
    assert json.loads(done.stdout)["files"] == [str(tmp_path / name) for name in FILES]
    west = tmp_path / "mrc_nic.v"
    assert all(name.startswith("west_mrc_nic") for name in modules(west.read_text()))
    assert "toplevel: west_mrc_nic" in (tmp_path / "mrc_nic.core").read_text()
    (tmp_path / "both.v").write_text("module both; mrc_nic a(); west_mrc_nic b(); endmodule\n")
    run("iverilog", "-tnull", "-s", "both", tiny, west, tmp_path / "both.v")


@pytest.mark.parametrize("prefix", ["1st", "a-b", "a b", "é", "x" * 65])
def test_a_prefix_that_is_no_identifier_is_refused(prefix, tmp_path):
    done = CliRunner().invoke(app, ["verilog", "--prefix", prefix, "--out", str(tmp_path / "out")])
    assert done.exit_code == 2 and "the prefix must be" in done.output
    assert not list(tmp_path.iterdir())


def test_the_constraints_time_every_port(tiny, tmp_path):
    (tmp_path / "read.tcl").write_text(f"""
        proc get_ports {{name}} {{ return $name }}
        proc create_clock {{_ name _ period port}} {{ puts "clock $port $period" }}
        proc set_input_delay {{_ clock ns port}} {{ puts "input $port" }}
        proc set_output_delay {{_ clock ns port}} {{ puts "output $port" }}
        source {{{tiny.with_suffix(".sdc")}}}
    """)
    clock, *delays = run(find("tclsh"), tmp_path / "read.tcl").splitlines()
    assert clock == f"clock clk {1000 / TINY.clock_mhz:.3f}"
    top = read_modules(tiny.read_text())[export.TOP]
    wanted = [f"{way} {name}{'[*]' * (bits > 1)}" for way, bits, name in top.ports if name != "clk"]
    assert sorted(delays) == sorted(wanted)


def test_peakrdl_reads_every_register(tiny, tmp_path):
    description = tiny.with_suffix(".rdl")
    run(sys.executable, "-m", "peakrdl", "c-header", description, "-o", tmp_path / "nic.h")
    (compiler := RDLCompiler()).compile_file(str(description))
    words = {word.absolute_address: word for word in compiler.elaborate().top.registers()}
    assert len(words) == sum(register.words for register in REGISTERS.values())
    for register in REGISTERS.values():
        own = [words[register.offset + 4 * n] for n in range(register.words)]
        assert all(word.inst_name.startswith(register.name) for word in own)
        fields = [field for word in own for field in word.fields()]
        assert sum(field.width for field in fields) == register.bits
        assert {field.get_property("sw").name for field in fields} == {register.access.value}
    assert words[REGISTERS["udp_port"].offset].fields()[0].get_property("reset") == 4791
    doorbell = words[REGISTERS["cq_doorbell"].offset].fields()
    assert [(f.inst_name, f.low) for f in doorbell] == [("index", 0), ("queue", 16), ("arm", 31)]


@pytest.mark.parametrize("standard", ["-g2005", "-g2012"])
def test_no_output_is_unknown_after_reset_in_icarus(standard, tiny, tmp_path):
    text = tiny.read_text()
    tied = [f".{name}(0)" for name in ports(text, "input") if name not in ("clk", "rst")]
    checks = [f'if (^nic.{n} === 1\'bx) $display("unknown {n}");' for n in ports(text, "output")]
    assert len(checks) > 50
    (tmp_path / "bench.v").write_text(f"""
        `timescale 1ns / 1ps
        module bench;
          reg clk = 0, rst = 1;
          mrc_nic nic(.clk(clk), .rst(rst), {", ".join(tied)});
          always #2 clk = ~clk;
          initial begin
            @(negedge clk) @(negedge clk) rst = 0;
            repeat (100) @(negedge clk) begin {" ".join(checks)} end
            $display("finished");
            $finish(0);
          end
        endmodule
    """)
    run("iverilog", standard, "-o", "bench", "bench.v", tiny, cwd=tmp_path)
    assert run("vvp", "bench", cwd=tmp_path).strip() == "finished"


def test_yosys_infers_every_memory_and_no_latch(tiny, tmp_path):
    script = (
        f'read_verilog "{tiny}"; hierarchy -check -top mrc_nic; proc -noopt; opt_clean;'
        " memory_collect; write_json design.json"
    )
    log = run("yosys", "-p", script, cwd=tmp_path)
    design = json.loads((tmp_path / "design.json").read_text())["modules"]
    cells = [cell for module in design.values() for cell in module["cells"].values()]
    assert not [cell for cell in cells if "latch" in cell["type"]]
    assert "Replacing memory" not in log
    sizes = [
        int(cell["parameters"]["SIZE"], 2) * int(cell["parameters"]["WIDTH"], 2) // 8
        for cell in cells
        if cell["type"] == "$mem_v2"
    ]
    assert TINY.tx_buffer in sizes and TINY.rx_buffer in sizes


@pytest.mark.long
def test_800g_holds_each_lane_once():
    text = export.verilog(preset("800g"))
    for lane in ("mrc_nic_tx_lane", "mrc_nic_rx_lane"):
        assert len(re.findall(rf"^module {lane}\(", text, re.MULTILINE)) == 1
        assert len(re.findall(rf"^  {lane} ", text, re.MULTILINE)) == 8
