"""The 32-bit counters, which share one RAM and one adder."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out

from mrc_driver import registers as reg
from mrc_driver.config import NicConfig
from mrc_rtl.datapath.words import choose, registered
from mrc_rtl.descriptors import RX_VERDICT
from mrc_rtl.host.contract import COUNTS
from mrc_rtl.lib.bits import count_ones, named
from mrc_rtl.lib.block import Block

_COUNT = len(reg.COUNTERS)


class Counters(Block):
    """Only a counter's low bits, its tally, are registers. A scan brings one row of the RAM up
    to date in each cycle, and comes round before a tally can wrap.

    `ask` takes the scan's next cycle for counter `number`, and must not come twice in a row.

    Latency: 3 cycles from `ask` to `value`, which counts the events until 2 cycles before `ask`.
    """

    LATENCY = 3

    def __init__(self, config: NicConfig) -> None:
        self._config = config
        super().__init__(
            {
                "counts": In(COUNTS),
                "verdicts": In(data.ArrayLayout(RX_VERDICT, config.planes)),
                "ask": In(1),
                "number": In(range(_COUNT)),
                "value": Out(32),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        tallies = self._tallies(m)
        widest = max(map(len, tallies))
        scan = Signal(range(_COUNT))
        visited = Signal.like(scan)
        # Until the scan has been round once, the RAM is unknown and no tally has wrapped.
        first_round = Signal(init=1)
        m.d.sync += visited.eq(Mux(self.ask, self.number, scan))
        with m.If(~self.ask):
            m.d.sync += scan.eq(scan + 1)
            with m.If(scan == _COUNT - 1):
                m.d.sync += scan.eq(0)
        with m.If(registered(m, ~self.ask & (scan == _COUNT - 1), "round_ends", reset=True)):
            m.d.sync += first_round.eq(0)

        masks = [Const((1 << len(tally)) - 1, widest) for tally in tallies]
        tally = registered(m, choose(visited, tallies), "tally")
        mask = registered(m, choose(visited, masks), "tally_mask")
        unknown = registered(m, first_round, "unknown")
        totals: Any = Memory(shape=32, depth=_COUNT, init=[])
        m.submodules.totals = totals
        write = totals.write_port()
        read = totals.read_port(domain="comb")
        row = registered(m, visited, "row")
        stored = named(m, Mux(unknown, 0, read.data))
        gained = named(m, (tally - stored[:widest]) & mask, widest)
        total = named(m, stored + gained, 32)
        m.d.comb += [read.addr.eq(row), self.value.eq(registered(m, total, "latest"))]
        m.d.comb += [write.en.eq(1), write.addr.eq(row), write.data.eq(total)]
        return m

    def _tallies(self, m: Module) -> list[Value]:
        verdicts = registered(m, self.verdicts, "lane_verdicts", reset=True)  # they come from afar
        tallies: list[Value] = []
        for name in reg.COUNTERS:
            amount, most = self.counts[name], 1
            if name in reg.VERDICT_COUNTERS:
                n, most = reg.VERDICT_COUNTERS.index(name), self._config.planes
                amount = count_ones(Cat(v.valid & (v.verdict == n) for v in verdicts))
            if name.endswith("_slow") and not self._config.slow_path:
                amount = Const(0)
            step = Signal(range(most + 1), name=f"{name}_step")
            tally = Signal(range(2 * _COUNT * most + 1), name=f"{name}_tally")
            m.d.sync += [step.eq(amount), tally.eq(tally + step)]
            tallies.append(tally)
        return tallies
