"""The fabric alone, fed with frames that scapy builds."""

import struct
from collections import Counter
from ipaddress import IPv6Address
from itertools import pairwise

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

from mrc_driver import EvMode, registers
from mrc_sim.fabric import Fabric, Packet, addressing
from mrc_sim.kernel import US, Kernel
from mrc_sim.scenario import parse_scenario, timing

NO_TRIM, TRIMMABLE = registers.DSCP_NO_TRIM.reset, registers.DSCP_TRIMMABLE.reset
CONTROL, LASTHOP = registers.DSCP_CONTROL.reset, registers.DSCP_TRIMMED_LASTHOP.reset
PS_PER_BYTE = 80


def frame(src=0, dst=1, *, ip=6, dscp=NO_TRIM, opcode=0xC7, payload=1000):
    ends = {"src": str(addressing.host_ip(src, ip)), "dst": str(addressing.host_ip(dst, ip))}
    header = IP(tos=dscp << 2 | 2, **ends) if ip == 4 else IPv6(tc=dscp << 2 | 2, **ends)
    udp = UDP(sport=0xC000, dport=4791, chksum=0)
    bth = BTH(opcode=opcode, dqpn=3, icrc=None if ip == 4 else 0)
    macs = {"src": f"02:00:00:00:00:{src + 1:02x}", "dst": f"02:00:00:00:00:{dst + 1:02x}"}
    return bytes(Ether(**macs) / header / udp / bth / bytes(20 + payload))


def with_port(data, port):
    at = Packet(0, 0, data, 0).udp
    return data[:at] + struct.pack(">H", port) + data[at + 2 :]


class Net:
    def __init__(self, hosts=2, *, seed=1, fault=(), **fabric):
        tables = {"nic": {"preset": "200g"}, "fabric": {"hosts": hosts, **fabric}, "fault": fault}
        self.scenario = parse_scenario({"seed": seed, **tables})
        self.kernel = Kernel()
        self.fabric = Fabric(self.scenario, self.kernel)
        self.arrivals, self.links = [], []
        for host in range(hosts):
            self.fabric.attach(host, self)
        self.fabric.start()

    def receive(self, plane, data):
        self.arrivals.append((self.kernel.now, data))

    def set_link(self, plane, up):
        self.links.append((self.kernel.now // US, plane, up))

    def stream(self, frames, src=0, plane=0):
        """Back to back at the link rate, from now."""
        time_ps = self.kernel.now
        for data in frames:
            time_ps += (len(data) + 24) * PS_PER_BYTE
            self.kernel.at(time_ps, self.fabric.send, src, plane, data)

    def run(self):
        self.kernel.run_to(self.kernel.now + 10_000 * US)
        assert self.fabric.in_flight == 0
        return [data for _, data in self.arrivals]


def sprayed(count, **options):
    data = frame(**options)
    return [with_port(data, 0xC000 + n) for n in range(count)]


@pytest.mark.parametrize(("hosts_per_t0", "links"), [(1, 4), (2, 2)])
def test_unloaded_latency_is_delay_and_serialisation_per_link(hosts_per_t0, links):
    net, data = Net(hosts_per_t0=hosts_per_t0), frame()
    net.stream([data])
    net.run()
    assert net.arrivals == [(links * (US + (len(data) + 24) * PS_PER_BYTE), data)]


@pytest.mark.parametrize(
    ("ip", "routing", "share"), [(4, "ecmp", 97.48), (6, "ecmp", 97.02), (6, "srv6", 96.11)]
)
def test_wire_limit(ip, routing, share):
    scenario = parse_scenario({"nic": {"ip": ip}, "fabric": {"routing": routing}})
    assert timing.wire_limit_gbps(scenario) / 8 == pytest.approx(share, abs=0.005)


def test_ecmp_spreads_ports_and_keeps_one_port_on_one_path():
    spread, single = Net(), Net()
    spread.stream(sprayed(2000))
    single.stream([frame()] * 100)
    spread.run(), single.run()
    assert all(430 < spread.fabric.t1_packets(0, t1) < 570 for t1 in range(4))
    assert sorted(single.fabric.t1_packets(0, t1) for t1 in range(4)) == [0, 0, 0, 100]


def test_noise_strikes_once_per_frame_and_repeats_with_the_seed():
    def run(seed):
        net = Net(seed=seed, loss=0.1, duplicate=0.05, jitter_ns=2000)
        net.stream(sprayed(4000))
        net.run()
        return net

    net = run(1)
    counts = net.fabric.counts
    assert 340 < counts.dropped < 460 and 140 < counts.duplicated < 220
    assert len(net.arrivals) == 4000 - counts.dropped + counts.duplicated
    ports = [Packet(0, 0, data, 0).ev for _, data in net.arrivals]
    assert ports != sorted(ports)
    gaps = [later - earlier for (earlier, _), (later, _) in pairwise(net.arrivals)]
    assert min(gaps) == (len(frame()) + 24) * PS_PER_BYTE
    assert net.arrivals == run(1).arrivals != run(2).arrivals


def test_corruption_flips_one_bit_and_never_one_that_the_icrc_leaves_out():
    net, sent = Net(corrupt=1), frame(ip=4, payload=0)
    net.stream([sent] * 3000)
    flips = [int.from_bytes(data) ^ int.from_bytes(sent) for data in net.run()]
    assert {flip.bit_count() for flip in flips} == {1}
    hit = {len(sent) - 1 - (flip.bit_length() - 1) // 8 for flip in flips}
    tos, ttl, checksum, udp_checksum, bth_reserved = {15}, {22}, {24, 25}, {40, 41}, {46}
    assert hit == set(range(14, len(sent))) - tos - ttl - checksum - udp_checksum - bth_reserved


def test_hooks_drop_delay_and_edit_and_anything_can_be_injected():
    net, frames = Net(), sprayed(4)

    def hook(packet):
        {0: packet.drop, 1: lambda: packet.delay(9000), 2: lambda: packet.replace(frames[0])}.get(
            packet.ev - 0xC000, lambda: None
        )()

    net.fabric.hooks.append(hook)
    net.fabric.inject(1, 0, b"runt")
    net.stream(frames)
    assert net.run() == [b"runt", frames[0], frames[3], frames[1]]


def incast(dscp, ip=6, **fabric):
    net = Net(4, hosts_per_t0=4, **fabric)
    for src in (0, 2, 3):
        net.stream(sprayed(400, src=src, ip=ip, dscp=dscp), src)
    return net


def test_a_full_queue_marks_and_then_drops_while_control_passes():
    net, sack = incast(NO_TRIM, trimming=True), frame(dscp=CONTROL, opcode=0xDC, payload=16)
    net.kernel.at(30 * US, net.fabric.send, 0, 0, sack)
    marks = [Ether(data).tc & 3 for data in net.run() if data != sack]
    counts = net.fabric.counts
    assert counts.dropped > 0 == counts.trimmed and marks.count(3) == counts.marked > 500
    assert marks[:5] == [2] * 5
    assert next(at for at, data in net.arrivals if data == sack) < 32.2 * US
    longest_wait = net.arrivals[-1][0] - 400 * (len(frame()) + 24) * PS_PER_BYTE - 2 * US
    bdp_ps = timing.plane_bdp_bytes(net.scenario) * PS_PER_BYTE
    assert longest_wait == pytest.approx(5 * bdp_ps, rel=0.05)


def test_marking_at_the_last_hop_can_be_turned_off():
    net = incast(NO_TRIM, mark_last_hop=False)
    net.run()
    assert net.fabric.counts.marked == 0


@pytest.mark.parametrize("ip", [4, 6])
def test_trimming_keeps_the_headers_and_corrects_only_the_ip_length(ip):
    net = incast(TRIMMABLE, ip, trimming=True)
    trimmed = [data for data in net.run() if len(data) < 100]
    assert len(trimmed) == net.fabric.counts.trimmed > 0 == net.fabric.counts.dropped
    header = Ether(trimmed[0]).payload
    assert header[UDP].len == Ether(frame(ip=ip))[UDP].len
    if ip == 6:
        assert (header.plen, header.tc >> 2, len(trimmed[0])) == (28, LASTHOP, 14 + 40 + 28)
    else:
        assert (header.len, header.tos >> 2, len(trimmed[0])) == (48, LASTHOP, 14 + 20 + 28)
        checksum, header.chksum = header.chksum, None
        assert IP(bytes(header)).chksum == checksum


def test_structured_evs_choose_their_t1():
    net = Net(routing="structured", t1_per_plane=3)
    mode, evs = addressing.evs(net.scenario, 0, 1)
    chosen = [ev.value for ev in evs if ev.port == 1 and ev.value & 0x1FF == 2]
    net.stream(with_port(frame(), value) for value in chosen)
    net.run()
    assert mode is EvMode.STRUCTURED and len(chosen) > 30
    assert [net.fabric.t1_packets(0, t1) for t1 in range(3)] == [0, 0, len(chosen)]


def encapsulated(destination, inner, srh=False):
    segment = bytes([41, 2, 4, 0, 0, 0, 0, 0]) + destination.to_bytes(16) if srh else b""
    outer = IPv6(src="fd00::1", dst=str(IPv6Address(destination)), nh=43 if srh else 41)
    return inner[:12] + b"\x86\xdd" + bytes(outer / (segment + inner[14:]))


@pytest.mark.parametrize("srh", [False, True])
def test_usids_are_shifted_out_hop_by_hop(srh):
    net, inner = Net(4, hosts_per_t0=2, routing="srv6", srh=srh), frame(dst=3)
    paths = [ev.value & (1 << 128) - 1 for ev in addressing.evs(net.scenario, 0, 3)[1]][:8]
    assert IPv6Address("fcbb:bb00:1000:2002:1001:3001::") in map(IPv6Address, paths)
    net.stream(encapsulated(path, inner, srh) for path in paths)
    for wrong in ("fcbb:bb00:1001:2002:1001:3001::", "fcbb:bb00:1000:2004:1001:3001::"):
        net.stream([encapsulated(int(IPv6Address(wrong)), inner)])
    arrived = net.run()
    assert {Ether(data)[IPv6].dst for data in arrived} == {"fcbb:bb00:3001::"}
    assert len(arrived) == 8 and all(data.endswith(inner[14:]) for data in arrived)
    used = Counter(path >> 64 & 0xFF for path in paths)
    assert all(net.fabric.t1_packets(0, t1) == used[t1] for t1 in range(4))


@pytest.mark.parametrize(
    ("target", "share"),
    [("t1:0:2", 0.25), ("link:0:1:2", 0.25), ("plane:0", 1), ("port:0:0", 1), ("port:1:0", 1)],
)
@pytest.mark.parametrize("fault", [{"kind": "down"}, {"kind": "gray", "loss": 0.5}])
def test_a_fault_loses_its_share_for_its_time_on_its_plane(target, share, fault):
    net = Net(fault=[{**fault, "target": target, "for_us": 500}])
    net.stream(sprayed(2000))
    net.stream(sprayed(100), plane=1)
    net.run()
    lost = net.fabric.counts.dropped
    assert lost == pytest.approx(2000 * share * fault.get("loss", 1), rel=0.15)
    net.stream(sprayed(100))
    assert len(net.run()) == 2200 - lost
    assert bool(net.links) == (target.startswith("port") and fault["kind"] == "down")


def test_link_up_follows_overlapping_port_faults():
    down = {"target": "port:1:1", "for_us": 20}
    net = Net(fault=[{**down, "at_us": 10}, {**down, "at_us": 20}])
    net.run()
    assert net.links == [(10, 1, False), (40, 1, True)]


@pytest.mark.parametrize("target", ["t1:0:0", "link:0:0:0", "plane:0", "port:0:0", "port:1:0"])
def test_a_slow_fault_sets_the_rate(target):
    net = Net(t1_per_plane=1, fault=[{"kind": "slow", "gbps": 10, "target": target}])
    net.stream(sprayed(20))
    net.run()
    gaps = {later - earlier for (earlier, _), (later, _) in pairwise(net.arrivals)}
    assert gaps == {10 * (len(frame()) + 24) * PS_PER_BYTE}


def test_a_frame_to_another_mac_address_than_its_hosts_is_dropped_and_counted():
    net, good = Net(3), frame(dst=2)
    net.stream([good, frame(dst=1)[:6] + good[6:], b"\xff" * 6 + good[6:], good[:13]])
    assert net.run() == [good]
    assert net.fabric.counts.wrong_mac == net.fabric.counts.dropped == 3
