"""The receiving QP: it takes packets in order only, and reports gaps and congestion."""

from __future__ import annotations

from collections.abc import Callable

from mrc_driver import Completion, CompletionOp, Status
from mrc_golden.serial import PSN_MASK, psn_diff
from mrc_sim.fabric.packet import ECN_CE, Packet
from mrc_sim.rc import frames
from mrc_sim.rc.dcqcn import CNP_INTERVAL_PS
from mrc_sim.rc.nic import RcNic

_CNP_BODY = bytes(16)


class Responder:
    def __init__(
        self, nic: RcNic, plane: int, framer: frames.Framer, received: Callable[[Completion], None]
    ) -> None:
        self.number = nic.next_qp
        nic.qps[self.number] = self._request
        self._nic, self._kernel, self._settings = nic, nic.kernel, nic.settings
        self._port, self._framer, self._received = nic.ports[plane], framer, received
        self._expected = nic.settings.first_psn
        self._address = self._length = self._messages = self._cnp_ps = 0
        self._nak_sent = False

    def _request(self, packet: Packet, body: bytes) -> None:
        counters, now = self._nic.counters, self._kernel.now
        if self._settings.dcqcn and packet.traffic_class & 3 == ECN_CE and now >= self._cnp_ps:
            self._cnp_ps = now + CNP_INTERVAL_PS
            counters["cnps"] += 1
            self._port.send_control(self._framer.frame(frames.CNP, 0, _CNP_BODY))
        ahead = psn_diff(packet.psn, self._expected)
        if ahead > 0:
            counters["rx_out_of_order"] += 1
            # One NAK for each gap. If it or the resend is lost, the sender's timer must act.
            if not self._nak_sent:
                self._nak_sent = True
                counters["naks"] += 1
                self._answer(frames.NAK_SEQUENCE, self._expected)
            return
        counters["rx_duplicates" if ahead else "rx_admitted"] += 1
        if not ahead:
            self._place(packet.opcode, body)
        if frames.asks_for_ack(packet):
            self._answer(frames.ACK, self._expected - 1)

    def _place(self, opcode: int | None, body: bytes) -> None:
        self._expected += 1
        self._nak_sent = False
        if opcode in (frames.FIRST, frames.ONLY, frames.ONLY_IMMEDIATE):
            self._address, _, self._length = frames.RETH.unpack_from(body)
            body = body[frames.RETH.size :]
        if opcode in (frames.LAST_IMMEDIATE, frames.ONLY_IMMEDIATE):
            value, body = int.from_bytes(body[:4]), body[4:]
            done = Completion(
                self._messages,
                Status.SUCCESS,
                self.number,
                CompletionOp.RECEIVE,
                self._length,
                value,
            )
            # The payload is written, and then the completion.
            self._kernel.at(self._kernel.now + 2 * self._settings.latency_ps, self._received, done)
        self._nic.memory.write(self._address, body)
        self._address += len(body)
        self._messages += opcode not in (frames.FIRST, frames.MIDDLE)

    def _answer(self, syndrome: int, psn: int) -> None:
        """Once the payload before it is in memory, as on MRC."""
        aeth = (syndrome << 24 | self._messages & PSN_MASK).to_bytes(4)
        frame = self._framer.frame(frames.ACKNOWLEDGE, psn, aeth)
        at = self._kernel.now + self._settings.latency_ps
        self._kernel.at(at, self._port.send_control, frame)
