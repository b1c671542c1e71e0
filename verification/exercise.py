"""What the hosts and the fabric do in a random run. Each public method is one kind of action."""

from __future__ import annotations

import random
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, cast

from mrc_driver import CompletionOp, DriverError, Ev, EvMode, Sge, State, Status, registers
from mrc_driver.commands import Op, index_limit
from mrc_driver.config import MAX_MESSAGE, MPR_UNIT
from mrc_driver.cq import Ring
from mrc_driver.rings import WQE_BYTES
from mrc_golden.wire.decode import decode
from mrc_sim.engines.verilated.card import VerilatedNic
from mrc_sim.fabric import Packet
from mrc_sim.hosts.host import Host
from mrc_sim.kernel import US
from mrc_sim.traffic.script import End, Script
from verification.bench import GuardedEngine, disguised, wide
from verification.cases import Case
from verification.hostile import Hostile, Target
from verification.links import Link, Window, sound_options, wild_options
from verification.slow_traffic import SlowTraffic

_SANDBOX_BYTES = 1 << 16
_RECEIVES = 64
_LIMIT_US_PER_STEP = 75


class Exercise:
    def __init__(self, case: Case, engine: GuardedEngine) -> None:
        self._case, self._engine, self._config = case, engine, case.build
        self._rng = rng = random.Random(f"exercise {case.seed}")
        self._scenario = scenario = engine.scenario
        with disguised(rng, scenario.fabric.hosts):
            self._net = net = Script(engine)
        self.counts: Counter[str] = Counter()
        self._last: dict[tuple[int, int, str], int] = {}  # by host, peer's QP and kind
        self._rtl = [net.hosts[n] for n in scenario.nic.rtl_hosts]
        self._undo: list[tuple[Any, ...]] = []
        net.fabric.hooks[:] = [self._on_the_wire]
        for host in net.hosts.values():
            self._allow(host, host.cq, host.nic.events)
        self._pd = rng.getrandbits(16)
        self._arenas = {n: self._arena(host) for n, host in net.hosts.items()}
        self._sandboxes = {n: self._sandbox(host) for n, host in net.hosts.items()}
        for host in net.hosts.values():
            host.nic.control.set(registers.TIME, wide(rng, 32))
            generations = {n: rng.getrandbits(7) for n in range(self._config.qps)}
            host.nic._resources.generations.update(generations)
        self._slow = SlowTraffic(net, rng, engine.writable)
        self._links: list[Link] = []
        more = rng.choice([0, 1, 2, 3, 3, 14])
        for sound in [True, False, *(rng.random() < 0.7 for _ in range(more))]:
            self._connect(sound)

    def run(self) -> None:
        rng, actions = self._rng, self._case.actions
        for name in rng.choices(list(actions), list(actions.values()), k=self._case.steps):
            getattr(self, name)()
            self._net.run_for(rng.expovariate(1))
            if self._undo and rng.random() < 0.2:
                action, *arguments = self._undo.pop(0)
                action(*arguments)
        self._end()

    # Set-up.

    def _allow(self, host: Host, *rings: Ring[Any]) -> None:
        for ring in rings:
            self._engine.writable[host.index].append(
                range(ring.address, ring.address + ring.ring_bytes)
            )

    def _register(self, host: Host, bus_address: int, length: int, pd: int) -> Window:
        address = min(wide(self._rng, 64), 2**64 - length)
        self._engine.writable[host.index].append(range(bus_address, bus_address + length))
        region = host.nic.register_memory(
            bus_address, length, remote_write=True, pd=pd, address=address
        )
        return Window(region, bus_address)

    def _arena(self, host: Host) -> Window:
        plain = self._net.regions[host.index]
        host.nic.deregister_memory(plain)
        return self._register(host, plain.address, plain.length, self._pd)

    def _sandbox(self, host: Host) -> Window:
        """In the middle of its allocation, so that a write just outside would find memory."""
        base, rng = host.memory.alloc(3 * _SANDBOX_BYTES), self._rng
        host.memory.write(base, rng.randbytes(3 * _SANDBOX_BYTES))
        start, length = base + rng.randrange(1, _SANDBOX_BYTES), _SANDBOX_BYTES + rng.randrange(999)
        return self._register(host, start, length, self._pd ^ 1 << self._case.seed % 16)

    def _connect(self, sound: bool) -> None:
        net, rng = self._net, self._rng
        a = rng.choice(self._rtl).index
        b = rng.choice([n for n in net.hosts if n != a])
        windows = self._arenas if sound else self._sandboxes
        options = sound_options(rng, net.options, self._config)
        options |= {} if sound else wild_options(rng, self._config)
        depth, pd = rng.choice([2, 8, 32, 64]), windows[a].region.pd
        try:
            ends = net.connect(a, b, send_depth=depth, recv_depth=_RECEIVES, pd=pd, **options)
        except DriverError:
            if len(self._links) < 2:
                raise
            return  # a small build has run out of something
        self._links.append(link := Link(ends, sound, windows))
        self._begin_life(link)

    def _begin_life(self, link: Link) -> None:
        for end in link.ends:
            link.immediates[end] = []
            end.completions.clear()
            for _ in range(_RECEIVES // 4 if link.sound else self._rng.choice([0, 2, 9])):
                end.qp.post_receive()
            end.host.nic.control.fence()
            first = end.qp.options.first_psn, end.peer.qp.options.first_psn - 1
            for kind, psn in zip(("data", "sack"), first, strict=True):
                self._last[end.host.index, end.peer.qp.number, kind] = psn

    def _on_the_wire(self, packet: Packet) -> None:
        kind, rng, case = packet.kind, self._rng, self._case
        # Every link has the RTL at one end or both.
        self.counts["packets"] += 1
        self.counts["writes"] += kind == "data"
        if kind in ("data", "sack", "probe"):
            probe_id = int.from_bytes(packet.frame[packet.udp + 24 : packet.udp + 26])
            self._last[packet.src, packet.dest_qp, kind] = (
                probe_id if kind == "probe" else packet.psn
            )
        if kind in ("data", "probe"):
            if rng.random() < case.marks:
                packet.mark()
            if rng.random() < case.trims:
                name = rng.choice(["dscp_trimmed", "dscp_trimmed_lasthop"])
                packet.trim(self._rtl[0].nic.setting(name))

    def _pick(self, sound: bool | None = None) -> tuple[Link, End]:
        link = self._rng.choice([link for link in self._links if sound in (None, link.sound)])
        failed = any(end.qp.state is State.ERROR for end in link.ends)
        if not link.sound and failed and self._rng.random() < 0.8:
            self._reconnect(link)
        return link, self._rng.choice(link.ends)

    def _length(self, mtu: int) -> int:
        rng = self._rng
        edge = max(0, mtu * rng.randrange(4) + rng.randint(-4, 4))
        return rng.choice([edge, edge, rng.randrange(80), rng.randrange(mtu), rng.randrange(6000)])

    def _pieces(self, address: int, length: int, l_key: int) -> list[Sge]:
        cuts = [self._rng.randint(0, length) for _ in range(self._rng.choice([0, 0, 1, 2]))]
        spans = pairwise(sorted([0, *cuts * self._config.gather, length]))
        return [Sge((address + a) % 2**64, b - a, l_key) for a, b in spans]

    # Actions.

    def write(self, packets: int = 0, longest: int = MAX_MESSAGE) -> None:
        link, end = self._pick(sound=True)
        rng, mtu, peer = self._rng, end.qp.options.mtu, end.peer
        ours, theirs = link.windows[end.host.index], link.windows[peer.host.index]
        for left in reversed(range(min(end.qp.send_room, 1 if packets else rng.randint(1, 6)))):
            length = packets * mtu + self._length(mtu) % longest
            message = self._net.message(end, length, rng.randrange(4096), rng.randrange(4096))
            message.sges = self._pieces(
                ours.name(message.source.address), length, ours.region.l_key
            )
            message.remote_address = theirs.name(message.target.address)
            message.r_key, message.signalled = theirs.region.r_key, not left or rng.random() < 0.7
            received = sum(c.op is CompletionOp.RECEIVE for c in peer.completions)
            immediate = None
            if rng.random() < 0.3 and len(link.immediates[peer]) - received < _RECEIVES // 8:
                link.immediates[peer].append((immediate := rng.getrandbits(32), length))
                peer.qp.post_receive()
            message.post(immediate)

    def stream(self) -> None:
        """A message of up to a window and a half."""
        self.write(packets=1 + self._rng.randrange(200) * 256 // self._scenario.nic.mtu)

    def flood(self) -> None:
        """Short messages on every QP at once, to fill the queues that they share."""
        for _ in range(min(3 * len(self._links), 24)):
            self.write(longest=40)

    def careless_write(self) -> None:
        """Work requests that may be wrong in any way."""
        (link, end), rng = self._pick(sound=False), self._rng
        ours, theirs = (link.windows[e.host.index].region for e in (end, end.peer))
        for _ in range(min(end.qp.send_room, rng.randint(1, 6))):
            length = self._length(self._scenario.nic.mtu) * rng.choice([1, 1, 3])
            rooms = ours.length - length, theirs.length - length
            source, target = (rng.choice([0, room, rng.randint(0, room)]) for room in rooms)
            with suppress(DriverError):
                end.peer.qp.post_receive()
            end.qp.post_write(
                self._pieces(ours.address + source, length, ours.l_key),
                (theirs.address + target) % 2**64,
                theirs.r_key,
                immediate=rng.choice([None, rng.getrandbits(32)]),
                signalled=rng.random() < 0.8,
            )
            if rng.random() < 0.15:
                # The doorbell is still on its way, so the NIC has not read the entry.
                slot = (end.qp._sq.producer - 1) % end.qp.send_depth
                at = end.qp._sq.address + slot * WQE_BYTES + rng.randrange(WQE_BYTES)
                byte = end.host.memory.read(at, 1)[0] ^ 1 << rng.randrange(8)
                end.host.memory.write(at, bytes([byte]))

    def bad_frames(self) -> None:
        if self._rng.random() < 0.5:
            self.careless_write()
        (link, end), rng = self._pick(sound=False), self._rng
        end = end if end.host in self._rtl else end.peer
        host, card = end.host, cast(VerilatedNic, end.host.card)
        seen = [self._last.get((host.index, end.peer.qp.number, k), 0) for k in _WATCHED]
        received = sum(c.op is CompletionOp.RECEIVE for c in end.completions)
        rqmsn = end.peer.qp.options.first_msn + received
        target = Target(end, link.windows[host.index].region, seen[0], seen[1], seen[2], rqmsn)
        hostile = Hostile(rng, target, self._scenario.nic.ip)
        # A frame with a sound QP's number and its peer's address is that peer's, for all we know.
        sound = {e.qp.number for x in self._links if x.sound for e in x.ends if e.host is host}
        planes, size = rng.choices(range(self._config.planes), k=2), 0
        for frame in hostile.burst():
            packet = decode(frame, hostile.settings)[1]
            if not packet or packet.dest_qp not in sound:
                card.receive(rng.choice(planes), frame, rng.random() < 0.02)
                self.counts["bad_frames"] += 1
                size += len(frame)
        self._net.run_for(size / self._config.data_bytes / self._config.clock_mhz / 2)

    def reset(self) -> None:
        link, end = self._pick()
        if not link.sound and self._rng.random() < 0.5:
            end.qp.fail()
        else:
            self._reconnect(link)

    def _reconnect(self, link: Link) -> None:
        net, rng, (a, b) = self._net, self._rng, link.ends
        for end in rng.sample(link.ends, 2):
            # Far from the last life's, some of whose packets are still in the network.
            end.qp.reset(end.qp.options.first_psn + rng.randrange(1 << 16, 1 << 19) & 0xFFFFFF)
            end.waiting.clear()
        self.counts["resets"] += 1
        if not link.sound:
            options = replace(a.qp.options, **wild_options(rng, self._config))
            in_use = ({qp.cc for qp in end.host.nic.qps.values()} - {None} for end in link.ends)
            if max(map(len, in_use)) == self._config.profiles or self._config.profiles < 8:
                options = replace(options, congestion=a.qp.options.congestion)
            a.qp.options = b.qp.options = replace(options, first_psn=wide(rng, 24))
        profiles = [net.profile(e.host.index, e.peer.host.index) for e in link.ends]
        if not link.sound and rng.random() < 0.2:
            mode, ports = rng.choice(list(EvMode)), range(1, self._config.planes + 1)
            evs = [Ev(rng.getrandbits(mode.value), rng.choice(ports)) for _ in range(2)]
            with suppress(DriverError):
                profiles[0] = a.host.nic.create_ev_profile(evs, mode)
        for end, profile in zip(link.ends, profiles, strict=True):
            end.qp.connect(end.peer.qp.address(self._scenario.nic.ip), profile)
        self._begin_life(link)

    def deny(self) -> None:
        (_, end), rng = self._pick(), self._rng
        profile, controller = end.qp.profile, end.host.nic.controller
        assert profile
        if rng.random() < 0.3:
            controller.deny_port(port := rng.randint(1, self._config.planes))
            self._undo.append((controller.restore_port, port))
        else:
            evs = rng.choices(range(len(profile.evs)), k=rng.choice([1, 3, 20]))
            profile.deny(*evs)
            self._undo.append((profile.restore, *evs))

    def registers(self) -> None:
        """Settings that may change at any time, and accesses that must do nothing."""
        (_, end), rng, config = self._pick(), self._rng, self._config
        control, card = end.host.nic.control, end.host.card
        control.set(registers.TX_BACKLOG, 1 + rng.getrandbits(rng.choice([10, 14, 14, 17])))
        control.set(registers.BURST, rng.getrandbits(rng.choice([2, 4, 8])))
        if end.qp.options.dynamic_mpr:
            end.qp.set_mpr(MPR_UNIT * rng.randint(1, config.mpr // MPR_UNIT))
        known = list(registers.REGISTERS.values())
        writable = {
            r.offset + 4 * n for r in known if "w" in r.access.value for n in range(r.words)
        }
        for _ in range(4):
            offset = rng.choice(known).offset ^ rng.choice([0, 4 << rng.randrange(14)])
            card.read32(offset)
            if offset not in writable:
                card.write32(offset, rng.getrandbits(32))
        for doorbell, count in (
            (registers.SQ_DOORBELL, config.qps),
            (registers.RQ_DOORBELL, config.qps),
            (registers.CQ_DOORBELL, config.cqs),
            (registers.FRAME_DOORBELL, config.planes),
        ):
            beyond = 1 << rng.randrange(count.bit_length() - 1, 15) | rng.randrange(count)
            control.ring(doorbell, beyond, rng.getrandbits(16))
        op = rng.choice(list(Op))
        limit = index_limit(config, op) or 1  # a table that is left out has no index
        beyond = 1 << rng.randrange(limit.bit_length() - 1, 24) | rng.randrange(limit)
        unknown = rng.choice([0, len(Op) + 1, op | 32 << rng.randrange(3)])
        for word in ({"op": op, "index": beyond}, {"op": unknown, "index": rng.randrange(limit)}):
            control.set(registers.COMMAND, registers.COMMAND_WORD.pack(**word))

    def regions(self) -> None:
        """Take a sandbox away with writes in flight, and register another."""
        link, end = self._pick(sound=False)
        host, old = end.host, self._sandboxes[end.host.index]
        for other in self._links:
            if not other.sound and any(e.host is host for e in other.ends):
                self._reconnect(other) if old.region.users else None
        self.careless_write() if self._rng.random() < 0.5 else None
        if not old.region.users:
            host.nic.deregister_memory(old.region)
            span = range(old.bus_address, old.bus_address + old.region.length)
            self._engine.writable[host.index].remove(span)
            link.windows[host.index] = self._sandbox(host)

    def endpoint(self) -> None:
        _, end = self._pick()
        assert end.qp.peer and end.qp.profile
        ev, controller = self._rng.randrange(len(end.qp.profile.evs)), end.host.nic.controller
        controller.probe(end.qp.peer, end.qp.profile, ev, self._rng.choice([None, 0, 63]))
        controller.announce_ports()

    def stall(self) -> None:
        rng, plane = self._rng, self._rng.randrange(self._config.planes)
        channels = [f"{bus}_{c}" for bus in ("ring", f"data{plane}") for c in _AXI_CHANNELS]
        card = cast(VerilatedNic, rng.choice(self._rtl).card)
        card.stall(rng.choice([*channels, f"tx{plane}", f"tx{plane}"]), rng.randrange(4000))

    def bus_error(self) -> None:
        (link, end), rng, kernel = self._pick(sound=False), self._rng, self._net.kernel
        window, memory = link.windows[end.host.index], end.host.memory
        span = window.bus_address + rng.randrange(_SANDBOX_BYTES // 2), rng.randrange(30_000)
        memory.fail(*span)
        kernel.at(kernel.now + rng.randrange(20 * US), memory.heal, *span)
        self.careless_write()

    def interrupt(self) -> None:
        host = self._rng.choice(self._rtl)
        self._rng.choice([host.cq.arm, host.nic.events.arm, host.nic.clear_irq])()

    def slow_frames(self) -> None:
        self._slow.step(self._rng.choice(self._rtl))

    # The closing checks, beyond lockstep's and the script's own.

    def _end(self) -> None:
        net = self._net
        for action, *arguments in self._undo:
            action(*arguments)
        for end in (end for link in self._links if not link.sound for end in link.ends):
            end.qp.reset()
        for end in (end for link in self._links if link.sound for end in link.ends):
            # A forged or lost port status may have left the QP a plane that is down.
            end.host.nic.controller.forget_peer_ports(end.peer.qp.address(self._scenario.nic.ip).ip)
        statuses = net.wait(limit_us=_LIMIT_US_PER_STEP * max(self._case.steps, 8))
        if set(statuses) - {Status.SUCCESS}:
            raise AssertionError(f"messages on sound QPs ended with {set(statuses)}")
        self.counts["messages"] += len(statuses)
        net.drain()
        for link in (link for link in self._links if link.sound):
            for end, wanted in link.immediates.items():
                received = [c for c in end.completions if c.op is CompletionOp.RECEIVE]
                if [(c.immediate, c.length) for c in received] != wanted:
                    raise AssertionError(f"QP {end.qp.number} received {received}, not {wanted}")
                end.qp.reset()
        net.drain()
        for host in self._rtl:
            self._check_counters(host)
        net.end()

    def _check_counters(self, host: Host) -> None:
        """Lockstep compares each value that is read with the model's."""
        for register in registers.REGISTERS.values():
            for word in range(register.words):
                host.card.read32(register.offset + 4 * word)
        counters = host.nic.counters()
        judged = sum(counters[name] for name in registers.VERDICT_COUNTERS)
        if judged != (arrived := cast(VerilatedNic, host.card).frames_received):
            raise AssertionError(f"host {host.index} counted {judged} of {arrived} frames")


_WATCHED = ("sack", "data", "probe")
_AXI_CHANNELS = ("ar", "r", "aw", "w", "b")
