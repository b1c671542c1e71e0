"""The running wrapper: its signals, its clock, and simulated time kept in step with a kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cocotb.clock import Clock
from cocotb.triggers import ClockCycles, FallingEdge

from mrc_cocotb.wrapper import CYCLE_BITS, Wrapper
from mrc_sim.kernel import Kernel

# Python wakes at least this often, so that a long wait still shows progress.
_LONGEST_SLEEP_CYCLES = 1024
_RESET_CYCLES = 4
_CYCLE_MASK = (1 << CYCLE_BITS) - 1


class Pins:
    """Cycle N is the rising edge at kernel time N * `period_ps`; 0 is the first without reset."""

    def __init__(self, top: Any, wrapper: Wrapper) -> None:
        self.top = top
        self.wrapper = wrapper
        self.period_ps = 2 * round(500_000 / wrapper.config.clock_mhz)
        self.kernel = Kernel()
        self.cycle = 0
        self.handlers: list[Callable[[], None]] = []
        """One per event bit of the wrapper's `status`."""
        self.writes: dict[Any, int] = {}
        """Values for `*_next` registers, applied before the simulator next runs."""
        self._alarm = 0
        Clock(top.clk, self.period_ps, "ps", impl="gpi").start(start_high=False)

    def signal(self, nic: int, name: str) -> Any:
        return self.top[f"nic{nic}_{name}"]

    def reader(self, nic: int, name: str) -> Callable[[], int]:
        get = self.signal(nic, name).get
        return lambda: int(str(get()), 2)

    async def reset(self) -> None:
        """Reset the NICs and start time again, on a new kernel."""
        top, wrapper = self.top, self.wrapper
        self.kernel, self.handlers = Kernel(), []
        self.cycle = self._alarm = 0
        self.writes.clear()
        top.rst_next.value = 1
        top.alarm.value = 0
        for nic in range(wrapper.nics):
            self.signal(nic, "link_next").value = (1 << wrapper.config.planes) - 1
            for name in () if wrapper.stock else wrapper.channels:
                self.signal(nic, f"{name}_next").value = 0
        await ClockCycles(top.clk, _RESET_CYCLES, FallingEdge)
        top.rst_next.value = 0

    async def run_until(self, done: Callable[[], object], limit_ps: int) -> bool:
        """Clock until `done()` holds, or up to the first cycle at or after `limit_ps`."""
        kernel, period, handlers, writes = self.kernel, self.period_ps, self.handlers, self.writes
        status, alarm_signal = self.top.status, self.top.alarm
        changed = status.value_change
        kernel.run_to(kernel.now)
        while not done():
            if kernel.now >= limit_ps:
                return False
            cycle = self.cycle
            alarm = -(-min(kernel.next_time, limit_ps) // period)
            # An early alarm costs only a look, so it is moved only when it has rung or is late.
            if alarm < self._alarm or self._alarm <= cycle < alarm - 1:
                self._alarm = writes[alarm_signal] = min(alarm, cycle + _LONGEST_SLEEP_CYCLES)
            for signal, value in writes.items():
                signal.set(value)
            writes.clear()

            await changed
            word = int(str(status.get()), 2) >> 1
            self.cycle = cycle = word & _CYCLE_MASK
            kernel.run_to(cycle * period)
            events = word >> CYCLE_BITS
            while events:
                lowest = events & -events
                handlers[lowest.bit_length() - 1]()
                events ^= lowest
        return True
