"""Arithmetic on numbers that wrap: 24-bit PSNs, the 32-bit clock and 16-bit timestamps."""

PSN_MASK = (1 << 24) - 1
TIME_MASK = (1 << 32) - 1


def psn_diff(a: int, b: int) -> int:
    """a - b, signed."""
    return ((a - b + (1 << 23)) & PSN_MASK) - (1 << 23)


def psn_max(a: int, b: int) -> int:
    return a if psn_diff(a, b) > 0 else b


def time_diff(a: int, b: int) -> int:
    return ((a - b + (1 << 31)) & TIME_MASK) - (1 << 31)


def stamp_diff(a: int, b: int) -> int:
    return ((a - b + (1 << 15)) & 0xFFFF) - (1 << 15)


def earlier(a: int, b: int) -> int:
    return a if time_diff(a, b) < 0 else b


def due(at: int | None, now: int) -> bool:
    return at is not None and time_diff(now, at) >= 0
