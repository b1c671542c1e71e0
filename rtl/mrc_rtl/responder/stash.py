"""Immediate values, held until their message and all before it have arrived."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, signed
from amaranth.lib import data

from mrc_driver.config import MAX_WIMM, NicConfig
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import assign, view
from mrc_rtl.lib.ram import Ram
from mrc_rtl.serial import larger, near_before, saturate

STATE = {
    "rqmsn": 16,  # the oldest that is known to be unfinished; an older one may yet arrive
    "stash_span": range(MAX_WIMM + 1),  # from that one to the newest that is held
    "receives_posted": 16,
    "receives_taken": 16,
    "stashed": MAX_WIMM,  # by RQMSN modulo 32
}
_IMMEDIATE = data.StructLayout({"psn": 24, "value": 32, "length": 32})


class Stash:
    """One RAM for all QPs, of which the driver gives each a share.

    The peer may count from any RQMSN, so only the differences between those held matter.
    """

    def __init__(self, m: Module, config: NicConfig, s: Any, options: Any, write: Any) -> None:
        self._m, self._s, self._options, self._write = m, s, options, write
        self._ram = Ram(m, "stash", _IMMEDIATE, config.stash)
        self.first = view(_IMMEDIATE, "first_immediate")
        """The entry of `s.rqmsn`, two cycles after either changed."""
        self.first_due = Signal()
        """A cycle later still: it is held, and all up to it has arrived."""
        ahead = Signal(signed(16), reset_less=True)
        available = Signal(16, reset_less=True)
        empty = Signal(reset_less=True, name="stash_empty")
        self._span = Signal(7, name="new_span", reset_less=True)
        self._oldest = Signal(reset_less=True, name="is_oldest")
        near, step = named(m, ahead[5:].all() | ~ahead[5:].any()), ahead[:6].as_signed()
        wider = Mux(step < 0, s.stash_span - step, larger(s.stash_span, ahead[:5] + 1))
        reachable = Signal(reset_less=True, name="within_reach")
        receives = Signal(7, reset_less=True)
        self.fits = named(
            m, reachable & (self._span <= options.max_wimm) & (self._span <= MAX_WIMM)
        )
        self.has_receive = named(m, self._span <= receives)
        """Of the request, two cycles after its load."""
        m.d.sync += [
            self.first.eq(self._ram.read(self._address(s.rqmsn), old_row=False)),
            self.first_due.eq(
                s.stashed.bit_select(s.rqmsn[:5], 1) & ~near_before(s.cack_psn, self.first.psn)
            ),
            ahead.eq(write.rqmsn - s.rqmsn),
            available.eq(s.receives_posted - s.receives_taken),
            empty.eq(s.stash_span == 0),
            self._span.eq(Mux(empty, 1, wider)),
            self._oldest.eq(empty | (ahead < 0)),
            reachable.eq(empty | near),
            receives.eq(saturate(available, 7)),
        ]

    def start(self, msn: Any) -> None:
        counts = dict.fromkeys(("receives_posted", "receives_taken"), msn - 1)
        self._m.d.sync += assign(self._s, rqmsn=msn, **counts)

    def _address(self, rqmsn: Any) -> Any:
        return self._options.stash_base | rqmsn[:5] & self._options.stash_mask

    def put(self, psn: Any) -> None:
        write, s = self._write, self._s
        self._ram.write(self._address(write.rqmsn), Cat(psn, write.immdt, write.dma_length))
        self._m.d.sync += assign(s, stashed=s.stashed | 1 << write.rqmsn[:5], stash_span=self._span)
        with self._m.If(self._oldest):
            self._m.d.sync += s.rqmsn.eq(write.rqmsn)

    def release_first(self) -> None:
        s = self._s
        self._m.d.sync += [s.stashed.eq(s.stashed & ~(1 << s.rqmsn[:5])), s.rqmsn.eq(s.rqmsn + 1)]
        self._m.d.sync += assign(
            s, stash_span=s.stash_span - 1, receives_taken=s.receives_taken + 1
        )
