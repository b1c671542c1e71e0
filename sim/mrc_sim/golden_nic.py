"""The golden model as a NIC in the fabric: a scheduler and timing round its steps.

Engines take no time. Ports, host latency and the lanes' backlog do, as they do in the RTL.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

from mrc_driver import registers
from mrc_driver.commands import QpState
from mrc_driver.config import TICK_NS, NicConfig
from mrc_driver.rings import WQE_BYTES
from mrc_golden.congestion.nscc import Nscc
from mrc_golden.congestion.slot import Algorithm
from mrc_golden.nic import Model
from mrc_golden.requestor import sending, timers
from mrc_golden.requestor.qp import TAIL_PROBE, RequestorQp
from mrc_golden.requestor.sending import Want
from mrc_golden.responder.commit import Kind
from mrc_golden.serial import TIME_MASK, time_diff
from mrc_golden.shared import Segment
from mrc_golden.wire.packets import WRITES, Opcode, Packet, Probe
from mrc_sim.fabric.packet import WIRE_OVERHEAD
from mrc_sim.fabric.unencoded import Unencoded, for_the_wire
from mrc_sim.golden_turns import ReplyBudget, Turns
from mrc_sim.kernel import NEVER, NS, Kernel
from mrc_sim.memory import BusError, HostMemory

_TICK = TICK_NS * NS
_LANE_PACKETS = 32
_PREFETCH = 32
_PIPELINE_CYCLES = 20  # of a lane and an engine, each way
_BYTES_PER_BANK = 2 * 4096 // 3  # four busy banks of the RTL keep two packets more in a lane
_PROBE_CYCLES = 64  # between path probes


class _Lane:
    __slots__ = ("backlog", "control", "data", "packets", "payload", "sending", "written_at")

    def __init__(self) -> None:
        self.data: deque[tuple[int, bytes | Unencoded, int]] = deque()
        """Ready at, frame, payload bytes."""
        self.control: deque[bytes | Unencoded] = deque()
        self.backlog = self.packets = self.written_at = 0
        self.sending = False
        self.payload: int | None = None
        """Bytes in the frame being sent, if that is a Write."""


class GoldenNic:
    """`transmit(plane, frame)` is called when a frame's last bit has left."""

    def __init__(
        self,
        config: NicConfig,
        kernel: Kernel,
        memory: HostMemory,
        transmit: Callable[[int, bytes | Unencoded], None],
        host_latency_ps: int,
        congestion: Algorithm = Nscc,
    ) -> None:
        self.model = Model(config, self, congestion)
        self._shared = self.model.shared
        self._settings = dict(self._shared.settings)  # a copy, for frames that are made later
        self._config, self._kernel, self._memory = config, kernel, memory
        self._transmit, self._latency = transmit, host_latency_ps
        self._cycle = 1_000_000 // config.clock_mhz
        self._banks = config.bank_count
        self._ring_latency = host_latency_ps + _PIPELINE_CYCLES * self._cycle
        self._beat = config.data_bytes
        self._lanes = [_Lane() for _ in range(config.planes)]
        self._idle_lanes = (1 << config.planes) - 1
        self._most_held = config.wqes // config.bank_count // 2
        self._time_offset = 0
        self._ring_writes: deque[tuple[int, int, bytes]] = deque()
        self._turns, self._replies = Turns(config), ReplyBudget(self._cycle)
        self._resume_at = 0
        self._blocked: dict[RequestorQp, None] = {}  # on a full completion ring
        self._alarms: dict[RequestorQp, int] = {}
        self._probing: dict[RequestorQp, None] = {}  # in the order of their turns
        self._last_plane = self._host_accesses = 0

    @property
    def irq(self) -> bool:
        return self.model.completions.irq

    def _now(self) -> int:
        return self._kernel.now // _TICK + self._time_offset & TIME_MASK

    def read32(self, offset: int) -> int:
        return self._now() if offset == registers.TIME.offset else self.model.read32(offset)

    def write32(self, offset: int, value: int) -> None:
        model = self.model
        if offset == registers.TIME.offset:
            self._time_offset += value - self._now()
        model.write32(offset, value)
        if self._settings != self._shared.settings:
            self._settings = dict(self._shared.settings)
            self._idle_lanes = self._lanes_below(self._settings["tx_backlog"])
        if model.commands:
            self._run_command()
        elif model.requestor.doorbells:
            self._tend(model.requestor.doorbell())
        elif model.responder.doorbells:
            model.responder.doorbell()
        elif model.completions.doorbells:
            model.completions.take_doorbell()
            for qp in list(self._blocked):
                self._tend(qp.context)
        self._settle()

    def receive(self, plane: int, frame: bytes, bad: bool = False) -> None:
        self.model.receive(plane, frame, bad)
        self._received(plane)

    def receive_unencoded(self, plane: int, packet: Unencoded) -> None:
        if value := packet.value_for(self._settings):
            self.model.receive_decoded(plane, value)
        else:
            self.model.receive(plane, packet.frame)
        self._received(plane)

    def _received(self, plane: int) -> None:
        model = self.model
        if model.responder.requests[plane]:
            model.responder.request(plane, self._now())
        elif model.requestor.responses[plane]:
            self._tend(model.requestor.response(plane, self._now()))
        self._settle()

    def set_link(self, plane: int, up: bool) -> None:
        model = self.model
        model.link = model.link & ~(1 << plane) | up << plane
        if model.link != model.link_reported:
            model.report_link(model.link)
        self._settle()

    def idle(self) -> bool:
        """Nothing is on its way to a port or to host memory."""
        busy = any(lane.sending or lane.data for lane in self._lanes)
        return not (busy or self._host_accesses or self.model.commit.queue)

    # What the model asks for.

    def send(self, plane: int, packet: Packet, payload: Sequence[Segment]) -> None:
        lane, settings = self._lanes[plane], self._settings
        if (packet.ack_req or packet.opcode is Opcode.PROBE) and self._draws_reply(packet):
            self._replies.ask(self._kernel.now)
        if packet.opcode not in WRITES:
            lane.control.append(for_the_wire(packet, settings))
            return self._pump(plane)
        try:
            data = b""
            for address, length in payload:
                data += self._memory.read(address, length)
        except BusError:
            return self._after_host(self._read_fault, plane, packet)
        packet.payload, length = data, len(data)
        lane.backlog += length
        lane.packets += 1
        if self._is_busy(lane):
            self._idle_lanes &= ~(1 << plane)
        lane.data.append((self._through_lane(length), for_the_wire(packet, settings), length))
        return None if lane.sending else self._pump(plane)

    def _draws_reply(self, packet: Packet) -> bool:
        """Whether it counts against the budget. With several banks, path probes have their own."""
        if isinstance(packet.header, Probe) and not packet.header.probe_id & TAIL_PROBE:
            return self._banks == 1
        return True

    def place(self, plane: int, address: int, payload: bytes) -> None:
        try:
            self._memory.write(address, payload)
            error = False
        except BusError:
            error = True
        lane = self._lanes[plane]
        if (done := self._through_lane(len(payload))) > lane.written_at:
            lane.written_at = done
        self._kernel.at2(lane.written_at, self._written, plane, error)

    def read_ring(self, address: int) -> None:
        self._after_host(self._fetched, address)

    def write_ring(self, address: int, entry: bytes) -> None:
        due = self._kernel.now + self._ring_latency
        self._ring_writes.append((due, address, entry))
        self._after_host(self._write_entries, due)

    # Host memory.

    def _through_lane(self, length: int) -> int:
        """When a payload that starts now has passed a lane and host memory."""
        cycles = _PIPELINE_CYCLES + length // self._beat
        return self._kernel.now + self._latency + cycles * self._cycle

    def _after_host(self, action: Callable[..., None], *args: object) -> None:
        def run() -> None:
            self._host_accesses -= 1
            action(*args)
            self._settle()

        self._host_accesses += 1
        self._kernel.at(self._kernel.now + self._ring_latency, run)

    def _fetched(self, address: int) -> None:
        try:
            self.model.requestor.ring_data.append(self._memory.read(address, WQE_BYTES))
        except BusError:
            self.model.requestor.ring_data.append(None)
        work = self.model.requestor.fetches[0].work
        idle = not work.unsent and (not work.sent or work.fetched == work.posted)
        self._tend(self.model.requestor.wqe(self._now()), woken=idle)

    def _write_entries(self, due_by: int) -> None:
        while self._ring_writes and self._ring_writes[0][0] <= due_by:
            _, address, entry = self._ring_writes.popleft()
            try:
                self._memory.write(address, entry)
            except BusError:
                self.model.shared.counters["ring_write_faults"] += 1

    def _read_fault(self, plane: int, packet: Packet) -> None:
        self.model.requestor.read_faults[plane].append(packet)
        self._tend(self.model.requestor.read_fault(plane))

    def _written(self, plane: int, error: bool) -> None:
        commit = self.model.commit
        commit.written(plane, error)
        if commit.ready():
            self._settle()

    # Ports.

    def _is_busy(self, lane: _Lane) -> bool:
        """Banks that send side by side all see a lane as idle, and so fill it further."""
        banks = min(self._banks, len(self._turns.waiting) or 1)
        most = self._settings["tx_backlog"] + (banks - 1) * _BYTES_PER_BANK
        return lane.backlog >= most or lane.packets >= _LANE_PACKETS

    def _pump(self, plane: int) -> None:
        """Start the port's next frame, or come back when one has been read."""
        lane, kernel = self._lanes[plane], self._kernel
        if lane.sending:
            return
        if lane.control:
            frame, lane.payload = lane.control.popleft(), None
        elif not lane.data:
            return
        elif lane.data[0][0] > kernel.now:
            return kernel.at(lane.data[0][0], self._pump, plane)
        else:
            _, frame, lane.payload = lane.data.popleft()
        lane.sending = True
        size = frame.length if isinstance(frame, Unencoded) else len(frame)
        duration = (size + WIRE_OVERHEAD) * 8000 // self._config.link_gbps
        return kernel.at2(kernel.now + duration, self._sent, plane, frame)

    def _sent(self, plane: int, frame: bytes | Unencoded) -> None:
        lane = self._lanes[plane]
        length = lane.payload
        lane.sending = False
        self._transmit(plane, frame)
        if lane.data or lane.control:
            self._pump(plane)
        if length is not None:
            lane.backlog -= length
            lane.packets -= 1
            if not self._is_busy(lane):
                self._idle_lanes |= 1 << plane
            self._schedule()

    # The order of steps.

    def _run_command(self) -> None:
        model = self.model
        context = model.command().context
        if model.responder.commands:
            model.responder.command()
            queue = model.commit.queue
            # A command ends at once here, so what the QP's last life left behind is dropped.
            if queue[-1].kind is Kind.RESET:
                self._write_entries(NEVER)
                for entry in queue:
                    if entry.context == context and entry.kind in (Kind.REPLY, Kind.RECEIVE):
                        entry.kind = Kind.FENCE
        if model.requestor.commands:
            self._tend(model.requestor.command(self._now()))

    def _settle(self) -> None:
        """Take every step that waits for nothing."""
        model, shared, commit = self.model, self._shared, self.model.commit
        while True:
            if commit.queue and commit.ready():
                if not commit.step_write():
                    row = next(commit.rows_by_merit(model.ports), None)
                    commit.step(self._now(), model.ports, row)
            elif model.requestor.windows:
                self._tend(model.requestor.window())
            elif shared.notes:
                self._tend(model.requestor.note(self._now()))
            elif shared.requestor_errors:
                model.responder.requestor_error()
            elif commit.errors:
                model.responder.commit_error()
            else:
                return self._schedule() if self._turns.waiting and self._idle_lanes else None

    def _tend(self, context: int | None, woken: bool = False) -> None:
        """After a step of a QP: complete, fetch, and plan what it does next."""
        if context is None:
            return
        requestor = self.model.requestor
        qp = requestor.qp(context)
        while requestor.can_complete(qp):
            requestor.complete(qp)
        if requestor.outcome(qp) is None:
            self._blocked.pop(qp, None)
        else:
            self._blocked[qp] = None
        self._prefetch(qp)
        if qp not in self._turns.waiting and sending.wanted(qp):
            self._turns.join(qp, woken)
        if qp.rounds.next_ev is not None and qp not in self._probing:
            if not self._probing:
                self._kernel.at(self._kernel.now + _PROBE_CYCLES * self._cycle, self._probe)
            self._probing[qp] = None
        self._set_alarm(qp)

    def _prefetch(self, qp: RequestorQp) -> None:
        work = qp.work
        while work.fetched != work.posted:
            held = work.fetched - work.completed & 0xFFFF
            if held >= self._most_held or held - len(work.sent) >= _PREFETCH:
                return
            self.model.requestor.fetch(qp)

    def _set_alarm(self, qp: RequestorQp) -> None:
        deadline = timers.next_deadline(qp)
        if deadline is not None:
            now = self._kernel.now
            at = (now // _TICK + time_diff(deadline, self._now())) * _TICK
            if at < now:
                at = now
            if at < self._alarms.get(qp, NEVER):
                self._alarms[qp] = at
                self._kernel.at(at, self._alarm, qp)

    def _alarm(self, qp: RequestorQp) -> None:
        if self._alarms.get(qp) == self._kernel.now:
            del self._alarms[qp]
            if qp.state is QpState.RUNNING:
                timers.expire(qp, self._now())
                self._tend(qp.context)
                self._settle()

    def _probe(self) -> None:
        qp = next(iter(self._probing))
        del self._probing[qp]
        if qp.state is QpState.RUNNING and qp.rounds.next_ev is not None:
            sending.probe_path(qp, self._now(), self.model.ports, room=True)
        if self._probing:
            self._kernel.at(self._kernel.now + _PROBE_CYCLES * self._cycle, self._probe)
        self._tend(qp.context)

    def _schedule(self) -> None:
        """Send while a lane is idle. QPs take turns of `burst` packets."""
        turns, kernel, passed = self._turns, self._kernel, 0
        while self._idle_lanes and passed < len(turns.waiting):
            ports = self.model.ports
            if not (idle := self._idle_lanes & ports):
                return
            if self._replies.open_at > kernel.now:
                if self._resume_at != self._replies.open_at:
                    self._resume_at = self._replies.open_at
                    kernel.at(self._resume_at, self._schedule)
                return
            qp = turns.holder(kernel.now)
            want = sending.wanted(qp)
            if want is Want.RESEND:
                if (psn := qp.queue.next_resend()) is None:
                    continue
                want = want if qp.window.allows(psn) else None
            if want is None:
                turns.leave()
            elif planes := self._planes(qp, want, ports, idle):
                self._send(qp, want, ports, planes)
                passed = 0
            else:
                # Behind it may be a QP that can use the idle lanes.
                passed += 1
                turns.pass_on()

    def _planes(self, qp: RequestorQp, want: Want, ports: int, idle: int) -> int:
        allowed = sending.planes_for(qp, want, ports)
        if want is Want.NEW:
            return allowed & idle
        sound = allowed & ~qp.planes.struck
        if want is not Want.RESEND:
            return idle & (sound or allowed)
        psn = qp.queue.next_resend()
        assert psn is not None
        others = ~(1 << qp.evs.plane_of(qp.queue.records[psn].ev))
        others = sound & others or allowed & others
        # A resend keeps off the plane that lost it, even if it must queue for that.
        return (
            idle & others
            or self._lanes_below(2 * self._settings["tx_backlog"]) & others
            or idle & allowed
        )

    def _send(self, qp: RequestorQp, want: Want, ports: int, planes: int) -> None:
        turns = self._turns
        later = planes >> self._last_plane + 1 << self._last_plane + 1 or planes
        self._last_plane = (later & -later).bit_length() - 1
        yielded = turns.is_last(self._settings["burst"], self._kernel.now)
        sent, timer_at, tail_at = len(qp.work.sent), qp.timer_at, qp.tail_at or NEVER
        sending.send(qp, self._now(), ports, self._last_plane, yielded)
        if yielded and sending.wanted(qp):
            turns.pass_on()
        elif yielded:
            turns.leave()
        if len(qp.work.sent) != sent:
            self._prefetch(qp)
        # Most packets only put the tail timer off, and an alarm may ring early.
        routine = want is Want.NEW and qp.timer_at == timer_at and not qp.pacer.interval
        if not routine or (qp.tail_at or 0) < tail_at:
            self._set_alarm(qp)

    def _lanes_below(self, backlog: int) -> int:
        mask = 0
        for plane, lane in enumerate(self._lanes):
            if lane.backlog < backlog and lane.packets < _LANE_PACKETS:
                mask |= 1 << plane
        return mask
