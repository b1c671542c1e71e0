"""The calls of a Python program, for which the server also posts and polls."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import astuple, replace
from typing import Annotated, Any

from pydantic import Field, InstanceOf

from mrc_driver import (
    DriverError,
    Ev,
    EvMode,
    EvProfile,
    FixedWindow,
    Nscc,
    ProbeAnswered,
    QpAddress,
    QpOptions,
    QueuePair,
    Sge,
)
from mrc_driver.config import MTUS
from mrc_driver.events import Event, Ip
from mrc_driver.qp_options import AUTO_PSN
from mrc_driver.served import values
from mrc_driver.served.line import Message
from mrc_sim.live.calls import Later, call, own
from mrc_sim.live.holdings import HeldCq, Holdings
from mrc_sim.live.station import Route

_PER_REPLY = 64  # completions, and events: together they fit one message
_EVENTS_KEPT = 4096

_Time = Annotated[float, Field(ge=0)]
_Id = Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)]


def result(value: object) -> Message:
    return {"value": values.pack(value)}


class DriverCalls:
    """Arguments come as the driver's values, and a result is one."""

    def __init__(self, held: Holdings) -> None:
        self._held, self._nic, self._world = held, held.nic, held.world
        self._events: deque[Event] = deque(maxlen=_EVENTS_KEPT)
        self._probes: deque[int] = deque(maxlen=_EVENTS_KEPT)
        self.listening = self.sleeping = False
        self.due_us = math.inf
        """When its wait ends, on the clock of waits."""

    @property
    def waiting(self) -> bool:
        return self.due_us < math.inf and not self.sleeping

    def stop_waiting(self) -> None:
        self.sleeping, self.due_us = False, math.inf

    def hear(self, event: Event) -> None:
        if self.listening and (not isinstance(event, ProbeAnswered) or event.id in self._probes):
            self._events.append(event)

    def tend(self) -> None:
        """The driver learns that work has ended only by reading the rings."""
        for held in self._held.cqs.values():
            if not held.lent:
                held.cq.read_ahead(held.cq.size)

    def _qp(self, number: int) -> QueuePair:
        return self._held.qp(number, lent=False).qp

    def _profile(self, number: int) -> EvProfile:
        return own(self._held.profiles, "EV profile", number)

    @call()
    def describe(self) -> object:
        self.listening, station = True, self._held.station
        return astuple(self._nic.config), station.options, station.ip_version, self._world.wait_us

    @call()
    def ip(self, version: int) -> Ip:
        return self._nic.ip(version)

    @call()
    def counters(self) -> object:
        return list(self._nic.counters().items())

    @call()
    def now_us(self) -> float:
        return self._world.now_us

    @call()
    def sleep(self, us: _Time) -> Later:
        end_us, self.sleeping = self._world.now_us + us, True
        self.due_us = self._world.waited_us + us

        def ask() -> Message | None:
            if self._world.now_us < end_us:
                self.due_us = self._world.waited_us + end_us - self._world.now_us
                return None
            self.stop_waiting()
            return result(None)

        return ask

    @call()
    def wait(self, for_us: _Time) -> Later:
        start_us, held = self._world.waited_us, self._held
        self.due_us = start_us + for_us

        def ask() -> Message | None:
            completions: list[object] = []
            for number, ring in held.cqs.items():
                if not ring.lent and (room := _PER_REPLY - len(completions)):
                    completions += [(number, one) for one in held.take(ring.cq, room)]
            events = [self._events.popleft() for _ in range(min(len(self._events), _PER_REPLY))]
            now_us = self._world.waited_us
            if not completions and not events and now_us < self.due_us:
                return None
            waited_us = now_us - start_us if now_us < self.due_us else for_us
            self.due_us = math.inf
            return result((waited_us, completions, events))

        return ask

    @call()
    def create_cq(self, size: int) -> int:
        cq = self._nic.create_cq(size)
        self._held.cqs[cq.number] = HeldCq(cq, lent=False)
        return cq.number

    @call()
    def create_qp(
        self,
        pd: int,
        send_cq: int,
        recv_cq: int,
        options: Any,
        send_depth: int,
        recv_depth: int,
    ) -> int:
        if not isinstance(options, QpOptions):
            raise DriverError("options must be a QpOptions")
        congestion = options.congestion
        if not isinstance(congestion, Nscc | FixedWindow | None):
            raise DriverError("congestion must be an Nscc or a FixedWindow")
        if isinstance(congestion, Nscc) and congestion.mtu not in MTUS:
            raise DriverError(f"the mtu of an Nscc must be an MTU, not {congestion.mtu}")
        held = self._held
        cqs = held.cq(send_cq, lent=False), held.cq(recv_cq, lent=False)
        return held.add_qp(pd, cqs, options, send_depth, recv_depth).qp.number

    @call()
    def options(self, qp: int) -> QpOptions:
        return self._qp(qp).options

    @call()
    def send_room(self, qp: int) -> int:
        return self._qp(qp).send_room

    @call()
    def address(self, qp: int, ip: int) -> QpAddress:
        return self._qp(qp).address(ip)

    @call()
    def connect(self, qp: int, peer: InstanceOf[QpAddress], profile: int | None) -> Later:
        held, chosen = self._held, None if profile is None else self._profile(profile)
        ours = self._qp(qp)
        peer.check(self._nic.config)

        def connect(route: Route) -> Message:
            sid = peer.peer_sid or (0 if chosen else route.peer_sid)
            held.connect(ours, replace(peer, mac=route.mac, peer_sid=sid), chosen or route.profile)
            return result(None)

        return held.when_routed(peer.ip, connect)

    @call()
    def set_retries(self, qp: int, timeout_ns: float | None, linear: int, exponential: int) -> None:
        self._qp(qp).set_retries(timeout_ns, linear, exponential)

    @call()
    def set_mpr(self, qp: int, packets: int) -> None:
        self._qp(qp).set_mpr(packets)

    @call()
    def ev_state(self, qp: int, ev: int) -> int:
        return self._qp(qp).ev_state(ev).value

    @call()
    def post_write(
        self,
        qp: int,
        source: list[list[int]],
        address: int,
        r_key: int,
        wr_id: _Id,
        immediate: int | None,
        signalled: bool,
    ) -> None:
        ours, sges = self._qp(qp), [Sge(*entry) for entry in source]
        for sge in sges:
            # The NIC would refuse another's key too, but meanwhile the request would hold it.
            own(self._held.mrs, "region with the L_Key", sge.l_key)
        ours.post_write(sges, address, r_key, wr_id=wr_id, immediate=immediate, signalled=signalled)
        self._held.posted(ours)

    @call()
    def post_receive(self, qp: int, wr_id: _Id) -> None:
        self._qp(qp).post_receive(wr_id)

    @call()
    def fail(self, qp: int) -> None:
        self._qp(qp).fail()

    @call()
    def flush_unconnected(self, qp: int) -> None:
        self._qp(qp).flush_unconnected()

    @call()
    def reset(self, qp: int) -> None:
        self._qp(qp).reset(AUTO_PSN)
        self.forget(qp)

    @call()
    def destroy_qp(self, qp: int) -> None:
        self._held.destroy_qp(qp)
        self.forget(qp)

    def forget(self, qp: int) -> None:
        kept = [event for event in self._events if getattr(event, "qp", None) != qp]
        self._events = deque(kept, _EVENTS_KEPT)

    @call()
    def create_profile(
        self, evs: list[InstanceOf[Ev]], mode: EvMode, backups: int | None, min_active: int | None
    ) -> int:
        profile = self._nic.create_ev_profile(evs, mode, backups=backups, min_active=min_active)
        self._held.profiles[profile.number] = profile
        return profile.number

    @call()
    def destroy_profile(self, profile: int) -> None:
        self._nic.destroy_ev_profile(self._profile(profile))
        del self._held.profiles[profile]

    @call()
    def check_evs(self, profile: int, evs: list[int]) -> None:
        self._profile(profile).check(*evs)

    @call()
    def deny_evs(self, profile: int, evs: list[int]) -> None:
        self._profile(profile).deny(*evs)

    @call()
    def restore_evs(self, profile: int, evs: list[int]) -> None:
        self._profile(profile).restore(*evs)

    @call()
    def probe(self, peer: InstanceOf[QpAddress], profile: int, ev: int, dscp: int | None) -> int:
        peer.check(self._nic.config)
        self._probes.append(self._nic.controller.probe(peer, self._profile(profile), ev, dscp))
        return self._probes[-1]
