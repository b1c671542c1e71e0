"""The NIC's side of its buses."""

from __future__ import annotations

from dataclasses import replace

from amaranth.hdl import Cat, Signal
from amaranth.lib.wiring import Out

from mrc_rtl.datapath.bursts import BurstSplitter
from mrc_rtl.datapath.rx_writer import PayloadWriter
from mrc_rtl.nic import MrcNic
from verification.formal.harness import SMALL, Claim, Harness


def bursts() -> tuple[Harness, Claim]:
    """Addresses here count beats."""
    h = Harness(splitter := BurstSplitter(64))
    segment, burst, offered = splitter.i.payload, splitter.o.payload, splitter.o.valid
    end = segment.address + segment.length - 1
    h.assume((segment.length >= 1) & (segment.length <= 4096) & (end < 1 << 64))
    following, last, busy = Signal(61), Signal(61), h.signal("busy")
    wanted, limit = Signal(61), Signal(61)  # of the burst on offer
    with h.m.If(splitter.i.valid & splitter.i.ready):
        h.m.d.sync += [following.eq(segment.address[3:]), last.eq(end[3:])]
    with h.m.If(busy & (splitter.o.ready | ~offered)):
        h.m.d.sync += [wanted.eq(following), limit.eq(last), following.eq((following | 255) + 1)]
    top = burst.address[3:11] + burst.len
    reaches = Cat(top[:8], burst.address[11:])
    h.always("it goes on where the last ended", burst.address == wanted << 3, when=offered)
    h.always("it crosses no boundary", top < 256, when=offered)
    h.always("it stays inside", (reaches <= limit) & (burst.last == (reaches == limit)), offered)
    h.always("it leaves no gap", burst.last | (top == 255), when=offered)

    block, first_beat, last_beat = map(h.signal, ("block", "first_beat", "last_beat"))
    present = (block + h.signal("passed"))[:53]
    ends = (last[:8] == last_beat[:8]) & (last[8:] == block + last_beat[8:]) & (following <= last)
    ends &= h.signal("passed") <= last_beat[8:]
    h.always("lemma", (Cat(first_beat, present) == following) & ends, when=busy)
    h.cover("a burst that is not the last", offered & ~burst.last)
    return h, Claim("Bursts cover a payload's beats and no others, and cross no 4 KiB", 2, True, 4)


def strobes() -> tuple[Harness, Claim]:
    """For one write of up to 32 bytes that begins at most 32 before a page's end."""
    h = Harness(writer := PayloadWriter(64, 64))
    to, first, length, started = writer.destinations, h.constant(5), h.constant(5) + 1, Signal()
    h.assume(~to.payload.write, when=started)
    h.assume(~writer.stored.payload.slow)  # that would have no destination
    h.m.d.comb += [
        to.payload.address.eq(4096 - 32 | first),
        writer.stored.payload.payload_length.eq(length),
        writer.stored.payload.last_byte.eq(writer.stored.payload.payload_start[:3] + length - 1),
    ]
    # The beats are taken as they enter the queue in front of the W channel.
    (enters, beat), number = h.write_port("beats.storage"), Signal(4)
    with h.m.If(to.valid & to.ready & to.payload.write):
        h.m.d.sync += [started.eq(1), number.eq(first[3:])]
    with h.m.If(enters):
        h.m.d.sync += number.eq(number + 1)
    wanted = Cat(
        ((number << 3 | n) >= first) & ((number << 3 | n) < first + length) for n in range(8)
    )
    closes = (number == 3) | (number + 1 << 3 >= first + length)
    h.always("strobes", started & wanted.any() & (beat[64:72] == wanted), when=enters)
    h.always("last", beat[72] == closes, when=enters)
    h.cover("a second burst", enters & (number == 5) & (first < 24))
    return h, Claim("A write's strobes are its own bytes and no others", 14, False, 14)


def handshakes() -> tuple[Harness, Claim]:
    # Its RAMs give anything here, and most of its blocks' own assertions rest on what they hold.
    h = Harness(nic := MrcNic(replace(SMALL, planes=1)), but=["*"])
    ports = {name: getattr(nic, name) for name in nic.signature.members}
    for name, member in nic.signature.members.items():
        if name.endswith("valid") and member.flow is Out:
            channel = name.removesuffix("valid")
            payload = [
                ports[other]
                for other, flow in nic.signature.members.items()
                if other.startswith(channel) and flow.flow is Out
            ]
            holds = h.offer_holds(ports[name], ports[f"{channel}ready"], *payload)
            h.always(f"{channel} holds its offer", holds)
    for queue in ("datapath.rx_lane0.writer.unanswered", "ring_port.tags", "ring_port.interrupts"):
        head, tail = (h.signal(f"{queue}.{end}") for end in ("head", "tail"))
        h.always(f"lemma {queue}", (tail - head)[: len(head)] <= 1 << len(head) - 1)
    h.always("receive never waits", nic.s_axis_rx0_tready)
    h.cover("an answer waits", h.past(nic.s_axil_rvalid & ~nic.s_axil_rready))
    h.cover("a ring write waits", h.past(nic.m_axi_ring_awvalid & ~nic.m_axi_ring_awready))
    return h, Claim("Each AXI and stream output holds its offer until it is taken", 3, True, 20)
