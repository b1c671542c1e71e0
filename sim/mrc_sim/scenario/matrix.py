"""htsim's connection matrices (`.cm`), as the flows and triggers of a scenario."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

Table = dict[str, Any]

_COUNTED = ("Nodes", "Connections", "Triggers", "Failures")
_FLOW_KEYS = {
    "start": "start_us",
    "size": "bytes",
    "id": "id",
    **{name: name for name in ("trigger", "send_done_trigger", "recv_done_trigger")},
}
_KINDS = ("oneshot", "multishot", "barrier")
_NOT_MODELLED = {
    "msg": "messages that share a connection",
    "prio": "priorities among flows",
    "failure": "htsim's numbering of switches and links; write a [[fault]] instead",
}


class MatrixError(ValueError):
    """The message names the line."""


class Matrix(NamedTuple):
    hosts: int | None
    flows: list[Table]
    triggers: list[Table]


def read_matrix(text: str) -> Matrix:
    promised: dict[str, int] = {}
    flows: list[Table] = []
    triggers: list[Table] = []
    ids: Counter[int] = Counter()
    for number, line in enumerate(text.splitlines(), 1):
        words = re.sub(r"\s*->\s*", "->", line.partition("#")[0]).split()
        if not words:
            continue
        first, rest = words[0], iter(words[1:])
        try:
            if first.capitalize() in _COUNTED:
                promised[first.capitalize()] = _whole(first, next(rest, ""))
            elif "->" in first:
                flows.append(flow := _flow(first, rest))
                ids[named := flow.pop("id", -number)] += 1
                if ids[named] > 1:
                    raise MatrixError(f"id {named} is used twice")
            elif first.lower() == "trigger":
                triggers.append(_trigger(rest))
            else:
                raise _unknown(first, ("SRC->DST", "trigger", *_COUNTED))
        except MatrixError as error:
            raise MatrixError(f"line {number}: {error}") from None
    for name, found in (("Connections", flows), ("Triggers", triggers)):
        if promised.get(name, len(found)) != len(found):
            raise MatrixError(f"it says {name} {promised[name]}, and has {len(found)}")
    return Matrix(promised.get("Nodes"), flows, triggers)


def _flow(ends: str, words: Iterator[str]) -> Table:
    src, _, dst = ends.partition("->")
    flow: Table = {"src": _whole("the source", src), "dst": _whole("the destination", dst)}
    for word in words:
        if (key := _FLOW_KEYS.get(word.lower())) is None:
            raise _unknown(word, tuple(_FLOW_KEYS))
        flow[key] = (_time if key == "start_us" else _whole)(word, next(words, ""))
    if not flow.get("bytes"):
        raise MatrixError("it needs a size above 0, since a flow without end is not modelled")
    if ("start_us" in flow) == ("trigger" in flow):
        raise MatrixError("it needs either a start or a trigger")
    # Only an immediate value tells the receiver that a message is whole.
    return flow | {"op": "write_imm"} if "recv_done_trigger" in flow else flow


def _trigger(words: Iterator[str]) -> Table:
    trigger: Table = {}
    for word in map(str.lower, words):
        if word in _KINDS:
            trigger["kind"] = word
        elif word in ("id", "count"):
            trigger[word] = _whole(word, next(words, ""))
        else:
            raise _unknown(word, ("id", "count", *_KINDS))
    if not {"id", "kind"} <= trigger.keys():
        raise MatrixError(f"a trigger needs an id, and one of {', '.join(_KINDS)}")
    return trigger


def _whole(what: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise MatrixError(f"{what} must be a whole number, not {text[:40]!r}")
    return int(text)


def _time(what: str, text: str) -> float:
    if not re.fullmatch(r"[0-9]+\.?[0-9]*(e[-+]?[0-9]{1,2})?", text, re.I):
        raise MatrixError(f"{what} must be a number of microseconds, not {text[:40]!r}")
    return float(text)


def _unknown(word: str, known: tuple[str, ...]) -> MatrixError:
    if reason := _NOT_MODELLED.get(word.lower()):
        return MatrixError(f"`{word}` is not modelled: {reason}")
    return MatrixError(f"unknown word {word[:40]!r}; there are {', '.join(known)}")
