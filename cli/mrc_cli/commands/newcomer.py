"""Getting started: examples, tools, and help for an editor."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from mrc_cli import examples as shipped
from mrc_cli.common import BAD_INPUT, AsJson, Out, one_message, print_json, stop


def examples(
    names: Annotated[
        list[str] | None,
        typer.Argument(help="Those to copy. Left out: list.", autocompletion=shipped.complete_name),
    ] = None,
    out: Out = Path(),
    as_json: AsJson = False,
) -> None:
    """List the examples, or copy some."""
    with one_message():
        if names:
            copies = _copy([shipped.find(name) for name in names], out)
            print_json(copies) if as_json else print(*(f"Wrote {p}" for p in copies), sep="\n")
            return
        rows = [
            {"name": name, "kind": shipped.kind(path), "summary": shipped.summary(path)}
            for name, path in shipped.catalogue().items()
        ]
        rows.sort(key=lambda row: ("script", "program", "folder", "scenario").index(row["kind"]))
        if as_json:
            print_json(rows)
            return
        for row in rows:
            print("{name:<24} {kind:<9} {summary}".format(**row))
        print("\nCopy one with `mrc examples NAME`, or run a scenario with `mrc run NAME`.")


def _copy(chosen: list[Path], out: Path) -> list[Path]:
    from mrc_fpga.cache import write_atomically
    from mrc_sim.outputs import make_folder

    texts = {
        out / file.relative_to(example.parent): file.read_text(encoding="utf-8")
        for example in chosen
        for file in shipped.files_of(example)
    }
    for path, text in texts.items():
        if path.exists() and path.read_bytes() != text.encode():
            stop(f"{path} exists and differs; move it, or choose another --out", BAD_INPUT)
    for path in texts:
        make_folder(path.parent)
    write_atomically(texts)
    return list(texts)


def doctor(as_json: AsJson = False) -> None:
    """Say which tools were found, which are too old, and how to get them."""
    with one_message():
        from mrc_cli.doctor import examine

        findings = examine()
        if as_json:
            print_json([vars(finding) for finding in findings])
            return
        for found in findings:
            print(f"{found.tool:<13} {found.status:<8} {found.detail}")
            if found.status != "ok":
                print(f"{'':<23}needed for: {found.needed_for}\n{'':<23}get it: {found.how_to_get}")
        print("\nmrc verilog, run, sweep, diff and check need none of these.")


def schema() -> None:
    """Print the JSON Schema of a scenario, for an editor."""
    with one_message():
        from mrc_sim.scenario.reference import json_schema

        print(json_schema(), end="")


COMMANDS = (examples, doctor, schema)
