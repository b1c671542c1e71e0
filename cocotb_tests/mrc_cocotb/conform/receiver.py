"""The tester as a responder, facing the design's requestor."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from mrc_cocotb.conform.adapter import Region
from mrc_cocotb.conform.peer import Peer
from mrc_cocotb.conform.tester import Failure, Inconclusive, Tester, equal, require
from mrc_cocotb.conform.wire import PSNS, Packet
from mrc_driver import Status
from mrc_golden.wire.packets import WRITES, Opcode, Syndrome

_NOMINAL_HEADER = 40
# Congestion control may hold a packet back for some round trips.
_PATIENCES_PER_PACKET = 8


class Message(NamedTuple):
    data: bytes
    source: Region
    to: Region
    numbers: range
    """Of its packets, counted from the first PSN."""


class Receiver(Peer):
    """Unless a test says otherwise, it SACKs every packet and ACKs on AckReq.

    The design's timeout is at least `patiences` long: by default too long to expire in a test.
    """

    def __init__(self, tester: Tester, patiences: int = 4096, **options: Any) -> None:
        timeout = min(24, max(0, math.ceil(math.log2(patiences * tester.patience_ns / 1024))))
        self.timeout_ns = 1024 << timeout
        self.writes: list[Packet] = []
        """All that the design has sent, those that were then lost too."""
        self.requests = 0
        """How many writes and probes it has sent."""
        self.messages: list[Message] = []
        self.loses: Callable[[Packet], object] = lambda _: False
        self.acks = True
        self.sack_fields: Callable[[Packet], dict[str, int]] = lambda _: {}
        """Changes to the SACK for a packet."""
        self.plane_shift = 0
        self._arrived: set[int] = set()
        self._in_order = self._bytes = 0
        self._owed: set[int] = set()
        super().__init__(tester, timeout=timeout, **options)

    def post(self, length: int = 16, immediate: int | None = None) -> Message:
        data = self.data(length or 1)
        source = self.tester.call("register", data, False, gives=Region)
        return self._post(data[:length], source, immediate)

    def repeat(self, message: Message) -> Message:
        """A plain Write of the same data. It takes no new region, as a design may have few."""
        return self._post(message.data, message.source, None)

    def _post(self, data: bytes, source: Region, immediate: int | None) -> Message:
        wr_id, length = len(self.messages), len(data)
        to = Region(0x7654_3210_FFFF_FF03 + (wr_id << 24), 0x89AB_CD00 + wr_id)
        numbers = range(self.posted, self.posted + (-(-length // self.mtu) or 1))
        self.messages.append(message := Message(data, source, to, numbers))
        self.tester.call("post_write", self.qp, wr_id, source, length, to, immediate)
        return message

    @property
    def posted(self) -> int:
        return self.messages[-1].numbers.stop if self.messages else 0

    def number(self, packet: Packet) -> int:
        return (packet.psn - self.connection.first_psn) % PSNS

    def psn(self, number: int) -> int:
        return (self.connection.first_psn + number) % PSNS

    def copies(self, number: int) -> list[Packet]:
        return [packet for packet in self.writes if self.number(packet) == number]

    def hear(self, packet: Packet) -> None:
        write, number = packet.opcode in WRITES, self.number(packet)
        if write:
            span = f"{self.psn(0):#x} to {self.psn(self.posted - 1):#x}"
            require(number < self.posted, f"{packet} is outside the posted PSNs, {span}")
            self.writes.append(packet)
        if write or packet.opcode == Opcode.PROBE:
            self.requests += 1
            if not self.loses(packet):
                self.answer(packet)

    def answer(self, packet: Packet) -> None:
        """Let a write or probe arrive, perhaps late."""
        write, number = packet.opcode in WRITES, self.number(packet)
        duplicate = write and number in self._arrived
        if write and not duplicate:
            self._arrived.add(number)
            self._bytes += packet.udp_length + _NOMINAL_HEADER
            while self._in_order in self._arrived:
                self._in_order += 1
            if packet.ack_req:
                self._owed.add(number)
        self.tester.send(self.sack(packet).but(**self.sack_fields(packet)))
        due = {owed for owed in self._owed if owed < self._in_order}
        self._owed -= due
        if self.acks and (due or duplicate):
            self.tester.send(self.ack(self._in_order - 1).but(plane=self._plane(packet)))

    def _plane(self, cause: Packet) -> int:
        return (cause.plane + self.plane_shift) % len(self.design.ports)

    def _reply(self, opcode: Opcode, cause: Packet, **fields: int) -> Packet:
        return self.packet(
            opcode,
            plane=self._plane(cause),
            rtx=cause.rtx,
            entropy=self.entropy(cause),
            spdcid=self.qp,
            dpdcid=self.own_qp,
            stamp=cause.stamp if cause.ftype == 1 else 0,
            **fields,
        )

    def sack(self, cause: Packet) -> Packet:
        cack, probe = self._in_order - 1, cause.opcode == Opcode.PROBE
        base = max(cack, max(self._arrived, default=0) - 63)
        return self._reply(
            Opcode.SACK,
            cause,
            psn=0 if probe else self.psn(cack),
            pr=probe,
            ack_psn_offset=cause.probe_id if probe else self.number(cause) - cack,
            cack_psn=self.psn(cack),
            mpr=self.connection.dynamic_mpr * self.connection.peer_mpr // 128,
            sack_offset=base - cack,
            bitmap=self.bitmap([n <= cack or n in self._arrived for n in range(base, base + 64)]),
            ooo_count=len(self._arrived) - self._in_order,
            rcvd_bytes=-(-self._bytes // 256),
        )

    def ack(self, number: int, syndrome: int = Syndrome.ACK) -> Packet:
        """An ACK through that packet, or a NAK of it."""
        taken = number + (syndrome == Syndrome.ACK)
        msn = sum(message.numbers.stop <= taken for message in self.messages)
        return self.packet(Opcode.ACK, psn=self.psn(number), syndrome=syndrome, msn=msn)

    def nack(self, cause: Packet, reason: int) -> Packet:
        length = cause.udp_length if reason in (1, 2) else 0
        fields = {"psn": cause.psn, "nack_psn": cause.psn, "cc_type": 2, "udp_length": length}
        return self._reply(Opcode.NACK, cause, reason=reason, **fields)

    def serve(self, done: Callable[[], object]) -> bool:
        """Whether `done()` comes to hold before the design stops sending new packets."""
        seen = -1
        while seen < (seen := len({packet.psn for packet in self.writes})):
            if self.tester.until(done, _PATIENCES_PER_PACKET * self.tester.patience_ns):
                return True
        return False

    def collect(self) -> list[Packet]:
        """The first copy of every posted packet, in the order of their PSNs."""
        if not self.serve(lambda: len({packet.psn for packet in self.writes}) == self.posted):
            missing = next(n for n in range(self.posted) if not self.copies(n))
            text = f"packet {missing + 1} of {self.posted} was not sent"
            if missing and not self.acks and any(missing == m.numbers[0] for m in self.messages):
                raise Inconclusive(f"{text} while an earlier message awaited its ACK")
            raise Failure(text)
        return [self.copies(number)[0] for number in range(self.posted)]

    def resend_of(self, number: int, limit_ns: float | None = None) -> Packet:
        """Wait for one more copy of that packet."""
        count = len(self.copies(number))
        limit_ns = limit_ns or _PATIENCES_PER_PACKET * self.tester.patience_ns
        came = self.tester.until(lambda: len(self.copies(number)) > count, limit_ns)
        require(came, f"PSN {self.psn(number):#x} was not resent within {limit_ns / 1000:g} us")
        return self.copies(number)[count]

    def completed(self, *statuses: Status) -> None:
        """The messages must complete with just these statuses, in the order of their posting."""
        if statuses:
            self.serve(lambda: len(self.completions()) >= len(statuses))
        self.tester.pause()
        found = self.completions()
        names = {status.value: status.name for status in Status}
        wanted = [status.name for status in statuses]
        equal("the list of completions", [names.get(c.status, c.status) for c in found], wanted)
        equal("the order of their wr_ids", [c.wr_id for c in found], list(range(len(found))))

    def succeeds(self) -> None:
        self.completed(*[Status.SUCCESS] * len(self.messages))
