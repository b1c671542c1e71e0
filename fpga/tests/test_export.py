"""What users may rely on in the exported Verilog. A missing tool fails its test."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from amaranth.hdl import Cat, Module, signed
from amaranth.lib import wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out

from mrc_driver.config import preset
from mrc_driver.header import c_header
from mrc_driver.registers import REGISTERS
from mrc_fpga import export
from mrc_fpga.cache import cache_dir
from mrc_fpga.tools import require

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


FILES = ("mrc_nic.v", "mrc_nic_regs.h", "mrc_nic.core", "mrc_nic.md")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory) -> Path:
    folder = tmp_path_factory.mktemp("export") / "made" / "on demand"
    assert export.export(TINY, folder) == [folder / name for name in FILES]
    return folder / "mrc_nic.v"


def test_the_folder_holds_the_four_files_and_nothing_else(tiny):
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
    monkeypatch.setattr(export, "verilog", lambda config: "later")
    monkeypatch.setattr("mrc_driver.header.c_header", lambda config: "cannot be encoded: \ud800")
    with pytest.raises(UnicodeError):
        export.export(TINY, tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"mrc_nic.v": "earlier"}


def test_the_text_is_plain_and_names_no_machine(tiny):
    text = tiny.read_text()
    assert "`timescale 1ns / 1ps" in text
    assert not re.search(r"yosys|\.py\b|\(\* (?!fsm_encoding|parallel_case)", text, re.IGNORECASE)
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
    monkeypatch.setattr(export, "verilog", lambda config: f"{source.read_text()} {config.qps}")
    assert export.cached_verilog(TINY).read_text() == "first 16"
    assert export.cached_verilog(replace(TINY, qps=32)).read_text() == "first 32"
    source.write_text("other")
    assert export.cached_verilog(TINY).read_text() == "other 16"


@pytest.mark.parametrize("value", ["", "relative"])
def test_an_unusable_xdg_cache_home_is_ignored(value, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", value)
    assert cache_dir() == tmp_path / ".cache" / "mrc-nic"


def test_verilator_finds_only_width_warnings(tiny):
    run("verilator", "--lint-only", "-Wno-WIDTH", "--top-module", export.TOP, tiny)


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


class Table(wiring.Component):
    address: In(14)
    value: Out(8)

    def __init__(self, init: list[int], depth: int) -> None:
        self._memory = Memory(shape=8, depth=depth, init=init)
        super().__init__()

    def elaborate(self, platform):
        m = Module()
        m.submodules.rows = self._memory
        port = self._memory.read_port()
        m.d.comb += [port.addr.eq(self.address), self.value.eq(port.data)]
        return m


class Tables(wiring.Component):
    addresses: In(14).array(3)
    values: Out(8).array(3)

    def elaborate(self, platform):
        m = Module()
        for n, table in enumerate([Table([], 1 << 14), Table([], 1 << 14), Table([0, 7], 4)]):
            m.submodules[f"table{n}"] = table
            m.d.comb += [table.address.eq(self.addresses[n]), self.values[n].eq(table.value)]
        return m


def test_equal_modules_merge_and_only_empty_memories_are_cleared_by_loops():
    text = export.convert(Tables(), "top")
    assert list(modules(text)) == ["top", "top_table0", "top_table2"]
    assert "row_ <= 16383" in text and "rows[1] = 8'h07;" in text
    assert len(text.splitlines()) < 150


def test_comparisons_and_empty_reductions_keep_their_meaning(tmp_path):
    class Compare(wiring.Component):
        a: In(signed(3))
        b: In(3)
        y: Out(6)

        def elaborate(self, platform):
            m, a, b = Module(), self.a, self.b
            m.d.comb += self.y.eq(Cat(a > b, a >= b, a <= b, b > 2, b[:0].all(), b[:0].any()))
            return m

    (tmp_path / "compare.v").write_text(export.convert(Compare(), "compare"))
    (tmp_path / "bench.v").write_text(
        "module bench; integer n; wire [5:0] y; compare c(.a(n[2:0]), .b(n[5:3]), .y(y));"
        ' initial for (n = 0; n < 64; n = n + 1) #1 $display("%b", y); endmodule'
    )
    require("icarus")
    run("iverilog", "bench.v", "compare.v", cwd=tmp_path)
    pairs = [((n & 7) - 2 * (n & 4), n >> 3) for n in range(64)]
    expected = [f"01{b > 2:d}{a <= b:d}{a >= b:d}{a > b:d}" for a, b in pairs]
    assert run("vvp", "-n", "a.out", cwd=tmp_path).split() == expected


def test_a_switch_keeps_its_meaning_as_a_one_hot_multiplexer(tmp_path):
    class Choose(wiring.Component):
        a: In(3)
        y: Out(4, init=9)

        def elaborate(self, platform):
            m = Module()
            with m.Switch(self.a):
                for pattern, value in (("001", 1), ("0-1", 2), ("1-0", 3), ("110", 4)):
                    with m.Case(pattern):
                        m.d.comb += self.y.eq(value)
            with m.Switch(self.a):
                for case, value in ((0, 5), (2, 6), (5, 7)):
                    with m.Case(case):
                        m.d.comb += self.y.eq(value)
            return m

    (tmp_path / "choose.v").write_text(text := export.convert(Choose(), "choose"))
    assert "(* parallel_case *) case (1'b1)" in text
    (tmp_path / "bench.v").write_text(
        "module bench; integer n; wire [3:0] y; choose c(.a(n[2:0]), .y(y));"
        ' initial for (n = 0; n < 8; n = n + 1) #1 $display("%0d", y); endmodule'
    )
    require("icarus")
    run("iverilog", "bench.v", "choose.v", cwd=tmp_path)
    assert "".join(run("vvp", "-n", "a.out", cwd=tmp_path).split()) == "51623739"
