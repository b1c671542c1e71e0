"""The device's ports, memory and adapter."""

from collections import deque
from dataclasses import dataclass
from ipaddress import ip_address

from mrc_cocotb.conform import Adapter, Region, wire
from mrc_cocotb.conform.adapter import FEATURES
from mrc_cocotb.conform.tester import Frame
from mrc_driver.dialect import DIALECTS
from mrc_golden.wire.icrc import icrc
from mrc_golden.wire.packets import RESPONSES, WRITES, Opcode
from mrc_sim.kernel import NS, Kernel
from other_nic.faults import MISREADS, MISSENDS
from other_nic.requestor import Requestor
from other_nic.responder import Responder

ARP = b"\xff" * 6 + bytes(6) + b"\x08\x06" + bytes(46)


@dataclass
class Memory:
    address: int
    data: bytearray
    remote_write: bool


class Plain(Adapter):
    """It takes the usual choice wherever there is one."""

    contrary = False
    ports = (("a", "a"), ("b", "b"))
    features = FEATURES
    patience_us = 4
    mpr, max_wimm, qps = 256, 3, 2
    ipv4 = "192.0.2.9"
    latency_ns = 2500
    window = 1000
    """Packets in flight."""
    evs = 8

    def connect(self, connection):
        qp = 0x5A0010 + len(self.dut.qps)
        self.dut.qps[qp] = Qp(self.dut, qp, connection)
        return qp

    def register(self, data, remote_write):
        key = 0x1000 + len(self.dut.regions)
        self.dut.regions[key] = Memory(key << 28, bytearray(data), remote_write)
        return Region(key << 28, key)

    def read(self, region, length):
        return bytes(self.dut.regions[region.key].data[:length])

    def post_write(self, qp, wr_id, source, length, to, immediate):
        self.dut.qps[qp].requestor.post(wr_id, self.read(source, length), to, immediate)

    def post_receive(self, qp, wr_id):
        self.dut.qps[qp].responder.receives.append(wr_id)

    def poll(self):
        found, self.dut.completions = self.dut.completions, []
        return found


class Contrary(Plain):
    """It chooses otherwise than our NIC wherever it may. Look for `contrary` in the other files."""

    contrary = True
    patience_us = 1
    latency_ns = 100
    window, evs = 3, 6
    mtu, mpr, max_wimm = 512, 384, 2
    dialect, bitmap_reversed = "dpdk", True
    mac, ipv6 = (0x0A0000000001, 0x0A0000000002), "2001:db8::77"
    p_key, control_p_key = 0x8123, 0x8456
    dscp_no_trim, dscp_trimmable, dscp_trimmed_lasthop, dscp_control = 0, None, 50, 56


class Qp:
    def __init__(self, device, number, connection):
        self.device, self.design, self.breaks = device, device.design, device.breaks
        self.number, self.connection, self.failed = number, connection, False
        self.responder, self.requestor = Responder(self), Requestor(self)

    def send(self, opcode, **fields):
        design, c = self.design, self.connection
        own_ip = design.ipv6 if c.peer_ip.version == 6 else design.ipv4
        packet = wire.Packet(
            opcode,
            dest_mac=c.peer_mac,
            ip=c.peer_ip.version,
            source_ip=int(ip_address(own_ip)),
            dest_ip=int(c.peer_ip),
            dscp=design.dscp_control if opcode in RESPONSES else design.dscp_no_trim,
            port=0xF000,
            udp_port=self.device.dialect.udp_port,
            p_key=design.p_key if opcode in (*WRITES, Opcode.ACK) else design.control_p_key,
            qp=c.peer_qp,
        ).but(**fields)
        if c.srv6_paths:
            path = c.srv6_paths[packet.port % len(c.srv6_paths)]
            packet = packet.but(outer=int(path), segments=design.contrary)
        self.device.transmit(MISSENDS.get(self.device.fault, lambda same: same)(packet))


class Device:
    """It is its own harness."""

    def __init__(self, design, fault=None):
        self.design, self.fault, self.dialect = design, fault, DIALECTS[design.dialect]
        self.kernel, self.qps, self.regions, self.completions = Kernel(), {}, {}, []
        self.frames, self._wire_free = deque(), 0
        self.adapter = design(self)
        if design.contrary:
            self.frames.append(Frame(0, 0, ARP))

    def breaks(self, *rules):
        return self.fault in rules

    @property
    def now_ns(self):
        return self.kernel.now / NS

    def after(self, ns, action, *arguments):
        self.kernel.at(self.kernel.now + round(ns * NS), action, *arguments)

    def transmit(self, packet):
        if packet:
            frame = wire.encode(packet)
            if self.design.contrary:
                frame = frame[:12] + b"\x81\x00\x00\x07" + frame[12:]
            self._wire_free = max(self._wire_free, self.now_ns) + 10
            sent = Frame(self._wire_free, packet.plane, frame)
            self.after(self._wire_free - self.now_ns, self.frames.append, sent)

    def call(self, method, *arguments):
        return getattr(self.adapter, method)(*arguments)

    def receive(self, limit_ns):
        self.kernel.run_until(lambda: self.frames, self.kernel.now + round(limit_ns * NS))
        return self.frames.popleft() if self.frames else None

    def send(self, plane, frame, limit_ns):
        self.after(self.design.latency_ns, self._take, plane, frame)
        self.kernel.run_to(self.kernel.now + 5 * NS)
        return True

    def _take(self, plane, frame):
        packet, sound, spare = _parse(frame, plane)
        design, breaks = self.design, self.breaks
        packet = MISREADS.get(self.fault, lambda same: same)(packet)
        if not packet or (spare and breaks("bytes_after_the_ip_packet_are_ignored")):
            return
        trimmed = packet.dscp in (self.dialect.dscp_trimmed, design.dscp_trimmed_lasthop)
        trimmed &= not (sound and breaks("trimmed_packet_is_never_placed"))
        sound |= breaks(
            "ack_with_a_bad_icrc_is_dropped"
            if packet.opcode in RESPONSES
            else "request_with_a_bad_icrc_is_dropped"
        )
        ours = (
            int.from_bytes(frame[:6]) == (design.mac[plane] if design.contrary else design.mac)
            and packet.udp_port == self.dialect.udp_port
            and packet.p_key in (design.p_key, design.control_p_key)
            and (packet.tver, packet.opcode >> 5) == (0, 0b110)
        )
        qp = next(iter(self.qps.values())) if packet.qp == 2 else self.qps.get(packet.qp)
        if ours and qp and not qp.failed and (sound or trimmed):
            if packet.opcode in RESPONSES:
                qp.requestor.take(packet)
            else:
                qp.responder.take(packet, trimmed)


def _parse(frame, plane):
    """The packet, whether its iCRC is right, and whether bytes follow it."""
    at, padded, outer = 14, frame + bytes(128), {}
    if frame[at] >> 4 == 6 and frame[at + 6] != 17:
        segments = frame[at + 41] // 2 if frame[at + 6] == 43 else 0
        at, outer = at + 40 + (segments and 8 + 16 * segments), {"outer": 1, "segments": segments}
    values = wire._ip_header(frame, at, frame[at] >> 4)
    udp_at = at + (40 if values["ip"] == 6 else 20)
    end = values["length"] + (udp_at if values["ip"] == 6 else at)
    values |= wire._unpack(wire._UDP_BTH, frame, udp_at)
    layout = wire._extension(values["opcode"], values["ts"])
    values |= wire._unpack(layout, padded, udp_at + 20)
    payload = frame[udp_at + 20 + wire._size(layout) : end - 4 - values["pad"]]
    known = {name: value for name, value in values.items() if name in wire.Packet.__annotations__}
    sound = icrc(frame[at : end - 4], values["ip"] == 6) == frame[end - 4 : end]
    return wire.Packet(**known, **outer, payload=payload, plane=plane), sound, len(frame) > end
