"""What passes between a client and a running simulator, and the two pipes it passes through."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from mrc_golden.congestion.nscc import Nscc
from mrc_golden.congestion.slot import Algorithm
from mrc_sim.engines.engine import Engine
from mrc_sim.result import OnProgress
from mrc_sim.scenario import Scenario

CHANNEL_VARIABLE = "MRC_BENCH_PIPES"


@dataclass(frozen=True)
class Job:
    scenario: Scenario
    rtl_hosts: tuple[int, ...]
    """One for each NIC of the bench."""
    out: Path
    """Where the traces go."""
    task: Callable[[Engine, OnProgress], object]
    """It is pickled, and so is what it returns."""
    stalls: float = 0
    """The share of beats that wait, on every channel."""
    foreign: Path | None = None
    """The Verilog file, if it is not our own export."""
    congestion: Algorithm = Nscc


def open_pipes(folder: Path, *, server: bool) -> tuple[Connection, Connection]:
    """The pipe of jobs and the pipe of replies. Neither side blocks on a peer that is gone."""
    ends = []
    for name, server_mode in (("jobs", os.O_RDONLY), ("replies", os.O_WRONLY)):
        if not server:
            os.mkfifo(folder / name)
        descriptor = os.open(folder / name, (server_mode if server else os.O_RDWR) | os.O_NONBLOCK)
        os.set_blocking(descriptor, True)
        ends.append(Connection(descriptor))
    return ends[0], ends[1]
