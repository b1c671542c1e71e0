"""The part that runs inside the simulator: a cocotb test that serves jobs until there are no more.

Each job starts from a reset. Its task is ordinary blocking code, on a thread of cocotb's bridge.
"""

from __future__ import annotations

import os
import signal
import traceback
from collections.abc import Callable
from dataclasses import fields, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cocotb
from cocotb.task import bridge, resume
from cocotb.triggers import FallingEdge

from mrc_cocotb.jobs import CHANNEL_VARIABLE, Job, open_pipes
from mrc_cocotb.models import Models, Stalls, WordModels
from mrc_cocotb.pins import Pins
from mrc_cocotb.rtl_engine import RtlEngine
from mrc_cocotb.rtl_nic import RtlNic
from mrc_driver import ConfigError, DriverError, read_config, registers
from mrc_driver.config import REVISION
from mrc_sim.errors import InputError, Violation
from mrc_sim.hosts.memory import HostMemory
from mrc_sim.lockstep.revisions import FORMER_WQES, MODELS, UNNAMED, WITHOUT_SLOW_PATH


@cocotb.test()
async def serve(top: Any) -> None:
    jobs, replies = open_pipes(Path(os.environ[CHANNEL_VARIABLE]), server=True)
    replies.send(("ready", os.getpid()))
    pins = Pins(top, jobs.recv())
    await FallingEdge(top.clk)
    # The client decides when to stop, and says so by closing the pipes. Icarus has set its own
    # handlers by now.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    bench = _Bench(pins)
    try:
        while True:
            replies.send(await bench.run(jobs, replies))
    except (EOFError, BrokenPipeError):
        return


class _Unchecked:
    def pin(self, cycle: int, kind: str, **fields: Any) -> None: ...

    def port(self, cycle: int, name: str, value: int) -> None: ...


class _Bench:
    def __init__(self, pins: Pins) -> None:
        self._pins = pins
        self._config, self._revision = pins.wrapper.config, REVISION
        model: Callable[[Pins, int], Models] = WordModels
        if pins.wrapper.stock:
            from mrc_cocotb.stock import StockModels as model
        self._models = [model(pins, nic) for nic in range(pins.wrapper.nics)]

    async def run(self, jobs: Connection, replies: Connection) -> tuple[str, object]:
        try:
            job: Job = jobs.recv()
            if job.foreign:
                await self._reset()
                await bridge(self._check_parameters)(job)
            await self._reset()
            return "done", await bridge(self._work)(job, replies)
        except (EOFError, BrokenPipeError):
            raise
        except InputError as error:
            return "refused", str(error)
        except OSError as error:
            return "refused", f"{error.filename or 'cannot write the results'}: {error.strerror}"
        except Exception:
            return "failed", traceback.format_exc()

    async def _reset(self) -> None:
        await self._pins.reset()
        for models in self._models:
            models.clear()

    def _work(self, job: Job, replies: Connection) -> object:
        engine = RtlEngine(job, self._pins, self._models, self._config, self._revision)
        try:
            return job.task(engine, lambda progress: replies.send(("progress", progress)))
        except Exception:
            raise
        except BaseException as error:
            # pytest's outcomes are no Exceptions, and would end the simulator for later jobs too.
            raise AssertionError(str(error)) from error
        finally:
            engine.abandon()

    def _check_parameters(self, job: Job) -> None:
        """Before lockstep begins, for it would call another parameter a mismatch."""
        pins = self._pins

        def wait(done: Callable[[], object], limit_ps: int) -> bool:
            return resume(pins.run_until)(done, limit_ps)

        nics = []
        for index, (host, models) in enumerate(zip(job.rtl_hosts, self._models, strict=True)):
            models.begin(HostMemory(), 0, Stalls(0, ""))
            nics.append(RtlNic(pins, index, host, models, _Unchecked(), lambda *_: None, wait))
        try:
            found, wanted = read_config(nics[0].read32), pins.wrapper.config
            revision = nics[0].read32(registers.REVISION.offset) or UNNAMED
        except Violation:
            return  # The run itself will meet it again, and report it as a result.
        except (ConfigError, DriverError) as error:
            raise InputError(f"{job.foreign}: {error}") from None
        if revision not in MODELS:
            raise InputError(f"{job.foreign} is of revision {revision}; we know 1 to {REVISION}")
        if revision in WITHOUT_SLOW_PATH:
            wanted = replace(wanted, slow_path=False)
        if found.wqes == FORMER_WQES.get(wanted.wqes):
            wanted = replace(wanted, wqes=found.wqes)
        self._config, self._revision = wanted, revision
        for name in (field.name for field in fields(wanted)):
            if getattr(found, name) != getattr(wanted, name):
                raise InputError(
                    f"{job.foreign} was made with {name} = {getattr(found, name)}, and the"
                    f" scenario's preset {job.scenario.nic.preset} has {getattr(wanted, name)}"
                )
