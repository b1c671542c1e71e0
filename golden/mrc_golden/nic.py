"""The whole NIC: its registers, its frames' way in, and its engines.

The model has no clock and no scheduler. Inputs wait in queues until the caller runs a step that
takes them. So the same code runs under a simulator's timing, and in the order that an RTL trace
reports.
"""

from __future__ import annotations

from collections import deque

from mrc_driver import registers
from mrc_driver.commands import ARGUMENTS, Op, index_limit
from mrc_driver.config import REVISION, NicConfig
from mrc_driver.rings import CqeKind
from mrc_driver.verdict import Verdict
from mrc_golden.completions import Completions
from mrc_golden.congestion.fixed import FixedWindows
from mrc_golden.congestion.nscc import Nscc
from mrc_golden.congestion.slot import Algorithm
from mrc_golden.requestor import engine as requestor
from mrc_golden.responder import engine as responder
from mrc_golden.responder.commit import Commit
from mrc_golden.shared import Command, Entry, IllegalStep, Outputs, Shared
from mrc_golden.slow_path import SlowPath
from mrc_golden.wire.decode import decode
from mrc_golden.wire.packets import RESPONSES, Packet, Reason

_WORDS = {
    register.offset + 4 * word: (register, 32 * word)
    for register in registers.REGISTERS.values()
    for word in range(register.words)
}
_REQUESTS = registers.VERDICT_COUNTERS[Verdict.REQUEST]
_RESPONSES = registers.VERDICT_COUNTERS[Verdict.RESPONSE]
_OPS = {int(op): op for op in Op}


class Model:
    """One NIC. 8.3 leaves the order in which QPs send open, and here the caller decides it."""

    revision = REVISION
    new_requestor, new_responder, new_commit = requestor.Requestor, responder.Responder, Commit
    decode = staticmethod(decode)

    def __init__(self, config: NicConfig, outputs: Outputs, congestion: Algorithm = Nscc) -> None:
        if congestion is Nscc and not config.nscc:
            congestion = FixedWindows
        self.config = config
        self.shared = Shared(config, outputs)
        self.completions = Completions(self.shared)
        self.requestor = self.new_requestor(self.shared, self.completions, congestion)
        self.commit = self.new_commit(self.shared, self.completions, self.requestor.bad_evs)
        self.responder = self.new_responder(self.shared, self.commit)
        self.slow_path = SlowPath(self.shared, self.completions)
        self.commands: deque[Command] = deque()
        self.link = self.link_reported = (1 << config.planes) - 1
        self._mailbox = 0

    @property
    def ports(self) -> int:
        """The planes that may be sent on. 9.3.2.1: a denied port carries nothing."""
        return self.link & self.shared.settings["port_enable"]

    def read32(self, offset: int) -> int:
        """Read a register. `time` and `drained` are the caller's, which has the clock and buses."""
        if offset not in _WORDS:
            return 0
        register, shift = _WORDS[offset]
        if register.name in registers.PARAMETERS:
            return int(getattr(self.config, register.name))
        if register.name in registers.COUNTERS:
            return self.shared.counters[register.name] & 0xFFFFFFFF
        if register is registers.REVISION:
            return self.revision
        if register is registers.LINK:
            return self.link
        return self.shared.settings.get(register.name, register.reset) >> shift & 0xFFFFFFFF

    def write32(self, offset: int, value: int) -> None:
        if offset not in _WORDS:
            return
        register, shift = _WORDS[offset]
        settings = self.shared.settings

        def merged(old: int) -> int:
            return (old & ~(0xFFFFFFFF << shift) | value << shift) & (1 << register.bits) - 1

        if register.name in settings:
            settings[register.name] = merged(settings[register.name])
            self.shared.update_ports()
            self._forget_lookups()
        elif register is registers.MAILBOX:
            self._mailbox = merged(self._mailbox)
        elif register is registers.COMMAND:
            word = registers.COMMAND_WORD.unpack(value)
            op = _OPS.get(word["op"])
            if op and word["index"] < index_limit(self.config, op):
                self.commands.append(Command(op, word["index"], self.argument(op, self._mailbox)))
        elif register is registers.IRQ_CLEAR:
            self.completions.doorbells.append(None)
        else:
            doorbell = registers.DOORBELL.unpack(value)
            if register is registers.CQ_DOORBELL and doorbell["queue"] < self.config.cqs:
                self.completions.doorbells.append(doorbell)
            elif register is registers.SQ_DOORBELL and doorbell["queue"] < self.config.qps:
                self.requestor.doorbells.append(doorbell)
            elif register is registers.RQ_DOORBELL and doorbell["queue"] < self.config.qps:
                self.responder.doorbells.append(doorbell)
            elif register is registers.FRAME_DOORBELL and doorbell["queue"] < self.config.planes:
                self.slow_path.consumed(doorbell["queue"], doorbell["index"])

    def argument(self, op: Op, mailbox: int) -> Entry:
        """Unpack the mailbox as the argument of a command."""
        return Entry(**ARGUMENTS[op].unpack(mailbox))

    def command(self) -> Command:
        """Take the oldest command: fill its table entry, and pass it on to the engines."""
        command = self.commands.popleft()
        if command.op in self.shared.tables:
            self.shared.tables[command.op][command.context] = command.argument
            self._forget_lookups(command.context)
        if command.op is Op.SET_CQ:
            self.completions.open(command.context, command.argument.index)
        elif command.op is Op.SET_PORT:
            self.shared.update_ports()
        elif command.op is Op.OPEN_FRAME_RING:
            self.slow_path.open(command.argument.base)
        elif command.op is Op.SEND_FRAME:
            self.slow_path.send(command.context, command.argument.address, command.argument.length)
        if command.op in requestor.COMMANDS:
            self.requestor.commands.append(command)
        if command.op in responder.COMMANDS:
            self.responder.commands.append(command)
        return command

    def _forget_lookups(self, context: int | None = None) -> None:
        """Drop cached routes and settings, after a register or a table entry has changed."""
        self.shared.routes.clear()
        if context in self.requestor.qps:
            self.requestor.qps[context].read_tables()

    def report_link(self, link: int) -> None:
        """Tell the host that `link_up` has changed. The driver then tells the peers (7.4.8)."""
        if link == self.link_reported:
            raise IllegalStep("it reported a change of link_up that was none")
        self.link_reported = link
        self.completions.event(CqeKind.LINK, value=link)

    def receive(
        self, plane: int, frame: bytes, bad: bool = False, full: Verdict | None = None
    ) -> Verdict:
        """Judge a frame, and queue its packet for the requestor or the responder.

        `bad` is the MAC's error flag. `full` is set if the lane lacks room: NO_BUFFER for the
        payload, OVERFLOW for the headers too, NO_SLOT for a frame of the slow path.
        """
        settings = self.shared.port_settings[plane]
        verdict, packet = (Verdict.MAC_ERROR, None) if bad else self.decode(frame, settings)
        # Policy, against 7.5.3: a frame whose headers find no room gets no NACK, as nothing is left
        # to address one by.
        if full is Verdict.OVERFLOW:
            verdict = full
        elif verdict is Verdict.FOREIGN:
            verdict = self.slow_path.receive(plane, frame, lane_full=full is Verdict.NO_SLOT)
        elif packet and verdict is Verdict.RESPONSE:
            self.requestor.responses[plane].append(packet)
        elif packet:
            # 7.5.3: a payload that is dropped for lack of buffer is NACKed.
            if full is Verdict.NO_BUFFER and packet.payload:
                verdict, packet.payload, packet.lost_payload = full, b"", Reason.NO_PKT_BUFFER
            self.responder.requests[plane].append(packet)
        self.shared.counters[registers.VERDICT_COUNTERS[verdict]] += 1
        return verdict

    def receive_decoded(self, plane: int, packet: Packet) -> None:
        """`receive`, for a frame that the caller knows `decode` would accept as this packet."""
        if packet.opcode in RESPONSES:
            self.requestor.responses[plane].append(packet)
            self.shared.counters[_RESPONSES] += 1
        else:
            self.responder.requests[plane].append(packet)
            self.shared.counters[_REQUESTS] += 1
