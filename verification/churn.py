"""Connections that end and begin with packets in flight, on a fabric with no fault."""

from __future__ import annotations

import random
from collections import Counter
from dataclasses import replace
from functools import partial

from mrc_driver import CompletionOp, QpOptions, State, Status, preset
from mrc_sim.engines.engine import Engine
from mrc_sim.hosts.host import Host
from mrc_sim.kernel import US
from mrc_sim.traffic.script import End, Message, Script
from verification import bottleneck
from verification.bottleneck import Load
from verification.cases import Case

ACTIONS = {"write": 4, "connect": 2, "leave": 2, "reconnect": 1, "notice": 1}
"""The methods of `Churn` that a case draws from, with their usual weights."""

_NUMBERS = 6  # QP numbers left free on each host, so that they are soon reused
_DEPTH = 16
_RECEIVES = 32
_LANDING_US = 10  # after a QP's end, in which writes that it had admitted may still reach memory


def draw(seed: int, build: str | None = None, steps: int = 150) -> Case:
    """With `build`, on that preset."""
    rng = random.Random(f"churn {seed}")
    name = rng.choices(["tiny", "100g", "800g"], [12, 2, 1])[0]
    name = build or name
    rtl_hosts = rng.choice([[], [0], [0, 1]] if name == "tiny" else [[], [], [0]])
    nic = {
        "preset": name,
        "mtu": rng.choice([256, 1024]) if preset(name).link_gbps < 100 else 4096,
        "ip": rng.choice([4, 6]),
        "host_latency_ns": rng.choice([0, 100, 1000]),
        "rtl_hosts": rtl_hosts,
    }
    fabric = {
        "hosts": rng.choice([2, 2, 3]),
        "link_delay_ns": rng.choice([100, 600, 2000]),
        "jitter_ns": rng.choice([0, 0, 2000]),
        "trimming": rng.random() < 0.5,
    }
    actions = {name: weight * rng.choice([1, 1, 3]) for name, weight in ACTIONS.items()}
    tables, defaults = {"nic": nic, "fabric": fabric}, rng.random() < 0.5
    return Case(seed, tables, kind="churn", steps=steps, actions=actions, defaults=defaults)


class Churn:
    """An end is connected, spare (reset), or an orphan: its peer has gone, and it still retries."""

    def __init__(self, case: Case, engine: Engine) -> None:
        self._case, self._scenario = case, engine.scenario
        self._rng = random.Random(f"churning {case.seed}")
        self._net = net = Script(engine)
        driver = QpOptions(mtu=net.options.mtu, trimming=net.options.trimming)
        self._options = replace(
            driver if case.defaults else net.options,
            first_psn=driver.first_psn,
            retry_exponential=driver.retry_exponential,
            max_wimm=4,
        )
        self._round_trip_us = bottleneck.round_trip_us(self._scenario)
        self._connected: list[End] = []
        self._orphans: list[End] = []
        self._spare: list[End] = []
        self._immediates: dict[End, list[int]] = {}
        """What each end that is connected or an orphan should receive in this life."""
        self._cut_off: dict[Message, bytes] = {}
        """Unfinished when their receiver went, and what their targets held just after."""
        self.counts: Counter[str] = Counter(churns=1)
        for host in net.hosts.values():
            idle = host.nic.create_cq(host.nic.config.qps)
            for _ in range(host.nic.config.qps - _NUMBERS):
                host.nic.create_qp(idle, send_depth=1)

    def run(self) -> Counter[str]:
        rng, actions = self._rng, self._case.actions
        for name in rng.choices(list(actions), list(actions.values()), k=self._case.steps):
            getattr(self, name if self._connected else "connect")()
            self._net.run_for(self._round_trip_us * rng.choice([0, 0.1, 1]) * rng.random())
            for end in self._connected:
                self._check_sound(end)
        self._end()
        return self.counts

    # Actions.

    def write(self) -> None:
        self._write(self._rng.choice(self._connected))

    def connect(self) -> None:
        a, b = self._rng.sample(list(self._net.hosts.values()), 2)
        if self._has_room(a) and self._has_room(b):
            self._join(self._take(a), self._take(b))
        elif self._orphans:
            self.notice()

    def leave(self) -> None:
        """One end goes without a word, and its number is at once used towards the same host."""
        end = self._rng.choice(self._connected)
        peer = self._part(end)
        self._orphans.append(peer)
        self._retire(end, close=self._rng.random() < 0.5)
        if self._has_room(peer.host):
            self._join(self._take(end.host), self._take(peer.host))

    def reconnect(self) -> None:
        """Both ends go, one after the other, and the same two hosts connect again."""
        end = self._rng.choice(self._connected)
        peer = self._part(end)
        self._retire(end, close=self._rng.random() < 0.5)
        self._net.run_for(self._round_trip_us * self._rng.choice([0, 0, 1]))
        self._retire(peer, close=self._rng.random() < 0.5)
        self._join(self._take(end.host), self._take(peer.host))

    def notice(self) -> None:
        """The owner of an orphan gives up on it."""
        if self._orphans:
            orphan = self._orphans.pop(self._rng.randrange(len(self._orphans)))
            self._retire(orphan, close=self._rng.random() < 0.5)

    # Lives.

    def _has_room(self, host: Host) -> bool:
        return sum(end.host is host for end in self._immediates) < _NUMBERS

    def _take(self, host: Host) -> End:
        for end in reversed(self._spare):
            if end.host is host:
                self._spare.remove(end)
                return end
        qp = host.nic.create_qp(host.cq, self._options, send_depth=_DEPTH, recv_depth=_RECEIVES)
        end = End(host, qp)
        host.listeners[qp.number] = partial(self._net._completed, end)
        return end

    def _join(self, a: End, b: End) -> None:
        a.peer, b.peer = b, a
        for end in (a, b):
            self._immediates[end] = []
            self._connected.append(end)
            for _ in range(_RECEIVES):
                end.qp.post_receive()
        self._net.join(a.host.index, a.qp, b.host.index, b.qp)
        self.counts["connections"] += 1
        self._write(self._rng.choice([a, b]))

    def _write(self, end: End) -> None:
        rng, mtu, wanted = self._rng, self._options.mtu, self._immediates[end.peer]
        for _ in range(min(end.qp.send_room, rng.randint(1, 3))):
            length = rng.randint(1, mtu * rng.choice([1, 1, 4, 24]))
            message = self._net.message(end, length, rng.randrange(4096), rng.randrange(4096))
            immediate = len(wanted) < _RECEIVES and rng.random() < 0.3
            wanted += [message.number] * immediate
            message.post(message.number if immediate else None)

    def _part(self, end: End) -> End:
        """Take a connection off the sound ones, with packets under way. Returns the other end."""
        self._write(self._rng.choice([end, end.peer]))
        self._net.run_for(self._round_trip_us * self._rng.random())
        for each in (end, end.peer):
            self._check_sound(each)
            self._connected.remove(each)
        unfinished, kernel = list(end.peer.waiting), self._net.kernel
        self.counts["messages_cut_off"] += len(unfinished) + len(end.waiting)
        kernel.at(kernel.now + _LANDING_US * US, self._remember, unfinished)
        return end.peer

    def _remember(self, messages: list[Message]) -> None:
        self._cut_off.update({message: message.target.read() for message in messages})

    def _retire(self, end: End, *, close: bool) -> None:
        if close:
            end.host.nic.destroy_qp(end.qp)
        else:
            end.qp.reset()
            self._spare.append(end)
        self._check_immediates(end, all_of_them=False)
        del self._immediates[end]
        end.waiting.clear()
        end.completions.clear()

    # Checks, beyond lockstep's and the script's own: that a SUCCESS has delivered its own bytes.

    def _check_sound(self, end: End) -> None:
        statuses = {completion.status for completion in end.completions} - {Status.SUCCESS}
        if statuses or end.qp.state is not State.RTS:
            where = f"QP {end.qp.number} of host {end.host.index}"
            raise AssertionError(f"{where} failed although its peer is there: {statuses}")

    def _check_immediates(self, end: End, *, all_of_them: bool) -> None:
        receives = (c for c in end.completions if c.op is CompletionOp.RECEIVE)
        got = [c.immediate for c in receives if c.status is Status.SUCCESS]
        wanted = self._immediates[end]
        if got != (wanted if all_of_them else wanted[: len(got)]):
            raise AssertionError(f"QP {end.qp.number} received {got}, not {wanted}")

    def _end(self) -> None:
        """The orphans go on retrying while the others finish."""
        net, scenario = self._net, self._scenario
        waiting = [(end, message) for end in self._connected for message in end.waiting]
        loads = [Load(e.host.index, e.peer.host.index, m.source.length) for e, m in waiting]
        least_us = bottleneck.bottleneck_us(scenario, loads)
        ended = net.advance(
            lambda: not any(end.waiting for end in self._connected),
            bottleneck.allowed_us(scenario, least_us),
        )
        for end in self._connected:
            self._check_sound(end)
        if not ended:
            raise bottleneck.too_slow(scenario, least_us)
        for orphan in self._orphans:
            self._retire(orphan, close=False)
        net.run_for(_LANDING_US)
        net.end()
        for end in self._connected:
            self._check_immediates(end, all_of_them=True)
        for message, held in self._cut_off.items():
            if message.target.read() != held:
                raise AssertionError(f"message {message.number} landed after its receiver had gone")
        self.counts["messages"] += sum(m.status is Status.SUCCESS for m in net.messages)
