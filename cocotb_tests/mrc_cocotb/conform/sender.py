"""The tester as a requestor, facing the design's responder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mrc_cocotb.conform.adapter import Region
from mrc_cocotb.conform.peer import Peer
from mrc_cocotb.conform.tester import Failure, Inconclusive, Tester, equal, require
from mrc_cocotb.conform.wire import PSNS, Packet, signed
from mrc_driver import Status
from mrc_golden.wire.packets import RESPONSES, Opcode

_FILL = b"\xa5"
_GUARD_BYTES = 9  # An odd number, so that targets start in every byte lane.
_STAMP_NS = 128
# Delay at the ports is no service time, so only a longer wait shows that none was added.
_UNMISTAKABLE_TICKS = 16


def is_nak(packet: Packet) -> bool:
    return packet.opcode == Opcode.ACK and packet.syndrome >> 5 != 0


def only(opcode: int, packets: list[Packet]) -> list[Packet]:
    return [packet for packet in packets if packet.opcode == opcode]


class Sender(Peer):
    """It makes packets in the order of their PSNs. A test then sends them in any order."""

    def __init__(self, tester: Tester, rqmsn: int = 1, **options: Any) -> None:
        self.replies: list[Packet] = []
        super().__init__(tester, **options)
        self._psn, self._msn, self._rqmsn = self.connection.peer_psn, 1, rqmsn
        self._probes = 0x8642
        self.size = 4 * self.mtu + 1024
        self.region = self.register(self.size)
        self._used = _GUARD_BYTES
        self.sent_ns = 0.0
        """When the last exchange began."""

    def hear(self, packet: Packet) -> None:
        if packet.opcode in RESPONSES:
            self.replies.append(packet)

    def register(self, length: int, remote_write: bool = True) -> Region:
        region: Region = self.tester.call("register", _FILL * length, remote_write, gives=Region)
        return region

    def message(self, length: int, immediate: int | None = None, **fields: Any) -> list[Packet]:
        """The next message, to a place of its own. Its last packet has AckReq."""
        data, starts = self.data(length), range(0, length or 1, self.mtu)
        opcodes = [Opcode.WRITE_FIRST, *[Opcode.WRITE_MIDDLE] * (len(starts) - 2)]
        ending = Opcode.WRITE_LAST if len(starts) > 1 else Opcode.WRITE_ONLY
        opcodes[len(starts) - 1 :] = [Opcode(ending + (immediate is not None))]
        packets = [
            self.packet(
                opcode,
                psn=(self._psn + n) % PSNS,
                ack_req=start == starts[-1],
                msn=self._msn,
                rqmsn=0 if immediate is None else self._rqmsn,
                va=self.region.address + self._used + start,
                r_key=self.region.key,
                dma_length=length,
                immediate=immediate or 0,
                payload=data[start : start + self.mtu],
            ).but(**fields)
            for n, (opcode, start) in enumerate(zip(opcodes, starts, strict=True))
        ]
        self._psn, self._msn = self._psn + len(packets), self._msn + 1
        self._rqmsn += immediate is not None
        self._used += length + _GUARD_BYTES if length else 0
        return packets

    def write(self, length: int = 16, immediate: int | None = None, **fields: Any) -> Packet:
        """The next message, of one packet."""
        (packet,) = self.message(length, immediate, **fields)
        return packet

    def empty_writes(self, count: int) -> list[Packet]:
        return [self.write(0, ack_req=False) for _ in range(count)]

    def probe(self, **fields: Any) -> Packet:
        self._probes += 1
        ids = {"spdcid": self.own_qp, "dpdcid": self.qp}
        return self.packet(Opcode.PROBE, probe_id=self._probes, **ids).but(**fields)

    def exchange(self, *packets: Packet | bytes) -> list[Packet]:
        """Send these, and give all the replies that come within the patience."""
        start, self.sent_ns = len(self.replies), self.tester.now_ns
        for packet in packets:
            self.tester.send(packet)
        self.tester.pause()
        return self.replies[start:]

    def reply(self, opcode: Opcode, *packets: Packet | bytes) -> Packet:
        """The latest reply of that kind to these packets. There must be one, and no NAK."""
        replies = self.exchange(*packets)
        for nak in filter(is_nak, replies):
            raise Failure(f"a valid request drew a NAK: {nak}")
        found = only(opcode, replies)
        last = "the last frame" if isinstance(packets[-1], bytes) else packets[-1]
        require(found, f"no {opcode.name} came within the patience after {last}")
        # Replies on different planes may overtake each other.
        return max(reversed(found), key=lambda reply: self.offset(reply.psn))

    def offset(self, psn: int) -> int:
        return signed(psn - self.connection.peer_psn, 24)

    def state(self) -> Packet:
        """A SACK of the present state. Only a probe is sure to draw one (7.4.6)."""
        found = [sack for sack in only(Opcode.SACK, self.exchange(self.probe())) if sack.pr]
        require(found, "no SACK with pr set answered a probe within the patience (7.4.6)")
        return found[-1]

    def deliver(self, *packets: Packet) -> Packet:
        """Send these, which leave no hole. The ACK that they must draw is returned."""
        ack = self.reply(Opcode.ACK, *packets)
        highest = max(packets, key=lambda packet: self.offset(packet.psn))
        equal("the last ACK's PSN", ack.psn, highest.psn)
        return ack

    def holds(self, *packets: Packet) -> None:
        """Memory must hold the payloads of these, and nothing else."""
        length = min(self.size, self._used + self.mtu // 8)
        wanted = bytearray(_FILL * length)
        for packet in packets:
            start = packet.va - self.region.address
            wanted[start : start + len(packet.payload)] = packet.payload
        self._compare(self.region, bytes(wanted))

    def untouched(self, region: Region, length: int, start: int = 0) -> None:
        self._compare(region, _FILL * length, start)

    def _compare(self, region: Region, wanted: bytes, start: int = 0) -> None:
        found = self.tester.call("read", region, len(wanted), gives=Sequence)
        equal("the length that the adapter's `read` gave", len(found), len(wanted))
        for at in range(start, len(found)):
            if found[at] != wanted[at]:
                equal(f"the byte at {region.address + at:#x}", found[at], wanted[at])

    def accepts(self, *packets: Packet) -> None:
        self.deliver(*packets)
        self.holds(*packets)

    def ignores(self, bad: Packet | bytes, good: Packet) -> None:
        """`bad` must have no effect at all: then `good`, with the first PSN, is still accepted."""
        for reply in self.exchange(bad):
            raise Failure(f"a frame that must be dropped silently drew {reply}")
        self.holds()
        self.accepts(good)

    def refuses(self, syndrome: int, *packets: Packet) -> None:
        """The last of these must draw that NAK, and no ACK."""
        bad, acks = packets[-1], only(Opcode.ACK, self.exchange(*packets))
        naks = list(filter(is_nak, acks))
        require(naks, f"no NAK came within the patience after {bad}")
        equal("the NAK's syndrome", naks[0].syndrome, syndrome)
        for ack in acks:
            passed = self.offset(ack.psn) >= self.offset(bad.psn)
            require(is_nak(ack) or not passed, f"the refused packet was also acknowledged: {ack}")

    def post_receives(self, count: int) -> None:
        for n in range(count):
            self.tester.call("post_receive", self.qp, 100 + n)
        self.tester.pause()

    def received(self, *immediates: int) -> None:
        """The receives that have completed must be just these, in order."""
        good = [c for c in self.completions() if c.status == Status.SUCCESS]
        equal("the list of immediates received", [c.immediate for c in good], list(immediates))
        wanted = [100 + n for n in range(len(immediates))]
        equal("the list of their wr_ids", [c.wr_id for c in good], wanted)

    def check_service_time(self, reply: Packet, sent_stamp: int) -> None:
        """7.5.5.8: the stamp must have grown by no more than the wait for the reply."""
        added = (reply.stamp - sent_stamp) % (1 << 16)
        waited = (reply.time_ns - self.sent_ns) / _STAMP_NS
        told = f"the reply took {waited:.1f} ticks of 128 ns, and reports a service time of {added}"
        if not added and self.tester.is_remote:
            raise Inconclusive(f"{told}; all of that may have been the network's")
        require(added <= waited + 2 and (added or waited < _UNMISTAKABLE_TICKS), told)
