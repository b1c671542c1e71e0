"""Header bytes from descriptors, for all lanes of a 64-bit bus."""

from collections.abc import Sequence
from enum import auto
from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value

from mrc_driver.config import MAX_SGES
from mrc_rtl.datapath import headers as h
from mrc_rtl.datapath import tx_fields
from mrc_rtl.datapath.headers import cut, join
from mrc_rtl.datapath.tx_fields import SUMS, HeaderFields
from mrc_rtl.datapath.tx_layouts import builder_ports
from mrc_rtl.datapath.words import NARROW, choose, registered, split, swap_bytes
from mrc_rtl.descriptors import Encapsulation
from mrc_rtl.lib.bits import named, select
from mrc_rtl.lib.block import Block, assign, view
from mrc_rtl.lib.steps import Steps

_FIRST_PIECE = 3  # cycles until the lengths are known
_RAW_BEATS = 8  # of no use, but the lengths and pieces take that long


class _Step(Steps):
    """A row of eight bytes, or of four: see `_HALVES`."""

    DEST_MAC = auto()  # after two bytes that are not sent
    SOURCE_MAC = auto()
    TAG = auto()
    OUTER_START = auto()
    OUTER_SOURCE_HIGH = auto()
    OUTER_SOURCE_LOW = auto()
    OUTER_DEST_HIGH = auto()
    OUTER_DEST_LOW = auto()
    SRH_START = auto()
    SEGMENT_HIGH = auto()
    SEGMENT_LOW = auto()
    IPV6_START = auto()
    SOURCE_HIGH = auto()
    SOURCE_LOW = auto()
    DEST_HIGH = auto()
    DEST_LOW = auto()
    IPV4_START = auto()
    IPV4_SOURCE = auto()
    IPV4_DEST = auto()
    UDP = auto()
    BTH = auto()
    PSN = auto()  # and the first word of the extension headers
    TSETH = auto()
    ADDRESS = auto()
    KEY = auto()
    IMMEDIATE = auto()
    CONTROL_1 = auto()
    CONTROL_2 = auto()
    CONTROL_3 = auto()
    CONTROL_4 = auto()


_HALVES = (_Step.TAG, _Step.IPV4_DEST, _Step.TSETH)
"""These have only the row's second word."""
_CONTROL = (_Step.PSN, _Step.CONTROL_1, _Step.CONTROL_2, _Step.CONTROL_3, _Step.CONTROL_4)


def _rows(m: Module, *parts: Value) -> list[Value]:
    count = -(-sum(map(len, parts)) // NARROW)
    return split(named(m, join(*parts, fill_to=count * NARROW // 8)), NARROW)[::-1]


class RowBuilder(Block):
    """Reads each row of the headers straight from the offer, which it takes with the last beat.

    So neither the descriptor nor the headers are ever copied.

    Latency: 2 cycles to the first header beat, 3 to the first piece.
    Throughput: 1 header beat per cycle, and 2 or 3 more cycles per packet.
    """

    def __init__(self, planes: int) -> None:
        super().__init__(builder_ports(NARROW, planes))

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        packet, order = self.i.payload, self.order
        # The offer holds, so each register is right from some cycle on, and needs no enable.
        sums = view(SUMS, "sums")
        m.d.sync += tx_fields.sum_up(m, sums, self.settings, packet)
        places = tx_fields.places_in(m, packet, sums)
        header_length = registered(m, places.header_length, "header_length")
        places = places._replace(header_length=header_length)
        rows = tx_fields.payload_rows(m, places, sums, 3)
        for name, value in tx_fields.frame_lengths(packet, sums, places, rows).items():
            length = Signal.like(order.frame[name], name=f"frame_{name}", reset_less=True)
            m.d.sync += length.eq(value)
            m.d.comb += order.frame[name].eq(length)
        m.d.comb += tx_fields.frame_copies(order.frame, packet, sums)

        age = Signal(_FIRST_PIECE + MAX_SGES)  # one-hot: cycles since the offer began
        at = self._walk(m, sums)
        begins = named(m, self.i.valid & at[_Step.DEST_MAC])
        m.d.sync += age.eq(Cat(0, begins, age[1:]))
        row = registered(m, self._row(m, at, sums), "row")
        half = registered(m, Cat(at[step] for step in _HALVES).any(), "half")
        self._shift(m, row, half, opens=age[1])
        self._pieces(m, age[_FIRST_PIECE:])
        m.d.comb += order.is_write.eq(sums.is_write)
        return m

    def _walk(self, m: Module, sums: Any) -> dict[_Step, Value]:
        packet, order = self.i.payload, list(_Step)
        tunnelled = sums.encapsulation != Encapsulation.PLAIN
        to_ip = [(packet.ipv6, _Step.IPV6_START), (1, _Step.IPV4_START)]
        to_first_ip = [(tunnelled, _Step.OUTER_START), *to_ip]
        write = sums.is_write
        jumps: dict[_Step, list[tuple[Any, _Step]]] = {
            _Step.DEST_MAC: [(self.i.valid, _Step.SOURCE_MAC)],
            _Step.SOURCE_MAC: [(sums.tagged, _Step.TAG), *to_first_ip],
            _Step.TAG: to_first_ip,
            _Step.OUTER_DEST_LOW: [(sums.encapsulation[1], _Step.SRH_START), *to_ip],
            _Step.SEGMENT_LOW: to_ip,
            _Step.DEST_LOW: [(1, _Step.UDP)],
            _Step.PSN: [
                (~write, _Step.CONTROL_1),
                (packet.transport.ts, _Step.TSETH),
                (1, _Step.ADDRESS),
            ],
            _Step.IMMEDIATE: [],
            _Step.CONTROL_4: [],
        }
        with m.FSM(name="step") as steps:
            for n, step in enumerate(order):
                with m.State(step):
                    with m.If(self.i.ready):
                        m.next = _Step.DEST_MAC
                    for test, target in jumps[step] if step in jumps else [(1, order[n + 1])]:
                        with m.Elif(test):
                            m.next = target
        return {step: steps.ongoing(step) for step in order}

    def _row(self, m: Module, at: dict[_Step, Value], sums: Any) -> Value:
        packet = self.i.payload
        fields = HeaderFields(m, self.settings, packet, sums)
        ethernet = h.view(h.ETHERNET, named(m, fields.ethernet()))
        first_type = Mux(sums.tagged, h.ETHERTYPE_VLAN, ethernet.ethertype)
        outer, ipv6 = _rows(m, fields.outer_ipv6()), _rows(m, fields.ipv6())
        ipv4 = _rows(m, fields.ipv4(registered(m, fields.checksum(), "checksum")))
        bth = _rows(m, fields.bth())
        udp = fields.udp(registered(m, fields.states_length(), "states_length"))

        def from_step(first: _Step, rows: Sequence[Value]) -> list[tuple[Value, Value]]:
            steps = list(_Step)[list(_Step).index(first) :]
            return [(at[step], row) for step, row in zip(steps, rows, strict=False)]

        terms = [
            *from_step(_Step.DEST_MAC, [ethernet.dest, join(ethernet.source, first_type)]),
            (at[_Step.TAG], join(packet.vlan, ethernet.ethertype)),
            (at[_Step.OUTER_START], outer[0]),
            *from_step(_Step.OUTER_DEST_HIGH, [*outer[3:], *_rows(m, fields.srh()), ipv6[0]]),
            (at[_Step.OUTER_SOURCE_HIGH] | at[_Step.SOURCE_HIGH], ipv6[1]),
            (at[_Step.OUTER_SOURCE_LOW] | at[_Step.SOURCE_LOW], ipv6[2]),
            (at[_Step.DEST_HIGH], ipv6[3]),
            (at[_Step.DEST_LOW] | at[_Step.IPV4_DEST], ipv6[4]),
            *from_step(_Step.IPV4_START, ipv4[:2]),
            *from_step(_Step.UDP, [udp, *bth]),
            (at[_Step.PSN] & sums.is_write, fields.meth()),
            *from_step(_Step.TSETH, [fields.tseth(), *_rows(m, fields.reth_and_immediate())]),
        ]
        for opcode, header in fields.control().items():
            is_it = (packet.transport.opcode == opcode) & ~packet.raw
            kind = registered(m, is_it, f"is_{opcode.name.lower()}")
            rows = _rows(m, Const(0, 32), header)
            terms += [(at[step] & kind, row) for step, row in zip(_CONTROL, rows, strict=False)]
        chosen, values = zip(*terms, strict=True)
        return select(named(m, Cat(chosen)), values)

    def _shift(self, m: Module, row: Value, half: Value, opens: Value) -> None:
        """Ethernet's header leaves six bytes waiting for the next beat. Each half row changes
        that from six to two, or back."""
        packet, order = self.i.payload, self.order
        waiting = Signal(8 * 6, reset_less=True)
        only_two = Signal(reset_less=True)
        running = Signal()
        beat = Signal.like(order.beat, reset_less=True)
        last = Signal()
        after_six = join(waiting, Mux(half, cut(row, 4, 2), cut(row, 0, 2)))
        after_two = join(cut(waiting, 4, 2), cut(row, 0, 6))
        emits = named(m, running & ~(half & only_two))
        oldest = Mux(half, cut(waiting, 4, 2), cut(row, 2, 2))
        final = Mux(packet.raw, _RAW_BEATS - 1, order.frame.header_length[3:])
        m.d.sync += [waiting.eq(join(oldest, cut(row, 4, 4))), only_two.eq(only_two ^ half)]
        with m.If(emits):
            # For the first beat `final` is not yet known, but no packet has only two.
            m.d.sync += [
                beat.eq(beat + 1),
                last.eq((beat + 1 == final) & beat.any()),
                running.eq(~last),
            ]
        with m.If(opens):
            m.d.sync += [running.eq(1), beat.eq(0), only_two.eq(0), last.eq(0)]
        m.d.comb += [
            *assign(order, header=swap_bytes(named(m, Mux(only_two, after_two, after_six)))),
            *assign(order, beat=beat, last=last),
            self.header_valid.eq(emits << packet.plane),
            self.i.ready.eq(emits & last),
        ]

    def _pieces(self, m: Module, turn: Value) -> None:
        """Each segment has a cycle of its own, whether or not it is empty."""
        packet, piece, frame = self.i.payload, self.order.piece, self.order.frame
        lengths = [segment.length for segment in packet.segments]
        present = registered(m, Cat(length != 0 for length in lengths), "present")
        number = Cat(turn[1], turn[2])
        ordinals = range(MAX_SGES)
        m.d.comb += assign(
            piece,
            segment=choose(number, [Value.cast(segment) for segment in packet.segments]),
            first=choose(number, [present[:n] == 0 for n in ordinals]),
            last=choose(number, [present[n + 1 :] == 0 for n in ordinals]),
            offset=frame.header_length,
            rows=frame.rows,
        )
        m.d.comb += self.piece_valid.eq(
            (frame.has_payload & (turn & present).any()) << packet.plane
        )
