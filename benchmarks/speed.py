"""Measures what the simulators cost, and holds each figure against its target.

    python benchmarks/speed.py [--out DIR] [NAME ...]

Prints the table of docs/test/simulator.md, and exits with 1 if a target is missed. Times are CPU
seconds of the whole `mrc` command, with its children.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import figures
from figures import parse_cases, print_head, print_rows
from runs import EXAMPLES

MIB = 1 << 20
RTL = ("run", "--engine", "rtl")
CYCLES_PER_US = 250


class Figure(figures.Figure):
    def measured(self) -> str:
        return f"{self.value:,.0f}" if self.value >= 100 else f"{self.value:.2f}"


class Cost(NamedTuple):
    cpu_s: float
    peak_mib: float
    result: dict[str, Any]

    @property
    def packets(self) -> int:
        return sum(flow["packets"] for flow in self.result["flows"])


Run = Callable[..., Cost]


def flow(src: int = 0, dst: int = 1, size: int = MIB, count: int = 1, start_us: int = 0) -> str:
    keys = f"src = {src}\ndst = {dst}\nbytes = {size}\ncount = {count}\nstart_us = {start_us}"
    return f"[[flow]]\n{keys}\n"


def example(name: str) -> str:
    return (EXAMPLES / f"{name}.toml").read_text()


def fabric(hosts: int, per_t0: int, routing: str = "ecmp") -> str:
    sizes = f"hosts = {hosts}\nhosts_per_t0 = {per_t0}\nt1_per_plane = {per_t0}"
    return f'[fabric]\n{sizes}\nrouting = "{routing}"\n'


def golden(run: Run) -> Iterator[Figure]:
    once, tenfold = run(flow(count=32)), run(flow(count=320))
    yield Figure("Data packets per second, one flow", tenfold.packets / tenfold.cpu_s, "", 15_000)
    start_s = run(flow(size=1)).cpu_s
    growth = (tenfold.cpu_s - start_s) / (once.cpu_s - start_s)
    yield Figure("Time for ten times the traffic, less start-up", growth, "x", most=12)
    idle = run(flow(count=16) + flow(count=16, start_us=10_000_000))
    yield Figure("Time with 10 idle seconds in the middle", idle.cpu_s / once.cpu_s, "x", most=1.25)


def served(run: Run) -> Iterator[Figure]:
    """In real time, since the clients and the server wait for each other."""
    alone = run(flow(count=320))
    with TemporaryDirectory() as name:
        folder, mrc = Path(name), [sys.executable, "-m", "mrc_cli"]
        quiet: dict[str, Any] = {"cwd": folder, "env": os.environ | {"MRC_SERVER": f"{name}/s"}}
        quiet |= {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run([*mrc, "libmrc", "--out", "."], check=True, **quiet)
        bandwidth = ["./mrc_write_bw", "-s", str(MIB), "-n", "320"]
        for what, flags in (("", []), (", no capture", ["--no-pcap"])):
            with subprocess.Popen(
                [*mrc, "serve", "--set=nic.preset=800g", *flags], **quiet
            ) as server:
                while server.poll() is None and not (folder / "s").exists():
                    time.sleep(0.1)
                began_s = time.monotonic()
                receiver = [*bandwidth, "-d", "mrc1", "--bind_source_ip", "127.0.0.1"]
                try:
                    with subprocess.Popen(receiver, **quiet):
                        subprocess.run([*bandwidth, "127.0.0.1"], check=True, **quiet)
                    share = alone.result["wall_s"] / (time.monotonic() - began_s)
                finally:
                    server.terminate()
            yield Figure(f"1 MiB messages from C{what}: rate against `mrc run`", share, "x", 0.5)


def topology(run: Run) -> Iterator[Figure]:
    def spread(hosts: int) -> str:
        step = hosts // 128
        return "".join(flow(n * step, (n + 64) * step) for n in range(64))

    for routing in ("ecmp", "srv6"):
        small = run(fabric(128, 8, routing) + spread(128))
        full = run(fabric(131_072, 256, routing) + spread(131_072))
        what = f"64 flows of 1 MiB on 131,072 endpoints, {routing}"
        yield Figure(f"{what}: memory", full.peak_mib, " MiB", most=1024)
        yield Figure(f"{what}: time against 128", full.cpu_s / small.cpu_s, "x", most=2)


def hosts(run: Run) -> Iterator[Figure]:
    cost = run(fabric(1024, 32) + "".join(flow(n, (n + 512) % 1024, MIB // 4) for n in range(1024)))
    yield Figure("1,024 hosts that each send 256 KiB: memory", cost.peak_mib, " MiB", most=4096)
    yield Figure("The same: time", cost.cpu_s, " s")


def rtl(run: Run) -> Iterator[Figure]:
    def rate(*command: str) -> float:
        cost = run(example("line_rate"), *command)
        return float(cost.result["sim_time_us"] * CYCLES_PER_US / cost.cpu_s)

    for command in (("cosim",), RTL):
        run(flow(size=1), *command)  # so that nothing is compiled below
    cosim, fast, checked = rate("cosim"), rate(*RTL), rate(*RTL, "--check")
    yield Figure("`mrc cosim`", cosim, " cycles/s")
    yield Figure("`mrc run --engine rtl`", fast, " cycles/s")
    yield Figure("The same against `mrc cosim`", fast / cosim, "x", 10)
    yield Figure("With `--check`, against `mrc cosim`", checked / cosim, "x")


def agreement(run: Run) -> Iterator[Figure]:
    # The engines draw different losses, which move a short run by a tenth: hence 100 seeds.
    for name, seeds in (("line_rate", 1), ("srv6", 1), ("loss_0.1", 1), ("write_imm", 100)):
        scenarios = [f"seed = {seed + 1}\n{example(name)}" for seed in range(seeds)]
        model, verilog = (
            sum(run(text, *command).result["flows"][0]["goodput_gbps"] for text in scenarios)
            for command in (("run",), RTL)
        )
        what = f"Golden goodput against the RTL's, `{name}`" + f", {seeds} seeds" * (seeds > 1)
        yield Figure(what, 100 * abs(model / verilog - 1), "%", most=3)


CASES = {case.__name__: case for case in (golden, served, topology, hosts, rtl, agreement)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/speed"))
    arguments = parse_cases(parser, CASES)
    out: Path = arguments.out
    out.mkdir(parents=True, exist_ok=True)

    def run(scenario: str, verb: str = "run", *options: str) -> Cost:
        path, log = out / "scenario.toml", out / "mrc.log"
        path.write_text(scenario)
        command = [sys.executable, "-m", "mrc_cli", verb, str(path), *options, "--out", str(out)]
        with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{path} failed:\n{log.read_text()}")
        result = json.loads((out / "result.json").read_text())
        peak_mib = usage.ru_maxrss / (MIB if sys.platform == "darwin" else 1024)
        return Cost(usage.ru_utime + usage.ru_stime, peak_mib, result)

    print_head("Case")
    met = [print_rows(name, CASES[name](run)) for name in arguments.names]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
