"""Checks each fetched work request, for all banks."""

from enum import auto
from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from mrc_driver.commands import Op
from mrc_driver.config import MAX_MESSAGE, MAX_SGES, NicConfig
from mrc_driver.rings import Status, WqeOp
from mrc_rtl.host.contract import COMMAND_BUS, Table, low, mtu_bits
from mrc_rtl.host.regions import Regions
from mrc_rtl.host.ring_port import FETCHED
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Block, Declared, assign, field, view
from mrc_rtl.lib.contracts import expect
from mrc_rtl.lib.steps import Steps
from mrc_rtl.requestor.messages import MESSAGE, TRANSLATED

CHECKED = data.StructLayout(
    {
        "context": 14,
        "slot": 14,
        "further_packets": 23,
        "last_length": 13,
        "immediate": 1,
        "signalled": 1,
        "status": 4,
    }
)
"""What a QP needs to know of a work request. The rest goes straight to the cutter."""
UNDER_WAY = 4
"""Requests that may still come out after `room` has fallen."""
_REGION_CYCLES = 3  # from a key to the verdict on its range


class Step(Steps):
    FIRST = auto()
    SECOND = auto()
    THIRD = auto()
    FOURTH = auto()


class Request(Declared):
    """What is kept of a work request until its last region check has ended."""

    context = field(lambda c: range(c.qps))
    slot = field(lambda c: range(c.wqes))
    known = field()  # it was read without error, and this QP can do its operation
    immediate = field()
    signalled = field()
    log_mtu = field(3)
    any_bytes = field()
    length = field(34)
    final_byte = field(31)
    too_long = field()
    denied = field()  # 6.2.4: a key, a range or a right is wrong


class Range(Declared):
    """The entry of a gather list that is being compared with its region."""

    key = field(24)
    first = field(64)
    last = field(65)  # so that a range which wraps is refused


class Intake(Block):
    """The entries of the gather list go through the region check one after another.

    Latency: 4 cycles with one entry, and 6 with more. Throughput: 1 per 2 or 4 cycles.
    `o` does not wait: a request is begun only while there is `room` for it.
    """

    def __init__(self, config: NicConfig) -> None:
        self._config = config
        super().__init__(
            {
                "bus": In(COMMAND_BUS),
                "i": In(stream.Signature(FETCHED)),
                "room": In(1),
                "slot": In(stream.Signature(range(config.wqes), always_valid=True)),
                "o": Out(stream.Signature(CHECKED)),
                "store": Out(stream.Signature(MESSAGE, always_ready=True)),
                "translated": Out(TRANSLATED),
                "idle": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config, fetched, wqe = self._config, self.i.payload, self.i.payload.wqe
        unsupported = Signal()
        if not config.gather:
            wqe = view(wqe.shape(), "first_entry_only")
            m.d.comb += [wqe.eq(fetched.wqe), *assign(wqe, length1=0, length2=0)]
            m.d.sync += unsupported.eq(Cat(fetched.wqe.length1, fetched.wqe.length2).any())
        context = low(fetched.context, config.qps)
        path = Table(m, config, self.bus, Op.SET_PATH, "pd", "log_mtu").read(context)
        options = Table(m, config, self.bus, Op.SET_REQUESTOR, "max_wimm").read(context)

        x = Request("wqe", config)
        used = Signal(MAX_SGES, name="wqe_used", reset_less=True)
        two_lengths = Signal(33, reset_less=True)
        slot = Signal.like(x.slot, name="slot_taken")
        m.d.sync += [used[n].eq(wqe[f"length{n}"] != 0) for n in range(MAX_SGES)]
        m.d.sync += two_lengths.eq(wqe.length0 + wqe.length1)
        length = named(m, two_lengths + wqe.length2)
        immediate = wqe.op == WqeOp.WRITE_IMM
        m.d.comb += assign(
            self.store.payload,
            slot=slot,
            va=wqe.remote_address,
            dma_length=length,
            r_key=wqe.r_key,
            immdt=wqe.immediate,
            immediate=immediate,
            ends=Cat(wqe.length0, two_lengths[:32], length[:32]),
        )

        asked = Signal(MAX_SGES)  # the entry that is being looked up
        counts = Signal()  # the one of the cycle before is not empty

        regions = Regions(m, config, self.bus, "local_read")
        entry, row = Range("range", config), Signal(range(config.mrs), name="region_row")
        region = regions.table.read_registered(row)
        allowed, bus_address = regions.check(region, entry.key, path.pd, entry.first, entry.last)
        first, size = Signal(64, name="entry_address"), Signal(32, name="entry_length")
        m.d.sync += assign(entry, first=first, last=first + named(m, size - 1, len(size)))

        def look_up(n: int) -> None:
            m.d.comb += row.eq(regions.row(wqe[f"l_key{n}"]))

        def present(n: int) -> None:
            """In the step after `look_up`."""
            if n and not config.gather:
                return
            m.d.comb += [first.eq(wqe[f"address{n}"]), size.eq(wqe[f"length{n}"])]
            m.d.comb += counts.eq(used[n])
            m.d.sync += entry.key.eq(wqe[f"l_key{n}"])

        at_rest = Signal()
        with m.FSM(name="step"):
            with m.State(Step.FIRST):
                look_up(0)
                m.d.comb += at_rest.eq(1)
                with m.If(self.i.valid & self.room & ~self.bus.hold):
                    # The first address goes to all three places, so that none is left undefined.
                    m.d.comb += [asked.eq(-1), self.slot.ready.eq(1)]
                    m.d.sync += slot.eq(self.slot.payload)
                    m.next = Step.SECOND
            with m.State(Step.SECOND):
                look_up(1)
                present(0)
                m.d.comb += self.store.valid.eq(1)
                known = Mux(immediate, options.max_wimm != 0, wqe.op == WqeOp.WRITE) & ~unsupported
                m.d.sync += assign(x, context=context, slot=slot, known=known & ~fetched.error)
                m.d.sync += assign(x, immediate=immediate, signalled=wqe.signalled, length=length)
                m.d.sync += assign(x, log_mtu=mtu_bits(path.log_mtu), any_bytes=used.any())
                with m.If(used[1:] == 0):
                    m.d.comb += self.i.ready.eq(1)
                    m.next = Step.FIRST
                with m.Else():
                    m.d.comb += asked[1].eq(1)
                    m.next = Step.THIRD
            with m.State(Step.THIRD):
                look_up(2)
                present(1)
                m.d.comb += asked[2].eq(1)
                m.next = Step.FOURTH
            with m.State(Step.FOURTH):
                present(2)
                m.d.comb += self.i.ready.eq(1)
                m.next = Step.FIRST

        answered = _delayed(m, asked, _REGION_CYCLES, "answered")
        judged = _delayed(m, counts, _REGION_CYCLES - 1, "judged")
        m.d.comb += assign(self.translated, segments=answered, slot=x.slot, address=bus_address)
        busy = self._conclude(m, x, named(m, judged & ~allowed))
        m.d.comb += self.idle.eq(at_rest & ~busy)
        return m

    def _conclude(self, m: Module, x: Request, refused: Signal) -> Signal:
        """Two cycles after a request has left `i`. Returns whether one is under way from there."""
        checked = view(CHECKED, "checked")
        left = Signal(2)
        denied = named(m, x.denied | refused)
        m.d.comb += self.o.payload.eq(checked)
        m.d.sync += left.eq(Cat(self.i.ready, left))
        m.d.sync += assign(x, too_long=x.length > MAX_MESSAGE, final_byte=x.length - x.any_bytes)
        m.d.sync += x.denied.eq(denied & ~left[1] & ~self.idle)
        with m.If(self.o.ready):
            m.d.sync += self.o.valid.eq(0)
        with m.If(left[1]):
            expect(m, self.o.ready | ~self.o.valid, "a checked work request finds no room")
            status = Mux(denied, Status.LOC_PROT_ERR, Status.SUCCESS)
            status = Mux(x.too_long, Status.LOC_LEN_ERR, status)
            m.d.sync += self.o.valid.eq(1)
            # 6.2.2.2: each packet but the last carries one MTU.
            m.d.sync += assign(
                checked,
                context=x.context,
                slot=x.slot,
                further_packets=x.final_byte[8:] >> x.log_mtu,
                last_length=(x.final_byte & ~(-256 << x.log_mtu))[:12] + x.any_bytes,
                immediate=x.immediate,
                signalled=x.signalled,
                status=Mux(x.known, status, Status.LOC_QP_OP_ERR),
            )
        return named(m, left.any() | self.o.valid)


def _delayed(m: Module, value: Signal, cycles: int, name: str) -> Signal:
    for n in range(cycles):
        later = Signal(len(value), name=f"{name}{n}")
        m.d.sync += later.eq(value)
        value = later
    return value
