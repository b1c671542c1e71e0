"""The part that runs inside the simulator of a user's design: a cocotb test that serves tests."""

from __future__ import annotations

import inspect
import os
import signal
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cocotb
from cocotb.clock import Clock
from cocotb.simtime import get_sim_time
from cocotb.task import bridge, resume
from cocotb.triggers import ClockCycles, Event, First, RisingEdge, Timer

from mrc_cocotb.conform.adapter import Adapter
from mrc_cocotb.conform.case import Outcome, Verdict
from mrc_cocotb.conform.cases import CASES
from mrc_cocotb.conform.declaration import describe, load_adapter
from mrc_cocotb.conform.streams import Sink, Source, find_signal
from mrc_cocotb.conform.tester import Failure, Frame
from mrc_cocotb.jobs import CHANNEL_VARIABLE, open_pipes
from mrc_sim.errors import InputError

_RESET_CYCLES = 16
_PATIENCES_PER_CALL = 1000


@cocotb.test()
async def serve(top: Any) -> None:
    jobs, replies = open_pipes(Path(os.environ[CHANNEL_VARIABLE]), server=True)
    replies.send(("ready", os.getpid()))
    try:
        path, folder = jobs.recv()
        os.chdir(folder)
        await Timer(1, "step")
        # The client decides when to stop, and says so by closing the pipes.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        harness = None
        while True:
            name = jobs.recv()
            try:
                harness = harness or _Harness(top, load_adapter(path), replies.send)
                replies.send(("done", await harness.run(name)))
            except InputError as error:
                replies.send(("refused", str(error)))
    except (EOFError, BrokenPipeError):
        return


class _Harness:
    """The tester is blocking code, on a thread of cocotb's bridge."""

    def __init__(self, top: Any, design: type[Adapter], tell: Callable[[object], None]) -> None:
        self._design, self._tell = design, tell
        self._clock, self._reset = find_signal(top, design.clock), find_signal(top, design.reset)
        self._sources = [Source(top, into) for into, _ in design.ports]
        self._sinks = [Sink(top, out_of) for _, out_of in design.ports]
        self._frames: deque[Frame] = deque()
        self._changed, self._start_ns = Event(), 0.0
        self._fault: Failure | None = None
        try:
            self._adapter = design(top)
        except Exception as error:
            raise InputError(f"the adapter cannot be made: {describe(error)}") from None
        period_ps = 2 * round(500 * design.clock_ns)
        Clock(self._clock, period_ps, "ps", impl="gpi").start(start_high=False)

    async def run(self, name: str) -> Outcome:
        self._reset.value = self._design.reset_level
        for source, sink in zip(self._sources, self._sinks, strict=True):
            source.idle()
            sink.idle()
        await ClockCycles(self._clock, _RESET_CYCLES)
        self._reset.value = 1 - self._design.reset_level
        await RisingEdge(self._clock)
        self._frames.clear()
        self._fault, self._start_ns = None, get_sim_time("ns")
        watcher = cocotb.start_soon(self._watch())
        outcome = await bridge(CASES[name].run)(self, self._design, self._report)
        watcher.cancel()
        return Outcome(Verdict.FAIL, str(self._fault)) if self._fault else outcome

    def _report(self, frame: Frame | None) -> None:
        self._tell(("progress", frame))

    async def _watch(self) -> None:
        edge = RisingEdge(self._clock)
        try:
            while True:
                await edge
                for source in self._sources:
                    if source.busy:
                        source.edge()
                        if not source.busy:
                            self._changed.set()
                for plane, sink in enumerate(self._sinks):
                    if (frame := sink.edge()) is not None:
                        self._frames.append(Frame(self.now_ns, plane, frame))
                        self._changed.set()
        except Failure as fault:
            self._fault = fault
            self._changed.set()

    @property
    def now_ns(self) -> float:
        return get_sim_time("ns") - self._start_ns

    def _wait(self, done: Callable[[], object], limit_ns: float) -> None:
        async def wait() -> None:
            end_ns = self.now_ns + limit_ns
            while not (done() or self._fault) and (left_ns := end_ns - self.now_ns) > 0:
                self._changed.clear()
                await First(self._changed.wait(), Timer(int(1000 * left_ns) + 1, "ps"))

        self._report(None)  # A long wait is no hang.
        resume(wait)()
        if self._fault:
            raise self._fault

    def send(self, plane: int, frame: bytes, limit_ns: float) -> bool:
        source = self._sources[plane]
        source.offer(frame)
        self._wait(lambda: not source.busy, limit_ns)
        return not source.busy

    def receive(self, limit_ns: float) -> Frame | None:
        if not self._frames:
            self._wait(lambda: self._frames, limit_ns)
        return self._frames.popleft() if self._frames else None

    def call(self, method: str, *arguments: object) -> Any:
        async def attempt() -> tuple[Any, BaseException | None]:
            # An exception that left a task would end the simulation.
            try:
                value = getattr(self._adapter, method)(*arguments)
                return await value if inspect.isawaitable(value) else value, None
            except Exception as error:
                return None, error

        async def limited() -> tuple[Any, BaseException | None]:
            limit_us = _PATIENCES_PER_CALL * self._design.patience_us
            task = cocotb.start_soon(attempt())
            await First(task.complete, Timer(round(1e6 * limit_us), "ps"))
            if task.done():
                return task.result()
            task.cancel()
            return None, Failure(f"the adapter's `{method}` did not return in {limit_us:g} us")

        value, error = resume(limited)()
        if error:
            raise error
        return value
