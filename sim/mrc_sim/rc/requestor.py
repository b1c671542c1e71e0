"""The sending QP: paced Writes, cumulative ACKs, and go-back-N after a NAK or a timeout."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from mrc_driver import Completion, Status
from mrc_golden.serial import psn_diff
from mrc_sim.fabric.packet import Packet
from mrc_sim.kernel import NEVER, US
from mrc_sim.rc import frames
from mrc_sim.rc.dcqcn import Dcqcn
from mrc_sim.rc.nic import RcNic
from mrc_sim.scenario.timing import wire_bytes
from mrc_sim.traffic.buffers import Buffer

# By time, so that a slow QP hears back before its timer and a fast one draws few ACKs.
_ACK_EVERY_PS = 2 * US


class _Message(NamedTuple):
    number: int
    source: Buffer
    address: int
    first: int
    end: int
    """PSNs, which wrap only on the wire."""
    ready_ps: int


class Requestor:
    def __init__(
        self,
        nic: RcNic,
        plane: int,
        framer: frames.Framer,
        immediate: bool,
        completed: Callable[[Completion], None],
    ) -> None:
        self.number = nic.next_qp
        nic.qps[self.number] = self._reply
        self.ready_ps, self.queued = NEVER, False
        self._nic, self._kernel, self._settings = nic, nic.kernel, nic.settings
        self._port, self._framer = nic.ports[plane], framer
        self._immediate, self._completed = immediate, completed
        self._rate = Dcqcn(nic.settings.link_gbps)
        # A message is in the first until all of it has been sent, and returns there on going back.
        self._unsent: deque[_Message] = deque()
        self._sent: deque[_Message] = deque()
        self._unacked = self._next = self._end = nic.settings.first_psn
        self._paced_ps = self._ask_ps = self._retries = 0
        self._deadline_ps = NEVER
        self._alarm_set = self._failed = False

    def write(self, number: int, source: Buffer, target: Buffer, more: bool) -> None:
        if self._failed:
            return self._complete(number, Status.WR_FLUSH_ERR)
        first = self._end
        self._end += max(1, -(-source.length // self._settings.mtu))
        # The NIC reads the work request, and then its payload.
        ready_ps = self._kernel.now + 2 * self._settings.latency_ps
        self._unsent.append(_Message(number, source, target.address, first, self._end, ready_ps))
        return self._offer()

    def next_frame(self) -> bytes:
        now, mtu, message, psn = self._kernel.now, self._settings.mtu, self._unsent[0], self._next
        source, offset = message.source, (psn - message.first) * mtu
        first, last = psn == message.first, psn == message.end - 1
        opcode = frames.FIRST if first else frames.MIDDLE
        headers = frames.RETH.pack(message.address, 0, source.length) if first else b""
        if last:
            opcode = (frames.ONLY if first else frames.LAST) + self._immediate
            headers += message.number.to_bytes(4) if self._immediate else b""
            self._sent.append(self._unsent.popleft())
        if ask := last or now >= self._ask_ps:
            self._ask_ps = now + _ACK_EVERY_PS
        payload = source.memory.read(source.address + offset, min(mtu, source.length - offset))
        frame = self._framer.frame(opcode, psn, headers + payload, ask)

        self._nic.counters["tx_packets"] += 1
        self._next += 1
        length = wire_bytes(len(frame))
        gap_ps = int(8000 * length / self._rate.gbps(now))
        # One packet of credit, so that waiting for the port does not lower the rate.
        self._paced_ps = max(self._paced_ps, now - gap_ps) + gap_ps
        self._rate.sent(length)
        self._update_ready()
        if ask and self._deadline_ps == NEVER:
            self._start_timer()
        return frame

    def _update_ready(self) -> None:
        self.ready_ps = max(self._paced_ps, self._unsent[0].ready_ps) if self._unsent else NEVER

    def _offer(self) -> None:
        self._update_ready()
        self._port.offer(self)

    def _reply(self, packet: Packet, body: bytes) -> None:
        if packet.opcode == frames.CNP:
            self._rate.notified(self._kernel.now)
            return
        nak = body[0] == frames.NAK_SEQUENCE
        # An ACK names the last PSN that arrived, and a NAK the first that did not.
        advance = psn_diff(packet.psn, self._unacked) + (not nak)
        if self._failed or advance < 0:
            return
        if advance:
            self._acknowledge(self._unacked + advance)
        if nak:
            self._go_back()

    def _acknowledge(self, psn: int) -> None:
        self._unacked, self._retries, self._deadline_ps = psn, 0, NEVER
        for messages in (self._sent, self._unsent):
            while messages and messages[0].end <= psn:
                self._complete(messages.popleft().number, Status.SUCCESS)
        if psn < self._next:
            self._start_timer()
        else:
            self._next = psn
            self._update_ready()

    def _go_back(self) -> None:
        self._unsent.extendleft(reversed(self._sent))
        self._sent.clear()
        self._next, self._ask_ps, self._deadline_ps = self._unacked, 0, NEVER
        # The payload has to be read again.
        self._paced_ps = max(self._paced_ps, self._kernel.now + self._settings.latency_ps)
        self._offer()

    def _start_timer(self) -> None:
        self._deadline_ps = self._kernel.now + self._settings.timeout_ps
        if not self._alarm_set:
            self._alarm_set = True
            self._kernel.at(self._deadline_ps, self._alarm)

    def _alarm(self) -> None:
        self._alarm_set = self._kernel.now < self._deadline_ps < NEVER
        if self._alarm_set:
            self._kernel.at(self._deadline_ps, self._alarm)
        elif self._deadline_ps != NEVER:
            self._time_out()

    def _time_out(self) -> None:
        self._nic.counters["timeouts"] += 1
        self._retries += 1
        if self._retries <= self._settings.retries:
            self._go_back()
            if not self._port.up:
                self._start_timer()  # No packet will leave to start it.
            return
        self._failed, self.ready_ps, self._deadline_ps = True, NEVER, NEVER
        for n, message in enumerate((*self._sent, *self._unsent)):
            self._complete(message.number, Status.WR_FLUSH_ERR if n else Status.RETRY_EXC_ERR)
        self._sent.clear()
        self._unsent.clear()

    def _complete(self, number: int, status: Status) -> None:
        at = self._kernel.now + self._settings.latency_ps
        self._kernel.at(at, self._completed, Completion(number, status, self.number))
