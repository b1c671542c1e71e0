"""The responder: check, admit and answer each request."""

from itertools import pairwise
from typing import Any

from amaranth.hdl import Module, Mux, Signal
from amaranth.lib import stream
from amaranth.lib.wiring import In, Out

from mrc_driver import trace
from mrc_driver.commands import Op, QpState
from mrc_driver.config import MPR_UNIT, NicConfig
from mrc_driver.trace import ResponderEvent as Event
from mrc_rtl.descriptors import PLACEMENT, RX_PACKET, Reason, Syndrome, Trim
from mrc_rtl.host.contract import (
    COMMAND_BUS,
    COUNTS,
    DOORBELL,
    SETTINGS,
    Table,
    argument,
    pulse,
    struct,
)
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Block, Fields, assign, copy, view
from mrc_rtl.lib.sequencer import Sequencer, Source
from mrc_rtl.requestor.ports import NOTE
from mrc_rtl.responder import sack_bitmap, stash
from mrc_rtl.responder.pending import PENDING, Kind
from mrc_rtl.responder.replies import Replies
from mrc_rtl.responder.screening import SCREENED, Screening

_NOTE_EVERY = 32  # packets per plane


class Responder(Block):
    """Decides at once; its replies then wait in the commit stage for the writes before them.

    A write takes 3 cycles, 2 more if it closes a gap, and 4 or 10 more if it causes a SACK.
    """

    def __init__(self, config: NicConfig) -> None:
        self._config = config
        super().__init__(
            {
                "bus": In(COMMAND_BUS),
                "settings": In(SETTINGS),
                "now": In(32),
                "command": In(stream.Signature(0)),
                "requestor_error": In(stream.Signature(range(config.qps))),
                "commit_error": In(stream.Signature(range(config.qps))),
                "doorbell": In(stream.Signature(DOORBELL)),
                "request": In(stream.Signature(RX_PACKET)),
                "placement": Out(stream.Signature(PLACEMENT, always_ready=True)),
                "note": Out(stream.Signature(NOTE)),
                "pending": Out(stream.Signature(PENDING, always_ready=True)),
                "seal": Out(1),  # all that has been pushed belongs to finished events
                "room": In(1),  # in both queues, for two events
                "idle": Out(1),
                "counts": Out(COUNTS),
                "trace": Out(pulse(struct(trace.RESPONDER))),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        _Logic(m, self._config, self)
        return m


class _Logic:
    def __init__(self, m: Module, config: NicConfig, io: Responder) -> None:
        self.m, self.config, self.io = m, config, io
        state = {
            "state": 2,
            **sack_bitmap.STATE,
            **stash.STATE,
            "trigger_cnt": 21,
            "rcvd_bytes": 32,
            "admitted": range(_NOTE_EVERY * config.planes),
            "ack_wanted": 1,  # an AckReq packet arrived above a gap
            "ack_owed": 1,  # cack_psn has moved since the last transport ACK
        }
        self.engine = engine = Sequencer(m, state, config.qps)
        self.s = s = engine.s
        m.submodules.screening = screening = Screening(config)
        m.d.comb += assign(screening, bus=io.bus, packet=io.request.payload)
        self.screened = view(SCREENED, "screened")
        self.options = Table(m, config, io.bus, Op.SET_RESPONDER).held(
            engine.next_context, engine.load
        )
        self.packet = packet = view(RX_PACKET, "request")
        self.bth, self.write = packet.transport, packet.transport.ext.write
        self.bitmap = sack_bitmap.SackBitmap(m, config, engine, io.request.payload.transport.psn)
        self.stash = stash.Stash(m, config, s, self.options, self.write)
        self.now = Signal(32, reset_less=True)
        self.posted = Signal(16, reset_less=True)
        self.replies = Replies(m, engine, io.pending, packet, self.options, self.now)
        self.entry = self.replies.entry
        self.note = engine.outbox("note", io.note.valid)
        self.place = engine.outbox("placement", io.placement.valid)
        flags = "running valid good beyond old ancient moved in_order stashing triggered"
        self.x = Fields("is", dict.fromkeys(flags.split(), 1))

        m.d.comb += assign(
            io.placement.payload, plane=packet.plane, address=self.screened.bus_address
        )
        m.d.comb += io.note.payload.context.eq(engine.context)
        m.d.comb += assign(io, seal=engine.between, idle=engine.idle)
        with m.If(engine.load):
            m.d.sync += [self.now.eq(io.now), self.posted.eq(io.doorbell.payload.index)]
        with m.If(io.request.ready):
            m.d.sync += [packet.eq(io.request.payload), self.screened.eq(screening.result)]

        go = io.room & ~io.bus.hold
        ports = {
            Event.COMMAND: (io.command, io.bus.index, "COMMAND"),
            Event.REQUESTOR_ERROR: (io.requestor_error, io.requestor_error.payload, "FAIL"),
            Event.COMMIT_ERROR: (io.commit_error, io.commit_error.payload, "FAIL"),
            Event.DOORBELL: (io.doorbell, io.doorbell.payload.queue, "DOORBELL"),
            Event.REQUEST: (io.request, screening.context, "LOCATE"),
        }
        sources = {
            int(e): Source(p.valid & go, c, p.ready, step) for e, (p, c, step) in ports.items()
        }
        with engine.steps(sources):
            self._host_steps()
            self._check_steps()
            self.bitmap.advance_steps(then=self._after_advance)
            self._stash_steps()
            self._trigger_step()
            self.replies.steps(self.bitmap, self.screened.probe)

        m.d.comb += io.trace.valid.eq(engine.write_back)
        m.d.comb += copy(io.trace.payload, s, trace.RESPONDER_STATE.fields)
        m.d.comb += assign(
            io.trace.payload,
            event=engine.event,
            context=engine.context,
            now=self.now,
            plane=Mux(engine.event == Event.REQUEST, packet.plane, 0),
        )

    def _tell_requestor(self, *, failed: bool) -> None:
        self.m.d.sync += [self.note.eq(1), self.io.note.payload.failed.eq(failed)]

    def _host_steps(self) -> None:
        m, s, engine, bus = self.m, self.s, self.engine, self.io.bus
        with m.State("DOORBELL"):
            with m.If(s.state == QpState.RUNNING):
                m.d.sync += s.receives_posted.eq(self.posted)
            engine.finish()
        with m.State("COMMAND"):
            m.next = "FENCE"
            with m.If(bus.op[Op.SEND_ENDPOINT]):
                ask = argument(bus, Op.SEND_ENDPOINT)
                self.replies.push(Kind.ENDPOINT_SEND)
                plane = ask.ev[: (self.config.evs - 1).bit_length()] // self.config.evs_per_plane
                m.d.sync += [self.entry.body.endpoint.eq(ask), self.entry.plane.eq(plane)]
            with m.Elif(bus.op[Op.START_RESPONDER] & (s.state == QpState.RESET)):
                first = argument(bus, Op.START_RESPONDER)
                m.d.sync += assign(s, state=QpState.RUNNING, msn=first.msn - 1)
                self.stash.start(first.msn)
                self.bitmap.start(first.psn)
                m.next = "CLEAR"
            with m.Elif(bus.op[Op.FAIL_QP]):
                m.next = "FAIL"
            with m.Elif(bus.op[Op.RESET_QP]):
                s.clear(m)
        self.bitmap.clear_steps(then="FENCE")
        with m.State("FENCE"):
            self.replies.push(Mux(bus.op[Op.RESET_QP], Kind.RESET, Kind.FENCE))
            engine.finish()
        with m.State("FAIL"):
            with m.If(s.state == QpState.RUNNING):
                m.d.sync += s.state.eq(QpState.ERROR)
                with m.If(self.options.max_wimm != 0):
                    self.replies.push(Kind.FLUSH)
                    m.d.sync += self.entry.body.receive.cq.eq(self.options.cq)
                with m.If(engine.event.matches(Event.COMMIT_ERROR, Event.REQUEST)):
                    self._tell_requestor(failed=True)
            with m.If(engine.event == Event.COMMAND):
                m.next = "FENCE"
            with m.Else():
                engine.finish()

    def _check_steps(self) -> None:
        m, s, x, screened = self.m, self.s, self.x, self.screened
        with m.State("LOCATE"):
            distance = named(m, screened.previous_psn - s.cack_psn, 24)
            units = distance[(MPR_UNIT - 1).bit_length() :]
            moved = named(m, screened.previous_psn == s.cack_psn)
            running = screened.exists & (s.state == QpState.RUNNING)
            agrees = screened.agrees | ~screened.only & ~self.options.check_length
            valid = named(m, screened.sized & agrees)
            plain = ~screened.headers_only & ~screened.immediate
            count = named(m, s.trigger_cnt + screened.weight, len(s.trigger_cnt))
            m.d.sync += assign(
                x,
                running=running,
                valid=valid,
                good=running & screened.from_peer & valid & screened.allowed & plain,
                beyond=(units >= self.options.mpr) | (units >= self.config.mpr // MPR_UNIT),
                old=distance[23] & distance[:23].any(),
                ancient=distance < (1 << 24) - (1 << 15) - 1,  # too old for ack_psn_offset
                moved=moved,
                in_order=moved & (s.ooo_count == 0),
                stashing=screened.immediate | s.stashed.any(),
                triggered=count > self.options.sack_threshold,
            )
            m.d.sync += [self.place.eq(1), self.io.placement.payload.write.eq(0)]
            m.d.sync += self.replies.always_ack.eq(1)
            self.bitmap.locate(self.bth.psn)
            m.next = "ADMIT"
        with m.State("ADMIT"):
            with m.If(x.good & ~x.beyond & ~self.bitmap.seen):
                self._admit()
            with m.Else():
                m.next = "JUDGE"
        with m.State("JUDGE"):
            self._judge()

    def _judge(self) -> None:
        """All but a plain write in the window, which needs none of this."""
        m, io, packet, bth, finish = self.m, self.io, self.packet, self.bth, self.engine.finish
        x, screened, counts = self.x, self.screened, io.counts
        probe, headers_only = screened.probe, screened.headers_only
        with m.If(screened.endpoint):
            self.replies.push(Kind.ENDPOINT_ANSWER)
            answer = self.entry.body.endpoint
            m.d.sync += copy(answer, bth.ext.endpoint, ("op", "port_status_mask"))
            m.d.sync += assign(answer, dest_ip=packet.source_ip, dest_mac=packet.source_mac)
            m.d.sync += assign(answer, ipv6=packet.ipv6, id=bth.psn)
            finish()
        with m.Elif(~x.running | ~screened.from_peer):
            m.d.comb += assign(counts, drop_request_qp=~x.running, drop_request_source=x.running)
            finish()
        with m.Elif(probe | x.old | ~x.beyond & self.bitmap.seen):
            m.d.comb += counts.drop_duplicate.eq(~probe)
            m.d.sync += self.replies.repeat.eq(~probe)
            with m.If(headers_only & ~probe):
                self._payload_lost()
            with m.Elif(~probe & x.old & x.ancient):
                m.d.sync += self.replies.syndrome.eq(Syndrome.ACK)
                m.next = "ACK"
            with m.Else():
                m.next = "SLICE"
        with m.Elif(x.beyond):
            m.d.comb += counts.drop_out_of_window.eq(1)
            self._nack_if(io.settings.nack_out_of_window, Reason.PSN_OOR_WINDOW)
        with m.Elif(headers_only):
            m.d.comb += counts.drop_trimmed.eq(1)
            self._payload_lost()
        with m.Elif(~x.valid | screened.immediate & ~self.stash.fits):
            self._refuse(counts.drop_invalid_request, Syndrome.INVALID_REQUEST)
        with m.Elif(~screened.allowed):
            self._refuse(counts.drop_access, Syndrome.ACCESS_ERROR)
        with m.Elif(~self.stash.has_receive):
            self._refuse(counts.drop_no_receive, Syndrome.OPERATION_ERROR)
        with m.Else():
            m.d.sync += x.good.eq(1)
            m.next = "ADMIT"

    def _payload_lost(self) -> None:
        no_buffer = self.packet.trim == Trim.NO_BUFFER
        # The other two values of `trim` are their reasons' codes.
        reason = Mux(no_buffer, Reason.NO_PKT_BUFFER, self.packet.trim)
        self._nack_if(self.options.trim_nack | no_buffer, reason)

    def _nack_if(self, condition: Any, reason: Any) -> None:
        m = self.m
        m.d.sync += self.replies.reason.eq(reason)
        with m.If(condition):
            m.next = "NACK"
        with m.Else():
            self.engine.finish()

    def _refuse(self, counter: Any, syndrome: Syndrome) -> None:
        self.m.d.comb += counter.eq(1)
        self.m.d.sync += [self.replies.syndrome.eq(syndrome), self.replies.always_ack.eq(0)]
        # A NAK acknowledges nothing, so messages that are whole get their ACK first.
        self.m.next = "ACK"

    def _admit(self) -> None:
        m, s, x, io, screened, psn = self.m, self.s, self.x, self.io, self.screened, self.bth.psn
        m.d.comb += assign(io.counts, rx_admitted=1, rx_ecn=self.packet.ce)
        with m.If(screened.has_payload):
            m.d.sync += io.placement.payload.write.eq(1)
            self.replies.push(Kind.WRITE, psn)
        with m.If(screened.immediate):
            self.stash.put(psn)
        with m.If(s.admitted.all()):
            self._tell_requestor(failed=False)
        m.d.sync += assign(
            s,
            admitted=s.admitted + 1,
            rcvd_bytes=s.rcvd_bytes + screened.nominal_size,
            trigger_cnt=s.trigger_cnt + screened.weight,
            ack_owed=s.ack_owed | x.moved,
        )
        m.d.sync += self.replies.always_ack.eq(0)
        with m.If(x.in_order):
            self.bitmap.step_over(psn, screened.ends)
        with m.Else():
            self.bitmap.record(psn, screened.ends)
        with m.If(x.moved & ~x.in_order):
            m.next = "ADVANCE_CLEAR"
        with m.Elif(x.moved & x.stashing):
            m.next = "STASH_READ"
        with m.Elif(screened.asks | x.triggered):
            m.next = "TRIGGER"
        with m.Else():
            self.bitmap.note_silent(psn, x.moved)
            self.engine.finish()

    def _after_advance(self) -> None:
        with self.m.If(self.x.stashing):
            self.m.next = "STASH_READ"
        with self.m.Else():
            self.m.next = "TRIGGER"

    def _stash_steps(self) -> None:
        m, s, first = self.m, self.s, self.stash.first
        for step, following in pairwise(("STASH_READ", "STASH_LOAD", "STASH_TEST", "STASH")):
            with m.State(step):
                m.next = following
        with m.State("STASH"):
            m.next = "TRIGGER"
            with m.If(self.stash.first_due):
                self.replies.push(Kind.RECEIVE, first.psn)
                receive = self.entry.body.receive
                m.d.sync += assign(receive, cq=self.options.cq, index=s.receives_taken)
                m.d.sync += copy(receive, first, ("value", "length"))
                self.stash.release_first()
                m.next = "STASH_READ"

    def _trigger_step(self) -> None:
        m, s, x = self.m, self.s, self.x
        with m.State("TRIGGER"):
            whole = named(m, s.ooo_count == 0)
            m.d.sync += s.ack_wanted.eq((s.ack_wanted | self.bth.ack_req) & ~whole)
            with m.If(self.screened.asks | x.triggered | s.ack_wanted & whole):
                m.next = "SLICE"
            with m.Else():
                self.bitmap.note_silent_advance()
                self.engine.finish()
