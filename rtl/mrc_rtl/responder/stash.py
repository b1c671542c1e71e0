"""Immediate values, held until their message and all before it have arrived."""

from typing import Any

from amaranth.hdl import Cat, Module, Signal
from amaranth.lib import data

from mrc_driver.config import MAX_WIMM, NicConfig
from mrc_rtl.lib.block import view
from mrc_rtl.lib.ram import Ram
from mrc_rtl.serial import near_before

STATE = {
    "rqmsn": 16,  # the next Write with Immediate to complete; it takes receive rqmsn - 1
    "receives_posted": 16,
    "stashed": MAX_WIMM,  # by RQMSN modulo 32
}
_IMMEDIATE = data.StructLayout({"psn": 24, "value": 32, "length": 32})


class Stash:
    """One RAM for all QPs, of which the driver gives each a share."""

    def __init__(self, m: Module, config: NicConfig, s: Any, options: Any, write: Any) -> None:
        self._m, self._s, self._options, self._write = m, s, options, write
        self._ram = Ram(m, "stash", _IMMEDIATE, config.stash)
        self.first = view(_IMMEDIATE, "first_immediate")
        """The entry of `s.rqmsn`, two cycles after either changed."""
        self.first_due = Signal()
        """A cycle later still: it is held, and all up to it has arrived."""
        ahead = Signal(16, reset_less=True)
        available = Signal(16, reset_less=True)
        self.fits = Signal(name="stash_fits")
        self.has_receive = Signal()
        """Of the request, two cycles after its load."""
        m.d.sync += [
            self.first.eq(self._ram.read(self._address(s.rqmsn), old_row=False)),
            self.first_due.eq(
                s.stashed.bit_select(s.rqmsn[:5], 1) & ~near_before(s.cack_psn, self.first.psn)
            ),
            ahead.eq(write.rqmsn - s.rqmsn),
            available.eq(s.receives_posted - s.rqmsn + 1),
            self.fits.eq((ahead < options.max_wimm) & (ahead < MAX_WIMM)),
            self.has_receive.eq(ahead < available),
        ]

    def _address(self, rqmsn: Any) -> Any:
        return self._options.stash_base | rqmsn[:5] & self._options.stash_mask

    def put(self, psn: Any) -> None:
        write, s = self._write, self._s
        self._ram.write(self._address(write.rqmsn), Cat(psn, write.immdt, write.dma_length))
        self._m.d.sync += s.stashed.eq(s.stashed | 1 << write.rqmsn[:5])

    def release_first(self) -> None:
        s = self._s
        self._m.d.sync += [s.stashed.eq(s.stashed & ~(1 << s.rqmsn[:5])), s.rqmsn.eq(s.rqmsn + 1)]
