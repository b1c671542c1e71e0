"""The rules that tie a scenario's keys to each other. Each yields (key, reason)."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from mrc_driver.config import MAX_MESSAGE
from mrc_sim.scenario import workloads
from mrc_sim.scenario.model import MAX_COUNT, SWITCH_PORTS, TARGET_FORMS, Scenario
from mrc_sim.scenario.places import MEMORY_LIMIT, place_bytes

MAX_ACTIVE_HOSTS = 8192
MAX_CONNECTIONS = 65_536

Problems = Iterator[tuple[str, str]]


def problems(scenario: Scenario) -> Problems:
    yield from _nic(scenario)
    yield from _fabric(scenario)
    yield from _jobs(scenario)
    yield from _flows(scenario)
    yield from _faults(scenario)


def _no_such(what: str, number: int, count: int) -> str:
    return f"there is no {what} {number}; they are numbered 0 to {count - 1}"


def _nic(scenario: Scenario) -> Problems:
    nic, config = scenario.nic, scenario.nic.config
    if nic.transport == "mrc" and scenario.fabric.pfc:
        yield "fabric.pfc", 'needs transport = "rc"; an MRC NIC does not pause'
    for key, value, most in (("mpr", nic.mpr, config.mpr), ("evs", nic.evs, config.evs)):
        if value is not None and value > most:
            yield f"nic.{key}", f"preset {nic.preset} has at most {most}, not {value}"
    if nic.evs is not None and nic.evs % config.planes:
        yield "nic.evs", f"must be a multiple of the {config.planes} planes, not {nic.evs}"
    if nic.cwnd is not None and nic.cwnd < nic.mtu:
        yield "nic.cwnd", f"is in bytes and must hold one MTU of {nic.mtu}, not {nic.cwnd}"
    for host in nic.rtl_hosts:
        if host >= scenario.fabric.hosts:
            yield "nic.rtl_hosts", _no_such("host", host, scenario.fabric.hosts)


def _fabric(scenario: Scenario) -> Problems:
    fabric = scenario.fabric
    if fabric.hosts_per_t0 + fabric.t1_per_plane > SWITCH_PORTS:
        yield (
            "fabric.t1_per_plane",
            f"{fabric.t1_per_plane} uplinks and {fabric.hosts_per_t0} hosts"
            f" do not fit the {SWITCH_PORTS} ports of a T0",
        )
    if fabric.t0_per_plane > SWITCH_PORTS:
        yield (
            "fabric.hosts_per_t0",
            f"{fabric.t0_per_plane} T0 switches do not fit the {SWITCH_PORTS} ports of a T1",
        )
    if fabric.srh and fabric.routing != "srv6":
        yield "fabric.srh", 'needs routing = "srv6"'
    if fabric.vlan and not fabric.routed:
        yield "fabric.vlan", "needs routed = true"
    if fabric.routed and scenario.nic.transport != "mrc":
        yield "fabric.routed", 'needs transport = "mrc"'
    if fabric.routed and not scenario.nic.config.slow_path:
        yield "fabric.routed", "needs the NIC's slow path, to resolve the gateways"


def _jobs(scenario: Scenario) -> Problems:
    """What can be told before the jobs are expanded into flows, which may be many."""
    names: set[str] = set()
    connections = sum(flow.qps for flow in scenario.flow)
    for index, job in enumerate(scenario.job):
        name = f"job[{index}]"
        if job.name in names:
            yield f"{name}.name", f"an earlier job is also called {job.name!r}"
        names.add(job.name)
        if (size := workloads.message_bytes(job)) > MAX_MESSAGE:
            yield f"{name}.bytes", f"makes messages of {size} bytes; the limit is 2 GiB"
        if (count := workloads.messages(job)) > MAX_COUNT:
            yield f"{name}.count", f"makes {count} messages per QP; the limit is {MAX_COUNT}"
        connections += workloads.pair_count(job) * job.qps
        if connections > MAX_CONNECTIONS:
            yield (
                f"{name}.{'qps' if job.qps > 1 else 'hosts'}",
                f"makes {connections} pairs of QPs in all; the limit is {MAX_CONNECTIONS}",
            )


def _flows(scenario: Scenario) -> Problems:
    hosts, most_qps = scenario.fabric.hosts, scenario.nic.config.qps
    qps: Counter[int] = Counter()
    memory = 0
    for flow, name, job, _ in workloads.transfers(scenario):
        if flow.src == flow.dst:
            yield f"{name}.dst", f"must differ from src; both are {flow.src}"
        for end, host in (("src", flow.src), ("dst", flow.dst)):
            key = end if job is None else "hosts"
            if host >= hosts:
                yield f"{name}.{key}", _no_such("host", host, hosts)
            qps[host] += flow.qps
            if len(qps) > MAX_ACTIVE_HOSTS:
                yield f"{name}.{key}", f"at most {MAX_ACTIVE_HOSTS} hosts may have traffic"
            if qps[host] > most_qps:
                yield (
                    f"{name}.{'qps' if job is None or flow.qps > 1 else 'hosts'}",
                    f"host {host} would need {qps[host]} QPs,"
                    f" and preset {scenario.nic.preset} has {most_qps}",
                )
        memory += flow.qps * place_bytes(flow.bytes, flow.src_offset, flow.dst_offset)
        if memory > MEMORY_LIMIT:
            yield (
                f"{name}.bytes",
                f"a source and a target for one message per QP take {memory / 2**30:.1f} GiB;"
                f" the limit is {MEMORY_LIMIT >> 30} GiB",
            )


def _faults(scenario: Scenario) -> Problems:
    fabric, config = scenario.fabric, scenario.nic.config
    counts = {
        "PLANE": ("plane", config.planes),
        "T0": ("T0", fabric.t0_per_plane),
        "T1": ("T1", fabric.t1_per_plane),
        "HOST": ("host", fabric.hosts),
    }
    for index, fault in enumerate(scenario.fault):
        name = f"fault[{index}]"
        kind, numbers = fault.where
        for part, number in zip(TARGET_FORMS[kind], numbers, strict=True):
            what, count = counts[part]
            if number >= count:
                yield f"{name}.target", _no_such(what, number, count)
        for key, value, owner in (("loss", fault.loss, "gray"), ("gbps", fault.gbps, "slow")):
            if fault.kind == owner and value is None:
                yield f"{name}.{key}", f'is needed with kind = "{owner}"'
            if fault.kind != owner and value is not None:
                yield f"{name}.{key}", f'goes only with kind = "{owner}"'
        if fault.period_us is None:
            if fault.count > 1:
                yield f"{name}.period_us", "is needed with a count above 1"
        elif "count" not in fault.model_fields_set:
            yield f"{name}.count", "is needed with period_us"
        elif fault.for_us is None or fault.for_us >= fault.period_us:
            yield (
                f"{name}.for_us",
                f"must be given, and be less than period_us ({fault.period_us:g})",
            )
        if fault.gbps is not None and fault.gbps > config.link_gbps:
            yield f"{name}.gbps", f"must not exceed the link's {config.link_gbps} Gb/s"
