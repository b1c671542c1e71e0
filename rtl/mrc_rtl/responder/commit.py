"""Holds each reply and completion until the writes before it are in memory."""

from enum import IntEnum, auto
from typing import Any

from amaranth.hdl import Array, Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from mrc_driver import trace
from mrc_driver.commands import EndpointOp, Op
from mrc_driver.config import FIRST_QP, NicConfig
from mrc_driver.rings import EVENT_CQ, CqeKind, Status
from mrc_rtl.credits import LANES, QUEUED
from mrc_rtl.descriptors import WRITTEN, Reason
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
from mrc_rtl.lib.bits import from_bit, named, priority
from mrc_rtl.lib.block import Block, Declared, assign, copy, field
from mrc_rtl.lib.contracts import Followers, expect
from mrc_rtl.lib.ram import Ram
from mrc_rtl.lib.steps import Steps, wait
from mrc_rtl.requestor.ev_selection import of_class
from mrc_rtl.requestor.ports import reverse_signature
from mrc_rtl.responder import peer_search
from mrc_rtl.responder.backlog import Backlog
from mrc_rtl.responder.offer import Chosen, Offer
from mrc_rtl.responder.pending import PENDING, Kind
from mrc_rtl.router import OUTGOING
from mrc_rtl.serial import at_least_zero, saturate

_WANDER_STEP = 11  # ranks from one duplicate's reply to the next; odd, so that all are reached


class Step(Steps):
    DISPATCH = auto()
    LOOK_UP = auto()
    ACT = auto()
    POISON = auto()
    COMPLETE = auto()
    ROW_READ = auto()
    ROW_MASK = auto()
    CHOOSE = auto()
    REPLY = auto()
    DROP = auto()
    NEXT = auto()
    ENDPOINT = auto()


class _Among(IntEnum):
    """The good EVs of a row that a packet may take. Each is tried if the one before has none."""

    FURTHER = 0  # from a rank on, which varies
    CLASS = 1
    ALL = 2


class _Turn(Declared):
    """The entry whose turn it is."""

    kind = field(4)  # its own, or that of the ACK or NACK that follows from it
    context = field(lambda config: range(config.qps))
    plane = field(lambda config: config.planes)  # one-hot
    lost = field()  # its write or completion failed, and this is the NACK for that
    admitted = field(32)
    now = field(32)
    ports = field(lambda config: config.planes)
    delay = field(16)  # the service time so far, in ticks
    late = field(16)  # by how much that is more than `penalty_start`


class _Path(Declared):
    """The choice of an EV."""

    row = field(lambda config: range(config.rows))
    tried = field(lambda config: range(config.rows))  # rows before this one
    turn = field(2)  # the class of ranks
    among = field(_Among)
    any_ev = field()  # the row has no good EV, so bad ones count as good
    good = field(lambda config: config.row_size)
    choice = field(lambda config: config.row_size)  # the packet takes the first of these
    found = field()  # `choice` has one
    stale = field()  # the requestor has changed EV states since they were read


class Commit(Block):
    """6.3.2: a receive completes only after its data and all earlier data are placed. SACKs and
    ACKs wait too, so nothing is acknowledged that a failed write then loses.

    A write whose response has come takes 1 cycle. A SACK with its ACK takes 7, as does a NACK.
    Where packets come too slowly for `overlaps`, each takes 1 more.

    After a failed write the QP is poisoned: replies that are already queued would acknowledge it,
    so they are dropped.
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
        self.backlog = backlog = Backlog(m, config, io.pending, io.seal)
        self.entry = entry = backlog.entry
        self.x, self.way = x, way = _Turn("turn", config), _Path("way", config)
        self.answers = backlog.answers(io.written, x.plane)
        m.d.sync += io.room.eq(backlog.room)
        with m.If(backlog.loading):
            m.d.sync += copy(x, backlog.coming, ("kind", "context", "admitted"))
            m.d.sync += assign(x, plane=1 << backlog.coming.plane, lost=0)

        self.profile = (
            Table(m, config, io.bus, Op.SET_PATH, "profile", name="profile").read(x.context).profile
        )
        rows = Table(m, config, io.bus, Op.SET_EV_ROW, "present")
        self.present = rows.read(way.row, self.profile).present[: config.row_size]
        paths = Table(m, config, io.bus, Op.SET_PATH, "generation", "dest_ip", "ipv6")
        self.path = paths.read_registered(x.context)
        self.poison = Ram(m, "poison", 1, config.qps, block=config.qps > 256)
        self.poison.wipe()
        with m.If(io.error.valid | io.fenced & (x.kind == Kind.RESET)):
            self.poison.write(x.context, io.error.valid)
        self.poisoned = self.poison.read_registered(x.context, old_row=False)
        self.search = peer_search.PeerSearch(
            m, config, io.bus, x.context, self.path, entry.body.endpoint
        )
        self.times = Followers(m)
        self.times.follow(x.delay, saturate(named(m, x.now - x.admitted, 32), 16))
        self.times.follow(x.late, at_least_zero(x.delay - io.settings.penalty_start))

        self.asking = named(m, x.kind == Kind.ENDPOINT_SEND)
        self.answering = named(m, x.kind == Kind.ENDPOINT_ANSWER)
        self.reports = named(m, self.answering & (entry.body.endpoint.op == EndpointOp.PORT_STATUS))
        self.plane = way.row[(config.rows_per_plane - 1).bit_length() :]
        self.usable = named(m, (x.ports & io.lanes.control_room).bit_select(self.plane, 1))
        self.stale = named(m, way.stale | io.reverse.changing)
        m.d.sync += way.stale.eq(self.stale)
        self.offer = Offer(m, config, io.outgoing, entry, argument(io.bus, Op.SEND_ENDPOINT))
        self.offer.prepare(self._chosen())
        self._outputs()
        self._completion()
        with m.FSM(init=Step.DISPATCH, name="step"):
            self._dispatch_steps()
            self._choice_steps()
            self._reply_steps()
            self._ring_steps()
            self._endpoint_steps()

    def _outputs(self) -> None:
        m, io, x = self.m, self.io, self.x
        m.d.comb += assign(io.reverse, context=x.context, row=self.way.row)
        m.d.comb += assign(
            io.trace.payload, now=x.now, ports=x.ports, routed=io.queued.control, row=self.way.row
        )
        m.d.comb += [io.error.payload.eq(x.context), io.queued.plane.eq(self.offer.chosen.plane)]
        m.d.sync += [io.trace.valid.eq(0), io.fenced.eq(0), io.error.valid.eq(0)]
        m.d.sync += [io.queued.control.eq(0), io.post.valid.eq(0)]
        with m.If(self.backlog.release):
            expect(m, ~self.offer.needs_entry, "an entry is released while its packet is offered")

    def _chosen(self) -> Chosen:
        m, x, entry, settings = self.m, self.x, self.entry, self.io.settings
        chosen, ask, asking = Chosen("chosen", self.config), entry.body.endpoint, self.asking
        # 7.4.6: the PSN of a probe's SACK is reserved.
        psn = Mux((x.kind == Kind.SACK) & entry.body.reply.pr, 0, entry.psn)
        echo = entry.tx_timestamp + Mux(entry.add_service_time, x.delay, 0)  # 7.5.5.8
        m.d.comb += assign(
            chosen,
            kind=x.kind,
            has_qp=self.way.found,
            context=x.context,
            profile=Mux(asking, ask.profile, self.profile),
            ev=Mux(asking, ask.ev, Cat(priority(m, self.way.choice), self.way.row)),
            plane=self.plane,
            psn=Mux(asking | self.answering, ask.id, psn),
            code=Mux(x.lost, Reason.UNEXP_EVENT, entry.code),
            msn=entry.body.reply.msn,
            timestamp=Mux(asking, x.now, echo),
            # 7.5.1: the penalty grows with the wait for memory, and ends when that is short again.
            rcv_cwnd_pen=Mux(entry.penalty, saturate(x.late << settings.penalty_gain, 7), 0),
            restore_cwnd=entry.penalty & (x.late == 0),
            dscp=Mux(asking, ask.dscp, settings.dscp_control),  # 7.5.5.1
            ecn_capable=asking & (ask.dscp != settings.dscp_control),
        )
        return chosen

    def _sample(self) -> None:
        self.m.d.sync += assign(self.x, now=self.io.now, ports=self.io.ports)
        self.m.d.sync += self.way.tried.eq(0)

    def _commit(self) -> None:
        """One step of the model has happened."""
        self.m.d.sync += self.io.trace.valid.eq(1)

    def _release(self) -> None:
        self.m.d.comb += self.backlog.release.eq(1)
        self.m.next = Step.DISPATCH

    def _send(self, routed: Value) -> None:
        self.offer.make(routed)
        self.m.d.sync += self.io.queued.control.eq(routed)
        self._commit()

    def _fail(self) -> None:
        """Commit this entry, and then once more as a NACK. 7.4.4: that fails the peer too."""
        self._commit()
        self.m.next = Step.NEXT
        with self.m.If(~self.poisoned):
            self.m.next = Step.POISON

    def _dispatch_steps(self) -> None:
        m, io, x, way = self.m, self.io, self.x, self.way
        with m.State(Step.DISPATCH):
            m.d.comb += io.idle.eq(~io.outgoing.valid)
            # 9.3.2: a reply may take any plane. The request's is known to work, so it comes first.
            m.d.sync += assign(way, row=self.entry.plane * self.config.rows_per_plane, found=0)
            self._sample()
            with m.If(self.backlog.held & ~io.bus.hold), m.Switch(x.kind):
                with m.Case(Kind.WRITE):
                    m.d.comb += self.answers.ready.eq(1)
                    with m.If(self.answers.valid & self.answers.payload):
                        m.next = Step.LOOK_UP
                    with m.Elif(self.answers.valid):
                        self._commit()
                        self._release()
                with m.Case(Kind.SACK, Kind.ACK, Kind.NACK):
                    m.next = Step.ROW_READ
                with m.Default():
                    m.next = Step.LOOK_UP
        wait(m, Step.LOOK_UP, Step.ACT)
        # Only a receive can get here before its event ends. A write's response follows that end.
        with m.State(Step.ACT), m.If(self.backlog.sealed), m.Switch(x.kind):
            with m.Case(Kind.WRITE):
                m.d.comb += io.counts.write_faults.eq(1)
                self._fail()
            with m.Case(Kind.RECEIVE, Kind.FLUSH):
                m.next = Step.COMPLETE
                with m.If(self.poisoned & (x.kind == Kind.RECEIVE)):
                    self._commit()
                    m.next = Step.NEXT
            with m.Case(Kind.FENCE, Kind.RESET):
                m.d.sync += io.fenced.eq(1)
                self._commit()
                m.next = Step.NEXT
            with m.Case(Kind.ENDPOINT_ANSWER):
                m.next = peer_search.Step.PEER_START
            with m.Default():
                m.next = Step.ENDPOINT
        with m.State(Step.POISON):
            m.d.sync += [io.error.valid.eq(1), *assign(x, kind=Kind.NACK, lost=1)]
            m.next = Step.DISPATCH
        with m.State(Step.NEXT):
            with m.If((x.kind == Kind.SACK) & self.entry.then_ack):
                m.d.sync += x.kind.eq(Kind.ACK)
                self._sample()
                m.next = Step.DISPATCH
                # The SACK's choice stands, unless it wanders.
                with m.If(io.queued.control & ~self.entry.repeat):
                    m.next = Step.REPLY
            with m.Elif(~self.offer.needs_entry):
                self._release()

    def _choice_steps(self) -> None:
        """A reply takes the first row, from its request's plane on, with a link, room and an EV.

        An endpoint's answer keeps to the first row.
        """
        m, io, config, x, way, entry = self.m, self.io, self.config, self.x, self.way, self.entry
        size, answering = config.row_size, self.answering
        self.turns = Array(Signal(2, name=f"turn{plane}") for plane in range(config.planes))
        self.wander = Signal(range(size))
        start = named(m, Mux(answering, low(entry.body.endpoint.id, size), self.wander))
        further = way.good & from_bit(start, size)
        in_class = Mux((way.among == _Among.CLASS), of_class(way.good, way.turn), way.good)
        choice = named(m, Mux(way.among == _Among.FURTHER, further, in_class), size)

        with m.State(Step.ROW_READ):
            m.d.sync += assign(way, stale=io.reverse.changing, any_ev=self.reports)
            m.next = Step.ROW_MASK
        with m.State(Step.ROW_MASK):
            m.d.sync += assign(
                way,
                good=self.present & ~Mux(way.any_ev, 0, io.reverse.bad),
                # An ACK follows the SACK before it, and a NAK the ACK, so that they stay in order.
                turn=self.turns[self.plane] + (x.kind != Kind.ACK),
                among=Mux(answering | entry.repeat, _Among.FURTHER, _Among.CLASS),
            )
            with m.If(way.any_ev & ~answering):
                m.d.sync += way.among.eq(_Among.ALL)
            m.next = Step.CHOOSE
        with m.State(Step.CHOOSE):
            m.d.sync += assign(way, choice=choice, found=choice.any())
            m.d.sync += way.among.eq(Mux(answering, _Among.ALL, way.among + 1))
            none = named(m, way.good == 0)
            with m.If(self.poisoned & ~x.lost & ~answering):
                self._commit()
                m.next = Step.NEXT
            with m.Elif(~answering & (~self.usable | none & way.any_ev)):
                m.d.sync += assign(way, row=way.row + 1, tried=way.tried + 1)
                m.next = Step.ROW_READ
                with m.If(way.tried == config.rows - 1):
                    m.next = Step.DROP
            with m.Elif(none & ~way.any_ev):
                m.d.sync += way.any_ev.eq(1)
                m.next = Step.ROW_MASK
            with m.Elif(answering & (choice.any() | none)):
                m.next = Step.ENDPOINT
            with m.Elif(choice.any()):
                m.next = Step.REPLY

    def _reply_steps(self) -> None:
        m, io, x, wander = self.m, self.io, self.x, self.wander
        with m.State(Step.DROP):
            m.d.comb += io.counts.drop_reply.eq(1)
            self._commit()
            m.next = Step.NEXT
        with m.State(Step.REPLY):
            # If the requestor is changing EV states, look again once its event has committed.
            with m.If(self.stale | ~self.usable):
                m.next = Step.ROW_READ
            with m.Elif(~io.outgoing.valid):
                m.d.sync += self.turns[self.plane].eq(self.way.turn)
                m.d.sync += wander.eq(wander + Mux(self.entry.repeat, _WANDER_STEP, 0))
                m.d.comb += assign(
                    io.counts,
                    tx_sacks=x.kind == Kind.SACK,
                    tx_acks=x.kind == Kind.ACK,
                    tx_nacks=x.kind == Kind.NACK,
                )
                self._send(self.usable)
                with m.If(x.kind != Kind.ACK):
                    self.times.rely_on(x.delay)
                    m.next = Step.NEXT
                with m.Else():
                    self._release()

    def _ring_steps(self) -> None:
        m, io, x, post = self.m, self.io, self.x, self.io.post
        with m.State(Step.COMPLETE):
            m.d.sync += post.valid.eq(~post.done)
            with m.If(post.done):
                m.d.comb += io.counts.drop_receive_completion.eq(~post.accepted)
                self._commit()
                m.next = Step.NEXT
                # 6.3.5: a completion queue that overflows is an error, as in RC.
                with m.If(~post.accepted & (x.kind == Kind.RECEIVE)):
                    self._fail()

    def _endpoint_steps(self) -> None:
        """An answer to an SRv6 peer takes a QP's addresses, and an EV that the id picks."""
        m, io, post, reports = self.m, self.io, self.io.post, self.reports
        self.search.steps(found=Step.ROW_READ, otherwise=Step.ENDPOINT)
        with m.State(Step.ENDPOINT), m.If(~io.outgoing.valid):
            m.d.sync += post.valid.eq(reports & ~post.done)
            # A lost answer would be held against the path that was probed, so it avoids bad EVs.
            with m.If(self.way.found & ~reports & self.stale):
                m.next = Step.ROW_READ
            with m.Elif(post.done | ~reports):
                m.d.comb += assign(
                    io.counts, drop_event=reports & ~post.accepted, drop_reply=~self.usable
                )
                self._send(self.usable)
                m.next = Step.NEXT

    def _completion(self) -> None:
        """The entry that `post` would write."""
        m, x, post, body = self.m, self.x, self.io.post, self.entry.body
        receive, ask = body.receive, body.endpoint
        with m.If(x.kind[3]):  # 7.4.8: the peer's ports go to the driver
            m.d.comb += post.cq.eq(EVENT_CQ)
            m.d.comb += assign(
                post.cqe, kind=CqeKind.PEER_PORTS, status=ask.ipv6, address=ask.dest_ip
            )
            m.d.comb += assign(post.cqe, index=ask.id, value=ask.port_status_mask)
        with m.Else():
            m.d.comb += post.cq.eq(receive.cq)
            m.d.comb += assign(post.cqe, qp=x.context + FIRST_QP, generation=self.path.generation)
            with m.If(x.kind[0] == Kind.RECEIVE & 1):
                m.d.comb += post.cqe.kind.eq(CqeKind.RECEIVE)
                m.d.comb += copy(post.cqe, receive, ("index", "value", "length"))
            with m.Else():
                m.d.comb += assign(
                    post.cqe, kind=CqeKind.RECEIVES_FLUSHED, status=Status.WR_FLUSH_ERR
                )
