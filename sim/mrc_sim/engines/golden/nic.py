"""A golden NIC: it feeds the model its inputs, and has it take each step that is ready.

The model's steps take no time. Ports, host latency and the lanes' backlog do, as in the RTL.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from mrc_driver import registers
from mrc_driver.commands import QpState
from mrc_driver.config import NicConfig
from mrc_driver.rings import WQE_BYTES
from mrc_golden.congestion.nscc import Nscc
from mrc_golden.congestion.slot import Algorithm
from mrc_golden.nic import Model
from mrc_golden.responder.commit import Kind
from mrc_golden.shared import Segment
from mrc_golden.wire.packets import WRITES, Opcode, Packet
from mrc_sim.engines.golden.host_access import HostAccess
from mrc_sim.engines.golden.lanes import Lanes
from mrc_sim.engines.golden.scheduler import Scheduler
from mrc_sim.engines.golden.turns import Turns
from mrc_sim.fabric.unencoded import Transmit, Unencoded, for_the_wire
from mrc_sim.hosts.memory import BusError, HostMemory
from mrc_sim.kernel import NEVER, Kernel

_OF_A_LIFE = (Kind.REPLY, Kind.RECEIVE, Kind.FLUSH)


class GoldenNic:
    def __init__(
        self,
        config: NicConfig,
        kernel: Kernel,
        memory: HostMemory,
        transmit: Transmit,
        host_latency_ps: int,
        congestion: Algorithm = Nscc,
    ) -> None:
        self.model = model = Model(config, self, congestion)
        self._shared, self._memory = model.shared, memory
        self._settings = self._shared.port_settings
        self._host = HostAccess(config, kernel, memory, host_latency_ps, model, self._settle)
        self._turns = turns = Turns(config)
        self._lanes = Lanes(config, kernel, transmit, turns.waiting, registers.TX_BACKLOG.reset)
        self._scheduler = Scheduler(config, kernel, model, turns, self._lanes, self._settle)
        self._lanes.on_frame_sent = self._frame_sent
        self._lanes.on_room = self._scheduler.send
        self._now, self._tend = self._scheduler.now, self._scheduler.tend
        self.limits = self._scheduler.limits

    @property
    def irq(self) -> bool:
        return self.model.completions.irq

    def read32(self, offset: int) -> int:
        return self._now() if offset == registers.TIME.offset else self.model.read32(offset)

    def write32(self, offset: int, value: int) -> None:
        model = self.model
        if offset == registers.TIME.offset:
            self._scheduler.set_time(value)
        model.write32(offset, value)
        if offset == registers.TX_BACKLOG.offset:
            self._lanes.set_backlog(self._shared.settings["tx_backlog"])
        if model.commands:
            self._run_command()
        elif model.requestor.doorbells:
            self._tend(model.requestor.doorbell())
        elif model.responder.doorbells:
            model.responder.doorbell()
        elif model.completions.doorbells:
            model.completions.take_doorbell()
            self._scheduler.ring_has_room()
            self._report_frames()
        self._settle()

    def receive(self, plane: int, frame: bytes, bad: bool = False) -> None:
        self.model.receive(plane, frame, bad)
        self._received(plane)

    def receive_unencoded(self, plane: int, packet: Unencoded) -> None:
        if value := packet.value_for(self._settings[plane]):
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
        return self._lanes.empty and not (self._host.pending or self.model.commit.queue)

    # What the model asks for.

    def send(self, plane: int, packet: Packet, payload: Sequence[Segment]) -> None:
        if packet.ack_req or packet.opcode is Opcode.PROBE:
            self._scheduler.asked_for_reply(packet)
        if packet.opcode not in WRITES:
            return self._lanes.add_control(plane, for_the_wire(packet, self._settings[plane]))
        try:
            data = b""
            for address, length in payload:
                data += self._memory.read(address, length)
        except BusError:
            return self._host.after_access(self._read_fault, plane, packet)
        packet.payload, length = data, len(data)
        frame = for_the_wire(packet, self._settings[plane])
        return self._lanes.add_write(plane, frame, length, self._host.through_lane(length))

    def place(self, plane: int, address: int, payload: bytes) -> None:
        self._host.place(plane, address, payload)

    def read_ring(self, address: int) -> None:
        self._host.after_access(self._fetched, address)

    def write_ring(self, address: int, entry: bytes) -> None:
        self._host.write_ring(address, entry)

    def send_frame(self, plane: int, frame: Segment) -> None:
        try:
            data = self._memory.read(*frame)
        except BusError:
            return self._host.after_access(self._frame_sent, plane, True)
        return self._lanes.add_frame(plane, data, self._host.through_lane(len(data)))

    def place_frame(self, plane: int, address: int, frame: bytes) -> None:
        self._host.after_access(self._place_frame, plane, address, frame)

    # The order of steps.

    def _frame_sent(self, plane: int, error: bool = False) -> None:
        self.model.slow_path.sent(plane, error)
        self._report_frames()

    def _place_frame(self, plane: int, address: int, frame: bytes) -> None:
        try:
            self._memory.write(address, frame)
            error = False
        except BusError:
            error = True
        self.model.slow_path.written(plane, error)
        self._report_frames()

    def _report_frames(self) -> None:
        slow_path = self.model.slow_path
        while slow_path.unreported and (due := slow_path.reportable()):
            slow_path.report(due[0][0], sent=due[0][1])

    def _fetched(self, address: int) -> None:
        qp, entry = self.model.requestor.fetches[0], None
        # `drained` is always 1 here, so the ring of a QP that has been reset may be gone.
        if qp.state is not QpState.RESET:
            with suppress(BusError):
                entry = self._memory.read(address, WQE_BYTES)
        self.model.requestor.ring_data.append(entry)
        work = qp.work
        idle = not work.unsent and (not work.sent or work.fetched == work.posted)
        self._tend(self.model.requestor.wqe(self._now()), woken=idle)

    def _read_fault(self, plane: int, packet: Packet) -> None:
        self.model.requestor.read_faults[plane].append(packet)
        self._tend(self.model.requestor.read_fault(plane))

    def _run_command(self) -> None:
        model = self.model
        context = model.command().context
        if model.responder.commands:
            model.responder.command()
            queue = model.commit.queue
            # A command ends at once here, so what the QP's last life left behind is dropped.
            if queue[-1].kind is Kind.RESET:
                self._host.flush_rings(NEVER)
                for entry in queue:
                    if entry.context == context and entry.kind in _OF_A_LIFE:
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
                return self._scheduler.send() if self._turns.waiting and self._lanes.idle else None
