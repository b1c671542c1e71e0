"""Frames of the slow path, and changes of a plane's link, among the QPs' traffic."""

from __future__ import annotations

import random
from zlib import crc32

from mrc_driver.config import FRAME_SLOT_BYTES, FRAME_SLOTS, MAX_FRAME, MIN_FRAME
from mrc_driver.ports.link import GROUP
from mrc_sim.hosts.host import Host
from mrc_sim.traffic.script import Script

_EXPERIMENTAL = b"\x88\xb5"


class SlowTraffic:
    """Each frame ends in its own checksum, so it is checked without the model."""

    def __init__(self, net: Script, rng: random.Random, writable: dict[int, list[range]]) -> None:
        self._net, self._rng, self._writable = net, rng, writable

    def step(self, host: Host) -> None:
        rng, ports, planes = self._rng, host.nic.ports, host.nic.config.planes
        if not ports.on_frame:
            ports.on_frame = _check
            ring = ports._slow._ring  # type: ignore[union-attr]
            span = range(ring, ring + planes * FRAME_SLOTS * FRAME_SLOT_BYTES)
            self._writable[host.index].append(span)
        others = [other.nic.mac for other in self._net.hosts.values() if other is not host]
        plane = rng.randrange(planes)
        if rng.random() < 0.3:
            next_hop = rng.choice([0, *others]) if len(others) == 1 else 0
            ports.configure(plane, next_hop=next_hop, vlan=rng.choice([0, rng.randint(1, 4094)]))
        for _ in range(rng.randrange(4)):
            ports.send(rng.randrange(planes), self._frame(others[0], host.nic.mac, MAX_FRAME))
        count, longest = rng.choice([(1, MAX_FRAME), (4, MAX_FRAME), (40, 130)])
        for _ in range(count):
            host.card.receive(plane, self._frame(host.nic.mac, others[0], longest))

    def _frame(self, dest: int, source: int, longest: int) -> bytes:
        rng = self._rng
        dest = rng.choice([dest, rng.getrandbits(48) | GROUP])
        length = rng.choice([MIN_FRAME, longest, *(rng.randint(MIN_FRAME, longest),) * 4])
        body = dest.to_bytes(6) + source.to_bytes(6) + _EXPERIMENTAL + rng.randbytes(length - 18)
        return body + crc32(body).to_bytes(4)


def _check(plane: int, frame: bytes) -> None:
    if frame[12:14] == _EXPERIMENTAL and crc32(frame[:-4]).to_bytes(4) != frame[-4:]:
        raise AssertionError(f"a frame of {len(frame)} bytes came damaged from plane {plane}")
