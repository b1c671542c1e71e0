"""One sentence for each flow: why it failed, or what held it back and which setting to change."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from mrc_driver.config import MAX_WIMM, MPR_UNIT
from mrc_driver.congestion import MAX_WINDOW
from mrc_sim.findings.links import heat
from mrc_sim.findings.way import Company, Ways
from mrc_sim.result import SHORT, SUCCESS, UNFINISHED, FlowResult, HostResult, LinkResult
from mrc_sim.scenario import Flow, defaults
from mrc_sim.scenario.links import LinkName
from mrc_sim.scenario.timing import REPLY_CYCLES
from mrc_sim.traffic.connection import wimm_share
from mrc_sim.traffic.network import Network
from mrc_sim.traffic.tally import FlowTally

_LARGEST_MPR = 32 * MPR_UNIT
_WORTH_NAMING = 0.25  # of its time, for a cause that is not the largest
_FULL = 0.9  # of the wire limit
_FILLED = "it fills them, so only a faster NIC would help"
_CALLED = {
    "port": "its NIC's ports",
    "cwnd": "the congestion window",
    "mpr": "the MPR window",
    "wimm": "the limit on Writes with Immediate",
    "host": "its host",
    "recovery": "loss recovery",
}


class Explainer:
    """`broken` says that a mismatch or a broken rule ended the run."""

    def __init__(
        self,
        network: Network,
        flows: Sequence[FlowTally],
        hosts: Sequence[HostResult],
        links: Mapping[LinkName, LinkResult],
        *,
        broken: bool,
    ) -> None:
        self._scenario, self._options, self._broken = network.scenario, network.options, broken
        self._ways = Ways(network.scenario, network.options.base_rtt_ns)
        self._timed_out = {host.host for host in hosts if host.counters.get("timeouts")}
        spans = [(f.spec, f.start_us, f.finish_us or 0) for f in flows if f.start_us is not None]
        self._senders = Company((spec.src, start, end) for spec, start, end in spans)
        self._receivers = Company((spec.dst, start, end) for spec, start, end in spans)
        self._qps: Counter[int] = Counter()
        for flow in flows:
            self._qps.update({flow.spec.src: flow.spec.qps, flow.spec.dst: flow.spec.qps})
        # Only the hottest and the lossiest of each group can be named.
        groups: defaultdict[tuple[str, int], list[LinkResult]] = defaultdict(list)
        for name, link in links.items():
            groups[name.kind, name.end if name.kind.endswith("host") else name.t0].append(link)
        self._links = {
            key: [max(group, key=heat), max(group, key=_losses)] for key, group in groups.items()
        }

    def why(self, tally: FlowTally, flow: FlowResult) -> str:
        if flow.data_ok is False:
            return "its data was wrong; the errors say where"
        if flow.status != SUCCESS and (failure := self._failure(tally, flow)):
            return failure
        held = self._held(tally, flow)
        if flow.status == UNFINISHED:
            limit_us = defaults.limit_us(self._scenario)
            return f"the run reached limit_us = {limit_us:,.0f} first" + f"; it was {held}" * bool(
                held
            )
        return held

    def _failure(self, tally: FlowTally, flow: FlowResult) -> str:
        spec, options = tally.spec, self._options
        if flow.status == "RETRY_EXC_ERR":
            retries = options.retry_linear
            retries += options.retry_exponential * (self._scenario.nic.transport == "mrc")
            return (
                f"a packet went unanswered through {retries} retries; {self._losses(spec, flow)}."
                " Mend the path, or raise nic.retry_exponential or nic.timeout_us"
            )
        if flow.status != UNFINISHED:
            return f"a work request ended with {flow.status}; the hosts' counters say more"
        if self._broken:
            return "a mismatch or a broken rule ended the run"
        if tally.start_us is None:
            return f"trigger {spec.trigger} never started it"
        if flow.start_us >= flow.finish_us:
            return f"the run reached limit_us before its start_us = {flow.start_us:,g}"
        if not tally.running:
            return "the flow that it follows in the ring did not finish"
        return ""

    def _held(self, tally: FlowTally, flow: FlowResult) -> str:
        if not flow.limited_by:
            return ""
        (cause, share), *others = sorted(flow.limited_by.items(), key=lambda item: -item[1])
        parts = [f"held by {_CALLED[cause]} for {share:.0%} of its time"]
        rtt_us, took_us = self._ways.round_trip_ns(flow) / 1000, flow.finish_us - flow.start_us
        if cause in ("host", "port") and flow.ok and took_us < 2 * rtt_us:
            short = f"a round trip is about {min(rtt_us, took_us):,.1f} of its {took_us:,.1f} us"
            return f"{SHORT} {short}: raise flow.bytes or flow.count"
        parts.append(getattr(self, f"_{cause}")(tally, flow))
        for cause, share in others:
            if share >= _WORTH_NAMING and cause != "port":
                advice = getattr(self, f"_{cause}")(tally, flow)
                parts = [part for part in parts if part != _FILLED]
                parts.append(f"and by {_CALLED[cause]} for {share:.0%}")
                parts += [clause for clause in advice.split("; ") if clause not in "; ".join(parts)]
        return "; ".join(parts)

    def _round_trip_bytes(self, spec: Flow, flow: FlowResult) -> float:
        """What each QP must have in flight for the flow to fill its ports."""
        return flow.wire_limit_gbps * self._ways.round_trip_ns(flow) / 8 / spec.qps

    def _port(self, tally: FlowTally, flow: FlowResult) -> str:
        spec, nic = tally.spec, self._scenario.nic
        if (others := self._senders.others(spec.src, flow)) > 0:
            return f"host {spec.src} also sends {others:,} other flow{'s' * (others > 1)}"
        if weak := self._ways.weak_spots(flow):
            return f"on its way {weak}"
        if flow.packets <= 100 or flow.steady_gbps >= _FULL * flow.wire_limit_gbps:
            return _FILLED
        each_asks = spec.op == "write_imm" or spec.bytes > nic.mtu
        most_gbps = 8 * spec.bytes * nic.config.clock_mhz / 1000 / REPLY_CYCLES
        if each_asks and most_gbps < flow.wire_limit_gbps:
            return (
                f"each message asks for a reply, and the NIC asks once in {REPLY_CYCLES} cycles:"
                " raise flow.bytes"
            )
        if min(spec.bytes, nic.mtu) < 4096:
            return "its packets are too small to fill them: raise nic.mtu or flow.bytes"
        return "it did not fill them: try more flow.qps or flow.bytes"

    def _hottest(self, spec: Flow, flow: FlowResult) -> str:
        """The congested link on its way, and what would relieve it; or nothing."""
        link = max(self._on_the_way(spec), key=heat, default=None)
        if not link or not (link.marks or link.trims or link.drops):
            return ""
        at_host = link.target.startswith("port")
        if at_host and self._receivers.others(spec.dst, flow) > 0:
            remedy = ": send fewer flows to it"
        elif weak := self._ways.weak_spots(flow):
            remedy = f", and {weak}"
        else:
            remedy = "" if at_host else ": raise fabric.t1_per_plane or t1_link_gbps"
        return f"the hottest link on its way is {link.name}, at {link.load:.0%} load{remedy}"

    def _cwnd(self, tally: FlowTally, flow: FlowResult) -> str:
        spec, nic = tally.spec, self._scenario.nic
        needed = self._round_trip_bytes(spec, flow)
        if nic.cc == "nscc" and (hottest := self._hottest(spec, flow)):
            return hottest
        if needed > MAX_WINDOW:
            return f"it needs {needed:,.0f} bytes and has at most {MAX_WINDOW:,}: raise flow.qps"
        if nic.cwnd and nic.cwnd < needed:
            has = "has" if nic.cc == "fixed" else "starts with"
            return f"it needs {needed:,.0f} bytes and {has} {nic.cwnd:,}: raise nic.cwnd"
        if flow.data_lost:
            return f"losses shrank it: {self._losses(spec, flow)}"
        return 'no link marked or lost a packet, so delay shrank it: try nic.cc = "fixed"'

    def _mpr(self, tally: FlowTally, flow: FlowResult) -> str:
        spec, nic = tally.spec, self._scenario.nic
        has = nic.mpr or nic.config.mpr
        needed = math.ceil(self._round_trip_bytes(spec, flow) / min(spec.bytes or 1, nic.mtu))
        setting = "nic.mpr" if has < nic.config.mpr else "nic.parameters.mpr"
        if needed > _LARGEST_MPR:
            setting = (
                f"{setting} (at most {_LARGEST_MPR:,}) and flow.qps"
                if has < _LARGEST_MPR
                else "flow.qps"
            )
        if needed <= has:
            return (
                f"its {has:,} packets cover an empty network, but not these queues: raise {setting}"
            )
        return f"it needs {needed:,} packets and has {has:,}: raise {setting}"

    def _wimm(self, tally: FlowTally, flow: FlowResult) -> str:
        spec = tally.spec
        has = wimm_share(self._scenario.nic.config, max(self._qps[spec.src], self._qps[spec.dst]))
        needed = max(has + 1, math.ceil(self._round_trip_bytes(spec, flow) / max(spec.bytes, 1)))
        setting = "flow.bytes or flow.qps" if has == MAX_WIMM else "nic.parameters.stash"
        return f"it needs {needed:,} in flight and has {has}: raise {setting}"

    def _host(self, tally: FlowTally, flow: FlowResult) -> str:
        latency = f"each read of host memory takes {self._scenario.nic.host_latency_ns:,.0f} ns"
        if tally.lanes_wait:
            return f"{latency}, more than a lane covers: lower nic.host_latency_ns"
        if tally.transfer.follows is not None:
            return "each step waits for the one before it in the ring"
        if flow.packets < 100:
            return f"fetching its few requests counts, and {latency}: see nic.host_latency_ns"
        if tally.spec.count > (held := self._scenario.nic.config.per_bank.wqes // 2):
            return f"the NIC holds {held:,} of its requests: raise nic.parameters.wqes"
        return "too few of its messages are under way at a time: raise flow.bytes or flow.qps"

    def _recovery(self, tally: FlowTally, flow: FlowResult) -> str:
        if flow.data_lost:
            return self._losses(tally.spec, flow)
        if weak := self._ways.weak_spots(flow):
            return f"no data was lost, but on its way {weak}"
        if hottest := self._hottest(tally.spec, flow):
            return f"no data was lost, but packets in queues were taken for lost; {hottest}"
        advice = ": raise nic.timeout_us if late" * (flow.src in self._timed_out)
        return f"no data was lost, so answers were lost or late{advice}"

    def _losses(self, spec: Flow, flow: FlowResult) -> str:
        fabric, sent = self._scenario.fabric, flow.packets + flow.retransmits
        lost = f"{flow.data_lost:,} of its {sent:,} packets were lost"
        link = max(self._on_the_way(spec), key=_losses, default=None)
        if link and _losses(link):
            full = self._ways.faults(flow) or "see fabric.buffer_bytes and trimming"
            return f"{lost}, and on its way {link.name} lost most; {full}"
        if fabric.loss or fabric.corrupt:
            return f"{lost}: see fabric.{'loss' if fabric.loss else 'corrupt'}"
        return lost if flow.data_lost else "none of its packets was lost on the way there"

    def _on_the_way(self, spec: Flow) -> list[LinkResult]:
        first, last = (host // self._scenario.fabric.hosts_per_t0 for host in (spec.src, spec.dst))
        keys = [("from_host", spec.src), ("to_host", spec.dst)]
        keys += [("to_t1", first), ("from_t1", last)] if first != last else []
        return [link for key in keys for link in self._links.get(key, ())]


def _losses(link: LinkResult) -> int:
    return link.drops + link.trims
