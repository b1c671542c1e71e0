"""The rules that tie a scenario's keys to each other. Each yields (key, reason)."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from mrc_driver.config import MAX_FRAME, MAX_MESSAGE
from mrc_sim.scenario import workloads
from mrc_sim.scenario.model import MAX_COUNT, SWITCH_PORTS, TARGET_FORMS, Fault, Link, Scenario
from mrc_sim.scenario.places import MEMORY_LIMIT, place_bytes
from mrc_sim.scenario.thresholds import thresholds

MAX_ACTIVE_HOSTS = 8192
MAX_CONNECTIONS = 65_536

Problems = Iterator[tuple[str, str]]


def problems(scenario: Scenario) -> Problems:
    yield from _nic(scenario)
    yield from _fabric(scenario)
    yield from _jobs(scenario)
    yield from _flows(scenario)
    yield from _triggers(scenario)
    yield from _links(scenario)
    yield from _faults(scenario)


def _no_such(what: str, number: int, count: int) -> str:
    return f"there is no {what} {number}; they are numbered 0 to {count - 1}"


def _nic(scenario: Scenario) -> Problems:
    nic, config = scenario.nic, scenario.nic.config
    if nic.transport == "mrc" and scenario.fabric.pfc:
        yield "fabric.pfc", 'needs transport = "rc"; an MRC NIC does not pause'
    for key, value, most in (("mpr", nic.mpr, config.mpr), ("evs", nic.evs, config.evs)):
        if value is not None and value > most:
            reason = f"preset {nic.preset} has at most {most}, not {value}"
            yield f"nic.{key}", f"{reason}; nic.parameters.{key} changes the preset's"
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
    levels = thresholds(scenario)
    if fabric.trim_bytes is not None and not fabric.trimming:
        yield "fabric.trim_bytes", "needs trimming = true"
    if fabric.trimming and levels.trim > levels.full:
        yield "fabric.trim_bytes", f"must not exceed buffer_bytes ({levels.full:.0f})"
    if levels.mark_from > levels.mark_all:
        yield "fabric.ecn_min_bytes", f"must not exceed ecn_max_bytes ({levels.mark_all:.0f})"
    if fabric.pfc and levels.full <= 2 * MAX_FRAME:
        yield "fabric.buffer_bytes", f"with pfc, must be above {2 * MAX_FRAME}: two frames"
    if fabric.vlan and not fabric.routed:
        yield "fabric.vlan", "needs routed = true"
    if fabric.routed and scenario.nic.transport != "mrc":
        yield "fabric.routed", 'needs transport = "mrc"'
    if fabric.routed and not scenario.nic.config.slow_path:
        yield "fabric.routed", "needs the NIC's slow path, to resolve the gateways"
    if fabric.routing == "srv6" and not scenario.nic.config.srv6:
        yield "fabric.routing", "needs a NIC that is built with srv6"
    if scenario.nic.cc == "nscc" and not scenario.nic.config.nscc:
        yield "nic.cc", 'must be "fixed" on a NIC that is built without nscc'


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


def _triggers(scenario: Scenario) -> Problems:
    fired = Counter(t for f in scenario.flow for t in (f.send_done_trigger, f.recv_done_trigger))
    known: set[int] = set()
    for index, trigger in enumerate(scenario.trigger):
        name, barrier = f"trigger[{index}]", trigger.kind == "barrier"
        if trigger.id in known:
            yield f"{name}.id", f"an earlier trigger also has the id {trigger.id}"
        known.add(trigger.id)
        if barrier == (trigger.count is None):
            yield f"{name}.count", 'goes with kind = "barrier", which needs it'
        if barrier and (trigger.count or 0) > fired[trigger.id]:
            yield f"{name}.count", f"only {fired[trigger.id]} flows fire trigger {trigger.id}"
    for index, flow in enumerate(scenario.flow):
        name = f"flow[{index}]"
        for key in ("trigger", "send_done_trigger", "recv_done_trigger"):
            if (number := getattr(flow, key)) and number not in known:
                yield f"{name}.{key}", f"there is no trigger with the id {number}"
        if flow.trigger and not fired[flow.trigger]:
            yield f"{name}.trigger", f"no flow fires trigger {flow.trigger}"
        if flow.trigger and flow.start_us:
            yield f"{name}.start_us", "does not go with a trigger"
        if flow.recv_done_trigger and flow.op != "write_imm":
            yield f"{name}.recv_done_trigger", 'needs op = "write_imm", or the receiver cannot tell'


def _links(scenario: Scenario) -> Problems:
    host_gbps = scenario.nic.config.link_gbps
    for index, link in enumerate(scenario.link):
        name = f"link[{index}]"
        yield from _target(scenario, name, link)
        if link.gbps is None and link.delay_ns is None:
            yield name, "needs gbps or delay_ns"
        if link.where[0] in ("port", "plane") and (link.gbps or 0) > host_gbps:
            yield f"{name}.gbps", f"must not exceed the {host_gbps} Gb/s of the NIC's ports"


def _target(scenario: Scenario, name: str, table: Fault | Link) -> Problems:
    fabric, config = scenario.fabric, scenario.nic.config
    counts = {
        "PLANE": ("plane", config.planes),
        "T0": ("T0", fabric.t0_per_plane),
        "T1": ("T1", fabric.t1_per_plane),
        "HOST": ("host", fabric.hosts),
    }
    kind, numbers = table.where
    for part, number in zip(TARGET_FORMS[kind], numbers, strict=True):
        what, count = counts[part]
        if number >= count:
            yield f"{name}.target", _no_such(what, number, count)


def _faults(scenario: Scenario) -> Problems:
    rates = scenario.fabric.t1_link_gbps, *(link.gbps for link in scenario.link)
    for index, fault in enumerate(scenario.fault):
        name, fastest = f"fault[{index}]", float(scenario.nic.config.link_gbps)
        if fault.where[0] != "port":
            fastest = max([fastest, *filter(None, rates)])
        yield from _target(scenario, name, fault)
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
        if fault.gbps is not None and fault.gbps > fastest:
            yield f"{name}.gbps", f"must not exceed the link's {fastest:g} Gb/s"
