"""The responder: check, admit and answer each request."""

from typing import Any

from amaranth.hdl import Module, Mux, Signal
from amaranth.lib import stream
from amaranth.lib.wiring import In, Out

from mrc_driver import trace
from mrc_driver.commands import Op, QpState
from mrc_driver.config import FIRST_QP, MPR_UNIT, NicConfig
from mrc_driver.trace import ResponderEvent as Event
from mrc_rtl.descriptors import ENDPOINT_QP, PLACEMENT, RX_PACKET, Opcode, Reason, Syndrome, Trim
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
from mrc_rtl.host.regions import RegionCheck
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Block, Fields, assign, copy, view
from mrc_rtl.lib.sequencer import Sequencer, Source
from mrc_rtl.responder import sack_bitmap, stash
from mrc_rtl.responder.pending import NOTE, PENDING, Kind
from mrc_rtl.serial import larger

_NOTE_EVERY = 32  # packets per plane
_ONLY = (Opcode.WRITE_ONLY, Opcode.WRITE_ONLY_IMM)
_LAST = (Opcode.WRITE_LAST, Opcode.WRITE_LAST_IMM)
_IMMEDIATE = (Opcode.WRITE_LAST_IMM, Opcode.WRITE_ONLY_IMM)


class Responder(Block):
    """Decides at once; its replies then wait in the commit stage for the writes before them.

    A write takes 5 cycles, 2 more if it closes a gap, and 9 more if it causes a SACK.
    """

    def __init__(self, config: NicConfig) -> None:
        self._config = config
        super().__init__(
            {
                "bus": In(COMMAND_BUS),
                "settings": In(SETTINGS),
                "now": In(32),
                "command": In(stream.Signature(0)),
                "requestor_error": In(stream.Signature(14)),
                "commit_error": In(stream.Signature(14)),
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
        peer = ("dest_ip", "ipv6", "log_mtu", "pd")
        self.path = Table(m, config, io.bus, Op.SET_PATH, *peer).held(
            engine.next_context, engine.load
        )
        self.options = Table(m, config, io.bus, Op.SET_RESPONDER).held(
            engine.next_context, engine.load
        )
        self.packet = packet = view(RX_PACKET, "request")
        self.bth, self.write = packet.transport, packet.transport.ext.write
        self.bitmap = sack_bitmap.SackBitmap(m, config, s, engine.context)
        self.stash = stash.Stash(m, config, s, self.options, self.write)
        self.now, self.posted = Signal(32), Signal(16)
        self.entry = view(PENDING, "entry")
        self.note = engine.outbox("note", io.note)
        self.place = engine.outbox("placement", io.placement)
        self.syndrome, self.reason = Signal(8), Signal(8)
        self.always_ack, self.moved, self.repeat = Signal(), Signal(), Signal()

        m.submodules.regions = self.regions = regions = RegionCheck(config, remote=True)
        m.d.comb += assign(regions, bus=io.bus, key=self.write.r_key, pd=self.path.pd)
        m.d.comb += assign(regions, address=self.write.va, length=packet.payload_length)
        m.d.comb += assign(io.placement.payload, plane=packet.plane, address=regions.bus_address)
        m.d.comb += io.note.payload.context.eq(engine.context)
        m.d.comb += assign(io, seal=engine.between, idle=engine.idle)
        m.d.comb += io.pending.payload.eq(self.entry)
        m.d.sync += io.pending.valid.eq(0)
        with m.If(engine.load):
            m.d.sync += self.repeat.eq(0)
            m.d.sync += [self.now.eq(io.now), self.posted.eq(io.doorbell.payload.index)]
        with m.If(io.request.ready):
            m.d.sync += packet.eq(io.request.payload)

        go = io.room & ~io.bus.hold
        dest_qp = io.request.payload.transport.dest_qp
        ports = {
            Event.COMMAND: (io.command, io.bus.index, "COMMAND"),
            Event.REQUESTOR_ERROR: (io.requestor_error, io.requestor_error.payload, "FAIL"),
            Event.COMMIT_ERROR: (io.commit_error, io.commit_error.payload, "FAIL"),
            Event.DOORBELL: (io.doorbell, io.doorbell.payload.queue, "DOORBELL"),
            Event.REQUEST: (io.request, dest_qp - FIRST_QP, "PARSE"),
        }
        sources = {
            int(e): Source(p.valid & go, c, p.ready, step) for e, (p, c, step) in ports.items()
        }
        with engine.steps(sources):
            self._host_steps()
            self.bitmap.advance_steps(then="TRIGGER")
            self._check_steps()
            self._trigger_steps()
            self._reply_steps()

        m.d.comb += io.trace.valid.eq(engine.write_back)
        m.d.comb += copy(io.trace.payload, s, trace.RESPONDER_STATE.fields)
        m.d.comb += assign(
            io.trace.payload,
            event=engine.event,
            context=engine.context,
            now=self.now,
            plane=packet.plane,
        )

    def _push(self, kind: Any, psn: Any = 0) -> None:
        bth, options = self.bth, self.options
        self.m.d.sync += self.io.pending.valid.eq(1)
        self.m.d.sync += assign(
            self.entry,
            kind=kind,
            context=self.engine.context,
            psn=psn,
            plane=self.packet.plane,
            admitted=self.now,
            entropy=self.packet.entropy,
            rtx=bth.rtx,
            tx_timestamp=bth.tx_timestamp,
            add_service_time=options.service_time & ~bth.tsr,
            penalty=options.penalty,
            repeat=self.repeat,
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
            with m.If(bus.op == Op.SEND_ENDPOINT):
                ask = argument(bus, Op.SEND_ENDPOINT)
                self._push(Kind.ENDPOINT_SEND)
                plane = ask.ev[: (self.config.evs - 1).bit_length()] // self.config.evs_per_plane
                m.d.sync += [self.entry.body.endpoint.eq(ask), self.entry.plane.eq(plane)]
            with m.Elif((bus.op == Op.START_RESPONDER) & (s.state == QpState.RESET)):
                first = argument(bus, Op.START_RESPONDER)
                m.d.sync += assign(s, state=QpState.RUNNING, msn=first.msn - 1)
                m.d.sync += assign(s, rqmsn=first.msn, receives_posted=first.msn - 1)
                self.bitmap.start(first.psn)
                m.next = "CLEAR"
            with m.Elif(bus.op == Op.FAIL_QP):
                m.next = "FAIL"
            with m.Elif(bus.op == Op.RESET_QP):
                s.clear(m)
        self.bitmap.clear_steps(then="FENCE")
        with m.State("FENCE"):
            self._push(Mux(bus.op == Op.RESET_QP, Kind.RESET, Kind.FENCE))
            engine.finish()
        with m.State("FAIL"):
            with m.If(s.state == QpState.RUNNING):
                m.d.sync += s.state.eq(QpState.ERROR)
                with m.If(self.options.max_wimm != 0):
                    self._push(Kind.FLUSH)
                    m.d.sync += self.entry.body.receive.cq.eq(self.options.cq)
                with m.If(engine.event.matches(Event.COMMIT_ERROR, Event.REQUEST)):
                    self._tell_requestor(failed=True)
            with m.If(engine.event == Event.COMMAND):
                m.next = "FENCE"
            with m.Else():
                engine.finish()

    def _check_steps(self) -> None:
        m, s, io, packet, bth = self.m, self.s, self.io, self.packet, self.bth
        flags = "running from_peer endpoint probe immediate ends sized agrees beyond old ancient"
        x = Fields("is", dict.fromkeys((*flags.split(), "in_order"), 1))
        distance = Signal(24)
        with m.State("PARSE"):
            length, whole = packet.payload_length, self.write.dma_length
            mtu = named(m, 256 << Mux(self.path.log_mtu[2], 4, self.path.log_mtu), 13)
            only, last = named(m, bth.opcode.matches(*_ONLY)), named(m, bth.opcode.matches(*_LAST))
            full = bth.opcode.matches(Opcode.WRITE_FIRST, Opcode.WRITE_MIDDLE) & (length == mtu)
            spans = (whole > mtu) & ~(last & ((whole[:12] ^ length) & (mtu - 1)).any())
            exists = (bth.dest_qp >= FIRST_QP) & (bth.dest_qp < FIRST_QP + self.config.qps)
            m.d.sync += assign(
                x,
                running=exists & (s.state == QpState.RUNNING),
                from_peer=(packet.source_ip == self.path.dest_ip) & (packet.ipv6 == self.path.ipv6),
                endpoint=(bth.opcode == Opcode.ENDPOINT_REQUEST) & (bth.dest_qp == ENDPOINT_QP),
                probe=bth.opcode == Opcode.PROBE,
                immediate=bth.opcode.matches(*_IMMEDIATE),
                ends=only | last,
                sized=full | (only | last & (length != 0)) & (length <= mtu),
                agrees=Mux(only, whole == length, spans | ~self.options.check_length),
            )
            m.d.sync += distance.eq(bth.psn + ~s.cack_psn)
            m.d.sync += [self.place.eq(1), io.placement.payload.write.eq(0)]
            self.bitmap.look_up(bth.psn)
            m.next = "LOCATE"
        with m.State("LOCATE"):
            self.bitmap.test()
            m.d.sync += assign(
                x,
                beyond=(distance >= self.options.mpr * MPR_UNIT) | (distance >= self.config.mpr),
                in_order=(distance == 0) & (s.ooo_count == 0),
                old=distance > 1 << 23,
                ancient=distance < (1 << 24) - (1 << 15) - 1,  # too old for ack_psn_offset
            )
            m.d.sync += [self.moved.eq(distance == 0), self.always_ack.eq(1)]
            m.next = "DECIDE"
        with m.State("DECIDE"):
            self._decide(x)

    def _decide(self, x: Fields) -> None:
        m, io, packet, bth, finish = self.m, self.io, self.packet, self.bth, self.engine.finish
        counts, headers_only = io.counts, packet.trim != Trim.NONE
        has_payload = packet.payload_length != 0
        with m.If(x.endpoint):
            self._push(Kind.ENDPOINT_ANSWER)
            answer = self.entry.body.endpoint
            m.d.sync += copy(answer, bth.ext.endpoint, ("op", "port_status_mask"))
            m.d.sync += assign(answer, dest_ip=packet.source_ip, dest_mac=packet.source_mac)
            m.d.sync += assign(answer, ipv6=packet.ipv6, id=bth.psn)
            finish()
        with m.Elif(~x.running | ~x.from_peer):
            m.d.comb += assign(counts, drop_request_qp=~x.running, drop_request_source=x.running)
            finish()
        with m.Elif(x.probe | x.old | ~x.beyond & self.bitmap.seen):
            m.d.comb += assign(counts, drop_duplicate=~x.probe, drop_trimmed=x.probe & headers_only)
            m.d.sync += self.repeat.eq(~x.probe)
            with m.If(headers_only):
                finish()
            with m.Elif(~x.probe & x.old & x.ancient):
                m.d.sync += self.syndrome.eq(Syndrome.ACK)
                m.next = "ACK"
            with m.Else():
                m.next = "SLICE"
        with m.Elif(x.beyond):
            m.d.comb += counts.drop_out_of_window.eq(1)
            self._nack_if(io.settings.nack_out_of_window, Reason.PSN_OOR_WINDOW)
        with m.Elif(headers_only):
            m.d.comb += counts.drop_trimmed.eq(1)
            no_buffer = packet.trim == Trim.NO_BUFFER
            # The other two values of `trim` are their reasons' codes.
            reason = Mux(no_buffer, Reason.NO_PKT_BUFFER, packet.trim)
            self._nack_if(self.options.trim_nack | no_buffer, reason)
        with m.Elif(~x.sized | ~x.agrees | x.immediate & ~self.stash.fits):
            self._refuse(counts.drop_invalid_request, Syndrome.INVALID_REQUEST)
        with m.Elif(has_payload & ~self.regions.allowed):
            self._refuse(counts.drop_access, Syndrome.ACCESS_ERROR)
        with m.Elif(x.immediate & ~self.stash.has_receive):
            self._refuse(counts.drop_no_receive, Syndrome.OPERATION_ERROR)
        with m.Else():
            self._admit(x, has_payload)

    def _nack_if(self, condition: Any, reason: Any) -> None:
        m = self.m
        m.d.sync += self.reason.eq(reason)
        with m.If(condition):
            m.next = "NACK"
        with m.Else():
            self.engine.finish()

    def _refuse(self, counter: Any, syndrome: Syndrome) -> None:
        self.m.d.comb += counter.eq(1)
        self.m.d.sync += [self.syndrome.eq(syndrome), self.always_ack.eq(0)]
        # A NAK acknowledges nothing, so messages that are whole get their ACK first.
        self.m.next = "ACK"

    def _admit(self, x: Fields, has_payload: Any) -> None:
        m, s, io, packet = self.m, self.s, self.io, self.packet
        m.d.comb += assign(io.counts, rx_admitted=1, rx_ecn=packet.ce)
        with m.If(has_payload):
            m.d.sync += io.placement.payload.write.eq(1)
            self._push(Kind.WRITE, self.bth.psn)
        with m.If(x.immediate):
            self.stash.put(self.bth.psn)
        with m.If(s.admitted.all()):
            self._tell_requestor(failed=False)
        m.d.sync += assign(
            s,
            admitted=s.admitted + 1,
            rcvd_bytes=s.rcvd_bytes + (packet.udp_length + 40),
            trigger_cnt=s.trigger_cnt + larger(packet.payload_length, 1024),
            ack_owed=s.ack_owed | self.moved,
        )
        m.d.sync += self.always_ack.eq(0)
        m.next = "TRIGGER"
        with m.If(x.in_order):
            self.bitmap.step_over(x.ends)
        with m.Else():
            self.bitmap.record(self.bth.psn, x.ends)
            with m.If(self.moved):
                m.next = "ADVANCE"

    def _trigger_steps(self) -> None:
        m, s, bth, first = self.m, self.s, self.bth, self.stash.first
        stash_checked = Signal()
        with m.State("TRIGGER"):
            self.bitmap.count_messages()
            with m.If(self.stash.first_held & ~stash_checked):
                m.next = "STASH_WAIT"
            with m.Else():
                whole = named(m, s.cack_psn == s.max_rcv)
                asked = bth.ack_req | bth.rtx | self.packet.ce | s.ack_wanted & whole
                m.d.sync += s.ack_wanted.eq((s.ack_wanted | bth.ack_req) & ~whole)
                m.d.sync += stash_checked.eq(0)
                with m.If(asked | (s.trigger_cnt > self.options.sack_threshold)):
                    m.next = "SLICE"
                with m.Else():
                    self.bitmap.note_silent(bth.psn, self.moved)
                    self.engine.finish()
        with m.State("STASH_WAIT"):
            m.next = "STASH"
        with m.State("STASH"):
            with m.If(self.stash.first_due):
                self._push(Kind.RECEIVE, first.psn)
                receive = self.entry.body.receive
                m.d.sync += assign(receive, cq=self.options.cq, index=s.rqmsn - 1)
                m.d.sync += copy(receive, first, ("value", "length"))
                self.stash.release_first()
            with m.Else():
                m.d.sync += stash_checked.eq(1)
            m.next = "TRIGGER"

    def _reply_steps(self) -> None:
        m, s, bth, packet, body = self.m, self.s, self.bth, self.packet, self.entry.body
        self.bitmap.slice_steps(then="SACK")
        with m.State("SACK"):
            probe = bth.opcode == Opcode.PROBE
            self._push(Kind.SACK, Mux(probe, 0, s.cack_psn))
            m.d.sync += assign(
                body.sack,
                m=packet.ce,
                pr=probe,
                ack_psn_offset=Mux(probe, bth.ext.probe.probe_id, bth.psn - s.cack_psn),
                mpr=Mux(self.options.dynamic_mpr, self.options.mpr, 0),
                rcvd_bytes=s.rcvd_bytes[8:] + s.rcvd_bytes[:8].any(),
            )
            m.d.sync += copy(body.sack, s, ("cack_psn", "ooo_count"))
            m.d.sync += copy(body.sack, self.bitmap, ("sack_offset", "sack_bitmap"))
            m.d.sync += [s.trigger_cnt.eq(0), self.syndrome.eq(Syndrome.ACK)]
            m.next = "ACK"
        with m.State("ACK"):
            with m.If(s.ack_owed | self.always_ack):
                self._push(Kind.ACK, s.cack_psn)
            m.d.sync += [*assign(body.ack, syndrome=Syndrome.ACK, msn=s.msn), s.ack_owed.eq(0)]
            with m.If(self.syndrome == Syndrome.ACK):
                self.engine.finish()
            with m.Else():
                m.next = "NAK"
        with m.State("NAK"):
            self._push(Kind.ACK, bth.psn)
            m.d.sync += body.ack.syndrome.eq(self.syndrome)
            m.next = "FAIL"
        with m.State("NACK"):
            trimmed = self.reason.matches(Reason.TRIMMED, Reason.TRIMMED_LASTHOP)
            self._push(Kind.NACK, bth.psn)
            m.d.sync += assign(
                body.nack, reason=self.reason, udp_length=Mux(trimmed, packet.udp_length, 0)
            )
            self.engine.finish()
