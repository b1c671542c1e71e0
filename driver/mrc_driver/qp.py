"""Queue pairs."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum

from mrc_driver import registers
from mrc_driver.commands import Op
from mrc_driver.config import FIRST_QP
from mrc_driver.connection import Connection
from mrc_driver.controller import Controller
from mrc_driver.cq import Completion, CompletionOp, CompletionQueue, Ring
from mrc_driver.device import DriverError
from mrc_driver.events import EvChanged, Event, QpFailed
from mrc_driver.memory import Sge
from mrc_driver.profile import EvProfile, EvState
from mrc_driver.psn import Life
from mrc_driver.qp_options import AUTO_PSN, AutoPsn, QpAddress, QpOptions
from mrc_driver.resources import Resources
from mrc_driver.rings import INDEX_MODULUS, CqeKind, Status
from mrc_driver.send_queue import SendQueue, pack_write
from mrc_driver.tables import stash_share


class State(Enum):
    INIT = "INIT"
    RTS = "RTS"
    ERROR = "ERROR"
    CLOSED = "CLOSED"


class QueuePair:
    """Made by `Nic.create_qp`, in INIT. `connect` takes it through RTR to RTS."""

    def __init__(
        self,
        resources: Resources,
        controller: Controller,
        context: int,
        rings: tuple[CompletionQueue, CompletionQueue, Ring[Event]],
        log_size: int,
        recv_depth: int,
        pd: int,
        options: QpOptions,
        stash_base: int,
    ) -> None:
        self._resources, self._control = resources, resources.control
        self._controller, self._context, self._rings = controller, context, rings
        self._sq = SendQueue(resources, log_size)
        self.number = context + FIRST_QP
        self.send_cq, self.recv_cq, _ = rings
        self.send_depth, self.recv_depth = self._sq.depth, recv_depth
        self.pd, self._options = pd, options
        self.stash_base, self.stash_share = stash_base, stash_share(options.max_wimm)
        self._receives: deque[int] = deque()
        self._begin_life()

    def _begin_life(self) -> None:
        self.state = State.INIT
        self.generation = self._resources.generations[self._context] % 128
        self._connection: Connection | None = None
        self._life: Life | None = None
        self._bad_evs: set[int] = set()
        self._connected_ns = self._receives_posted = 0
        self._receives_flushed = False

    @property
    def peer(self) -> QpAddress | None:
        return self._connection.peer if self._connection else None

    @property
    def profile(self) -> EvProfile | None:
        return self._connection.profile if self._connection else None

    @property
    def cc(self) -> int | None:
        """Its entry in the NIC's table of congestion-control profiles."""
        return self._connection.cc if self._connection else None

    @property
    def options(self) -> QpOptions:
        """With the first PSN that is in force."""
        if self.state is State.INIT:
            self._settled_life()
        return self._options

    @options.setter
    def options(self, options: QpOptions) -> None:
        self._options = options

    def _settled_life(self) -> Life:
        """The first PSN is chosen as late as can be, since other QPs' PSNs move meanwhile."""
        if not self._life:
            psns, first = self._resources.psns, self._options.first_psn
            if isinstance(first, AutoPsn):
                first = psns.choose(self._context)
                self._options = replace(self._options, first_psn=AutoPsn(first))
            self._life = Life(psns, self._context, int(first), self.fail)
        return self._life

    def address(self, ip: int = 6) -> QpAddress:
        """What to give the peer's `connect`, for IP version 4 or 6."""
        o = self.options
        return QpAddress(
            self._resources.settings.mac,
            self._resources.settings.ip(ip),
            self.number,
            int(o.first_psn),
            o.first_msn,
            o.mtu,
            o.mpr or self._control.config.mpr,
            o.max_wimm,
            o.sack_threshold,
            o.dynamic_mpr,
            o.trim_nack,
            o.service_time,
        )

    def connect(
        self, peer: QpAddress, profile: EvProfile | None = None, *, receive_only: bool = False
    ) -> None:
        """Start both halves, with the features that the two ends have offered.

        Behind a router, replace `peer.mac` with the gateway's. With no profile, AUTO is used.
        With `receive_only`, the requestor waits for `start_sending`.
        """
        if self.state is not State.INIT:
            raise DriverError(f"QP {self.number} is in {self.state.value}; connect needs INIT")
        o = self.options
        connection = Connection(
            self._resources, self._context, self.generation, self.pd, o, peer, profile
        )
        # Generations wrap, so entries of earlier lives are dropped while none can pass for ours.
        for ring in self._rings:
            ring.read_ahead()
        try:
            connection.set_path(self._controller.peer_ports(peer.ip))
            connection.set_responder(o, self.stash_base, self.recv_cq.number)
            connection.set_requestor(o, self._sq, self.send_cq.number)
        except BaseException:
            connection.release()
            raise
        self._connection, self._connected_ns = connection, self._resources.timer.now_ns()
        if not receive_only:
            self._settled_life().connect(int(o.first_psn), peer)
        connection.list_peer()
        # In this order, since replies go by the EV states that the requestor's start clears.
        self._start_requestor()
        if receive_only:
            self._control.command(Op.RESET_QP, self._context)
        self._control.command(
            Op.START_RESPONDER, self._context, psn=peer.first_psn, msn=peer.first_msn
        )
        self.state = State.RTS
        if self._receives_posted:
            self._ring_receives()
        self._controller.connected(connection)
        # The peer may be told to send as soon as this returns.
        self._control.fence()

    def start_sending(self, options: QpOptions, *, mpr: int, max_wimm: int) -> None:
        """Once, after `receive_only`. Verbs give the first PSN and the peer's limits only now."""
        assert self._connection
        peer = replace(self._connection.peer, mpr=mpr, max_wimm=max_wimm)
        peer.check(self._control.config)
        options.check(self._control.config)
        self._options, self._connection.peer = options, peer
        self._settled_life().connect(int(options.first_psn), peer)
        self._set_requestor()
        self._start_requestor()
        if self.state is State.ERROR:
            self._control.command(Op.FAIL_QP, self._context)

    def _start_requestor(self) -> None:
        o, index = self.options, self._sq.producer
        self._control.command(
            Op.START_REQUESTOR, self._context, psn=o.first_psn, msn=o.first_msn, index=index
        )

    def _set_requestor(self) -> None:
        assert self._connection
        self._connection.set_requestor(self.options, self._sq, self.send_cq.number)

    def _set_responder(self) -> None:
        assert self._connection
        self._connection.set_responder(self.options, self.stash_base, self.recv_cq.number)

    def set_mpr(self, packets: int) -> None:
        """Change our window as a responder. The next SACK tells the peer."""
        if not (self.peer and self.peer.dynamic_mpr and self.options.dynamic_mpr):
            raise DriverError("set_mpr needs a connection on which both ends offered dynamic_mpr")
        options = replace(self.options, mpr=packets)
        options.check(self._control.config)
        self.options = options
        self._set_responder()

    def set_retries(self, timeout_ns: float | None, linear: int, exponential: int) -> None:
        """For a connected QP that has sent nothing yet, as verbs do on the way to RTS."""
        if not self._connection:
            raise DriverError(f"QP {self.number} is in {self.state.value}; connect it first")
        options = replace(
            self.options, timeout_ns=timeout_ns, retry_linear=linear, retry_exponential=exponential
        )
        options.check(self._control.config)
        if options != self.options:
            self.options = options
            self._set_requestor()

    @property
    def send_queue(self) -> SendQueue:
        return self._sq

    @property
    def send_room(self) -> int:
        """How many more work requests the ring takes now."""
        return self.send_depth - len(self._sq.unfinished)

    def post_write(
        self,
        source: Sge | Sequence[Sge],
        remote_address: int,
        r_key: int,
        *,
        wr_id: int = 0,
        immediate: int | None = None,
        signalled: bool = True,
        more: bool = False,
    ) -> None:
        """Post an RDMA Write, with Immediate if one is given.

        An unsignalled request keeps its place in the ring until a later one completes.
        With `more` the doorbell is left to a later request, so that one serves a whole batch.
        """
        sges = [source] if isinstance(source, Sge) else list(source)
        if not self._connection:
            raise DriverError(f"QP {self.number} is in {self.state.value}; connect it first")
        if not self.send_room:
            raise DriverError(f"the send queue of QP {self.number} is full; poll its completions")
        if immediate is not None and not self._connection.peer.max_wimm:
            raise DriverError("the peer takes no Write with Immediate: its max_wimm is 0")
        if len(sges) > 1:
            self._control.require("gather", "a write takes one Sge")
        entry, length = pack_write(sges, remote_address, r_key, immediate, signalled)
        packets = self._sq.post(entry, sges, wr_id, length, int(self._connection.mtu), signalled)
        self._settled_life().post(packets)
        if not more or not self.send_room:
            self._control.ring(registers.SQ_DOORBELL, self._context, self._sq.producer)

    def adopt(self, index: int) -> None:
        """Post the entries before `index`, which another process has written into the ring."""
        count = (index - self._sq.producer) % INDEX_MODULUS
        if not self._connection or count > self.send_room:
            raise DriverError(f"QP {self.number} cannot take {count} more work requests")
        mtu = int(self._connection.mtu)
        self._settled_life().post(sum(self._sq.adopt(mtu) for _ in range(count)))
        self._control.ring(registers.SQ_DOORBELL, self._context, self._sq.producer)

    def post_receive(self, wr_id: int = 0, *, more: bool = False) -> None:
        """Allow one Write with Immediate. It needs no buffer: the sender names the memory."""
        if self.state is State.CLOSED:
            raise DriverError(f"QP {self.number} is closed")
        if len(self._receives) == self.recv_depth:
            raise DriverError(f"QP {self.number} takes {self.recv_depth} receives: see recv_depth")
        self._receives.append(wr_id)
        self._receives_posted += 1
        if self._receives_flushed:
            self.recv_cq.ready.extend(self._flush_receives())
        elif self.peer and not more:
            self._ring_receives()

    def _ring_receives(self) -> None:
        assert self.peer
        index = self.peer.first_msn - 1 + self._receives_posted
        self._control.ring(registers.RQ_DOORBELL, self._context, index)

    def complete(self, cqe: dict[str, int]) -> Iterator[Completion]:
        """The completions that one entry of a ring stands for."""
        if cqe["kind"] == CqeKind.RECEIVES_FLUSHED:
            self.state, self._receives_flushed = State.ERROR, True
            yield from self._flush_receives()
        elif cqe["kind"] == CqeKind.RECEIVE:
            wr_id, op = self._receives.popleft(), CompletionOp.RECEIVE
            yield Completion(wr_id, Status.SUCCESS, self.number, op, cqe["length"], cqe["value"])
        else:
            posted, packets = self._sq.retire_through(cqe["index"])
            if cqe["status"] == Status.SUCCESS:
                self._settled_life().retire(packets)
            else:
                self.state = State.ERROR
            yield Completion(posted.wr_id, Status(cqe["status"]), self.number, length=posted.length)

    def decode_event(self, cqe: dict[str, int]) -> Event:
        """Act on an entry of the event ring that is about this QP."""
        assert self.profile
        if cqe["kind"] == CqeKind.QP_ERROR:
            self.state = State.ERROR
            return QpFailed(self.number, Status(cqe["status"]))
        ev, state = self.profile.slots.index(cqe["index"]), EvState(cqe["value"])
        (self._bad_evs.discard if state is EvState.GOOD else self._bad_evs.add)(ev)
        return EvChanged(self.number, ev, state)

    def _flush_receives(self) -> Iterator[Completion]:
        while self._receives:
            wr_id = self._receives.popleft()
            yield Completion(wr_id, Status.WR_FLUSH_ERR, self.number, CompletionOp.RECEIVE)

    def ev_state(self, ev: int) -> EvState:
        """As of the last `Nic.poll_events`. Needs `ev_events`."""
        if not self.profile or not self.options.ev_events:
            raise DriverError("ev_state needs a connected QP with the ev_events option")
        self.profile.check(ev)
        if ev in self.profile.denied:
            return EvState.DENIED
        return EvState.ASSUMED_BAD if ev in self._bad_evs else EvState.GOOD

    def fail(self) -> None:
        """Move to ERROR: unfinished work completes with WR_FLUSH_ERR."""
        if self.state is State.RTS:
            self._control.command(Op.FAIL_QP, self._context)
            self.state = State.ERROR

    def flush_unconnected(self) -> None:
        """The NIC has not heard of receives that were posted before `connect`."""
        if not self.peer:
            self._receives_flushed = True
            self.recv_cq.ready.extend(self._flush_receives())

    def reset(self, first_psn: int | None = None) -> None:
        """Go through RESET to INIT. Unfinished work and unpolled completions are forgotten.

        Unless one is given, the driver chooses a new first PSN, so exchange addresses again.
        """
        if self.state is State.CLOSED:
            raise DriverError(f"QP {self.number} is closed")
        if first_psn is None:
            # A PSN that the caller gave is good until something has been sent from it.
            first_psn = AUTO_PSN if self._life and self._life.sent else self._options.first_psn
        elif first_psn is not AUTO_PSN and isinstance(first_psn, AutoPsn):
            first_psn = int(first_psn)
        options = replace(self._options, first_psn=first_psn)
        options.check(self._control.config)
        self._control.command(Op.RESET_QP, self._context)
        self._control.fence()
        self._end_life()
        self._options = options
        self._begin_life()
        # Entries of the last life would take room that the next one's receives count on.
        if self.recv_depth:
            self.recv_cq.collect()

    def release(self) -> None:
        """The QP's part of `Nic.destroy_qp`."""
        self.reset()
        self.state = State.CLOSED
        self._sq.release()

    def _end_life(self) -> None:
        if self._connection:
            self._connection.release()
            self._controller.disconnected(self._connection)
            # A life that wrote no entry keeps its generation. So resets in which no time passes
            # cannot wrap it onto an entry that is still on its way to memory.
            if self.state is State.ERROR or self._resources.timer.now_ns() != self._connected_ns:
                self._resources.generations[self._context] += 1
                self.send_cq.awaits_writes |= bool(self._sq.unfinished)
                self.recv_cq.awaits_writes |= bool(self.recv_depth)
        if self._life:
            self._life.end()
        self._sq.reset()
        self._receives.clear()
        for ring in self._rings:
            ring.ready.forget(self.number)
