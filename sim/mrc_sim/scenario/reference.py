"""The scenario format for readers: a JSON Schema, and the key tables of the manual.

`python -m mrc_sim.scenario.reference docs` brings both up to date.
"""

from __future__ import annotations

import json
import re
import sys
import tomllib
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

from mrc_driver.config import MTUS, PRESETS, SWITCHES
from mrc_sim.scenario.load import TABLES
from mrc_sim.scenario.model import TARGET_FORMS, Scenario

_HEAD = "| Key | Default | Meaning |\n|---|---|---|\n"
_WHOLE = {"type": "integer", "minimum": 0}
_HOST_TABLE = {
    "type": "object",
    "properties": dict.fromkeys(("first", "count", "step"), _WHOLE),
    "required": ["count"],
    "additionalProperties": False,
}
_TARGETS = "|".join(kind + ":[0-9]+" * len(parts) for kind, parts in TARGET_FORMS.items())
# What the model checks in functions, which pydantic cannot describe.
_SHAPES: dict[tuple[str, str], dict[str, Any]] = {
    ("nic", "preset"): {"enum": list(PRESETS)},
    ("nic", "mtu"): {"enum": list(MTUS)},
    ("nic", "parameters"): {
        "type": "object",
        "additionalProperties": _WHOLE,
        "properties": {
            "clock_mhz": {"type": "number"},
            **{name: {"type": ["boolean", "integer"]} for name in SWITCHES},
        },
    },
    ("job", "hosts"): {"anyOf": [_WHOLE, {"type": "array", "items": _WHOLE}, _HOST_TABLE]},
    **{
        (table, "target"): {"type": "string", "pattern": f"^({_TARGETS})$"}
        for table in ("fault", "link")
    },
}


def _keys(table: str) -> Iterator[tuple[str, str, str]]:
    """Each key, its default in words, and its meaning."""
    text = (files("mrc_sim.scenario") / "meanings.toml").read_text()
    meanings = tomllib.loads(text)[table or "top"]
    for key, field in TABLES[table].model_fields.items():
        if table or key not in TABLES:
            entry = meanings[key]
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
            yield (key, default, entry) if isinstance(entry, str) else (key, entry[0], entry[1])


def json_schema() -> str:
    """It knows each key alone. Only `parse_scenario` checks them against each other."""
    schema = Scenario.model_json_schema()
    for table, model in TABLES.items():
        definition = schema["$defs"][model.__name__] if table else schema
        definition["description"] = f"The {table} table" if table else "An mrc-nic scenario"
        properties = definition["properties"]
        for key, default, meaning in _keys(table):
            # TOML has no null, which is the last choice of a key that is derived if left out.
            shape = _SHAPES.get((table, key)) or properties[key].get("anyOf", [properties[key]])[0]
            shape = {name: v for name, v in shape.items() if name not in ("title", "default")}
            note = "Required" if default == "required" else f"Default: {default}"
            properties[key] = shape | {"description": f"{meaning}. {note}."}
        for name in properties.keys() & TABLES.keys():
            properties[name].pop("default", None)
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    return json.dumps(draft | schema, indent=2).replace("$defs", "definitions") + "\n"


def with_current_tables(page: str) -> str:
    """The page, with its tables of keys written anew. They come in the order of `TABLES`."""
    tables = iter(TABLES)

    def table(_: re.Match[str]) -> str:
        return _HEAD + "".join("| `{}` | {} | {} |\n".format(*row) for row in _keys(next(tables)))

    return re.sub(re.escape(_HEAD) + r"(\|.*\n)+", table, page)


if __name__ == "__main__":
    docs = Path(sys.argv[1])
    (docs / "scenario.schema.json").write_text(json_schema())
    page = docs / "reference" / "scenarios.md"
    page.write_text(with_current_tables(page.read_text()))
