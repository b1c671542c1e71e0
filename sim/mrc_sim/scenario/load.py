"""Reading a scenario, and saying in one line what is wrong with it."""

from __future__ import annotations

import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from mrc_driver.config import ConfigError, suggestion
from mrc_sim.errors import InputError
from mrc_sim.scenario.matrix import MatrixError, read_matrix
from mrc_sim.scenario.model import (
    SWITCH_PORTS,
    Expect,
    FabricSpec,
    Fault,
    Flow,
    Job,
    Link,
    NicSpec,
    Scenario,
    Trigger,
)
from mrc_sim.scenario.overrides import put, split_setting, toml_value
from mrc_sim.scenario.rules import problems

MAX_FILE_BYTES = 16 << 20

TABLES: dict[str, type[BaseModel]] = {
    "": Scenario,
    "nic": NicSpec,
    "fabric": FabricSpec,
    "link": Link,
    "flow": Flow,
    "trigger": Trigger,
    "job": Job,
    "fault": Fault,
    "expect": Expect,
}


class ScenarioError(InputError):
    """A scenario that cannot be run. The message names the key and the reason."""


def read_tables(path: Path) -> dict[str, Any]:
    """The file's TOML, not yet checked as a scenario. A `.cm` file stands for one that names it."""
    if path.suffix.lower() == ".cm":
        return _with_matrix({"matrix": str(path)}, Path())
    raw = _read(path, "scenario")
    try:
        return _with_matrix(tomllib.loads(_decode(raw)), path.parent)
    except RecursionError:
        raise ScenarioError(f"{path}: not valid TOML: nested too deeply") from None
    except ValueError as error:  # also a number with thousands of digits
        raise ScenarioError(f"{path}: not valid TOML: {error}{_hint(raw)}") from None
    except ScenarioError as error:
        raise ScenarioError(f"{path}: {error}") from None


def _read(path: Path, what: str) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ScenarioError(f"cannot read {what} {path}: {reason}") from None
    if len(raw) > MAX_FILE_BYTES:
        raise ScenarioError(f"{path}: a {what} is at most {MAX_FILE_BYTES >> 20} MiB")
    return raw


def _with_matrix(given: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """With the flows and triggers of its `matrix` in that key's place."""
    tables = dict(given)
    shapes = {"matrix": str, "flow": list, "trigger": list, "fabric": dict}
    # What has the wrong shape is left for the model to explain.
    if "matrix" not in tables or any(
        not isinstance(tables[key], shape) for key, shape in shapes.items() if key in tables
    ):
        return tables
    raw = _read(path := folder / tables.pop("matrix"), "matrix")
    try:
        matrix = read_matrix(_decode(raw))
    except (MatrixError, ScenarioError) as error:
        raise ScenarioError(f"{path}: {error}") from None
    for key, more in (("flow", matrix.flows), ("trigger", matrix.triggers)):
        tables[key] = [*tables.get(key, ()), *more]
    if matrix.hosts:
        tables["fabric"] = {"hosts": matrix.hosts, **tables.get("fabric", {})}
    return tables


def load_scenario(path: Path, settings: Sequence[str] = ()) -> Scenario:
    """`settings` are like `fabric.loss=0.01`, and replace what the file says."""
    return _with_settings(read_tables(path), str(path), settings)


def default_scenario(settings: Sequence[str] = ()) -> Scenario:
    """What `mrc cosim` runs when it is given no file."""
    tables = tomllib.loads((files(__package__) / "default.toml").read_text())
    return _with_settings(tables, "the built-in scenario", settings)


def load_served(path: Path | None, settings: Sequence[str] = ()) -> Scenario:
    """For `mrc serve`: it needs no flow, and with no file its NICs are `tiny`."""
    tables = read_tables(path) if path else {"nic": {"preset": "tiny"}}
    return _with_settings(tables, str(path or "the built-in scenario"), settings, runnable=False)


def _with_settings(
    tables: dict[str, Any], name: str, settings: Sequence[str], runnable: bool = True
) -> Scenario:
    for setting in settings:
        key, text = split_setting(setting, "KEY=VALUE, such as fabric.loss=0.01")
        put(tables, key, toml_value(text))
    try:
        return parse_runnable(tables) if runnable else parse_scenario(tables)
    except ScenarioError as error:
        raise ScenarioError(f"{name}{' with --set' if settings else ''}: {error}") from None


def parse_runnable(tables: Mapping[str, Any]) -> Scenario:
    """`parse_scenario`, for a run that has no script to make its traffic."""
    scenario = parse_scenario(tables)
    if not scenario.flow and not scenario.job:
        raise ScenarioError("nothing to run: add a [[flow]] with src, dst and bytes, or a [[job]]")
    return scenario


def parse_scenario(tables: Mapping[str, Any]) -> Scenario:
    """A checked scenario from what `tomllib` gives, or the same written in Python."""
    try:
        scenario = _size_fabric(Scenario.model_validate(_with_matrix(tables, Path())))
    except ValidationError as error:
        # A misspelt key also shows as a missing one, and the misspelling is the better news.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        raise ScenarioError(_explain(first)) from None
    scenario = _with_host_rate(scenario)
    for key, reason in problems(scenario):
        raise ScenarioError(f"{key}: {reason}")
    return scenario


def _decode(raw: bytes) -> str:
    try:
        return raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ScenarioError(f"line {line} is not UTF-8 or UTF-16 text") from None


def _hint(raw: bytes) -> str:
    text = _decode(raw)
    if re.search(r"=\s*(?!true|false)(?i:true|false)\b", text):
        return "; TOML writes true and false in lower case"
    return "; TOML takes only straight quotes" if re.search("=\\s*[\u201c\u2018]", text) else ""


def _size_fabric(scenario: Scenario) -> Scenario:
    """Fill in the sizes left out, so that the fabric holds every flow and does not block."""
    fabric, given = scenario.fabric, scenario.fabric.model_fields_set
    hosts = fabric.hosts if "hosts" in given else max([1, *scenario.flow_hosts]) + 1
    per_t0 = fabric.hosts_per_t0 if "hosts_per_t0" in given else -(-hosts // SWITCH_PORTS)
    t1s = fabric.t1_per_plane
    if "t1_per_plane" not in given:
        t1s = min(max(t1s, per_t0), SWITCH_PORTS - per_t0)
    sizes = {"hosts": hosts, "hosts_per_t0": per_t0, "t1_per_plane": t1s}
    return scenario.model_copy(update={"fabric": fabric.model_copy(update=sizes)})


def _with_host_rate(scenario: Scenario) -> Scenario:
    """A host's link runs at the rate of its NIC's port."""
    if (gbps := scenario.fabric.host_link_gbps) is None:
        return scenario
    parameters = dict(scenario.nic.parameters)
    if parameters.setdefault("link_gbps", gbps) != gbps:
        raise ScenarioError("fabric.host_link_gbps: differs from nic.parameters.link_gbps")
    try:
        replace(scenario.nic.config, link_gbps=gbps)
    except ConfigError as error:
        raise ScenarioError(f"fabric.host_link_gbps: {error}") from None
    nic = scenario.nic.model_copy(update={"parameters": tuple(parameters.items())})
    return scenario.model_copy(update={"nic": nic})


def _explain(error: ErrorDetails) -> str:
    path, value = error["loc"], error["input"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)[1:]
    key = key if key.isprintable() else repr(key)
    match error["type"]:
        case "extra_forbidden":
            reason = _unknown(str(path[0]) if len(path) > 1 else "", str(path[-1]))
        case "missing":
            reason = "is missing"
        case "value_error":
            reason = str(error["ctx"]["error"])
        case "model_type":
            reason = "must be a table"
        case "tuple_type":
            reason = f"must be written [[{key}]]" if key in TABLES else "must be a list"
        case _:
            wanted = error["msg"].replace("Input should", "must").replace("a valid", "a")
            wanted = wanted.replace("a integer", "a whole number")
            shown = str(value).lower() if isinstance(value, bool) else repr(value)
            reason = f"{wanted}, not {shown[:60]}"
    return f"{key}: {reason}"


def _unknown(table: str, key: str) -> str:
    homes = [name for name, model in TABLES.items() if key in model.model_fields]
    if not homes:
        return f"unknown key; {suggestion(key, TABLES[table].model_fields)}"
    home = f"the {homes[0]} table" if homes[0] else "the top of the file, before any table"
    return f"unknown key here; it belongs in {home}"
