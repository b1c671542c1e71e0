"""How single constructs of Amaranth are written, and that they keep their meaning."""

import enum
import random
import re
import subprocess

import pytest
from amaranth.hdl import (
    Array,
    Assert,
    Cat,
    ClockDomain,
    Format,
    Instance,
    IOPort,
    Module,
    Mux,
    Signal,
    signed,
)
from amaranth.lib import data, wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out
from amaranth.sim import Simulator

from mrc_fpga import export
from mrc_fpga.emitter.design import Written
from mrc_fpga.errors import ExportError, ToolError
from mrc_fpga.modules import read_modules as modules
from mrc_fpga.proof.prove import prove
from mrc_fpga.tools import require, run


def icarus(folder, design: str, bench: str) -> str:
    require("icarus")
    (folder / "design.v").write_text(f"{design}\nmodule bench; {bench} endmodule\n")
    run("iverilog", "-g2012", "-s", "bench", "design.v", cwd=folder)
    return run("vvp", "-n", "a.out", cwd=folder)


def lint(folder, design: str) -> None:
    (folder / "linted.v").write_text(design)
    run("verilator", "--lint-only", "linted.v", cwd=folder)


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
    assert "rows_index < 16384" in text and "rows[1] = 8'h7;" in text
    assert len(text.splitlines()) < 150


def expressions(a, b, c):
    """`a` is signed. Each result is cut to 8 bits, or extended."""
    yield from (a + b, a - b, -a, -b, a * b, a * a, b * c, ~a, a & b, a | c, a ^ b, abs(a))
    yield from (a // b, b // a, b // c, a % b, b % a, b % c, (a + b + c)[1:4], (b * c)[4:])
    yield from (a << c, b << c, a >> c, b >> c, (a >> c) + b, (a * a) ^ b, a.xor(), b.bool())
    yield from (a < b, a >= c, a == b, b != c, b >= 0, b <= 15, b < 16, c > b, a[:0] == b[:0])
    yield from (b.bit_select(c, 3), b.word_select(c[:2], 3), b.word_select(c[:1], 2), b << c[:0])
    yield from (Mux(c, a, b), Mux(c[0], 1, b[0]), Array([a, b, 5])[c[:2]], b.matches("1-0-", 3))
    yield from (Cat(a, 1, b)[2:7], b.replicate(2), b[:0].all(), b & 15, b | 15, (b + c) >> 1)


class Operators(wiring.Component):
    def __init__(self) -> None:
        count = len(list(expressions(Signal(signed(4)), Signal(4), Signal(3))))
        super().__init__({"x": In(11), "y": Out(8 * count)})

    def elaborate(self, platform):
        m, x = Module(), self.x
        for n, value in enumerate(expressions(x[:4].as_signed(), x[4:8], x[8:])):
            m.d.comb += self.y.word_select(n, 8).eq(value)
        return m


def test_every_operator_gives_what_amaranths_simulator_gives(tmp_path):
    expected, design = [], Operators()

    async def bench(context):
        for x in range(1 << 11):
            context.set(design.x, x)
            expected.append(context.get(design.y))

    (simulator := Simulator(design)).add_testbench(bench)
    simulator.run()
    lint(tmp_path, text := export.convert(Operators(), "top"))
    bench = f"integer n; wire [{len(design.y) - 1}:0] y; top t(.x(n[10:0]), .y(y));"
    bench += ' initial for (n = 0; n < 2048; n = n + 1) #1 $display("%h", y);'
    assert [int(y, 16) for y in icarus(tmp_path, text, bench).split()] == expected


class Tangle(wiring.Component):
    """Random nests of conditions that assign overlapping parts of a few signals."""

    x: In(8)
    now: Out(6, init=9)
    later: Out(data.StructLayout({"low": 2, "middle": 3, "high": 1}))
    other: Out(6, init=5)

    def __init__(self, seed: int) -> None:
        self._rng = random.Random(seed)
        super().__init__()

    def elaborate(self, platform):
        m = Module()
        self._statements(m, 3)
        return m

    def _statements(self, m, depth):
        rng, x = self._rng, self.x
        for _ in range(rng.randrange(depth, 4)):
            kind = rng.randrange(3) if depth else 0
            if kind == 0:
                target = rng.choice([self.now, self.later.as_value(), self.other])
                low, high = sorted(rng.sample(range(7), 2))
                value = rng.choice([x, x + self.other, rng.randrange(64), self.later.as_value()])
                m.d["comb" if target is self.now else "sync"] += target[low:high].eq(value)
            elif kind == 1:
                for arm in (m.If, m.Elif, lambda _: m.Else())[: rng.randrange(1, 4)]:
                    with arm(x[rng.randrange(8)]):
                        self._statements(m, depth - 1)
            else:
                with m.Switch(x[rng.randrange(6) :][:3]):
                    for _ in range(3):
                        with m.Case(*rng.sample([0, 1, 2, 5, 7, "1-0"], rng.randrange(3))):
                            self._statements(m, depth - 1)
                    with m.Default():
                        self._statements(m, rng.randrange(depth))


class Holder(wiring.Component):
    x: In(8)
    y: Out(8)

    def __init__(self, build) -> None:
        self._build = build
        super().__init__()

    def elaborate(self, platform):
        self._build(m := Module(), self.x, self.y)
        return m


def test_nested_conditions_keep_their_order(tmp_path):
    def tangles(m, x, y):
        for seed in range(20):
            m.submodules += (tangle := Tangle(seed))
            m.d.comb += tangle.x.eq(x)
            m.d.sync += y[seed % 8].eq(Cat(tangle.now, tangle.later, tangle.other).xor())

    written = Written(Holder(tangles), "top")
    assert prove(written) == 21
    lint(tmp_path, written.text)


def test_memories_clocks_and_foreign_cells_are_proved():
    def parts(m, x, y):
        m.domains.slow = slow = ClockDomain(async_reset=True, clk_edge="neg")
        m.submodules.table = table = Memory(shape=8, depth=6, init=[1, 2])
        write = table.write_port(granularity=4)
        reads = [table.read_port(transparent_for=[write]), table.read_port(domain="comb")]
        reads.append(table.read_port(domain="slow"))
        count, reg = Signal(4, init=3), Signal(8)
        m.d.comb += [slow.clk.eq(x[0] & x[1]), slow.rst.eq(x[2] | x[3]), reads[0].en.eq(x[4])]
        m.d.comb += [write.addr.eq(x + 1), write.data.eq(x + count), write.en.eq(x[6:])]
        m.d.comb += [port.addr.eq(x[n:]) for n, port in enumerate(reads)]
        m.d.slow += count.eq(count + 1)
        m.submodules += Instance("CELL", p_MODE="a", p_N=3, i_I=reads[0].data + 1, o_O=reg)
        m.d.comb += y.eq(reads[1].data ^ reads[2].data ^ reg)

    assert prove(Written(Holder(parts), "top")) == 1


class Light(enum.Enum):
    OFF = 0
    GLOWING = 2


def machines(m, x, y):
    light = Signal(Light)
    pair = Signal(data.StructLayout({"psn": 5, "last": 1}))
    with m.FSM(name="door"):
        with m.State("SHUT"), m.If(x[0]):
            m.d.sync += [light.eq(Light.GLOWING), pair.psn.eq(x)]
            m.next = "WIDE_OPEN"
        with m.State("WIDE_OPEN"):
            m.d.sync += pair.last.eq(light == Light.GLOWING)
            m.d.sync += Assert(x != 7, Format('"x" is {}, 100%', x))
    m.d.comb += y.eq(pair)


def test_states_and_fields_have_names_in_the_text_and_in_simulation(tmp_path):
    lint(tmp_path, text := export.convert(Holder(machines), "top"))
    for line in ("DOOR_SHUT: begin", "door_state <= DOOR_WIDE_OPEN;", "pair__psn <= x[4:0];"):
        assert line in text
    assert "pair__last <= light == LIGHT_GLOWING;" in text
    show = '#1 $display("%s %s", t.door_state_name, t.light_name);'
    bench = f"reg clk = 0; top t(.clk(clk), .rst(1'b0), .x(8'd1)); initial begin {show} clk = 1;"
    shown = icarus(tmp_path, text, f"{bench} {show} end")
    assert shown.split() == ["SHUT", "OFF", "WIDE_OPEN", "GLOWING"]


def test_the_fields_of_a_union_have_names():
    def union(m, x, y):
        ack = data.StructLayout({"syndrome": 3, "msn": 5})
        header = Signal(data.UnionLayout({"ack": ack, "probe": 6}))
        m.d.sync += header.ack.msn.eq(x)
        m.d.comb += y.eq(header.ack.msn + 1)

    written = Written(Holder(union), "top")
    for line in (
        "header[7:3] /*ack__msn*/ <=",
        "header__probe = header[5:0]",
        "header__ack__msn} +",
    ):
        assert line in written.text
    assert prove(written) == 1


def test_an_assertion_stops_a_simulation_and_is_hidden_from_synthesis(tmp_path):
    written = Written(Holder(machines), "top")
    bench = (
        "reg clk = 0; top t(.clk(clk), .rst(1'b0), .x(8'd{})); initial repeat (4) #1 clk = !clk;"
    )
    assert icarus(tmp_path, written.text, bench.format(5)) == ""
    with pytest.raises(ToolError):
        icarus(tmp_path, written.text, bench.format(7))
    said = subprocess.run(["vvp", "-n", "a.out"], cwd=tmp_path, capture_output=True, text=True)
    assert re.search(r'test_emitter.py failed in bench.t: "x" is 7, 100%', said.stdout)
    assert prove(written) == 1


def test_a_pad_is_refused():
    def pad(m, x, y):
        m.submodules += Instance("PAD", io_P=IOPort(1, name="pin"))

    with pytest.raises(ExportError, match="top has an IOPort"):
        export.convert(Holder(pad), "top")
