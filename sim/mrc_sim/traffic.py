"""A scenario's flows: setting them up, keeping their rings full, and checking what arrives."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from mrc_driver import Completion, CompletionOp, CompletionQueue, MemoryRegion, Sge, Status
from mrc_driver.config import MAX_WIMM
from mrc_driver.rings import MAX_RING
from mrc_sim.buffers import MEMORY_LIMIT, OWN_PLACE_LIMIT, Arena, Pattern, place_bytes, stride
from mrc_sim.errors import Violation
from mrc_sim.fabric.timing import wire_limit_gbps
from mrc_sim.kernel import US
from mrc_sim.meter import FlowMeter, QpMeter
from mrc_sim.network import Network
from mrc_sim.result import SUCCESS, UNFINISHED, FlowResult
from mrc_sim.scenario import Flow, Scenario

_DEEPEST_RING = 1024


def places_per_qp(scenario: Scenario) -> list[int]:
    """For each flow, how many of a QP's messages have separate places in memory."""
    flows = scenario.flow
    sizes = [f.qps * place_bytes(f.bytes, f.src_offset, f.dst_offset) for f in flows]

    def total(most: int) -> int:
        return sum(size * min(flow.count, most) for flow, size in zip(flows, sizes, strict=True))

    most = max((flow.count for flow in flows), default=1)
    if total(most) > OWN_PLACE_LIMIT:
        most = _DEEPEST_RING
        # With two places, one message can be on its way while the other is acknowledged.
        while total(most) > (OWN_PLACE_LIMIT if most > 2 else MEMORY_LIMIT):
            most //= 2
    return [min(flow.count, most) for flow in flows]


class Traffic:
    """All flows. A host has one source and one target region, which its flows share."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.pattern = Pattern(network.scenario.seed)
        self.flows = [_Flow(self, n, flow) for n, flow in enumerate(network.scenario.flow)]
        self.running = sum(flow.qps for flow in network.scenario.flow)
        """How many QPs still wait for a completion."""
        self.stopped = False
        self.errors: list[str] = []
        self.host_qps: Counter[int] = Counter()
        self.sources: dict[int, tuple[Arena, MemoryRegion]] = {}
        self.targets: dict[int, tuple[Arena, MemoryRegion]] = {}
        self._receive_cqs: dict[int, CompletionQueue] = {}
        self._total_bytes = sum(f.qps * f.count * f.bytes for f in network.scenario.flow)

    def set_up(self) -> None:
        scenario = self.network.scenario
        places = places_per_qp(scenario)
        source_bytes: Counter[int] = Counter()
        target_bytes: Counter[int] = Counter()
        for flow, count in zip(scenario.flow, places, strict=True):
            self.host_qps.update({flow.src: flow.qps, flow.dst: flow.qps})
            source_bytes[flow.src] += flow.qps * count * stride(flow.bytes, flow.src_offset)
            target_bytes[flow.dst] += flow.qps * count * stride(flow.bytes, flow.dst_offset)
        self.sources = {h: self._region(h, size, False) for h, size in source_bytes.items()}
        self.targets = {h: self._region(h, size, True) for h, size in target_bytes.items()}
        for running, count in zip(self.flows, places, strict=True):
            running.streams += [_Stream(running, count) for _ in range(running.spec.qps)]

    def start(self) -> None:
        kernel = self.network.kernel
        for flow in self.flows:
            for stream in flow.streams:
                kernel.at(kernel.now + round(flow.spec.start_us * US), stream.post)

    def share_done(self) -> float:
        if self._total_bytes:
            return sum(flow.meter.arrived_bytes for flow in self.flows) / self._total_bytes
        messages = sum(flow.spec.qps * flow.spec.count for flow in self.flows)
        return sum(flow.completed for flow in self.flows) / messages

    def stop(self, now_us: float) -> None:
        """Post nothing more, and count no later completion."""
        self.stopped = True
        for flow in self.flows:
            if flow.finish_us is None:
                flow.finish_us = float(max(flow.spec.start_us, now_us))
                flow.failure = flow.failure or UNFINISHED

    def check_memory(self) -> None:
        """Once more at the end: a late duplicate may have written after the completion."""
        for flow in self.flows:
            for stream in flow.streams:
                stream.check_places()

    def receive_cq(self, host: int) -> CompletionQueue:
        if host not in self._receive_cqs:
            self._receive_cqs[host] = self.network.hosts[host].create_cq(MAX_RING)
        return self._receive_cqs[host]

    def _region(self, index: int, size: int, target: bool) -> tuple[Arena, MemoryRegion]:
        host = self.network.hosts[index]
        arena = Arena(host.memory, size)
        return arena, host.nic.register_memory(arena.address, arena.length, remote_write=target)


class _Flow:
    def __init__(self, traffic: Traffic, number: int, spec: Flow) -> None:
        self.traffic, self.number, self.spec = traffic, number, spec
        self.meter = FlowMeter(traffic.network.scenario.nic.config.planes)
        self.streams: list[_Stream] = []
        self.completed = self.flushed = 0
        self.running = spec.qps
        self.failure: str | None = None
        self.finish_us: float | None = None
        self.data_ok = True

    def wrong_data(self, what: str) -> None:
        if self.data_ok:
            self.traffic.errors.append(f"flow[{self.number}]: wrong data: {what}")
        self.data_ok = False

    def stream_ended(self) -> None:
        self.running -= 1
        self.traffic.running -= 1
        if not self.running:
            self.finish_us = self.traffic.network.now_us

    def result(self, edges_us: list[float]) -> FlowResult:
        spec, meter = self.spec, self.meter
        assert self.finish_us is not None
        elapsed_ns = 1000 * (self.finish_us - spec.start_us)
        return FlowResult(
            src=spec.src,
            dst=spec.dst,
            status=self.failure or SUCCESS,
            completed=self.completed,
            data_ok=self.data_ok,
            start_us=float(spec.start_us),
            finish_us=self.finish_us,
            goodput_gbps=8 * spec.bytes * self.completed / elapsed_ns if elapsed_ns > 0 else 0.0,
            packets=meter.packets,
            retransmits=meter.retransmits,
            steady_gbps=meter.steady_gbps(),
            wire_limit_gbps=wire_limit_gbps(self.traffic.network.scenario),
            plane_packets=list(meter.plane_packets),
            evs_used=len(meter.paths),
            data_lost=meter.lost,
            flushed=self.flushed,
            gbps_by_bin=meter.gbps_by_bin(edges_us),
        )


class _Stream:
    """The messages of one QP. Message N uses place N modulo the number of places."""

    def __init__(self, flow: _Flow, places: int) -> None:
        self._flow, self._spec, self._traffic = flow, flow.spec, flow.traffic
        spec, traffic, network = flow.spec, flow.traffic, flow.traffic.network
        sender, receiver = network.hosts[spec.src], network.hosts[spec.dst]
        (sources, source_region), (targets, target_region) = (
            traffic.sources[spec.src],
            traffic.targets[spec.dst],
        )
        self._l_key, self._r_key = source_region.l_key, target_region.r_key
        self._places = [
            (sources.take(spec.bytes, spec.src_offset), targets.take(spec.bytes, spec.dst_offset))
            for _ in range(places)
        ]
        self._posted = self._answered = self._succeeded = self._received = 0
        self._immediate = spec.op == "write_imm"

        # Twice this many receives for each of a host's QPs must fit one completion ring.
        sharers = max(traffic.host_qps[spec.src], traffic.host_qps[spec.dst])
        self._depth = min(places, _DEEPEST_RING, MAX_RING // 2 // sharers)
        self._qp = sender.nic.create_qp(sender.cq, network.options, send_depth=self._depth)
        if self._immediate:
            stash_share = 1 << (receiver.nic.config.stash // sharers).bit_length() - 1
            self._peer = receiver.nic.create_qp(
                receiver.cq,
                replace(network.options, max_wimm=min(MAX_WIMM, stash_share)),
                send_depth=1,
                recv_depth=2 * self._depth,
                recv_cq=traffic.receive_cq(spec.dst),
            )
            for number in range(min(spec.count, self._peer.recv_depth)):
                self._peer.post_receive(number)
        else:
            self._peer = receiver.nic.create_qp(receiver.cq, network.options, send_depth=1)
        network.join(spec.src, self._qp, spec.dst, self._peer)
        sender.listeners[self._qp.number] = self._sent
        receiver.listeners[self._peer.number] = self._receive_completed
        network.fabric.meter(spec.dst, self._peer.number, QpMeter(flow.meter))

    def post(self) -> None:
        if self._traffic.stopped:
            return
        while self._posted < min(self._spec.count, self._answered + self._depth):
            number = self._posted
            source, target = self._places[number % len(self._places)]
            self._traffic.pattern.fill(source.memory, source.address, source.length)
            target.clear()
            self._posted += 1
            self._qp.post_write(
                Sge(source.address, source.length, self._l_key),
                target.address,
                self._r_key,
                wr_id=number,
                immediate=number if self._immediate else None,
            )

    def check_places(self) -> None:
        for number in range(max(0, self._posted - len(self._places)), self._posted):
            self._check(number, whole=number < self._succeeded)

    def _check(self, number: int, whole: bool = True) -> None:
        source, target = self._places[number % len(self._places)]
        if wrong := target.difference_from(source) if whole else target.damaged_guard():
            self._flow.wrong_data(f"message {number} of QP {self._qp.number}: {wrong}")

    def _sent(self, completion: Completion) -> None:
        flow = self._flow
        if self._traffic.stopped:
            return
        self._expect(completion, CompletionOp.WRITE, self._answered)
        self._answered += 1
        if completion.status is Status.SUCCESS:
            if self._succeeded != completion.wr_id:
                raise Violation(f"flow[{flow.number}]: {completion} follows a failed completion")
            self._check(completion.wr_id)
            self._succeeded += 1
            flow.completed += 1
            self.post()
        else:
            flow.failure = flow.failure or completion.status.name
            flow.flushed += completion.status is Status.WR_FLUSH_ERR
        self._end_if_done()

    def _receive_completed(self, completion: Completion) -> None:
        if self._traffic.stopped or completion.status is not Status.SUCCESS:
            return
        number, spec = self._received, self._spec
        self._expect(completion, CompletionOp.RECEIVE, number)
        if (completion.immediate, completion.length) != (number, spec.bytes):
            self._flow.wrong_data(f"receive {number} completed as {completion}")
        # Once the sender has completed, the place is checked and may be in use again.
        if number >= self._answered:
            self._check(number)
        self._received += 1
        if number + self._peer.recv_depth < spec.count:
            self._peer.post_receive(number + self._peer.recv_depth)
        if self._succeeded == spec.count:
            self._end_if_done()

    def _end_if_done(self) -> None:
        failed = self._succeeded < self._answered
        receives_due = self._immediate and self._received < self._succeeded
        if self._answered == self._posted and (failed or not receives_due):
            self._flow.stream_ended()

    def _expect(self, completion: Completion, op: CompletionOp, number: int) -> None:
        if (completion.op, completion.wr_id) != (op, number):
            raise Violation(
                f"flow[{self._flow.number}]: {op.value} {number} should complete next,"
                f" not {completion}"
            )
