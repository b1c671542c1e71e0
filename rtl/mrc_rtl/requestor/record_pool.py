"""Per-packet records, in pages that all QPs draw from one pool."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, Value, unsigned
from amaranth.lib import data, enum
from amaranth.lib.wiring import In, Out

from mrc_driver.config import PAGE, NicConfig
from mrc_rtl.lib.bits import from_bit, named
from mrc_rtl.lib.block import Block, assign
from mrc_rtl.lib.contracts import expect
from mrc_rtl.lib.ram import FreeList, Ram

PAGE_BITS = (PAGE - 1).bit_length()
SENT_BITS = 24
"""Of the clock, that are kept of a packet's sending."""
MARKS = data.StructLayout({"arrived": PAGE, "queued": PAGE})


class Loss(enum.IntEnum, shape=unsigned(2)):
    """How a loss came to be known."""

    INFERRED = 0
    TIMED_OUT = 1
    NACKED = 2
    EXCUSED = 3  # inferred too, but the fabric was so full that the path is not to blame


def record_layout(config: NicConfig) -> data.StructLayout:
    return data.StructLayout(
        {
            "slot": range(config.wqes),  # of its work request
            "length": 13,
            "size": 13,  # nominal
            "ev": range(config.evs),
            "sent": SENT_BITS,  # the latest transmission's, like `ev`
            "expires": 32,
            "resends": 5,
            "loss": 2,  # while it is queued for a resend
        }
    )


class RecordPool(Block):
    """Finds the page of a PSN through the QP's page table.

    The outputs describe the `psn` of 3 cycles ago, and writes go to that PSN too. A QP holds
    only the pages between cack_psn and next_psn: at most mpr / 32 + 1, and none when idle.
    It holds fewer than are left beside a reserve, which is for QPs that hold none.
    """

    def __init__(self, config: NicConfig) -> None:
        self._config = config
        record = record_layout(config)
        super().__init__(
            {
                "context": In(range(config.qps)),
                "first_page": In(24 - PAGE_BITS),
                "pages": In(range(config.mpr // PAGE + 2)),
                "next_psn": In(24),
                "open_page": In(range(config.pages)),  # that of next_psn
                "psn": In(24),
                "seek": In(1),  # 2 cycles later, be at another `place` of the same page
                "place": In(PAGE_BITS),
                "about": Out(24),  # the PSN of the outputs, for assertions
                "sent": Out(PAGE),  # the PSNs of this page that were sent; 0 if it is not held
                "last_page": Out(1),  # no later page is held
                "marks": Out(MARKS),
                "record": Out(record),
                "write_marks": In(1),
                "new_marks": In(MARKS),
                "write_record": In(1),
                "new_record": In(record),
                "allocate": In(1),  # with `write_record`: into a new page
                "first_time": In(1),  # with `write_record`: for next_psn
                "release": In(1),
                "free_page": Out(range(config.pages)),
                "may_grow": Out(1),  # the QP may take a page
                "scarce": Out(1),  # soon it may not
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config = self._config
        # A page enters the table when it is full. A window holds no more full ones than this.
        entries = config.mpr // PAGE
        reserve = min(config.qps, config.pages // 4)
        m.submodules.free = free = FreeList(config.pages)
        table = Ram(m, "page_table", range(config.pages), config.qps * entries)
        marks = Ram(m, "page_marks", MARKS, config.pages)
        records = Ram(m, "records", record_layout(config), config.pages * PAGE)

        def entry(psn: Value) -> Value:
            return Value.cast(Cat(psn[PAGE_BITS:][: (entries - 1).bit_length()], self.context))

        # The suffixes count the cycles since `psn`. Each RAM's output meets a register first.
        psn1, psn2, psn3 = (Signal(24, name=f"psn{n}", reset_less=True) for n in (1, 2, 3))
        page2, page3 = (
            Signal(range(config.pages), name=f"page{n}", reset_less=True) for n in (2, 3)
        )
        offset1 = Signal(24 - PAGE_BITS, reset_less=True)
        is_tail1, is_tail2, held2, last2 = (
            Signal(name=name) for name in ("is_tail1", "is_tail2", "held2", "last2")
        )
        place = self.next_psn[:PAGE_BITS]
        m.d.sync += [
            psn1.eq(self.psn),
            offset1.eq(self.psn[PAGE_BITS:] - self.first_page),
            is_tail1.eq(self.psn[PAGE_BITS:] == self.next_psn[PAGE_BITS:]),
            psn2.eq(psn1),
            page2.eq(Mux(is_tail1, self.open_page, table.read(entry(self.psn)))),
            is_tail2.eq(is_tail1),
            held2.eq(offset1 < self.pages),
            last2.eq(offset1 + 1 >= self.pages),
            psn3.eq(psn2),
            page3.eq(page2),
            self.sent.eq(Mux(held2, Mux(is_tail2, ~from_bit(place, PAGE), -1), 0)),
            self.last_page.eq(last2),
        ]
        with m.If(self.seek):
            m.d.sync += [psn[:PAGE_BITS].eq(self.place) for psn in (psn1, psn2)]
        m.d.comb += assign(
            self,
            about=psn3,
            marks=marks.read(page2, transparent=True),
            record=records.read(Cat(psn2[:PAGE_BITS], page2)),
            free_page=free.take.payload,
        )

        spare = Signal(range(-config.pages, config.pages + 1), init=config.pages - reserve)
        with m.If(self.allocate | self.release):
            m.d.sync += spare.eq(Mux(self.release, spare + 1, spare - 1))
        m.d.sync += [
            self.may_grow.eq(free.take.valid & ((self.pages == 0) | (self.pages < spare))),
            self.scarce.eq(self.pages + 4 > spare),
        ]
        page = named(
            m, Mux(self.first_time, Mux(self.allocate, free.take.payload, self.open_page), page3)
        )
        m.d.comb += free.take.ready.eq(self.allocate)
        m.d.comb += assign(free.give, valid=self.release, payload=page3)
        with m.If(self.allocate):
            expect(m, free.take.valid, "a page is taken, but none is free")
        with m.If(self.first_time & place.all()):
            table.write(entry(self.next_psn), page)
        with m.If(self.allocate | self.write_marks):
            marks.write(page, Mux(self.allocate, 0, self.new_marks))
        with m.If(self.write_record):
            records.write(Cat(Mux(self.first_time, place, psn3[:PAGE_BITS]), page), self.new_record)
        return m
