"""Timing contracts, as assertions that simulation and the proofs check. Synthesis drops them."""

from amaranth.hdl import Assert, Module, ResetSignal, Signal, Value, ValueLike

STALE = "is used before it has caught up"


def expect(m: Module, holds: ValueLike, otherwise: str, *, src_loc_at: int = 0) -> None:
    """Under the enclosing conditions. Registers are anything at power-up, so a reset excuses."""
    reset = ResetSignal(allow_reset_less=True)
    m.d.sync += Assert(reset | Value.cast(holds).bool(), otherwise, src_loc_at=1 + src_loc_at)


class Followers:
    """Registers that follow other registers a cycle behind, to keep the logic shallow.

    A step may use one only once it has caught up, and says so with `rely_on`.
    """

    def __init__(self, m: Module) -> None:
        self._m = m
        self._rules: dict[int, Value] = {}

    def follow(self, register: Signal, rule: ValueLike) -> None:
        self._rules[id(register)] = Value.cast(rule)
        self._m.d.sync += register.eq(self._rules[id(register)])

    def rely_on(self, *registers: Signal) -> None:
        for register in registers:
            rule, width = self._rules[id(register)], len(register)
            current = register[:] == rule[:width] if len(rule) >= width else register == rule
            expect(self._m, current, f"{register.name} {STALE}", src_loc_at=1)
