"""Where points run. Each pool yields a point's name and row as soon as it has ended."""

from __future__ import annotations

import multiprocessing
import signal
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from itertools import islice
from multiprocessing.connection import Connection, wait
from typing import Any

from mrc_sim.errors import InputError
from mrc_sim.scenario import Scenario
from mrc_sim.sweep.point import Row, error_row, run_point

Rows = Generator[tuple[str, Row], None, None]

_CONNECT_S = 10


def in_processes(scenarios: Mapping[str, Scenario], jobs: int) -> Rows:
    """A process for each point, so that one which is killed takes no other with it."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    waiting = iter(scenarios.items())
    running: dict[Any, tuple[str, Any]] = {}
    try:
        while True:
            for name, scenario in islice(waiting, jobs - len(running)):
                ours, theirs = context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(scenario, theirs), daemon=True)
                process.start()
                theirs.close()
                running[ours] = name, process
            if not running:
                return
            pipe: Any = wait(list(running))[0]
            name, process = running.pop(pipe)
            with pipe:
                try:
                    row = pipe.recv()
                except EOFError:
                    row = None
            process.join()
            yield name, row or error_row(f"its process ended with status {process.exitcode}")
    finally:
        for _, process in running.values():
            process.terminate()
        for _, process in running.values():
            process.join()


def _work(scenario: Scenario, pipe: Connection) -> None:
    # Ctrl-C is for the parent, which then ends us in a way that removes the scratch folder.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, _exit)
    pipe.send(run_point(scenario))


def _exit(number: int, _: object) -> None:
    raise SystemExit(128 + number)


@contextmanager
def dask_client(address: str) -> Iterator[Any]:
    try:
        distributed = import_module("distributed")
    except ImportError:
        raise InputError("--scheduler needs Dask: install this package's `dask` extra") from None
    # With no address, Dask would start a cluster of its own.
    if not address.strip():
        raise InputError("--scheduler takes an address such as tcp://127.0.0.1:8786")
    try:
        client = distributed.Client(address, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"--scheduler {address}: {error}") from None
    with client:
        yield client


def on_dask(scenarios: Mapping[str, Scenario], client: Any) -> Rows:
    names = {client.submit(run_point, s, pure=False): name for name, s in scenarios.items()}
    for future in import_module("distributed").as_completed(names, loop=client.loop):
        try:
            row = future.result()
        except Exception as error:
            row = error_row(error)
        yield names[future], row
