"""Captures of golden NICs, and the forms in which other programs save them."""

import struct
import tempfile
import zlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mrc_golden.wire.icrc import icrc
from mrc_sim.captures import Readings, check_capture
from mrc_sim.captures.files import INBOUND, CaptureFile
from mrc_sim.fabric import Packet
from mrc_sim.runner import simulate
from mrc_sim.scenario import parse_scenario

FLAGS, PSN, HEADER = 16, 17, 20  # from the UDP header


class Seen(NamedTuple):
    time_ns: int
    host: int
    inbound: bool
    frame: bytes

    @property
    def packet(self):
        return Packet(0, 0, self.frame, 0)


@cache
def wire(routing="ecmp", ip=6, corrupt=0.0, incast=False):
    """The file of a lossy run, its frames, and the run's result."""
    flows = [
        {"src": 0, "dst": 1, "bytes": 9000, "count": 12},
        {"src": 1, "dst": 0, "bytes": 700, "count": 30, "op": "write_imm"},
    ]
    fabric = {"loss": 0.04, "duplicate": 0.02, "corrupt": corrupt, "jitter_ns": 900}
    fabric |= {"routing": routing, "srh": routing == "srv6", "trimming": incast}
    if incast:
        flows += [{"src": n, "dst": 1, "bytes": 60_000} for n in range(2, 8)]
    nic = {"preset": "tiny", "mtu": 512, "first_psn": 0xFFFFC0, "ip": ip}
    return recorded({"nic": nic, "fabric": fabric, "flow": flows})


def recorded(tables):
    with tempfile.TemporaryDirectory() as out:
        result = simulate(parse_scenario(tables), Path(out), pcap=True)
        path = Path(out, "wire.pcapng")
        frames = [
            Seen(time_ns, data[5 if way == INBOUND else 11] - 1, way == INBOUND, data)
            for time_ns, _, way, _, data, _ in CaptureFile(path)
        ]
        return path.read_bytes(), frames, result


def at_host(host, **kind):
    return [seen for seen in wire(**kind)[1] if seen.host == host]


def pcap(frames, *, order="<", nano=True, link=1, snap=1 << 18, wrap=lambda seen: seen.frame):
    magic, tick = (0xA1B23C4D, 1) if nano else (0xA1B2C3D4, 1000)
    parts = [struct.pack(order + "IHHiIII", magic, 2, 4, 0, 0, snap, link)]
    for seen in frames:
        data, (seconds, ns) = wrap(seen), divmod(seen.time_ns, 10**9)
        kept = data[:snap]
        parts += [struct.pack(order + "IIII", seconds, ns // tick, len(kept), len(data)), kept]
    return b"".join(parts)


def block(order, kind, body):
    body += bytes(-len(body) % 4)
    size = struct.pack(order + "I", len(body) + 12)
    return struct.pack(order + "I", kind) + size + body + size


def pcapng(frames, *, order="<", flags=False, simple=False):
    """With microseconds, which is the default, and a block that readers must pass over."""
    parts = [
        block(order, 0x0A0D0D0A, struct.pack(order + "IHHq", 0x1A2B3C4D, 1, 0, -1)),
        block(order, 1, struct.pack(order + "HHI", 1, 0, 0)),
        block(order, 4, bytes(4)),
    ]
    for seen in frames:
        size, data = len(seen.frame), seen.frame + bytes(-len(seen.frame) % 4)
        if simple:
            parts.append(block(order, 3, struct.pack(order + "I", size) + data))
            continue
        head = struct.pack(order + "IIIII", 0, *divmod(seen.time_ns // 1000, 1 << 32), size, size)
        options = struct.pack(order + "HHII", 2, 4, 2 - seen.inbound, 0) if flags else b""
        parts.append(block(order, 6, head + data + options))
    return b"".join(parts)


def with_fcs(seen):
    return seen.frame + zlib.crc32(seen.frame).to_bytes(4, "little")


def edited(seen, at, value, size=1):
    """With `size` bytes at an offset from the UDP header replaced, and the iCRC made good."""
    packet, frame = seen.packet, bytearray(seen.frame)
    frame[packet.udp + at : packet.udp + at + size] = (value % (1 << 8 * size)).to_bytes(size)
    frame[-4:] = icrc(bytes(frame[packet.inner : -4]), packet.udp - packet.inner == 40)
    return seen._replace(frame=bytes(frame))


def field(seen, at, size=1):
    return int.from_bytes(seen.frame[seen.packet.udp + at :][:size])


def checked(content, pick=lambda found: (found.frame, found.rule), **readings):
    """The report, and its violations as (frame, rule)."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        with check_capture(Path(file.name), Readings(**readings)) as report:
            return report, list(map(pick, report.violations()))


def texts(content):
    return checked(content, lambda found: found.text)[1]
