"""The response that the running event takes, and where it stands among the QP's PSNs."""

from amaranth.hdl import Value, signed

from mrc_rtl.lib.block import Declared, field, view
from mrc_rtl.requestor.ports import REPLY
from mrc_rtl.requestor.qp import Qp
from mrc_rtl.serial import at_least_zero, saturate


class Standing(Declared):
    # From the event's second step.
    running = field()  # it names a QP that runs
    endpoint = field()  # 7.3: it answers an endpoint request
    from_peer = field()
    age = field(24)  # of the PSN that it is about
    cause_age = field(24)  # of the packet that caused it
    our_tail_probe = field()  # it answers the latest one
    newly = field(signed(24))  # 8.4: the rise of rcvd_bytes
    # From the third.
    outstanding = field()  # its PSN is above cack_psn, and was sent
    unacked = field()  # the same, above acked_psn
    future = field()  # its PSN was never sent
    stale = field()
    cause_known = field()  # that packet still has its record
    covers_head = field()  # the oldest work request ends at or before its PSN


class Reply:
    def __init__(self, qp: Qp) -> None:
        self._qp = qp
        self.taken = view(REPLY, "response")
        self.packet, self.bth = self.taken.packet, self.taken.packet.transport
        self.standing = Standing("reply", qp.whole)
        with qp.m.If(qp.engine.load):
            qp.m.d.sync += self.taken.eq(qp.io.response.payload)

    def ignore(self) -> None:
        self._qp.m.d.comb += self._qp.counts.drop_response_psn.eq(1)
        self._qp.finish()

    def inflight(self) -> Value:
        """As congestion control takes it."""
        return saturate(at_least_zero(self._qp.s.inflight), 24)
