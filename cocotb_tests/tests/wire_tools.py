"""For tests that read the wire, or play one end of a connection themselves."""

from mrc_cocotb.testing import scripted
from mrc_driver import Status, registers
from mrc_golden.wire.decode import decode
from mrc_golden.wire.encode import encode
from mrc_golden.wire.packets import Opcode, Packet, Route, Write

MTU = 256


def quick(*, nic=None, fabric=None, **options):
    """`scripted` with small packets and short links: a round trip takes about 4 us."""
    return scripted(
        nic={"mtu": MTU, "host_latency_ns": 100, **(nic or {})},
        fabric={"link_delay_ns": 100, **(fabric or {})},
        **options,
    )


def settings(host):
    return {register.name: host.nic.setting(register.name) for register in registers.SETTINGS}


def parse(net, frame):
    """A frame of a two-host network, as its receiver reads it."""
    return decode(frame.frame, settings(net.hosts[1 - frame.src]))[1]


def frames(net, kind, src=None):
    return [f for f in net.frames if f.kind == kind and src in (None, f.src)]


def packets(net, kind, src=None):
    return [parse(net, frame) for frame in frames(net, kind, src)]


def all_succeed(net):
    return set(net.wait()) == {Status.SUCCESS}


def counters(end):
    return end.host.nic.counters()


def mute(net, host):
    """Nothing that this host sends arrives. `net.frames` still has it."""
    net.drop(lambda frame: frame.src == host, times=None)


def lone_responder(net, **options):
    a, b = net.connect(**options)
    mute(net, 1)
    return a, b


def forge(to, opcode, psn, header, *, route=None, ip=6, **fields):
    """A frame to the QP of the end `to`, as if from its peer."""
    ours, theirs = to.peer.host.nic, to.host.nic
    way = Route(theirs.mac, ours.mac, ip == 6, int(ours.ip(ip)), int(theirs.ip(ip)), 24, 2, 0xC123)
    packet = Packet(way._replace(**(route or {})), opcode, to.qp.number, psn, header)
    for name, value in fields.items():
        setattr(packet, name, value)
    return encode(packet, settings(to.peer.host))


def forge_write(message, psn, opcode=Opcode.WRITE_ONLY, *, header=None, **fields):
    """One packet that carries all of a `Message`."""
    payload = fields.pop("payload", message.source.read())
    write = Write(0, 1, message.remote_address, message.r_key, len(payload))
    write = write._replace(**(header or {}))
    return forge(message.end.peer, opcode, psn, write, payload=payload, **fields)


def inject(net, to, *raw, plane=0, settle_us=4):
    for frame in raw:
        to.host.card.receive(plane, frame)
    net.run_for(settle_us)


def nth(kind, src, n):
    """Matches the nth frame of a kind from a host, from 0, whatever became of the others."""
    seen = []

    def match(frame):
        if (frame.kind, frame.src) != (kind, src):
            return False
        seen.append(frame)
        return len(seen) == n + 1

    return match


def stall(end, cycles, *channels):
    """Counted from the end of the set-up, whose register writes are posted."""
    end.host.nic.control.fence()
    for channel in channels:
        end.host.card.stall(channel, cycles)
