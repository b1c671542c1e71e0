"""Queue pairs."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple

from mrc_driver import registers
from mrc_driver.commands import Op
from mrc_driver.config import FIRST_QP, MAX_WIMM, MPR_UNIT, MTUS
from mrc_driver.congestion import AssumedRtt, Nscc, ticks
from mrc_driver.cq import Completion, CompletionOp, CompletionQueue, Ring
from mrc_driver.device import DriverError
from mrc_driver.memory import MemoryRegion, Sge
from mrc_driver.profile import EvProfile, EvState
from mrc_driver.psn import Life
from mrc_driver.qp_options import AUTO_PSN, AutoPsn, QpAddress, QpOptions
from mrc_driver.rings import INDEX_MODULUS, WQE_BYTES, CqeKind, Status
from mrc_driver.tables import stash_share
from mrc_driver.wqe import pack_write

if TYPE_CHECKING:
    from mrc_driver.nic import Nic


class State(Enum):
    INIT = "INIT"
    RTS = "RTS"
    ERROR = "ERROR"
    CLOSED = "CLOSED"


class _Posted(NamedTuple):
    index: int  # type: ignore[assignment]
    wr_id: int
    length: int
    packets: int
    regions: list[MemoryRegion]


class QueuePair:
    """Made by `Nic.create_qp`, in INIT. `connect` takes it through RTR to RTS."""

    def __init__(
        self,
        nic: Nic,
        context: int,
        cqs: tuple[CompletionQueue, CompletionQueue],
        log_size: int,
        recv_depth: int,
        pd: int,
        options: QpOptions,
        stash_base: int,
    ) -> None:
        self._nic, self._control, self._context = nic, nic.control, context
        self._log_size = log_size
        self._ring = nic.pool.take(WQE_BYTES << log_size)
        self.number = context + FIRST_QP
        self.send_cq, self.recv_cq = cqs
        self.send_depth, self.recv_depth = 1 << log_size, recv_depth
        self.pd, self._options = pd, options
        self.stash_base, self.stash_share = stash_base, stash_share(options.max_wimm)
        self._ring_in_use = False
        self._sends: deque[_Posted] = deque()
        self._receives: deque[int] = deque()
        self._begin_life()

    def _begin_life(self) -> None:
        self.state = State.INIT
        self.peer: QpAddress | None = None
        self.profile: EvProfile | None = None
        self.cc: int | None = None
        self.bad_evs: set[int] = set()
        self.generation = self._nic.generation(self._context)
        self._life: Life | None = None
        self._mtu = self._connected_ns = 0
        self._posted = INDEX_MODULUS - self.send_depth  # one lap before the wrap, to test it
        self._receives_posted = 0
        self._receives_flushed = False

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
            psns, first = self._nic.psns, self._options.first_psn
            if isinstance(first, AutoPsn):
                first = psns.choose(self._context)
                self._options = replace(self._options, first_psn=AutoPsn(first))
            self._life = Life(psns, self._context, int(first), self.fail)
        return self._life

    def address(self, ip: int = 6) -> QpAddress:
        """What to give the peer's `connect`, for IP version 4 or 6."""
        o = self.options
        return QpAddress(
            self._nic.mac,
            self._nic.ip(ip),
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

    def connect(self, peer: QpAddress, profile: EvProfile | None = None) -> None:
        """Start both halves. A feature is on only if both ends offer it.

        Behind a router, replace `peer.mac` with the gateway's. With no profile, AUTO is used.
        """
        if self.state is not State.INIT:
            raise DriverError(f"QP {self.number} is in {self.state.value}; connect needs INIT")
        o, config = self.options, self._control.config
        self._nic.ip(peer.ip.version)
        peer.check(config)
        self._control.check_peer_sid(peer.peer_sid)
        if profile:
            self._nic.check_profile(profile)
        mtu, rtt = min(o.mtu, peer.mtu), o.base_rtt_ns
        congestion = o.congestion or Nscc(
            rtt,
            config.planes * config.link_gbps,
            mtu,
            o.trimming,
            sack_bytes=o.sack_threshold + mtu,
        )
        profile = profile or self._nic.auto_profile()
        self.cc = self._nic.congestion_table.take(congestion)
        # Generations wrap, so entries of earlier lives are dropped while none can pass for ours.
        for ring in self._rings:
            ring.read_ahead()
        self.peer, self.profile = peer, profile
        self._nic.profile_users[profile.number] += 1
        self._mtu, self._connected_ns = int(mtu), self._nic.timer.now_ns()
        self._settled_life().connect(int(o.first_psn), peer)
        self.update_path()
        self._set_responder()
        self._set_requestor()
        # In this order, since replies go by the EV states that the requestor's start clears.
        self._control.command(
            Op.START_REQUESTOR, self._context, psn=o.first_psn, msn=o.first_msn, index=self._posted
        )
        self._control.command(
            Op.START_RESPONDER, self._context, psn=peer.first_psn, msn=peer.first_msn
        )
        self.state = State.RTS
        if self._receives_posted:
            self._ring_receives()
        self._nic.controller.connected(self, peer.ip)
        # The peer may be told to send as soon as this returns.
        self._control.fence()

    @property
    def _rings(self) -> tuple[Ring[Any], ...]:
        return self.send_cq, self.recv_cq, self._nic.events

    def update_path(self) -> None:
        assert self.peer and self.profile
        self._control.command(
            Op.SET_PATH,
            self._context,
            dest_ip=int(self.peer.ip),
            dest_mac=self.peer.mac,
            dest_qp=self.peer.qp,
            ipv6=self.peer.ip.version == 6,
            profile=self.profile.number,
            peer_ports=self._nic.controller.peer_ports(self.peer.ip),
            log_mtu=MTUS.index(min(self.options.mtu, self.peer.mtu)),
            pd=self.pd,
            generation=self.generation,
            has_peer_sid=bool(self.peer.peer_sid),
            peer_sid=self.peer.peer_sid,
        )

    def _set_requestor(self) -> None:
        assert self.peer and self.cc is not None
        o, peer, config = self.options, self.peer, self._control.config
        rtt = o.base_rtt_ns
        self._control.command(
            Op.SET_REQUESTOR,
            self._context,
            sq_base=self._ring,
            sq_log_size=self._log_size,
            cq=self.send_cq.number,
            cc=self.cc,
            mpr=min(peer.mpr, config.mpr) // MPR_UNIT,
            dynamic_mpr=o.dynamic_mpr and peer.dynamic_mpr,
            trimming=o.trimming,
            ev_events=o.ev_events,
            max_wimm=min(peer.max_wimm, MAX_WIMM),
            timeout=o.timeout,
            retry_linear=o.retry_linear,
            retry_exponential=o.retry_exponential,
            reorder=ticks(o.reorder_ns or rtt / 4),
            tail_probe=ticks(o.tail_probe_ns or 1.125 * rtt),
            probe_interval=ticks(o.probe_interval_ns or 1.5 * rtt),
            sack_threshold=peer.sack_threshold,
            follow_rtt=o.reorder_ns is None and o.tail_probe_ns is None,
            follow_timeout=o.timeout_ns is None and isinstance(rtt, AssumedRtt),
        )

    def _set_responder(self) -> None:
        assert self.peer
        o = self.options
        self._control.command(
            Op.SET_RESPONDER,
            self._context,
            mpr=(o.mpr or self._control.config.mpr) // MPR_UNIT,
            dynamic_mpr=o.dynamic_mpr and self.peer.dynamic_mpr,
            trim_nack=o.trim_nack and self.peer.trim_nack,
            service_time=o.service_time and self.peer.service_time,
            penalty=o.penalty,
            check_length=o.check_length,
            sack_threshold=o.sack_threshold,
            max_wimm=o.max_wimm,
            stash_base=self.stash_base,
            stash_mask=max(0, self.stash_share - 1),
            cq=self.recv_cq.number,
        )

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
        options = replace(
            self.options, timeout_ns=timeout_ns, retry_linear=linear, retry_exponential=exponential
        )
        options.check(self._control.config)
        if options != self.options:
            self.options = options
            self._set_requestor()

    @property
    def send_room(self) -> int:
        """How many more work requests the ring takes now."""
        return self.send_depth - len(self._sends)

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
        if not self.peer:
            raise DriverError(f"QP {self.number} is in {self.state.value}; connect it first")
        if not self.send_room:
            raise DriverError(f"the send queue of QP {self.number} is full; poll its completions")
        if immediate is not None and not self.peer.max_wimm:
            raise DriverError("the peer takes no Write with Immediate: its max_wimm is 0")
        entry, length = pack_write(sges, remote_address, r_key, immediate, signalled)
        address = self._ring + self._posted % self.send_depth * WQE_BYTES
        self._nic.device.write(address, entry)
        regions = [mr for sge in sges if (mr := self._nic.regions.get(sge.l_key))]
        for region in regions:
            region.users += 1
            region.was_source = True
        packets = -(-length // self._mtu) or 1
        self._settled_life().post(packets)
        self._sends.append(_Posted(self._posted % INDEX_MODULUS, wr_id, length, packets, regions))
        self._posted += 1
        if not more or not self.send_room:
            self._control.ring(registers.SQ_DOORBELL, self._context, self._posted)

    def post_receive(self, wr_id: int = 0) -> None:
        """Allow one Write with Immediate. It needs no buffer: the sender names the memory."""
        if self.state is State.CLOSED:
            raise DriverError(f"QP {self.number} is closed")
        if len(self._receives) == self.recv_depth:
            raise DriverError(f"QP {self.number} takes {self.recv_depth} receives: see recv_depth")
        self._receives.append(wr_id)
        self._receives_posted += 1
        if self._receives_flushed:
            self.recv_cq.ready.extend(self._flush_receives())
        elif self.peer:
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
            packets = (posted := self._retire()).packets
            while posted.index != cqe["index"]:
                packets += (posted := self._retire()).packets
            if cqe["status"] == Status.SUCCESS:
                self._settled_life().retire(packets)
            else:
                self.state = State.ERROR
            yield Completion(posted.wr_id, Status(cqe["status"]), self.number, length=posted.length)

    def _retire(self) -> _Posted:
        posted = self._sends.popleft()
        for region in posted.regions:
            region.users -= 1
        return posted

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
        return EvState.ASSUMED_BAD if ev in self.bad_evs else EvState.GOOD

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
        self._nic.pool.give_back(self._ring, in_use=self._ring_in_use)

    def _end_life(self) -> None:
        nic = self._nic
        if self.peer:
            assert self.profile and self.cc is not None
            nic.congestion_table.give_back(self.cc)
            nic.profile_users[self.profile.number] -= 1
            nic.controller.disconnected(self, self.peer.ip)
            self._ring_in_use |= bool(self._sends)
            # A life that wrote no entry keeps its generation. So resets in which no time passes
            # cannot wrap it onto an entry that is still on its way to memory.
            if self.state is State.ERROR or nic.timer.now_ns() != self._connected_ns:
                nic.generation(self._context, advance=True)
                self.send_cq.awaits_writes |= bool(self._sends)
                self.recv_cq.awaits_writes |= bool(self.recv_depth)
        if self._life:
            self._life.end()
        while self._sends:
            self._retire()
        self._receives.clear()
        for ring in self._rings:
            ring.ready.forget(self.number)
