"""The responder: check, admit and answer each request."""

from enum import auto
from typing import Any

from amaranth.hdl import Module, Mux, Signal, Value, ValueLike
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
from mrc_rtl.lib.block import Block, Declared, Struct, assign, copy, field
from mrc_rtl.lib.pipeline import Pipeline, overlaps
from mrc_rtl.lib.sequencer import Source
from mrc_rtl.lib.steps import Steps, wait
from mrc_rtl.requestor.ports import NOTE
from mrc_rtl.responder.pending import PENDING, Kind
from mrc_rtl.responder.replies import Replies
from mrc_rtl.responder.sack_bitmap import SackBitmap
from mrc_rtl.responder.screening import Screened, Screening
from mrc_rtl.responder.stash import Stash

_NOTE_EVERY = 32  # packets per plane


class Step(Steps):
    DOORBELL = auto()
    COMMAND = auto()
    FENCE = auto()
    FAIL = auto()
    ADMIT = auto()
    WEIGH = auto()
    JUDGE = auto()
    ACK_OWED = auto()
    NAK = auto()
    RECORDED = auto()
    STASH_READ = auto()
    STASH_LOAD = auto()
    STASH_TEST = auto()
    STASH = auto()
    TRIGGER = auto()
    SACK = auto()


class _Qp(Declared):
    """The responder's half of a QP, but for the parts that the bitmap and the stash keep."""

    state = field(2)
    trigger_cnt = field(21)  # 7.5.2: bytes since the last SACK
    rcvd_bytes = field(32)
    admitted = field(lambda config: range(_NOTE_EVERY * config.planes))  # since the last note
    ack_wanted = field()  # prev_ar of 7.5.2: an AckReq packet arrived above a gap
    ack_owed = field()  # cack_psn has moved since the last transport ACK


class _Request(Declared):
    """What is known of a request when it is loaded."""

    running = field()  # its QP is
    from_peer = field()
    valid = field()  # 6.3.5: its opcode and lengths are
    allowed = field()  # by its key
    good = field()  # all of these, and nothing but its PSN can stop it
    beyond = field()  # its PSN is outside the window, on either side
    old = field()  # 6.3.1: under 2^23 behind the expected PSN
    ancient = field()  # 7.5.2.2: too old for ack_psn_offset
    stashing = field()  # immediate values are held, or it has one
    triggered = field()  # 7.5.2: if admitted, it draws a SACK


class _Answer(Declared):
    admitted = field()
    repeat = field()  # the request is a duplicate
    then_ack = field()
    syndrome = field(2)  # the low bits of a NAK's


class Responder(Block):
    """Decides at once; its replies then wait in the commit stage for the writes before them.

    A write takes 2 cycles, in order or not, and 4 more when cack_psn leaves a word of the bitmap
    with a gap above it. A SACK takes 1 more, or 6 while there is a gap. Where packets come too
    slowly for `overlaps`, each event takes another 3.

    Latency: 5 cycles from `request` to `placement`, and those of a SACK.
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
                "room": In(1),  # in both queues, for the events of all stages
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
        self.pipeline = pipeline = Pipeline(m, config, overlap=overlaps(config))
        self.s, self.loading, _ = pipeline.keep(_Qp)
        offered = io.request.payload
        waiting = pipeline.waiting(offered, "request")
        self.packet = packet = pipeline.running(waiting, "packet")
        self.bth = bth = packet.transport
        self.screening = screening = Screening(m, config, io.bus, pipeline, offered, waiting)
        options = Table(m, config, io.bus, Op.SET_RESPONDER).read_registered(pipeline.fetch_context)
        self.options = pipeline.running(options, "options")
        psns = offered.transport.psn, waiting.transport.psn
        self.bitmap = bitmap = SackBitmap(m, config, pipeline, *psns)
        self.stash = Stash(m, config, pipeline, bitmap.s.cack_psn, self.options, bth.ext.write)
        self.replies = Replies(m, io.pending)
        self.x, self.answer = _Request("is", config), _Answer("answer", config)
        self.now = Signal(32, reset_less=True)
        self.posted = pipeline.running(
            pipeline.waiting(io.doorbell.payload.index, "posted"), "posted"
        )
        self.note = pipeline.outbox("note", io.note.valid)
        self.screened = screened = Screened("packet", config)
        m.d.comb += screened.flat.eq(pipeline.running(screening.x.flat, "screened"))
        m.d.comb += bitmap.ends_message.eq(screened.ends)
        with m.If(pipeline.load):
            self._locate(options)
        self._outputs()

        go = io.room & ~io.bus.hold
        ports = {
            Event.COMMAND: (io.command, io.bus.index, Step.COMMAND),
            Event.REQUESTOR_ERROR: (io.requestor_error, io.requestor_error.payload, Step.FAIL),
            Event.COMMIT_ERROR: (io.commit_error, io.commit_error.payload, Step.FAIL),
            Event.DOORBELL: (io.doorbell, io.doorbell.payload.queue, Step.DOORBELL),
            Event.REQUEST: (io.request, screening.context, Step.ADMIT),
        }
        sources = {
            int(e): Source(p.valid & go, c, p.ready, step) for e, (p, c, step) in ports.items()
        }
        with pipeline.steps(sources):
            self._host_steps()
            self._request_steps()
            self._refusal_steps()
            self._stash_steps()
            self._sack_steps()

    def _outputs(self) -> None:
        m, io, pipeline, packet = self.m, self.io, self.pipeline, self.packet
        request = named(m, pipeline.event == Event.REQUEST)
        m.d.comb += io.placement.valid.eq(pipeline.write_back & request)
        m.d.comb += assign(
            io.placement.payload,
            plane=packet.plane,
            write=self.answer.admitted & self.screened.has_payload,
            address=pipeline.running(self.screening.bus_address, "bus_address"),
        )
        m.d.comb += io.note.payload.context.eq(pipeline.context)
        m.d.comb += assign(io, seal=pipeline.between, idle=pipeline.idle)

        entry, asked = io.pending.payload, argument(io.bus, Op.SEND_ENDPOINT)
        m.d.comb += assign(entry, context=pipeline.context, admitted=self.now)
        m.d.comb += copy(entry, self.answer, ("repeat", "then_ack"))
        self.replies.fill(
            self.config, packet, self.options, asked, self.bitmap, self.stash, self.s.rcvd_bytes
        )

        state = self.s.signals | self.bitmap.final.signals | self.stash.s.signals
        m.d.comb += io.trace.valid.eq(pipeline.write_back)
        m.d.comb += assign(
            io.trace.payload,
            event=pipeline.event,
            context=pipeline.context,
            now=self.now,
            plane=Mux(request, packet.plane, 0),
            **{name: state[name] for name in trace.RESPONDER_STATE.fields},
        )

    def _tell_requestor(self, *, failed: bool) -> None:
        self.m.d.sync += [self.note.eq(1), self.io.note.payload.failed.eq(failed)]

    def _host_steps(self) -> None:
        m, s, pipeline, bus = self.m, self.s, self.pipeline, self.io.bus
        with m.State(Step.DOORBELL):
            with m.If(s.state == QpState.RUNNING):
                m.d.sync += self.stash.s.receives_posted.eq(self.posted)
            pipeline.finish()
        with m.State(Step.COMMAND):
            m.next = Step.FENCE
            with m.If(bus.op[Op.SEND_ENDPOINT]):
                self.replies.push(Kind.ENDPOINT_SEND)
            with m.Elif(bus.op[Op.START_RESPONDER] & (s.state == QpState.RESET)):
                first = argument(bus, Op.START_RESPONDER)
                m.d.sync += [s.state.eq(QpState.RUNNING), self.bitmap.s.msn.eq(first.msn - 1)]
                self.stash.start(first.msn)
                self.bitmap.start(first.psn)
            with m.Elif(bus.op[Op.FAIL_QP]):
                m.next = Step.FAIL
            with m.Elif(bus.op[Op.RESET_QP]):
                for part in (s, self.bitmap.s, self.stash.s):
                    part.clear(m)
        self.bitmap.start_steps(then=Step.FENCE)
        with m.State(Step.FENCE):
            self.replies.push(Mux(bus.op[Op.RESET_QP], Kind.RESET, Kind.FENCE))
            pipeline.finish()
        with m.State(Step.FAIL):
            with m.If(s.state == QpState.RUNNING):
                m.d.sync += s.state.eq(QpState.ERROR)
                with m.If(self.options.max_wimm != 0):
                    self.replies.push(Kind.FLUSH)
                with m.If(pipeline.event.matches(Event.COMMIT_ERROR, Event.REQUEST)):
                    self._tell_requestor(failed=True)
            with m.If(pipeline.event == Event.COMMAND):
                m.next = Step.FENCE
            with m.Else():
                pipeline.finish()

    def _locate(self, options: Struct) -> None:
        """Compare the waiting request with the state that is being loaded."""
        m, screened, allowed = self.m, self.screening.x, self.screening.allowed
        distance = self.bitmap.distance
        units = distance[(MPR_UNIT - 1).bit_length() :]
        running = screened.exists & (self.loading.state == QpState.RUNNING)
        from_peer = ~screened.differs.any()
        agrees = screened.agrees | ~screened.only & ~options.check_length
        valid = named(m, screened.sized & screened.within & agrees)
        plain = ~screened.headers_only & ~screened.immediate
        count = named(m, self.loading.trigger_cnt + screened.weight, len(self.s.trigger_cnt))
        m.d.sync += assign(
            self.x,
            running=running,
            from_peer=from_peer,
            valid=valid,
            allowed=allowed,
            good=running & from_peer & valid & allowed & plain,
            beyond=(units >= options.mpr) | (units >= self.config.mpr // MPR_UNIT),
            old=distance[23] & distance[:23].any(),
            ancient=~(distance[16:].all() & (distance[15] | distance[:15].all())),
            stashing=screened.immediate | (self.stash.loading.stash_span != 0),
            triggered=screened.asks | (count > options.sack_threshold),
        )
        m.d.sync += [self.now.eq(self.io.now), *assign(self.answer, admitted=0, repeat=0)]

    def _request_steps(self) -> None:
        m, x = self.m, self.x
        with m.State(Step.ADMIT):
            # 6.3.1, 6.3.2: a new PSN in the window is placed, in any order.
            with m.If(x.good & ~x.beyond & ~self.bitmap.seen):
                self._admit()
            with m.Elif(self.screened.immediate):
                m.next = Step.WEIGH
            with m.Else():
                m.next = Step.JUDGE
        wait(m, Step.WEIGH, Step.JUDGE)
        with m.State(Step.JUDGE):
            self._judge()
        self.bitmap.next_word_steps(self._recorded, otherwise=Step.RECORDED)
        with m.State(Step.RECORDED):
            self._recorded()

    def _judge(self) -> None:
        """All but a plain write in the window, which needs none of this."""
        m, io, x, screened, finish = self.m, self.io, self.x, self.screened, self.pipeline.finish
        counts, probe, headers_only = io.counts, screened.probe, screened.headers_only
        with m.If(screened.immediate):
            self.stash.weighed()
        with m.If(screened.endpoint):
            self.replies.push(Kind.ENDPOINT_ANSWER)
            finish()
        with m.Elif(~x.running | ~x.from_peer):
            m.d.comb += assign(counts, drop_request_qp=~x.running, drop_request_source=x.running)
            finish()
        with m.Elif(probe):  # 7.4.6: it draws a SACK, trimmed or not
            m.next = Step.SACK
        with m.Elif(x.old | ~x.beyond & self.bitmap.seen):
            # 6.3.1: a duplicate is acknowledged again. 7.5.3: unless it is trimmed.
            m.d.comb += counts.drop_duplicate.eq(1)
            m.d.sync += self.answer.repeat.eq(1)
            with m.If(headers_only):
                self._payload_lost()
            with m.Elif(x.old & x.ancient):
                self._ack()
                finish()
            with m.Else():
                m.next = Step.SACK
        with m.Elif(x.beyond):  # 6.3.1 drops it silently, yet 7.4.4 has a NACK for it
            m.d.comb += counts.drop_out_of_window.eq(1)
            self._nack_if(io.settings.nack_out_of_window, Reason.PSN_OOR_WINDOW)
        with m.Elif(headers_only):
            m.d.comb += counts.drop_trimmed.eq(1)
            self._payload_lost()
        with m.Elif(~x.valid | screened.immediate & ~self.stash.fits):  # 6.3.5
            self._refuse(counts.drop_invalid_request, Syndrome.INVALID_REQUEST)
        with m.Elif(~x.allowed):
            self._refuse(counts.drop_access, Syndrome.ACCESS_ERROR)
        with m.Elif(~self.stash.has_receive):  # 6.3.3: there is no RNR retry
            self._refuse(counts.drop_no_receive, Syndrome.OPERATION_ERROR)
        with m.Else():
            m.d.sync += x.good.eq(1)
            m.next = Step.ADMIT

    def _payload_lost(self) -> None:
        """7.5.3: a trim is NACKed if that was negotiated, and a lack of buffer always is."""
        no_buffer = self.packet.trim == Trim.NO_BUFFER
        # The other two values of `trim` are their reasons' codes.
        reason = Mux(no_buffer, Reason.NO_PKT_BUFFER, self.packet.trim)
        self._nack_if(self.options.trim_nack | no_buffer, reason)

    def _nack_if(self, condition: Value, reason: ValueLike) -> None:
        with self.m.If(condition):
            self.replies.push(Kind.NACK, reason)
        self.pipeline.finish()

    def _ack(self) -> None:
        """7.5.5: a transport ACK's PSN is cack_psn."""
        self.replies.push(Kind.ACK, Syndrome.ACK, cack=True)
        self.m.d.sync += self.s.ack_owed.eq(0)

    def _refuse(self, counter: Value, syndrome: Syndrome) -> None:
        self.m.d.comb += counter.eq(1)
        self.m.d.sync += self.answer.syndrome.eq(syndrome & 3)
        self.m.next = Step.ACK_OWED

    def _refusal_steps(self) -> None:
        """6.3.5: a NAK, after which both halves of the QP fail."""
        m = self.m
        with m.State(Step.ACK_OWED):
            # A NAK acknowledges nothing, so messages that are whole get their ACK first.
            with m.If(self.s.ack_owed):
                self._ack()
            m.next = Step.NAK
        with m.State(Step.NAK):
            self.replies.push(Kind.ACK, Syndrome.INVALID_REQUEST & ~3 | self.answer.syndrome)
            m.next = Step.FAIL

    def _admit(self) -> None:
        m, s, screened = self.m, self.s, self.screened
        m.d.comb += assign(self.io.counts, rx_admitted=1, rx_ecn=self.packet.ce)
        m.d.sync += self.answer.admitted.eq(1)
        with m.If(screened.has_payload):
            self.replies.push(Kind.WRITE)
        with m.If(screened.immediate):
            self.stash.put(self.bth.psn)
        with m.If(s.admitted.all()):
            self._tell_requestor(failed=False)
        m.d.sync += assign(
            s,
            admitted=s.admitted + 1,
            rcvd_bytes=s.rcvd_bytes + (self.packet.udp_length + 40),  # 8.3.1: the nominal size
            trigger_cnt=s.trigger_cnt + screened.weight,
            ack_owed=s.ack_owed | self.bitmap.moved,
        )
        self.bitmap.record(self._recorded)

    def _recorded(self) -> None:
        with self.m.If(self.bitmap.moved & self.x.stashing):
            self.m.next = Step.STASH_READ
        with self.m.Else():
            self._trigger()

    def _stash_steps(self) -> None:
        """6.3.2: receives complete in the order of sending, each after all earlier packets."""
        m = self.m
        wait(m, Step.STASH_READ, Step.STASH_LOAD, Step.STASH_TEST, Step.STASH)
        with m.State(Step.STASH):
            m.next = Step.TRIGGER
            with m.If(self.stash.first_due):
                self.replies.push(Kind.RECEIVE)
                self.stash.release_first()
                with m.If(self.stash.s.stash_span != 1):
                    m.next = Step.STASH_READ
        with m.State(Step.TRIGGER):
            self._trigger()

    def _trigger(self) -> None:
        """7.5.2: after an AckReq above a gap, another SACK follows when the gaps close."""
        m, s, whole = self.m, self.s, self.bitmap.whole
        m.d.sync += s.ack_wanted.eq((s.ack_wanted | self.bth.ack_req) & ~whole)
        with m.If(self.x.triggered | s.ack_wanted & whole):
            m.next = Step.SACK
        with m.Else():
            self.bitmap.note_silent()
            self.pipeline.finish()

    def _sack_steps(self) -> None:
        m, s = self.m, self.s

        def push() -> None:
            self.replies.push(Kind.SACK, Syndrome.ACK, cack=True)
            self.pipeline.finish()

        with m.State(Step.SACK):
            # 6.3.1 asks for ACKs as in RC. One goes with each SACK for which cack_psn has moved,
            # and with that for a probe or a duplicate, lest the last was lost.
            m.d.sync += self.answer.then_ack.eq(s.ack_owed | ~self.answer.admitted)
            m.d.sync += assign(s, trigger_cnt=0, ack_owed=0)
            self.bitmap.slice(push)
        self.bitmap.slice_steps(push)
