"""The AXI-Lite slave: settings, counters, doorbells and the command mailbox."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import ceil_log2

from mrc_driver import registers as reg
from mrc_driver.config import REVISION, NicConfig
from mrc_rtl.datapath.words import choose, delayed
from mrc_rtl.descriptors import RX_VERDICT
from mrc_rtl.host.contract import COUNTS, DOORBELL, SETTINGS, struct
from mrc_rtl.host.counters import Counters
from mrc_rtl.lib.block import Block, copy

AXI_LITE = wiring.Signature(
    {
        **{f"{c}addr": Out(reg.ADDRESS_BITS) for c in ("aw", "ar")},
        **{f"{c}prot": Out(3) for c in ("aw", "ar")},
        **{f"{c}valid": Out(1) for c in ("aw", "w", "ar")},
        **{f"{c}ready": In(1) for c in ("aw", "w", "ar")},
        **{f"{c}valid": In(1) for c in ("b", "r")},
        **{f"{c}ready": Out(1) for c in ("b", "r")},
        **{f"{c}resp": In(2) for c in ("b", "r")},
        "wdata": Out(32),
        "wstrb": Out(4),
        "rdata": In(32),
    }
)


class Registers(Block):
    """One write and one read at a time, of whole words.

    A write that lacks a strobe does nothing, and gets SLVERR unless it has none at all.

    The response to a doorbell or a command waits until it has been taken, so the host's writes
    take effect in order.
    """

    def __init__(self, config: NicConfig) -> None:
        self._config = config
        resets = {register.name: register.reset for register in reg.SETTINGS}
        super().__init__(
            {
                "axil": In(AXI_LITE),
                "settings": Out(SETTINGS, init=resets),
                "now": Out(32),
                "link": In(config.planes),
                "drained": In(1),
                "counts": In(COUNTS),
                "verdicts": In(data.ArrayLayout(RX_VERDICT, config.planes)),
                "sq_doorbell": Out(stream.Signature(DOORBELL)),
                "rq_doorbell": Out(stream.Signature(DOORBELL)),
                "cq_doorbell": Out(stream.Signature(DOORBELL)),
                "frame_doorbell": Out(stream.Signature(DOORBELL, always_ready=True)),
                "irq_clear": Out(stream.Signature(0)),
                "command": Out(stream.Signature(struct(reg.COMMAND_WORD))),
                "mailbox": Out(reg.MAILBOX.bits),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        fraction = self._clock(m)
        self._writes(m, fraction)
        self._reads(m)
        return m

    def _clock(self, m: Module) -> Signal:
        """A tick is not a whole number of cycles at every clock rate."""
        period = self._config.cycles_per_1000_ticks
        fraction = Signal(range(period))
        with m.If(fraction >= period - 1000):
            m.d.sync += [fraction.eq(fraction - (period - 1000)), self.now.eq(self.now + 1)]
        with m.Else():
            m.d.sync += fraction.eq(fraction + 1000)
        return fraction

    def _writes(self, m: Module, fraction: Signal) -> None:
        axil, config = self.axil, self._config
        address = Signal(reg.ADDRESS_BITS - 2, reset_less=True)
        word = Signal(32, reset_less=True)
        queue = DOORBELL(word).queue
        posted = {
            reg.SQ_DOORBELL: (self.sq_doorbell, queue < config.qps),
            reg.RQ_DOORBELL: (self.rq_doorbell, queue < config.qps),
            reg.CQ_DOORBELL: (self.cq_doorbell, queue < config.cqs),
            reg.FRAME_DOORBELL: (self.frame_doorbell, queue < config.planes),
            reg.IRQ_CLEAR: (self.irq_clear, 1),
            reg.COMMAND: (self.command, 1),
        }
        stored = {register: self.settings[register.name] for register in reg.SETTINGS}
        stored[reg.MAILBOX] = self.mailbox
        for port, _ in posted.values():
            m.d.comb += port.payload.eq(word)
            with m.If(port.ready):
                m.d.sync += port.valid.eq(0)
        with m.FSM(name="write"):
            with m.State("IDLE"), m.If(axil.awvalid & axil.wvalid):
                whole = axil.wstrb.all()
                m.d.sync += address.eq(Mux(whole, axil.awaddr[2:], reg.ID.offset // 4))  # read-only
                m.d.sync += [word.eq(axil.wdata), axil.bresp[1].eq(~whole & axil.wstrb.any())]
                m.next = "ACCEPT"
            with m.State("ACCEPT"):
                m.d.comb += [axil.awready.eq(1), axil.wready.eq(1)]
                with m.Switch(address):
                    for register, value in stored.items():
                        for n in range(register.words):
                            with m.Case(register.offset // 4 + n):
                                m.d.sync += value[32 * n : min(32 * n + 32, len(value))].eq(word)
                    for register, (port, in_range) in posted.items():
                        with m.Case(register.offset // 4):
                            m.d.sync += port.valid.eq(in_range)
                    with m.Case(reg.TIME.offset // 4):
                        m.d.sync += [self.now.eq(word), fraction.eq(0)]
                m.next = "WAIT"
            with m.State("WAIT"), m.If(~Cat(port.valid for port, _ in posted.values()).any()):
                m.next = "RESPOND"
            with m.State("RESPOND"):
                m.d.comb += axil.bvalid.eq(1)
                with m.If(axil.bready):
                    m.next = "IDLE"

    def _reads(self, m: Module) -> None:
        axil = self.axil
        m.submodules.counters = counters = Counters(self._config)
        values: dict[reg.Register, Any] = {
            reg.ID: Const(reg.MAGIC, 32),
            reg.REVISION: Const(REVISION, 32),
            reg.LINK: self.link,
            reg.TIME: self.now,
            reg.DRAINED: self.drained,
            **{
                r: Const(int(getattr(self._config, name)), 32) for name, r in reg.PARAMETERS.items()
            },
            **{r: self.settings[r.name] for r in reg.SETTINGS},
        }
        address = Signal(reg.ADDRESS_BITS - 2, reset_less=True)
        found = {
            register.offset // 4 + n: Value.cast(value)[32 * n :][:32]
            for register, value in values.items()
            for n in range(register.words)
        }
        words = [found.get(n, Const(0)) for n in range(1 << max(found).bit_length())]
        # Counters start at a round address, so its low bits are their number.
        first, bits = min(r.offset for r in reg.COUNTERS.values()) // 4, len(counters.number)
        in_range = (address[bits:] == first >> bits) & (address[:bits] < len(reg.COUNTERS))
        m.d.comb += copy(counters, self, ("counts", "verdicts"))
        m.d.comb += counters.number.eq(address)
        counted = delayed(m, counters.ask, Counters.LATENCY, "asked", reset=True)
        with m.FSM(name="read"):
            with m.State("IDLE"):
                m.d.comb += axil.arready.eq(1)
                with m.If(axil.arvalid):
                    m.d.sync += address.eq(axil.araddr[2:])
                    m.next = "SELECT"
            with m.State("SELECT"):
                beyond = address[ceil_log2(len(words)) :].any()
                m.d.sync += axil.rdata.eq(Mux(beyond, 0, choose(address, words)))
                m.d.comb += counters.ask.eq(in_range)
                m.next = "RESPOND"
                with m.If(in_range):
                    m.next = "COUNT"
            with m.State("COUNT"), m.If(counted):
                m.d.sync += axil.rdata.eq(counters.value)
                m.next = "RESPOND"
            with m.State("RESPOND"):
                m.d.comb += axil.rvalid.eq(1)
                with m.If(axil.rready):
                    m.next = "IDLE"
