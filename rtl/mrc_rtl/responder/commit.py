"""The last step of receive: replies and completions wait here, in order, for earlier writes."""

from typing import Any

from amaranth.hdl import Array, Cat, Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from mrc_driver import trace
from mrc_driver.commands import EndpointOp, Op
from mrc_driver.config import FIRST_QP, NicConfig
from mrc_driver.rings import EVENT_CQ, CqeKind, Status
from mrc_rtl.credits import LANES, QUEUED
from mrc_rtl.descriptors import ECN_CAPABLE, ENDPOINT_QP, WRITTEN, Opcode, Reason
from mrc_rtl.host.contract import (
    COMMAND_BUS,
    COUNTS,
    POST,
    SETTINGS,
    Table,
    argument,
    low,
    pulse,
    struct,
)
from mrc_rtl.lib.bits import first_set, from_bit, named
from mrc_rtl.lib.block import Block, assign, copy, view
from mrc_rtl.lib.ram import Ram
from mrc_rtl.lib.streams import Fifo
from mrc_rtl.requestor.ev_selection import of_class
from mrc_rtl.requestor.ports import reverse_signature
from mrc_rtl.responder.peer_search import PeerSearch
from mrc_rtl.responder.pending import MOST_PER_EVENT, PENDING, Kind
from mrc_rtl.router import OUTGOING
from mrc_rtl.serial import at_least_zero, saturate

DEPTH = 256
_WANDER_STEP = 11
_OF_PATH = ("profile", "generation", "dest_ip", "ipv6")


class Commit(Block):
    """Holds each reply and completion until the writes before it are in memory.

    A write whose response has come takes 2 cycles, and a reply 9. After a failed write the QP is
    poisoned: replies that are already queued would acknowledge it, so they are dropped.
    """

    def __init__(self, config: NicConfig) -> None:
        self._config = config
        super().__init__(
            {
                "bus": In(COMMAND_BUS),
                "settings": In(SETTINGS),
                "now": In(32),
                "ports": In(config.planes),
                "lanes": In(LANES),
                "pending": In(stream.Signature(PENDING, always_ready=True)),
                "seal": In(1),
                "room": Out(1),
                "written": In(data.ArrayLayout(WRITTEN, config.planes)),
                "reverse": Out(reverse_signature(config)),
                "post": Out(POST),
                "outgoing": Out(stream.Signature(OUTGOING)),
                "queued": Out(QUEUED),
                # Once per QP and life, so it never waits.
                "error": Out(stream.Signature(range(config.qps))),
                "fenced": Out(1),
                "idle": Out(1),
                "counts": Out(COUNTS),
                "trace": Out(pulse(struct(trace.COMMIT))),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        _Logic(m, self._config, self)
        return m


class _Logic:
    def __init__(self, m: Module, config: NicConfig, io: Commit) -> None:
        self.m, self.config, self.io = m, config, io
        self.entry = entry = view(PENDING, "entry")
        self.context = context = low(entry.context, config.qps)
        self.path = Table(m, config, io.bus, Op.SET_PATH, *_OF_PATH).read(context)
        self.poison = Ram(m, "poison", 1, config.qps)
        self.poison.wipe()
        self.poisoned = self.poison.read(context)
        self.now = Signal(32, reset_less=True)
        self.ports = Signal(config.planes)
        self.routed = Signal()
        self.row = Signal(range(config.rows))
        rows = Table(m, config, io.bus, Op.SET_EV_ROW, "present")
        self.present = rows.read(self.row, self.path.profile).present[: config.row_size]
        self.delay = Signal(16, reset_less=True)
        self.echo = named(m, entry.tx_timestamp + Mux(entry.add_service_time, self.delay, 0), 16)
        self.out = view(OUTGOING, "out")
        m.d.comb += io.outgoing.payload.eq(self.out)
        m.d.comb += assign(io.reverse, context=context, row=self.row)
        m.d.comb += assign(
            io.trace.payload, now=self.now, ports=self.ports, routed=self.routed, row=self.row
        )
        m.d.comb += [io.error.payload.eq(context), io.queued.plane.eq(self.out.packet.plane)]
        m.d.sync += [io.trace.valid.eq(0), io.fenced.eq(0), io.error.valid.eq(0)]
        m.d.sync += [io.queued.control.eq(0), io.post.valid.eq(0)]
        m.d.sync += self.delay.eq(saturate((self.now - entry.admitted)[:32], 16))
        with m.If(io.outgoing.ready):
            m.d.sync += io.outgoing.valid.eq(0)
        self.search = PeerSearch(m, config, io.bus, context, self.path, entry.body.endpoint)
        self.stale = Signal()
        """The requestor has changed EV states since they were read."""
        self.good = Signal(config.row_size, reset_less=True)
        self.choice = Signal(config.row_size, reset_less=True)
        """The EVs of `row` of which the packet takes the first."""
        head, self.answers = self._entries(), self._answers()
        with m.FSM(name="step"):
            with m.State("IDLE"):
                m.d.comb += io.idle.eq(~io.outgoing.valid)
                m.d.sync += entry.eq(head.payload)
                with m.If(head.valid):
                    m.d.comb += head.ready.eq(1)
                    m.next = "LOOK_UP"
            self._dispatch_steps()
            self._reply_steps()
            self._ring_steps()
            self._endpoint_steps()

    def _entries(self) -> Any:
        """The oldest entry, valid once its event has committed."""
        m, io = self.m, self.io
        m.submodules.entries = entries = Fifo(PENDING, DEPTH)
        m.d.comb += [entries.i.valid.eq(io.pending.valid), entries.i.payload.eq(io.pending.payload)]
        m.d.sync += io.room.eq(entries.level < DEPTH - 2 * MOST_PER_EVENT)
        pushed, sealed, popped = (
            Signal(range(2 * DEPTH), name=n) for n in ("pushed", "sealed", "popped")
        )
        m.d.sync += pushed.eq(pushed + io.pending.valid)
        with m.If(io.seal):
            m.d.sync += sealed.eq(pushed + io.pending.valid)
        head = stream.Signature(PENDING).create(path=("head",))
        any_sealed = Signal()
        # A cycle old, which is safe because no two entries are taken in a row.
        m.d.sync += any_sealed.eq(popped != sealed)
        m.d.comb += [head.payload.eq(entries.o.payload), entries.o.ready.eq(head.ready)]
        m.d.comb += head.valid.eq(entries.o.valid & any_sealed)
        with m.If(head.ready):
            m.d.sync += popped.eq(popped + 1)
        return head

    def _answers(self) -> Any:
        """Whether the oldest write on the entry's plane failed, once that is known."""
        m, answers = self.m, stream.Signature(1).create(path=("answers",))
        for plane, written in enumerate(self.io.written):
            m.submodules[f"written{plane}"] = responses = Fifo(1, DEPTH)
            m.d.comb += [responses.i.valid.eq(written.valid), responses.i.payload.eq(written.error)]
            with m.If(self.entry.plane == plane):
                wiring.connect(m, responses.o, wiring.flipped(answers))
        return answers

    def _sample(self) -> None:
        self.m.d.sync += [self.now.eq(self.io.now), self.ports.eq(self.io.ports), self.routed.eq(0)]

    def _finish(self) -> None:
        self.m.d.sync += self.io.trace.valid.eq(1)
        self.m.next = "IDLE"

    def _send(self) -> None:
        m = self.m
        m.d.sync += self.io.outgoing.valid.eq(self.routed)
        m.d.sync += self.io.queued.control.eq(self.routed)
        m.d.comb += self.io.counts.drop_reply.eq(~self.routed)

    def _fail(self) -> None:
        """Commit this entry, and then once more as a NACK."""
        self._finish()
        with self.m.If(~self.poisoned):
            self.m.next = "POISON"

    def _dispatch_steps(self) -> None:
        m, io, entry = self.m, self.io, self.entry
        with m.State("POISON"):
            self.poison.write(self.context, 1)
            m.d.sync += [io.error.valid.eq(1), entry.kind.eq(Kind.NACK)]
            m.d.sync += assign(entry.body.nack, reason=Reason.UNEXP_EVENT, udp_length=0)
            m.next = "LOOK_UP"
        with m.State("LOOK_UP"):
            m.d.comb += io.idle.eq(~io.outgoing.valid)
            m.d.sync += self.row.eq(entry.plane * self.config.rows_per_plane)
            self._sample()
            with m.If(~io.bus.hold & (entry.kind != Kind.WRITE)):
                m.next = "DISPATCH"
            with m.Elif(~io.bus.hold & self.answers.valid):
                m.d.comb += self.answers.ready.eq(1)
                with m.If(self.answers.payload):
                    m.next = "DISPATCH"
                with m.Else():
                    self._finish()
        with m.State("DISPATCH"), m.Switch(entry.kind):
            with m.Case(Kind.WRITE):
                m.d.comb += io.counts.write_faults.eq(1)
                self._fail()
            with m.Case(Kind.SACK, Kind.ACK, Kind.NACK):
                fatal = (entry.kind == Kind.NACK) & (entry.body.nack.reason == Reason.UNEXP_EVENT)
                with m.If(self.poisoned & ~fatal):
                    self._finish()
                with m.Elif(~io.outgoing.valid):
                    m.next = "ROW_START"
            with m.Case(Kind.RECEIVE, Kind.FLUSH):
                with m.If(self.poisoned & (entry.kind == Kind.RECEIVE)):
                    self._finish()
                with m.Else():
                    m.next = "COMPLETE"
            with m.Case(Kind.FENCE, Kind.RESET):
                with m.If(entry.kind == Kind.RESET):
                    self.poison.write(self.context, 0)
                m.d.sync += io.fenced.eq(1)
                self._finish()
            with m.Case(Kind.ENDPOINT_ANSWER), m.If(~io.outgoing.valid):
                m.next = "PEER_START"
            with m.Default(), m.If(~io.outgoing.valid):
                m.next = "ENDPOINT"

    def _reply_steps(self) -> None:
        """Take the first row, from the request's plane on, that has a link, room and an EV."""
        m, io, config, entry, out = self.m, self.io, self.config, self.entry, self.out
        turns = Array(Signal(2, name=f"turn{plane}") for plane in range(config.planes))
        plane = self.row[(config.rows_per_plane - 1).bit_length() :]
        tried = Signal.like(self.row)
        turn = Signal(2)
        present = Signal.like(self.choice, name="present")
        stale, good, choice = self.stale, self.good, self.choice
        late = Signal(16, reset_less=True)
        wander = Signal(range(config.row_size))
        with m.State("ROW_START"):
            m.d.sync += [tried.eq(0), stale.eq(io.reverse.changing)]
            m.d.sync += late.eq(at_least_zero(self.delay - io.settings.penalty_start))
            m.next = "ROW_TEST"
        with m.State("ROW_READ"):
            m.d.sync += stale.eq(io.reverse.changing)
            m.next = "ROW_TEST"
        with m.State("ROW_TEST"):
            usable = (self.ports & io.lanes.control_room).bit_select(plane, 1)
            # An ACK follows the SACK before it, and a NAK the ACK, so that they stay in order.
            m.d.sync += turn.eq(turns[plane] + (entry.kind != Kind.ACK))
            m.d.sync += [present.eq(self.present), good.eq(self.present & ~io.reverse.bad)]
            m.d.sync += stale.eq(stale | io.reverse.changing)
            with m.If(usable & self.present.any()):
                m.next = "NARROW"
            with m.Elif(tried == config.rows - 1):
                self._send()
                self._finish()
            with m.Else():
                m.d.sync += [self.row.eq(self.row + 1), tried.eq(tried + 1)]
                m.next = "ROW_READ"
        with m.State("NARROW"):
            further = named(m, Mux(entry.repeat, good & from_bit(wander, config.row_size), 0))
            m.d.sync += choice.eq(Mux(further.any(), further, of_class(good, turn)))
            m.d.sync += stale.eq(stale | io.reverse.changing)
            m.next = "CHOOSE"
        with m.State("CHOOSE"):
            with m.If(~choice.any()):
                m.d.sync += choice.eq(Mux(good.any(), good, present))
            m.d.sync += [stale.eq(stale | io.reverse.changing), self.routed.eq(1)]
            self._fill_reply(late)
            m.d.sync += out.packet.plane.eq(plane)
            m.next = "REPLY"
        with m.State("REPLY"):
            m.d.sync += out.ev.eq(Cat(first_set(m, choice), self.row))
            # The requestor is changing EV states: look again once its event has committed.
            with m.If(stale | io.reverse.changing):
                m.d.sync += self.routed.eq(0)
                m.next = "ROW_READ"
            with m.Else():
                m.d.sync += turns[plane].eq(turn)
                m.d.sync += wander.eq(wander + Mux(entry.repeat, _WANDER_STEP, 0))
                m.d.comb += assign(
                    io.counts,
                    tx_sacks=entry.kind == Kind.SACK,
                    tx_acks=entry.kind == Kind.ACK,
                    tx_nacks=entry.kind == Kind.NACK,
                )
                self._send()
                self._finish()

    def _fill_reply(self, late: Signal) -> None:
        m, entry, out, settings = self.m, self.entry, self.out, self.io.settings
        bth, ext = out.packet.transport, out.packet.transport.ext
        m.d.sync += out.eq(0)
        m.d.sync += assign(out, has_qp=1, has_ev=1, context=self.context, profile=self.path.profile)
        m.d.sync += [out.packet.dscp.eq(settings.dscp_control), bth.psn.eq(entry.psn)]
        m.d.sync += bth.tx_timestamp.eq(self.echo)
        with m.If(entry.kind == Kind.SACK):
            penalty = Mux(entry.penalty, saturate(late << settings.penalty_gain, 7), 0)
            m.d.sync += [
                bth.opcode.eq(Opcode.SACK),
                bth.rtx.eq(entry.rtx),
                ext.sack.eq(entry.body.sack),
            ]
            m.d.sync += assign(ext.sack, entropy=entry.entropy, rcv_cwnd_pen=penalty)
            m.d.sync += ext.sack.restore_cwnd.eq(entry.penalty & (late == 0))
        with m.Elif(entry.kind == Kind.NACK):
            m.d.sync += [
                bth.opcode.eq(Opcode.NACK),
                bth.rtx.eq(entry.rtx),
                ext.nack.eq(entry.body.nack),
            ]
            m.d.sync += assign(ext.nack, entropy=entry.entropy, nack_psn=entry.psn)
        with m.Else():
            m.d.sync += [bth.opcode.eq(Opcode.ACK), ext.ack.eq(entry.body.ack)]

    def _ring_steps(self) -> None:
        m, io, entry, post = self.m, self.io, self.entry, self.io.post
        receive = entry.body.receive
        with m.State("COMPLETE"):
            m.d.sync += post.valid.eq(~post.done)
            m.d.comb += post.cq.eq(receive.cq)
            m.d.comb += assign(
                post.cqe, qp=self.context + FIRST_QP, generation=self.path.generation
            )
            with m.If(entry.kind == Kind.RECEIVE):
                m.d.comb += post.cqe.kind.eq(CqeKind.RECEIVE)
                m.d.comb += copy(post.cqe, receive, ("index", "value", "length"))
            with m.Else():
                m.d.comb += assign(
                    post.cqe, kind=CqeKind.RECEIVES_FLUSHED, status=Status.WR_FLUSH_ERR
                )
            with m.If(post.done):
                m.d.comb += io.counts.drop_receive_completion.eq(~post.accepted)
                self._finish()
                with m.If(~post.accepted & (entry.kind == Kind.RECEIVE)):
                    self._fail()

    def _endpoint_steps(self) -> None:
        """An answer to an SRv6 peer takes a QP's addresses, and an EV that the id picks."""
        m, io, entry, out, post = self.m, self.io, self.entry, self.out, self.io.post
        ask, size = entry.body.endpoint, self.config.row_size
        asking = entry.kind == Kind.ENDPOINT_SEND
        reports = named(m, ~asking & (ask.op == EndpointOp.PORT_STATUS))
        stale = named(m, self.stale | io.reverse.changing)
        self.search.steps(then="ANSWER_START")
        with m.State("ANSWER_START"):
            m.d.sync += self.stale.eq(io.reverse.changing)
            m.next = "ANSWER_TEST"
        with m.State("ANSWER_TEST"):
            # A lost answer would be held against the path that was probed.
            good = named(m, self.present & ~io.reverse.bad)
            m.d.sync += self.good.eq(Mux(reports | ~good.any(), self.present, good))
            m.d.sync += self.stale.eq(stale)
            m.next = "ANSWER_EV"
        with m.State("ANSWER_EV"):
            further = named(m, self.good & from_bit(low(ask.id, size), size))
            m.d.sync += [
                self.choice.eq(Mux(further.any(), further, self.good)),
                self.stale.eq(stale),
            ]
            m.next = "ENDPOINT"
        with m.State("ENDPOINT"):
            bth, control = out.packet.transport, io.settings.dscp_control
            m.d.sync += [out.eq(0), self.stale.eq(stale)]
            by_qp = named(m, ~asking & self.search.found & self.choice.any())
            m.d.sync += assign(
                out,
                has_qp=by_qp,
                has_ev=asking | by_qp,
                context=self.context,
                profile=Mux(asking, ask.profile, self.path.profile),
                ev=Mux(asking, ask.ev, Cat(first_set(m, self.choice), self.row)),
            )
            m.d.sync += copy(out.packet, ask, ("dest_ip", "dest_mac", "ipv6"))
            given = argument(io.bus, Op.SEND_ENDPOINT)
            m.d.sync += out.packet.outer_dest.eq(
                Mux(asking & given.has_peer_sid, given.peer_sid, 0)
            )
            m.d.sync += copy(bth.ext.endpoint, ask, ("op", "port_status_mask"))
            m.d.sync += assign(
                out.packet,
                plane=entry.plane,
                entropy=entry.entropy,
                dscp=Mux(asking, ask.dscp, control),
                ecn=Mux(asking & (ask.dscp != control), ECN_CAPABLE, 0),
            )
            m.d.sync += assign(
                bth,
                opcode=Mux(asking, Opcode.ENDPOINT_REQUEST, Opcode.ENDPOINT_RESPONSE),
                dest_qp=ENDPOINT_QP,
                psn=ask.id,
                ts=asking,
                tx_timestamp=Mux(asking, self.now, self.echo),
            )
            m.d.sync += self.routed.eq(
                (self.ports & io.lanes.control_room).bit_select(entry.plane, 1)
            )
            m.next = "ENDPOINT_SEND"
        with m.State("ENDPOINT_SEND"):
            m.d.sync += post.valid.eq(reports & ~post.done)
            m.d.comb += post.cq.eq(EVENT_CQ)
            m.d.comb += assign(
                post.cqe, kind=CqeKind.PEER_PORTS, status=ask.ipv6, address=ask.dest_ip
            )
            m.d.comb += assign(post.cqe, index=ask.id, value=ask.port_status_mask)
            with m.If(out.has_qp & ~reports & stale):
                m.next = "ANSWER_START"
            with m.Elif(post.done | ~reports):
                m.d.comb += io.counts.drop_event.eq(reports & ~post.accepted)
                self._send()
                self._finish()
