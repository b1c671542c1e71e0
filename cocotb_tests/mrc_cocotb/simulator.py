"""The client's end of a simulator process."""

from __future__ import annotations

import math
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from cocotb_tools.runner import get_runner

from mrc_cocotb.build import Design
from mrc_cocotb.jobs import CHANNEL_VARIABLE, open_pipes
from mrc_cocotb.wrapper import TOP
from mrc_sim.errors import InputError, Violation

_POLL_S = 0.2
_EXIT_S = 10


class SimulatorStopped(Violation):
    """The process ended in the middle of a job, as after `$finish` or a failed assertion."""


class JobFailed(AssertionError):
    """A job's task raised an exception. The message is its traceback."""


class Program(NamedTuple):
    """A compiled design, and the cocotb test that serves jobs on it."""

    simulator: str
    built: Path
    top: str
    module: str
    greeting: object
    """What that test is sent first."""
    waves: bool = False


class Process:
    """Runs jobs one after the other on one compiled design, with a reset before each."""

    def __init__(
        self, program: Program, log: Path, waves: Path | None = None, limit_s: float = math.inf
    ) -> None:
        """`limit_s` is the longest that the simulator may stay silent."""
        self._limit_s = limit_s
        self._log = log
        self._pid: int | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="mrc-", ignore_cleanup_errors=True)
        self._jobs, self._replies = open_pipes(Path(self._folder.name), server=False)
        self._failure = ""
        # cocotb's runner blocks for as long as the simulator lives.
        self._thread = threading.Thread(target=self._serve, args=(program, waves), daemon=True)
        self._thread.start()
        try:
            _, self._pid = self._receive()
            self._jobs.send(program.greeting)
        except SimulatorStopped:
            self.close()
            raise InputError(f"the simulator did not start: {self._failure} (see {log})") from None

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def run(self, job: object, on_progress: Callable[[Any], object] = lambda _: None) -> Any:
        """What the job's task returned."""
        self._jobs.send(job)
        while True:
            kind, content = self._receive()
            if kind == "done":
                return content
            if kind == "refused":
                raise InputError(content)
            if kind == "failed":
                raise JobFailed(content)
            on_progress(content)

    def close(self) -> None:
        self._jobs.close()
        self._replies.close()
        try:
            self._thread.join(_EXIT_S)
        finally:
            if self.alive and self._pid:
                with suppress(ProcessLookupError):
                    os.kill(self._pid, signal.SIGKILL)
            self._folder.cleanup()

    def _receive(self) -> Any:
        deadline = time.monotonic() + self._limit_s
        while not self._replies.poll(_POLL_S):
            if self._pid and self.alive and time.monotonic() > deadline:
                with suppress(ProcessLookupError):
                    os.kill(self._pid, signal.SIGKILL)
                raise SimulatorStopped(f"the simulator hung for {self._limit_s:g} s")
            if not self.alive and not self._replies.poll():
                raise SimulatorStopped(
                    f"the simulator stopped before the run's end (see {self._log})"
                )
        return self._replies.recv()

    def _serve(self, program: Program, waves: Path | None) -> None:
        if program.simulator == "verilator":
            arguments, plusargs = ["--trace-file", str(waves)] if waves else [], []
        else:
            # -n: `$stop` ends the process rather than wait at a prompt that nobody sees.
            arguments, plusargs = ["-n"], [f"+dumpfile_path={waves}"] if waves else []
        try:
            runner = get_runner(program.simulator)
            runner.log.disabled = True
            runner.test(
                test_module=program.module,
                hdl_toplevel=program.top,
                hdl_toplevel_lang="verilog",
                build_dir=program.built,
                test_dir=self._folder.name,
                results_xml=str(Path(self._folder.name, "results.xml")),
                test_args=arguments,
                plusargs=plusargs,
                waves=program.waves,
                log_file=self._log,
                extra_env={
                    CHANNEL_VARIABLE: self._folder.name,
                    "COCOTB_REWRITE_ASSERTION_FILES": "test_*.py",
                },
            )
        except (Exception, SystemExit) as error:
            self._failure = str(error)


class Simulator(Process):
    """Runs `Job`s on the bench of our own NICs."""

    def __init__(self, design: Design, built: Path, log: Path, waves: Path | None = None) -> None:
        module = "mrc_cocotb.bench"
        program = Program(design.simulator, built, TOP, module, design.wrapper, design.waves)
        super().__init__(program, log, waves)
