"""A bank's orders to the cutter."""

from amaranth.hdl import Mux, Value, ValueLike

from mrc_rtl.lib.block import assign, held
from mrc_rtl.requestor.qp import Qp


class Packetiser:
    """A packet goes once its event has committed."""

    def __init__(self, qp: Qp) -> None:
        self._qp, self.order = qp, held(qp.m, qp.io.order.payload, "packet")
        self.pending = qp.engine.outbox("packet", qp.io.order.valid)
        m, settings = qp.m, qp.io.settings
        # 7.5.5.1: the DSCP says whether switches may trim.
        trimmable = Mux(self.order.rtx, settings.dscp_trimmable_retx, settings.dscp_trimmable)
        shared = Mux(qp.options.trimming, trimmable, settings.dscp_no_trim)
        own = Mux(self.order.rtx, qp.options.dscp_retx, qp.options.dscp)
        m.d.comb += assign(
            self.order,
            context=qp.number,
            profile=qp.path.profile,
            dscp=Mux(qp.options.own_dscp, own, shared),
            log_mtu=qp.log_mtu,
            tx_timestamp=qp.now,
        )

    def write(
        self, ev: Value, slot: Value, psn: Value, length: Value, *, ack_req: ValueLike, rtx: bool
    ) -> None:
        qp = self._qp
        qp.m.d.sync += assign(
            self.order,
            ev=ev,
            plane=qp.plane,
            slot=qp.shared_slot(slot),
            psn=psn,
            length=length,
            probe=0,
            ack_req=ack_req,
            rtx=rtx,
        )
        qp.m.d.sync += self.pending.eq(1)
        qp.m.d.comb += (qp.counts.tx_retransmits if rtx else qp.counts.tx_packets).eq(1)

    def probe(self, ev: Value, plane: Value, probe_id: Value) -> None:
        """7.4.6: it takes no PSN."""
        qp = self._qp
        qp.m.d.sync += assign(
            self.order, ev=ev, plane=plane, psn=probe_id, probe=1, ack_req=0, rtx=0
        )
        qp.m.d.sync += self.pending.eq(1)
        qp.m.d.comb += qp.counts.tx_probes.eq(1)
