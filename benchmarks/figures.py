"""What the benchmarks share: a figure with its target, and a command that prints them by case."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple


class Figure(NamedTuple):
    what: str
    value: float
    unit: str = ""
    least: float | None = None
    most: float | None = None

    @property
    def met(self) -> bool:
        return (self.least is None or self.value >= self.least) and (
            self.most is None or self.value <= self.most
        )

    def measured(self) -> str:
        return f"{self.value:.4g}" if self.value < 10_000 else f"{self.value:,.0f}"

    def cells(self) -> str:
        bounds = (("at least", self.least), ("at most", self.most))
        target = ", ".join(f"{side} {v:,g}{self.unit}" for side, v in bounds if v is not None)
        missed = "" if self.met else " **missed**"
        return f"{self.what} | {self.measured()}{self.unit}{missed} | {target}"


Figures = Iterator[Figure]


def parse_cases(parser: argparse.ArgumentParser, cases: Collection[str]) -> argparse.Namespace:
    """The command line, with the chosen cases as `names`: all of them if it gives none."""
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(cases))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(cases):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    arguments.names = arguments.names or list(cases)
    return arguments


def print_head(title: str) -> None:
    print(f"| {title} | Figure | Measured | Target |\n|---|---|---|---|")


def print_rows(name: str, figures: Iterable[Figure]) -> bool:
    """Returns whether all met their targets."""
    met = True
    for n, figure in enumerate(figures):
        print(f"| {'' if n else f'`{name}`'} | {figure.cells()} |", flush=True)
        met &= figure.met
    return met
