"""Reruns the experiments of docs/results/experiments.md, and draws their plots.

Prints each figure against its target, and exits with 1 if one is missed.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from cluster import faults, load
from cluster.lab import ROOT, Figures, Lab, RunFailed
from figures import parse_cases, print_head, print_rows

from mrc_sim.errors import InputError
from mrc_sim.outputs import make_folder

EXPERIMENTS: dict[str, Callable[[Lab], Figures]] = {
    "srv6": load.srv6,
    "loss": faults.loss,
    "permutation": load.permutation,
    "victim": load.victim,
    "two_jobs": load.two_jobs,
    "flaps": faults.flaps,
    "reboots": faults.reboots,
    "gray": faults.gray,
    "port": faults.port,
    "planes": faults.planes,
}


def report(name: str, lab: Lab) -> bool:
    """Print one experiment's rows. Returns whether it met its targets."""
    try:
        figures = list(EXPERIMENTS[name](lab))
    except RunFailed as error:
        print(f"| `{name}` | {error} | **missed** | |", flush=True)
        return False
    return print_rows(name, figures)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/experiments"), help="for each run")
    parser.add_argument("--plots", type=Path, default=ROOT / "docs" / "img", help="for the plots")
    arguments = parse_cases(parser, EXPERIMENTS)
    lab = Lab(arguments.out, arguments.plots)
    try:
        make_folder(lab.out)
        make_folder(lab.plots)
        print_head("Experiment")
        met = [report(name, lab) for name in arguments.names]
    except InputError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, f"{parser.prog}: interrupted\n")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
