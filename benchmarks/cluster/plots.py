"""The experiments' plots."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Series = Mapping[str, tuple[Sequence[float], Sequence[float]]]
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7")


@contextmanager
def _axes(path: Path, title: str, x: str, y: str) -> Iterator[Axes]:
    figure = Figure(figsize=(7.2, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.set(title=f"{title} (simulated)", xlabel=x, ylabel=y)
    axes.set_prop_cycle(color=_COLOURS)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.set_axisbelow(True)
    yield axes
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize="small")
    figure.savefig(path.with_suffix(".png"), dpi=100, metadata={"Software": None})


def lines(
    path: Path,
    title: str,
    x: str,
    y: str,
    series: Series,
    *,
    marker: str = "",
    faults: Iterable[tuple[float, float | None]] = (),
    limit: tuple[Sequence[float], Sequence[float]] | None = None,
) -> None:
    with _axes(path, title, x, y) as axes:
        for label, (xs, ys) in series.items():
            axes.plot(xs, ys, marker=marker, markersize=4, label=label)
        if limit:
            axes.plot(*limit, "--", color="gray", linewidth=1, label="Wire limit")
        last = max(xs[-1] for xs, _ in series.values())
        for n, (start, end) in enumerate(faults):
            name = None if n else "Fault"
            axes.axvspan(start, end or last, color="black", alpha=0.07, linewidth=0, label=name)


def bars(
    path: Path, title: str, y: str, groups: Sequence[str], series: Mapping[str, Sequence[float]]
) -> None:
    with _axes(path, title, "", y) as axes:
        width = 0.8 / len(series)
        for n, (label, values) in enumerate(series.items()):
            places = [at - 0.4 + (n + 0.5) * width for at in range(len(groups))]
            axes.bar_label(axes.bar(places, values, width, label=label), fmt="%.0f")
        axes.set_xticks(range(len(groups)), groups)
