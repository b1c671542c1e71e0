"""The scenario format, and the rules that concern one key alone."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)

from mrc_driver.config import MAX_MESSAGE, MPR_UNIT, MTUS, SWITCHES, NicConfig, preset

SWITCH_PORTS = 512
MAX_HOSTS = SWITCH_PORTS * SWITCH_PORTS // 2
MAX_TIME_US = 1e9
MAX_COUNT = 1_000_000_000
TARGET_FORMS = {
    "t1": ("PLANE", "T1"),
    "link": ("PLANE", "T0", "T1"),
    "port": ("HOST", "PLANE"),
    "plane": ("PLANE",),
}


def _fold(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _as_tuple(value: object) -> object:
    return tuple(value) if isinstance(value, list) else value


def _known_preset(name: str) -> str:
    preset(name)
    return name


_Parameters = tuple[tuple[str, int | float], ...]


def _pairs(table: object) -> object:
    """A table as a value that cannot change. Stored scenarios have it as a list of pairs."""
    if isinstance(table, list | tuple) and all(isinstance(pair, list | tuple) for pair in table):
        return tuple(map(tuple, table))
    if isinstance(table, dict):
        table = {k: int(v) if k in SWITCHES and type(v) is bool else v for k, v in table.items()}
    if not isinstance(table, dict) or any(type(v) not in (int, float) for v in table.values()):
        raise ValueError("must be a table of numbers, such as { qps = 4096 }")
    return tuple(table.items())


@lru_cache
def _config(name: str, parameters: _Parameters) -> NicConfig:
    return preset(name).with_settings({key: str(value) for key, value in parameters})


def _known_mtu(mtu: int) -> int:
    if mtu not in MTUS:
        raise ValueError(f"must be one of {', '.join(map(str, MTUS))}, not {mtu}")
    return mtu


def _known_target(target: str) -> str:
    kind, *numbers = target.split(":")
    if len(numbers) != len(TARGET_FORMS.get(kind, ())) or not re.fullmatch(
        r"\w+(:[0-9]{1,9})+", target
    ):
        forms = ", ".join(":".join((name, *parts)) for name, parts in TARGET_FORMS.items())
        raise ValueError(f"must have one of the forms {forms}, not {target!r}")
    return target


def _host_list(value: object) -> object:
    """A number of hosts from 0, or a table of `first`, `count` and `step`, as a list."""
    table = {"count": value} if type(value) is int else value
    if not isinstance(table, dict):
        if not isinstance(value, list | tuple):
            raise ValueError("must be a number of hosts, a list, or a table with a count")
        return tuple(value)
    if "count" not in table or not set(table) <= {"first", "count", "step"}:
        raise ValueError("as a table, takes count and perhaps first and step")
    first, count, step = table.get("first", 0), table["count"], table.get("step", 1)
    if any(type(n) is not int for n in (first, count, step)) or first < 0 or min(count, step) < 1:
        raise ValueError("takes whole numbers: first from 0, count and step from 1")
    if (last := first + (count - 1) * step) >= MAX_HOSTS:
        raise ValueError(f"there is no host {last}; a fabric has at most {MAX_HOSTS}")
    return tuple(range(first, last + 1, step))


def _distinct_hosts(hosts: tuple[int, ...]) -> tuple[int, ...]:
    if len(hosts) < 2:
        raise ValueError("must have at least two hosts")
    host, times = Counter(hosts).most_common(1)[0]
    if times > 1:
        raise ValueError(f"names host {host} more than once")
    return hosts


def _printable(name: str) -> str:
    if not name.strip() or len(name) > 64 or not name.isprintable():
        raise ValueError("must be 1 to 64 printable characters")
    return name


_Word = BeforeValidator(_fold)
_List = BeforeValidator(_as_tuple)
_Chance = Annotated[float, Field(ge=0, le=1)]
_Instant = Annotated[float, Field(ge=0, le=MAX_TIME_US)]
_Duration = Annotated[float, Field(gt=0, le=MAX_TIME_US)]
_Delay = Annotated[float, Field(ge=0, le=1_000_000)]
_Host = Annotated[int, Field(ge=0, lt=MAX_HOSTS)]
_Rate = Annotated[float, Field(ge=0.001, le=100_000)]
_Queue = Annotated[int, Field(ge=1, le=1 << 40)]
_TriggerId = Annotated[int, Field(ge=1)]
_Target = Annotated[str, _Word, AfterValidator(_known_target)]
_Offset = Annotated[int, Field(ge=0, lt=4096)]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class NicSpec(_Table):
    """The `[nic]` table. None means that the value is derived from the fabric."""

    preset: Annotated[str, _Word, AfterValidator(_known_preset)] = "800g"
    parameters: Annotated[_Parameters, BeforeValidator(_pairs)] = ()
    transport: Annotated[Literal["mrc", "rc"], _Word] = "mrc"
    dialect: Annotated[Literal["default", "spec", "dpdk"], _Word] = "default"
    mtu: Annotated[int, AfterValidator(_known_mtu)] = 4096
    ip: Literal[4, 6] = 6
    cc: Annotated[Literal["nscc", "fixed"], _Word] = "nscc"
    dcqcn: bool = True
    mpr: Annotated[int, Field(ge=MPR_UNIT, multiple_of=MPR_UNIT)] | None = None
    evs: Annotated[int, Field(ge=1)] | None = None
    cwnd: Annotated[int, Field(ge=1, lt=1 << 24)] | None = None
    timeout_us: Annotated[float, Field(ge=1, le=1_000_000)] | None = None
    retry_linear: Annotated[int, Field(ge=0, le=7)] | None = None
    retry_exponential: Annotated[int, Field(ge=0, le=25)] | None = None
    first_psn: Annotated[int, Field(ge=0, lt=1 << 24)] = 0
    host_latency_ns: _Delay = 500
    rtl_hosts: Annotated[tuple[_Host, ...], _List] = (0, 1)

    @field_validator("parameters")
    @classmethod
    def _can_be_built(cls, parameters: _Parameters, info: ValidationInfo) -> _Parameters:
        if "preset" in info.data:
            _config(info.data["preset"], parameters)
        return parameters

    @property
    def config(self) -> NicConfig:
        return _config(self.preset, self.parameters)


class FabricSpec(_Table):
    """The `[fabric]` table. `parse_scenario` sizes the first three to fit the flows."""

    hosts: Annotated[int, Field(ge=2, le=MAX_HOSTS)] = 2
    hosts_per_t0: Annotated[int, Field(ge=1, lt=SWITCH_PORTS)] = 1
    t1_per_plane: Annotated[int, Field(ge=1, lt=SWITCH_PORTS)] = 4
    link_delay_ns: _Delay = 1000
    host_link_gbps: Annotated[int, Field(ge=1, le=400)] | None = None
    host_link_delay_ns: _Delay | None = None
    t1_link_gbps: _Rate | None = None
    t1_link_delay_ns: _Delay | None = None
    switch_latency_ns: _Delay = 0
    buffer_bytes: _Queue | None = None
    control_buffer_bytes: _Queue | None = None
    ecn_min_bytes: Annotated[int, Field(ge=0, le=1 << 40)] | None = None
    ecn_max_bytes: _Queue | None = None
    trim_bytes: _Queue | None = None
    routing: Annotated[Literal["ecmp", "structured", "srv6"], _Word] = "ecmp"
    srh: bool = False
    routed: bool = False
    vlan: Annotated[int, Field(ge=1, le=4094)] | None = None
    trimming: bool = False
    pfc: bool = False
    mark_last_hop: bool = True
    loss: _Chance = 0
    corrupt: _Chance = 0
    duplicate: _Chance = 0
    jitter_ns: _Delay = 0

    @property
    def t0_per_plane(self) -> int:
        return -(-self.hosts // self.hosts_per_t0)


class Flow(_Table):
    """One `[[flow]]`: `count` messages on each of `qps` QPs."""

    src: _Host
    dst: _Host
    bytes: Annotated[int, Field(ge=0, le=MAX_MESSAGE)]
    count: Annotated[int, Field(ge=1, le=MAX_COUNT)] = 1
    qps: Annotated[int, Field(ge=1)] = 1
    op: Annotated[Literal["write", "write_imm"], _Word] = "write"
    start_us: _Instant = 0
    src_offset: _Offset = 0
    dst_offset: _Offset = 0
    trigger: _TriggerId | None = None
    send_done_trigger: _TriggerId | None = None
    recv_done_trigger: _TriggerId | None = None


class Trigger(_Table):
    """One `[[trigger]]`."""

    id: _TriggerId
    kind: Annotated[Literal["oneshot", "multishot", "barrier"], _Word] = "oneshot"
    count: Annotated[int, Field(ge=1)] | None = None


class Job(_Table):
    """One `[[job]]`: a pattern of flows, done `count` times. Its QPs share the `bytes`."""

    name: Annotated[str, AfterValidator(_printable)]
    kind: Annotated[Literal["permutation", "incast", "all_to_all", "all_reduce"], _Word]
    hosts: Annotated[
        tuple[_Host, ...], BeforeValidator(_host_list), AfterValidator(_distinct_hosts)
    ]
    bytes: Annotated[int, Field(ge=0)]
    count: Annotated[int, Field(ge=1)] = 1
    qps: Annotated[int, Field(ge=1)] = 1
    start_us: _Instant = 0


def _where(target: str) -> tuple[str, tuple[int, ...]]:
    kind, *numbers = target.split(":")
    return kind, tuple(map(int, numbers))


class Link(_Table):
    """One `[[link]]`."""

    target: _Target
    gbps: _Rate | None = None
    delay_ns: _Delay | None = None

    @property
    def where(self) -> tuple[str, tuple[int, ...]]:
        return _where(self.target)


class Expect(_Table):
    """The `[expect]` table."""

    min_goodput_gbps: Annotated[float, Field(ge=0)] | None = None
    min_steady_gbps: Annotated[float, Field(ge=0)] | None = None
    max_finish_us: _Instant | None = None
    max_retransmits: Annotated[int, Field(ge=0)] | None = None
    max_total_retransmits: Annotated[int, Field(ge=0)] | None = None


class Fault(_Table):
    """One `[[fault]]`."""

    kind: Annotated[Literal["down", "gray", "slow"], _Word] = "down"
    target: _Target
    at_us: _Instant = 0
    for_us: _Duration | None = None
    period_us: Annotated[float, Field(ge=1, le=MAX_TIME_US)] | None = None
    count: Annotated[int, Field(ge=1, le=1_000_000)] = 1
    loss: _Chance | None = None
    gbps: Annotated[float, Field(ge=0.001)] | None = None

    @property
    def where(self) -> tuple[str, tuple[int, ...]]:
        """The target's kind and numbers, such as `("t1", (0, 2))`."""
        return _where(self.target)

    def spans_us(self) -> Iterator[tuple[float, float | None]]:
        """Each time that the fault begins, and ends if it does."""
        for n in range(self.count):
            start = self.at_us + n * (self.period_us or 0)
            yield start, None if self.for_us is None else start + self.for_us


class Scenario(_Table):
    """A whole file. Build one with `parse_scenario`, which also checks keys against each other."""

    seed: Annotated[int, Field(ge=0)] = 1
    limit_us: _Duration | None = None
    matrix: str | None = None
    nic: NicSpec = NicSpec()
    fabric: FabricSpec = FabricSpec()
    flow: Annotated[tuple[Flow, ...], _List] = ()
    job: Annotated[tuple[Job, ...], _List] = ()
    fault: Annotated[tuple[Fault, ...], _List] = ()
    trigger: Annotated[tuple[Trigger, ...], _List] = ()
    link: Annotated[tuple[Link, ...], _List] = ()
    expect: Expect = Expect()

    @property
    def flow_hosts(self) -> list[int]:
        """The hosts that send or receive, in order."""
        hosts = {host for flow in self.flow for host in (flow.src, flow.dst)}
        return sorted(hosts.union(*(job.hosts for job in self.job)))
