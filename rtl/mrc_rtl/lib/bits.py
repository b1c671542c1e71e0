"""Combinational helpers, built as trees so that their depth is logarithmic."""

from collections.abc import Callable, Sequence

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value, ValueLike


def drive(m: Module, signal: Value, value: ValueLike) -> None:
    """Drive `signal` always. Inside an `If` or a step, `m.d.comb` would add a gate to each bit."""
    m._top_comb_statements.append(signal.eq(value))  # private; test_bits.py says why


def named(m: Module, value: ValueLike, width: int | None = None) -> Signal:
    """`value` as a signal: Amaranth walks a bare expression again at each use."""
    signal = Signal(Value.cast(value).shape() if width is None else width, src_loc_at=1)
    drive(m, signal, value)
    return signal


def tree(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(tree(combine, values[:half]), tree(combine, values[half:]))


def select(one_hot: Value, values: Sequence[ValueLike]) -> Value:
    """The value whose bit is set, or 0. A single value is returned whatever its bit."""
    if len(values) == 1:
        return Value.cast(values[0])
    return tree(lambda a, b: a | b, [Mux(one_hot[n], v, 0) for n, v in enumerate(values)])


def any_by_part(bits: Value, parts: int) -> Value:
    """`bits.any()` but for its last gate, which can then follow a register."""
    size = -(-len(bits) // parts)
    return Cat(bits[n * size :][:size].any() for n in range(parts))


def count_ones(bits: Value) -> Value:
    return tree(lambda a, b: a + b, [bits[n] for n in range(len(bits))])


def lowest(m: Module, bits: Value) -> Signal:
    """One-hot: the lowest set bit."""
    word = named(m, bits)
    one_hot = Signal(len(word), src_loc_at=1)
    if len(word) > 8:  # a carry chain is then quicker than gates
        drive(m, one_hot, word & ~(word - 1))
    else:
        drive(m, one_hot, Cat(word[n] & (word[:n] == 0) for n in range(len(word))))
    return one_hot


def none_set(m: Module, bits: Value) -> Value:
    """`bits == 0` on a carry chain. Synthesis may build a wide gate as a long row of LUTs."""
    return named(m, bits - 1)[-1] if len(bits) > 8 else bits == 0


def index_of(one_hot: Value) -> Value:
    places = range(len(one_hot))
    masks = (sum(1 << n for n in places if n >> bit & 1) for bit in range(places[-1].bit_length()))
    return Cat((one_hot & mask).any() for mask in masks)


def first_set(m: Module, bits: Value) -> Signal:
    """The index of the lowest set bit, or 0 if there is none."""
    index = Signal(range(len(bits)), src_loc_at=1)
    drive(m, index, index_of(lowest(m, bits)))
    return index


def priority(m: Module, bits: Value) -> Signal:
    """As `first_set`, in half the levels, but the index is anything if no bit is set."""
    if len(bits) <= 2:
        return named(m, ~bits[0], len(bits) - 1)
    half = 1 << (len(bits) - 1).bit_length() - 1
    low, high = priority(m, bits[:half]), priority(m, bits[half:])
    none = named(m, bits[:half] == 0)
    return named(m, Cat(Mux(none, high, low), none))


def from_bit(index: Value, width: int) -> Value:
    """A word with bit `index` and all above it set."""
    return (Const((1 << width) - 1, width) << index)[:width]


def above(one_hot: Value) -> Value:
    """The bits above the one that is set."""
    return Cat(one_hot[:n].any() if n else 0 for n in range(len(one_hot)))


def round_robin(m: Module, offers: Value, last: Value) -> Signal:
    """One-hot: the first of `offers` after the one-hot `last`, going round."""
    later = named(m, offers & above(last))
    grant = Signal(len(offers), src_loc_at=1)
    drive(m, grant, Mux(later.any(), lowest(m, later), lowest(m, offers)))
    return grant
