"""ARP, neighbour discovery and ping, with scapy as the other station."""

import random
from ipaddress import ip_address

import pytest
from scapy.layers.inet import ICMP, IP, IPOption_NOP
from scapy.layers.inet6 import (
    ICMPv6EchoReply,
    ICMPv6EchoRequest,
    ICMPv6ND_NA,
    ICMPv6ND_NS,
    ICMPv6NDOptDstLLAddr,
    ICMPv6NDOptSrcLLAddr,
    IPv6,
)
from scapy.layers.l2 import ARP, Dot1Q, Ether

from mrc_driver import DriverError
from mrc_driver.ports.link import Heard, Link
from mrc_golden import revision1, revision2
from mrc_sim.devices import open_devices

OURS, THEIRS, ALL = "02:00:00:00:01:01", "06:00:00:00:00:09", "ff:ff:ff:ff:ff:ff"
OUR_MAC, THEIR_MAC = 0x020000000101, 0x060000000009
IPS = [ip_address("10.0.0.1"), ip_address("fd00::1")]
LINK_LOCAL = "fe80::ff:fe00:101"

ASK = ARP(op=1, hwsrc=THEIRS, psrc="10.0.0.9", pdst="10.0.0.1")
TELL = ARP(op=2, hwsrc=OURS, psrc="10.0.0.1", hwdst=THEIRS, pdst="10.0.0.9")
OUR_OPTION, THEIR_OPTION = ICMPv6NDOptDstLLAddr(lladdr=OURS), ICMPv6NDOptSrcLLAddr(lladdr=THEIRS)


def ping(data=b"odd", icmp=None, **ip):
    return IP(**{"src": "10.0.0.9", "dst": "10.0.0.1", **ip}) / ICMP(**icmp or {}) / data


def pong(data=b"odd", **icmp):
    return IP(src="10.0.0.1", dst="10.0.0.9", id=0, flags="DF") / ICMP(type=0, **icmp) / data


def solicitation(target="fd00::1", **ip):
    header = IPv6(**{"src": "fe80::9", "dst": "ff02::1:ff00:1", "hlim": 255, **ip})
    return header / ICMPv6ND_NS(tgt=target)


def advert(target, to="fe80::9", solicited=1):
    return IPv6(src=target, dst=to) / ICMPv6ND_NA(R=0, S=solicited, O=1, tgt=target) / OUR_OPTION


def framed(packet, source, dest, vlan=0):
    ethernet = Ether(src=source, dst=dest)
    return bytes((ethernet / Dot1Q(vlan=vlan) if vlan else ethernet) / packet)


ANSWERED = [
    (ASK, TELL),
    (ping(icmp={"id": 7, "seq": 9}), pong(id=7, seq=9)),
    (ping(b""), pong(b"")),  # its reply is all zeros but for the checksum
    (ping(options=[IPOption_NOP()] * 4), pong()),
    (solicitation() / THEIR_OPTION, advert("fd00::1")),
    (solicitation(LINK_LOCAL, dst=LINK_LOCAL), advert(LINK_LOCAL)),
    (
        IPv6(src="fd00::9", dst="fd00::1") / ICMPv6EchoRequest(id=1, seq=2, data=b"odd"),
        IPv6(src="fd00::1", dst="fd00::9") / ICMPv6EchoReply(id=1, seq=2, data=b"odd"),
    ),
]


@pytest.mark.parametrize("vlan", [0, 5])
@pytest.mark.parametrize(("question", "answer"), ANSWERED)
def test_questions_are_answered_on_our_vlan_alone(question, answer, vlan):
    link, asked = Link(OUR_MAC, IPS, vlan), framed(question, THEIRS, OURS, vlan)
    assert link.hear(asked.ljust(60, b"\0")).answer == framed(answer, OURS, THEIRS, vlan)
    assert link.hear(framed(question, THEIRS, OURS, 5 - vlan)) == Heard()


def test_an_address_of_ours_is_defended():
    heard = Link(OUR_MAC, IPS).hear(framed(solicitation(src="::"), THEIRS, OURS))
    assert heard == Heard(framed(advert("fd00::1", "ff02::1", 0), OURS, "33:33:00:00:00:01"))


@pytest.mark.parametrize(
    "packet",
    [
        ARP(op=1, hwsrc=THEIRS, pdst="10.0.0.2"),
        ARP(op=1, hwsrc=ALL, pdst="10.0.0.1"),
        ping(dst="10.0.0.2"),
        ping(flags="MF"),
        ping(chksum=1),
        ping(len=99),
        ping(icmp={"chksum": 1}),
        ping(icmp={"type": 0}),
        solicitation("fd00::2"),
        solicitation(hlim=254),
        solicitation() / ICMPv6NDOptSrcLLAddr(len=0, lladdr=THEIRS),
        IPv6(src="fd00::9", dst="fd00::1") / ICMPv6EchoRequest(cksum=1),
        IPv6(src="fd00::9", dst="fd00::2") / ICMPv6EchoRequest(),
    ],
)
def test_what_is_unsound_or_for_others_gets_no_answer(packet):
    assert Link(OUR_MAC, IPS).hear(framed(packet, THEIRS, OURS)).answer is None


def test_solicitations_and_their_answers():
    link, v4, v6 = Link(OUR_MAC, IPS), ip_address("10.0.0.9"), ip_address("fe80::12:3456")
    arp = ARP(op=1, hwsrc=OURS, psrc="10.0.0.1", hwdst="00:00:00:00:00:00", pdst=str(v4))
    assert link.solicit(v4) == framed(arp, OURS, ALL)
    asked = solicitation(str(v6), src="fd00::1", dst="ff02::1:ff12:3456")
    asked /= ICMPv6NDOptSrcLLAddr(lladdr=OURS)
    assert link.solicit(v6) == framed(asked, OURS, "33:33:ff:12:34:56")
    told = IPv6(src="fe80::9", dst="fd00::1") / ICMPv6ND_NA(tgt=str(v6))
    told /= ICMPv6NDOptDstLLAddr(lladdr=THEIRS)
    for ip, answer in ((v4, ARP(op=2, hwsrc=THEIRS, psrc=str(v4), pdst="10.0.0.1")), (v6, told)):
        assert link.hear(framed(answer, "06:00:00:00:00:01", OURS)) == Heard(None, (ip, THEIR_MAC))


def test_no_damaged_frame_raises_or_gets_a_longer_answer():
    link, rng = Link(OUR_MAC, IPS), random.Random(1)
    for question, _ in ANSWERED:
        whole = framed(question, THEIRS, OURS)
        frames = [whole[:n] for n in range(len(whole))]
        for at in range(len(whole)):
            frames += [whole[:at] + bytes([rng.randrange(256)]) + whole[at + 1 :] for _ in range(8)]
        assert max(len(link.hear(frame).answer or b"") for frame in frames) <= len(whole) + 8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ports: ports.configure(2), "plane must be from 0 to 1, not 2"),
        (lambda ports: ports.next_hop(-1), "plane must be"),
        (lambda ports: ports.configure(0, mac=1 << 40), "mac must be a unicast"),
        (lambda ports: ports.configure(0, next_hop=THEIRS), "next_hop must be a unicast"),
        (lambda ports: ports.configure(0, next_hop=2, gateway="fe80::1"), "not both"),
        (lambda ports: ports.configure(0, vlan=4095), "vlan must be from 1 to 4094"),
        (lambda ports: ports.configure(0, gateway="router"), "gateway must be an IP address"),
        (lambda ports: ports.configure(0, address="ff02::1"), "address of one host"),
        (lambda ports: ports.neighbour(5), "neighbour must be an IP address"),
        (lambda ports: ports.send(0, bytes(4289)), "14 to 4288 bytes, not 4289"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with open_devices(1, on="golden") as (device,), pytest.raises(DriverError, match=message):
        call(device.nic.ports)


@pytest.mark.parametrize(("model", "number"), [(revision1.Model, 1), (revision2.Model, 2)])
def test_an_older_nic_refuses_ports_and_has_its_memory_held(model, number, monkeypatch):
    monkeypatch.setattr("mrc_sim.engines.golden.nic.Model", model)
    with open_devices(1, on="golden") as (device,):
        ports, pool = device.nic.ports, device.nic.pool
        with pytest.raises(DriverError, match=f"revision {number}, which has no settings for each"):
            ports.configure(0, vlan=5)
        with pytest.raises(DriverError, match=f"revision {number}, which has no slow path"):
            ports.send(0, bytes(60))
        pool.give_back(held := pool.take(12288), in_use=True)
        assert pool.take(12288) != held
        device.sleep(101)
        assert pool.take(12288) == held


def test_without_the_slow_path_a_plane_still_takes_a_next_hop():
    with open_devices(1, on="golden", nic={"parameters": {"slow_path": 0}}) as (device,):
        ports = device.nic.ports
        ports.configure(1, mac=2, next_hop=4, vlan=6)
        for call in (lambda: ports.configure(1, gateway="fe80::1"), ports.open):
            with pytest.raises(DriverError, match="built with slow_path=false"):
                call()
        assert ports.next_hop(1) == 4
