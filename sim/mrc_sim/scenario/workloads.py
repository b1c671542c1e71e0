"""Flows and jobs as one list of transfers, each between two hosts."""

from __future__ import annotations

import random
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from mrc_sim.scenario.model import Flow, Job, Scenario


class Transfer(NamedTuple):
    flow: Flow
    table: str
    """Where the file asks for it, such as `job[2]`."""
    job: int | None = None
    follows: int | None = None
    """The transfer whose message N must have arrived before this one sends message N + 1."""


def transfers(scenario: Scenario) -> list[Transfer]:
    """The `[[flow]]` tables in order, and then each job's."""
    found = [Transfer(flow, f"flow[{n}]") for n, flow in enumerate(scenario.flow)]
    for number, job in enumerate(scenario.job):
        first, ring = len(found), job.kind == "all_reduce"
        hosts, size = len(job.hosts), message_bytes(job)
        for n, (src, dst) in enumerate(_pairs(job, scenario.seed)):
            flow = Flow(
                src=src,
                dst=dst,
                bytes=size,
                count=messages(job),
                qps=job.qps,
                op="write_imm" if ring else "write",
                start_us=job.start_us,
            )
            follows = first + (n - 1) % hosts if ring else None
            found.append(Transfer(flow, f"job[{number}]", number, follows))
    return found


def pair_count(job: Job) -> int:
    hosts = len(job.hosts)
    return {"incast": hosts - 1, "all_to_all": hosts * (hosts - 1)}.get(job.kind, hosts)


def message_bytes(job: Job) -> int:
    """What one QP carries at a time."""
    parts = job.qps * (len(job.hosts) if job.kind == "all_reduce" else 1)
    return -(-job.bytes // parts)


def messages(job: Job) -> int:
    """Per QP. A ring takes N - 1 steps to reduce and as many to gather."""
    return job.count * (2 * (len(job.hosts) - 1) if job.kind == "all_reduce" else 1)


def _pairs(job: Job, seed: int) -> Iterator[tuple[int, int]]:
    hosts = list(job.hosts)
    if job.kind == "incast":
        yield from ((src, hosts[0]) for src in hosts[1:])
    elif job.kind == "all_to_all":
        # Each host begins with a different peer, so that the start is not an incast.
        for shift in range(1, len(hosts)):
            yield from zip(hosts, hosts[shift:] + hosts[:shift], strict=True)
    elif job.kind == "all_reduce":
        yield from pairwise([*hosts, hosts[0]])
    else:
        # Seeded by name, so that a job keeps its pairs when others come and go.
        random.Random(f"pairs {seed} {job.name}").shuffle(hosts)
        yield from sorted(pairwise([*hosts, hosts[0]]))
