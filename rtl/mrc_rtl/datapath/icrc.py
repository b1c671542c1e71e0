"""The invariant CRC of a frame, as it passes beat by beat."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import pairwise
from operator import or_
from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from mrc_rtl.datapath import crc
from mrc_rtl.datapath.headers import BTH, IPV4, IPV6, UDP, join, pack
from mrc_rtl.datapath.words import choose, delayed, ones_below, registered
from mrc_rtl.lib.bits import named

# The iCRC starts from all ones and then covers eight bytes of ones. The first four cancel the
# start value, which leaves a CRC from zero over four bytes of ones; zeros before them are free.
_PREAMBLE = Const(-1, 32)
VARIANT_UDP = pack(UDP, checksum=-1)
VARIANT_BTH = pack(BTH, congestion=-1)
VARIANT_IPV4 = pack(IPV4, dscp=-1, ecn=-1, ttl=-1, checksum=-1)
VARIANT_IPV6 = pack(IPV6, dscp=-1, ecn=-1, label_high=-1, label=-1, hop_limit=-1)


class Icrc(wiring.Component):  # type: ignore[type-arg]
    """Mask the variant fields of each beat and add it to the CRC.

    A beat's `data` comes one cycle after its other inputs. Only its first `halfwords` count.
    Every header but Ethernet's is whole words, so the covered bytes end two bytes into a word of
    the beat: `state` is the CRC after them and the zeros of the beat's remaining *whole* words.
    A beat that starts before the IP header restarts the CRC, so `ip_start` may grow as a
    receiver learns more of the frame.

    Latency: 4 cycles from `valid` to `state`, which then holds. Throughput: 1 beat per cycle.
    """

    LATENCY = 4

    valid: Signal
    beat: Signal
    ip_start: Signal
    ipv6: Signal
    halfwords: Signal
    data: Signal
    state: Signal

    def __init__(self, width: int, beat_bits: int) -> None:
        self._bytes = width // 8
        super().__init__(
            {
                "valid": In(1),
                "beat": In(beat_bits),
                "ip_start": In(7),
                "ipv6": In(1),
                "halfwords": In(range(self._bytes // 2 + 1)),
                "data": In(width),
                "state": Out(32),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        width, words = len(self.data), self._bytes // 4

        # Where the beat lies, in words, over an image of zeros, the preamble and the variant
        # fields. At 0 it sees only the zeros, and from `past` on it is past the last field.
        exact = named(m, (self.beat * words + (words + 1) - self.ip_start[2:]).as_signed())
        bits = (words + 15).bit_length()
        past = (1 << bits) - 1
        place = registered(
            m, Mux(exact < 0, 0, Mux(exact[bits:].any(), past, exact[:bits])), "place"
        )
        ipv6 = registered(m, self.ipv6, "is_ipv6")
        covered = ones_below(registered(m, self.halfwords, "halfwords_covered"), 2 * words)

        early = Const((2 << 2 * words) - 1) >> Cat(Const(0, 1), place)
        counted = named(m, covered & ~early[: 2 * words])

        # The fields that count as ones are made zero, since a multiplexer to zero becomes the
        # register's own reset. The CRC is linear, so a table then adds what their ones would have.
        images = [self._image(VARIANT_IPV4), self._image(VARIANT_IPV6)]
        ones = [image >> 32 * n & (1 << width) - 1 for image in images for n in range(past + 1)]
        case = named(m, Cat(place, ipv6))
        parts = []
        for low, high in _alike(ones, width):
            varies = _look_up([word >> low & 1 for word in ones], 1, case)
            parts.append(Mux(counted[low // 16] & ~varies, self.data[low:high], 0))
        masked = registered(m, Cat(parts), "masked")
        states = [crc.state_of(word, width, -16) for word in ones]
        of_ones = _look_up(states, 32, delayed(m, case, 2, "case"))

        partial = named(m, crc.absorbed(m, masked, -16) ^ named(m, of_ones))
        restart = delayed(m, place <= words, 2, "restart")
        state = Signal(32, reset_less=True, name="remainder")
        with m.If(delayed(m, self.valid, 3, "valid")):
            m.d.sync += state.eq(partial ^ Mux(restart, 0, crc.advanced(m, state, width)))
        m.d.comb += self.state.eq(state)
        return m

    def _image(self, ip: Value) -> int:
        fields = Const.cast(join(_PREAMBLE, ip, VARIANT_UDP, VARIANT_BTH))
        wire = bytes(self._bytes + 2) + fields.value.to_bytes(len(fields) // 8, "big")
        return int.from_bytes(wire, "little")


def _alike(words: Sequence[int], width: int) -> Iterator[tuple[int, int]]:
    """The runs of bits, within a halfword, that are equal in each of `words`."""
    changes = reduce(or_, (word ^ word << 1 for word in words))
    return pairwise([*(n for n in range(width) if n % 16 == 0 or changes >> n & 1), width])


def _look_up(table: Sequence[int], width: int, index: Value) -> Value:
    whole = sum(entry << width * n for n, entry in enumerate(table))
    return Const(whole, width * len(table)).word_select(index, width)


def expected_state(word: Value, width: int) -> Value:
    """`Icrc.state` of a good frame whose iCRC ends in that word of its beat."""
    words = width // 32
    return choose(
        word, [Const(crc.advance(crc.RESIDUE, 32 * n), 32) for n in reversed(range(words))]
    )


def unwinding_cycles(width: int) -> int:
    return exact_log2(width // 32) - 1


def icrc_from_state(m: Module, state: Value, word: Value) -> Value:
    """The iCRC, `unwinding_cycles` later, of bytes that end in that word of their last beat.

    Each step takes back a power of two of the zero words that followed them.
    """
    for step in range(len(word)):
        if step:
            state = registered(m, state, f"unwound_{step}")
            word = registered(m, word, f"unwound_word_{step}")
        state = named(m, Mux(word[step], state, crc.advanced(m, state, -32 << step)))
    return ~state
