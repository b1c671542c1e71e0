"""The span of PSNs that may be in the network."""

from amaranth.hdl import Value

from mrc_driver.config import MPR_UNIT
from mrc_rtl.lib.block import assign
from mrc_rtl.requestor.qp import Qp
from mrc_rtl.serial import near_before, smaller


class MprWindow:
    """7.4.4, 7.5.4: no PSN is sent above cack_psn + 128 * mpr, however much is SACKed."""

    def __init__(self, qp: Qp) -> None:
        self._qp = qp

    def allows(self, psn: Value) -> Value:
        s = self._qp.s
        return (psn - s.cack_psn)[:14] <= s.mpr * MPR_UNIT

    def is_last(self, psn: Value) -> Value:
        """No PSN after this one is allowed."""
        s = self._qp.s
        return (psn - s.cack_psn)[:14] >= s.mpr * MPR_UNIT

    def start(self, psn: Value) -> None:
        qp = self._qp
        qp.m.d.sync += assign(qp.s, next_psn=psn, scan_psn=psn, cack_psn=psn - 1, acked_psn=psn - 1)
        self.set_mpr(qp.options.mpr)

    def set_mpr(self, mpr: Value) -> None:
        qp = self._qp
        qp.m.d.sync += qp.s.mpr.eq(smaller(mpr, qp.config.mpr // MPR_UNIT))

    def advance(self, cack_psn: Value) -> None:
        """RELEASE must follow, to free the pages that this passes."""
        m, s = self._qp.m, self._qp.s
        m.d.sync += s.cack_psn.eq(cack_psn)
        with m.If(~near_before(cack_psn, s.scan_psn)):
            m.d.sync += s.scan_psn.eq(cack_psn + 1)
