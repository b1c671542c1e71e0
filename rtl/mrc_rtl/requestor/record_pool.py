"""Per-packet records, in pages that all QPs draw from one pool."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, unsigned
from amaranth.lib import data, enum
from amaranth.lib.wiring import In, Out

from mrc_driver.config import PAGE, NicConfig
from mrc_rtl.lib.bits import from_bit, named
from mrc_rtl.lib.block import Block, assign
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
            "slot": range(config.wqes),
            "length": 13,
            "size": 13,  # nominal
            "ev": range(config.evs),
            "sent": SENT_BITS,
            "expires": 32,
            "resends": 5,
            "loss": 2,
        }
    )


class RecordPool(Block):
    """Finds the page of a PSN through the QP's page table.

    The outputs describe the `psn` of 2 cycles ago, and writes go to that PSN too. A QP holds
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

        def entry(psn: Any) -> Any:
            return Cat(psn[PAGE_BITS:][: (entries - 1).bit_length()], self.context)

        psn1 = Signal(24, reset_less=True)
        psn2 = Signal(24, reset_less=True)
        page2 = Signal(range(config.pages), reset_less=True)
        offset = Signal(24 - PAGE_BITS, reset_less=True)
        is_tail = Signal()
        page1 = named(m, Mux(is_tail, self.open_page, table.read(entry(self.psn))))
        held = offset < self.pages
        m.d.sync += [
            psn1.eq(self.psn),
            offset.eq(self.psn[PAGE_BITS:] - self.first_page),
            is_tail.eq(self.psn[PAGE_BITS:] == self.next_psn[PAGE_BITS:]),
            psn2.eq(psn1),
            page2.eq(page1),
            self.sent.eq(
                Mux(held, Mux(is_tail, ~from_bit(self.next_psn[:PAGE_BITS], PAGE), -1), 0)
            ),
            self.last_page.eq(offset + 1 >= self.pages),
        ]
        m.d.comb += assign(
            self,
            marks=marks.read(page1, transparent=True),
            record=records.read(Cat(psn1[:PAGE_BITS], page1)),
            free_page=free.take.payload,
        )

        spare = Signal(range(-config.pages, config.pages + 1), init=config.pages - reserve)
        with m.If(self.allocate | self.release):
            m.d.sync += spare.eq(Mux(self.release, spare + 1, spare - 1))
        m.d.sync += [
            self.may_grow.eq(free.take.valid & ((self.pages == 0) | (self.pages < spare))),
            self.scarce.eq(self.pages + 4 > spare),
        ]
        page = Mux(self.allocate, free.take.payload, page2)
        m.d.comb += free.take.ready.eq(self.allocate)
        m.d.comb += assign(free.give, valid=self.release, payload=page2)
        with m.If(self.first_time & psn2[:PAGE_BITS].all()):
            table.write(entry(psn2), page)
        with m.If(self.allocate | self.write_marks):
            marks.write(page, Mux(self.allocate, 0, self.new_marks))
        with m.If(self.write_record):
            records.write(Cat(psn2[:PAGE_BITS], page), self.new_record)
        return m
