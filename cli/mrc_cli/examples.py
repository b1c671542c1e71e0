"""The examples that come with the package, by name."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from pathlib import Path

from mrc_cli.common import BAD_INPUT, shipped_folder, stop

_SUFFIXES = (".toml", ".cm", ".py", ".v", ".md")


def folder() -> Path:
    return shipped_folder("examples", "mrc_nic_examples")


def catalogue() -> dict[str, Path]:
    """Each file or folder at the top, and each scenario below. A C file's name keeps its suffix."""
    root = folder()
    paths = [path for path in root.iterdir() if path.suffix in _SUFFIXES]
    paths += root.glob("*/*.toml")
    found = {path.relative_to(root).with_suffix("").as_posix(): path for path in paths}
    found |= {path.name: path for path in root.glob("*.c")}
    found |= {readme.parent.name: readme.parent for readme in root.glob("*/README.md")}
    return dict(sorted(found.items()))


def kind(path: Path) -> str:
    return {".toml": "scenario", ".py": "script", ".c": "program"}.get(path.suffix, "folder")


def summary(path: Path) -> str:
    """The first paragraph of its opening comment, its docstring or its README."""
    text = (path / "README.md" if path.is_dir() else path).read_text(encoding="utf-8")
    lines = text.partition("\n\n")[0].splitlines()
    if path.suffix == ".toml":
        lines = [line for line in lines if line.startswith("#")]
    return " ".join(line.strip('#"/* ') for line in lines)


def files_of(path: Path) -> list[Path]:
    """pip leaves compiled files beside the scripts, which are no part of an example."""
    return sorted(p for p in path.iterdir() if p.suffix in _SUFFIXES) if path.is_dir() else [path]


def find(name: str) -> Path:
    known = catalogue()
    for example, path in known.items():
        if name.rstrip("/") in (example, example + path.suffix):
            return path
    stop(f"no example is called {name!r}; {_nearest(name, known)}", BAD_INPUT)


def scenario_path(given: Path) -> Path:
    """A file of that name comes before an example."""
    if given.exists() and not given.is_dir():
        return given
    known, name = catalogue(), given.as_posix()
    if name in known and kind(known[name]) == "scenario":
        return known[name]
    if name in known:
        stop(f"{name} is a {kind(known[name])}; copy it with `mrc examples {name}`", BAD_INPUT)
    if not given.suffix and len(given.parts) == 1 and not given.exists():
        hint = _nearest(name, _scenarios())
        stop(f"no file or example is called {name!r}; {hint}", BAD_INPUT)
    return given


def complete_scenario(incomplete: str) -> list[str]:
    """With no match, bash falls back on file names."""
    return [name for name in _scenarios() if incomplete and name.startswith(incomplete)]


def complete_name(incomplete: str) -> list[str]:
    return [name for name in catalogue() if name.startswith(incomplete)]


def _scenarios() -> list[str]:
    return [name for name, path in catalogue().items() if kind(path) == "scenario"]


def _nearest(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]
    return f"the nearest is {nearest!r}, and `mrc examples` lists them all"
