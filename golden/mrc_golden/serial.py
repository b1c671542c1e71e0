"""Numbers that wrap: addresses, 24-bit PSNs, the 32-bit clock and 16-bit timestamps."""

ADDRESS_MASK = (1 << 64) - 1
PSN_MASK = (1 << 24) - 1
TIME_MASK = (1 << 32) - 1
SENT_MASK = (1 << 24) - 1
"""The bits of the clock in which the time that a packet was sent is kept."""


def psn_diff(a: int, b: int) -> int:
    """a - b, signed. 7.5: PSN arithmetic is modulo 2^24."""
    return ((a - b + (1 << 23)) & PSN_MASK) - (1 << 23)


def psn_max(a: int, b: int) -> int:
    return a if 0 < a - b & PSN_MASK < 1 << 23 else b


def time_diff(a: int, b: int) -> int:
    return ((a - b + (1 << 31)) & TIME_MASK) - (1 << 31)


def stamp_diff(a: int, b: int) -> int:
    return ((a - b + (1 << 15)) & 0xFFFF) - (1 << 15)


def earlier(a: int, b: int) -> int:
    return a if a - b & 1 << 31 else b


def due(at: int | None, now: int) -> bool:
    return at is not None and time_diff(now, at) >= 0
