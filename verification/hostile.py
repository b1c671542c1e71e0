"""Bad frames: sound ones with something changed, and mostly with the iCRC made good again."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from mrc_driver import MemoryRegion, registers
from mrc_driver.config import MAX_FRAME, MIN_FRAME, MTUS
from mrc_golden.wire.encode import encode
from mrc_golden.wire.formats import NEXT_SRH
from mrc_golden.wire.icrc import icrc
from mrc_golden.wire.packets import (
    ENDPOINT_QP,
    WRITES,
    Ack,
    Endpoint,
    Nack,
    Opcode,
    Packet,
    Probe,
    Reason,
    Route,
    Sack,
    Write,
)
from mrc_sim import fabric
from mrc_sim.traffic.script import End
from verification.bench import wide

_PSN_STEPS = (0, 0, 0, 1, 1, 2, 3, -1, -2, 9, 31, 32, 33, 64, 127, 128, 129, -129, 1024, 4097)
_FAR_PSN_STEPS = (-32767, -32768, -32769, 1 << 23, (1 << 23) + 1, (1 << 23) + 2)


@dataclass
class Target:
    """A QP to aim at, and what an eavesdropper knows of it."""

    end: End
    region: MemoryRegion
    expects: int
    """The last PSN that it acknowledged."""
    sent: int
    """The last PSN that it sent."""
    probe_id: int
    rqmsn: int


class Hostile:
    def __init__(self, rng: random.Random, target: Target, ip: int) -> None:
        self._rng, self._target, self._ip = rng, target, ip
        self._nic, self._peer = target.end.host.nic, target.end.peer.host.nic
        self.settings = {r.name: self._nic.setting(r.name) for r in registers.SETTINGS}

    def burst(self) -> Iterator[bytes]:
        rng = self._rng
        if rng.random() < 0.1:
            # Back to back, as short as a frame can be.
            sound = encode(self._packet(Opcode.ACK, ip=4, plain=True), self.settings)
            request = self._packet(rng.choice([Opcode.PROBE, Opcode.WRITE_ONLY]), ip=4, plain=True)
            choices = [sound[:MIN_FRAME], sound, encode(request, self.settings)]
            yield from (rng.choice(choices) for _ in range(rng.randrange(20, 120)))
            return
        damages: list[Callable[[bytearray, fabric.Packet], object]]
        damages = [self._flip, self._field, self._cut, self._length, self._opcode, self._resize]
        gentle = rng.random() < 0.4  # so that the QP lives long enough to get into odd states
        for _ in range(rng.randrange(1, 40)):
            opcode = rng.choice([*Opcode, *[Opcode.SACK] * 5, Opcode.NACK, Opcode.WRITE_ONLY])
            ip = self._ip if rng.random() < 0.95 else 10 - self._ip
            frame = bytearray(encode(self._packet(opcode, ip, gentle=gentle), self.settings))
            if frame[20] == NEXT_SRH and frame[12:14] == b"\x86\xdd" and rng.random() < 0.5:
                _add_segment(frame, rng)
            if rng.random() < 0.15:
                frame[12:12] = b"\x81\x00" + rng.randbytes(2)
            layout = fabric.Packet(0, 0, bytes(frame), 0)
            if rng.random() < (0.1 if gentle else 0.7):
                rng.choice(damages)(frame, layout)
                if rng.random() < 0.9:
                    _mend(frame, layout)
            if rng.random() < 0.1:
                frame += rng.randbytes(rng.randrange(1, 70))
            yield bytes(frame)

    def _near(self, psn: int) -> int:
        rng = self._rng
        far = rng.choice([*_FAR_PSN_STEPS, 1 << rng.randrange(24), rng.getrandbits(24)])
        return psn + (far if rng.random() < 0.15 else rng.choice(_PSN_STEPS)) & 0xFFFFFF

    def _packet(self, opcode: int, ip: int, *, plain: bool = False, gentle: bool = True) -> Packet:
        rng, target, ours, theirs = self._rng, self._target, self._nic, self._peer
        dscp = rng.choice([ours.setting("dscp_trimmed"), ours.setting("dscp_trimmed_lasthop")])
        route = Route(
            ours.mac,
            theirs.mac,
            ip == 6,
            int(theirs.ip(ip)) ^ (rng.random() < 0.05) << rng.randrange(128 if ip == 6 else 32),
            int(ours.ip(ip)),
            dscp if rng.random() < 0.08 else rng.getrandbits(6),
            rng.getrandbits(2),
            rng.getrandbits(32),
            0 if plain else rng.choice([0, 0, 0, 0, 1, 1, 2, 2, 3]),
            rng.getrandbits(128),
            rng.getrandbits(128),
        )
        psn = self._near(target.expects + 1 if opcode in WRITES else target.sent - rng.randrange(9))
        packet = Packet(route, opcode, target.end.qp.number, psn, None, rng.getrandbits(16))
        packet.ack_req, packet.rtx, packet.tsr = (rng.random() < 0.3 for _ in range(3))
        packet.tx_timestamp = rng.choice([None, rng.getrandbits(16)])
        if opcode in WRITES:
            self._write(packet, 0 if plain else None, gentle)
        elif opcode == Opcode.SACK:
            packet.header = self._sack(psn)
        elif opcode == Opcode.ACK:
            fatal = [0x60, 0x61, 0x62, 0x63, 0x20, rng.getrandbits(8)]
            packet.header = Ack(rng.choice([0x1F] * 6 + fatal * (not gentle)), wide(rng, 24))
        elif opcode == Opcode.NACK:
            reasons = [r for r in Reason if not gentle or r is not Reason.UNEXP_EVENT]
            packet.header = Nack(rng.choice([*reasons, rng.getrandbits(8)]), route.entropy, psn)
        elif opcode == Opcode.PROBE:
            packet.header = Probe(rng.getrandbits(16))
        else:
            packet.header = Endpoint(rng.getrandbits(2), rng.getrandbits(32))
            packet.dest_qp = rng.choice([ENDPOINT_QP] * 4 + [packet.dest_qp] * (not gentle))
        if rng.random() < 0.04:
            packet.dest_qp ^= 1 << rng.randrange(24)
        return packet

    def _write(self, packet: Packet, length: int | None, gentle: bool) -> None:
        rng, region, mtu = self._rng, self._target.region, self._target.end.qp.options.mtu
        only = packet.opcode in (Opcode.WRITE_ONLY, Opcode.WRITE_ONLY_IMM)
        full = packet.opcode in (Opcode.WRITE_FIRST, Opcode.WRITE_MIDDLE)
        if length is None:
            length = mtu if full else rng.randint(not only, rng.choice([8, 70, mtu]))
            if not gentle and rng.random() < 0.1:
                length = rng.choice([0, mtu - 1, mtu + 1, rng.choice(MTUS)])
        room = region.length - length
        address = region.address + rng.choice([0, room, rng.randint(0, room)])
        key, whole = region.r_key, length + (not only) * mtu * rng.randrange(1, 1 << 19)
        rqmsn = self._target.rqmsn + rng.choice([0, 0, 0, 1, 2, -1])
        if not gentle:
            # One thing wrong, and only just.
            address += rng.choice([0] * 12 + [-1, 1, 1 << rng.randrange(64), -region.address - 1])
            key ^= (rng.random() < 0.1) << rng.randrange(32)
            whole ^= (rng.random() < 0.1) << rng.randrange(32)
            rqmsn += (rng.random() < 0.1) << rng.randrange(16)
        packet.payload = rng.randbytes(length)
        msn, immediate = rng.getrandbits(16), rng.getrandbits(32)
        packet.header = Write(rqmsn & 0xFFFF, msn, address % 2**64, key, whole, immediate)

    def _sack(self, psn: int) -> Sack:
        rng = self._rng

        def offset() -> int:
            return rng.choice([0, 1, rng.randrange(-70, 140), rng.randrange(-32768, 32768)])

        probe_id = (self._target.probe_id ^ 0x8000) - 0x8000
        pr = rng.random() < 0.3
        return Sack(
            m=rng.getrandbits(2),
            pr=pr,
            ack_psn_offset=probe_id if pr and rng.random() < 0.6 else offset(),
            entropy=rng.getrandbits(32),
            cack_psn=psn - rng.choice([0, 1, rng.randrange(40)]) & 0xFFFFFF,
            mpr=rng.choice([0, 1, 2, rng.getrandbits(8)]),
            sack_offset=offset(),
            sack_bitmap=rng.getrandbits(64) & rng.choice([0, -1, rng.getrandbits(64)]),
            ooo_count=rng.getrandbits(15),
            rcvd_bytes=rng.getrandbits(rng.randrange(25)),
            restore_cwnd=rng.getrandbits(1),
            rcv_cwnd_pen=rng.choice([0, rng.getrandbits(7)]),
        )

    def _flip(self, frame: bytearray, layout: fabric.Packet) -> None:
        end = min(len(frame), layout.udp + self._rng.choice([4, 20, 60]))
        frame[self._rng.randrange(end)] ^= 1 << self._rng.randrange(8)

    def _field(self, frame: bytearray, layout: fabric.Packet) -> None:
        rng = self._rng
        at = rng.randrange(12, min(len(frame) - 4, layout.udp + 56))
        size = rng.randint(1, 4)
        frame[at : at + size] = rng.choice([bytes(size), b"\xff" * size, rng.randbytes(size)])

    def _cut(self, frame: bytearray, layout: fabric.Packet) -> None:
        ends = [len(frame) - 1, len(frame) - 4, MIN_FRAME - 1]
        ends += [layout.udp + kept for kept in (19, 20, 24, 27, 28)]
        del frame[self._rng.choice([*ends, self._rng.randrange(1, len(frame))]) :]

    def _length(self, frame: bytearray, layout: fabric.Packet) -> None:
        rng = self._rng
        at = rng.choice([_length_at(layout), layout.udp + 4])
        change = rng.choice([-8, -4, -1, 1, 2, 4, 1 << rng.randrange(16)])
        frame[at : at + 2] = (int.from_bytes(frame[at : at + 2]) + change & 0xFFFF).to_bytes(2)

    def _opcode(self, frame: bytearray, layout: fabric.Packet) -> None:
        rng, at = self._rng, layout.udp + 8
        frame[at] = rng.choice([frame[at] ^ 1 << rng.randrange(8), rng.getrandbits(8)])

    def _resize(self, frame: bytearray, layout: fabric.Packet) -> None:
        """Another size, which the IP and UDP lengths agree with."""
        rng = self._rng
        size = layout.udp + 4 * rng.randrange(5, 18)
        if rng.random() < 0.1:
            size = MAX_FRAME + rng.choice([-2, 0, 1, 2, 4000, 5000])
        grown = size - len(frame)
        frame[size:] = rng.randbytes(max(grown, 0))
        for at in (_length_at(layout), layout.udp + 4):
            frame[at : at + 2] = (int.from_bytes(frame[at : at + 2]) + grown).to_bytes(2)


def _add_segment(frame: bytearray, rng: random.Random) -> None:
    """Give an untagged frame's SRH a second segment."""
    frame[18:20] = (int.from_bytes(frame[18:20]) + 16).to_bytes(2)
    frame[55], frame[58], frame[78:78] = 4, 1, rng.randbytes(16)


def _length_at(layout: fabric.Packet) -> int:
    return layout.inner + (4 if layout.udp - layout.inner == 40 else 2)


def _mend(frame: bytearray, layout: fabric.Packet) -> None:
    """Put the right iCRC where the IP length says that it is."""
    ipv6, at = layout.udp - layout.inner == 40, _length_at(layout)
    end = (layout.udp if ipv6 else layout.inner) + int.from_bytes(frame[at : at + 2])
    if layout.udp + 24 <= end <= len(frame):
        frame[end - 4 : end] = icrc(bytes(frame[layout.inner : end - 4]), ipv6)
