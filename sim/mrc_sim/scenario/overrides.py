"""`--set KEY=VALUE`: changing a scenario's tables from the command line."""

from __future__ import annotations

import re
import tomllib
from copy import deepcopy
from typing import Any

from mrc_sim.errors import InputError

_LISTS = ("flow", "job", "fault", "link", "trigger")


def split_setting(setting: str, form: str) -> tuple[str, str]:
    """The key and the text of its value. `form` is what to ask for if there are none."""
    key, _, text = (part.strip() for part in setting.partition("="))
    key = re.sub(r"\[([0-9]+)\]", r".\1", key)
    if not re.fullmatch(r"\w+(\.\w{1,64}){0,2}", key) or not text:
        raise InputError(f"--set takes {form}, not {setting!r}")
    return key, text


def toml_value(text: str) -> Any:
    """What is no TOML value is text, so that words need no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text


def put(tables: dict[str, Any], key: str, value: object) -> None:
    """`flow.bytes` is that key of every `[[flow]]`, and `flow.0.bytes` of the first."""
    *path, name = key.split(".")
    targets: Any = [tables]
    if path and path[0] in _LISTS:
        targets = tables.get(path[0])
        if isinstance(targets, list) and len(path) > 1:
            targets = targets[int(path[1]) : int(path[1]) + 1] if path[1].isdecimal() else []
    elif path == ["nic", "parameters"] and isinstance(nic := tables.setdefault("nic", {}), dict):
        targets = [nic.setdefault("parameters", {})]
    elif path:
        targets = [tables.setdefault(path[0], {})] if len(path) == 1 else []
    if not (isinstance(targets, list) and targets and all(isinstance(t, dict) for t in targets)):
        raise InputError(f"--set {key}: the scenario has no table {'.'.join(path)}")
    for target in targets:
        target[name] = deepcopy(value)
