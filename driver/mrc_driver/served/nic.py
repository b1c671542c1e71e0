"""A stand-in for a served NIC: the part of `Nic` that the verbs layer uses."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from mrc_driver.config import NicConfig
from mrc_driver.cq import Backlog
from mrc_driver.device import DriverError
from mrc_driver.entropy import Ev, EvMode
from mrc_driver.events import Event, Ip, QpFailed
from mrc_driver.memory import MemoryRegion
from mrc_driver.qp import State
from mrc_driver.qp_options import QpAddress, QpOptions
from mrc_driver.rings import Status
from mrc_driver.served import values
from mrc_driver.served.line import VERSION, Line, Message
from mrc_driver.served.queues import ServedCq, ServedProfile, ServedQp
from mrc_driver.vfio.iommu import Pin


class _OwnMemory:
    """The `Device`: the server reaches this process's memory by its virtual addresses."""

    def map(self, data: Any, writable: bool) -> int:
        return int(data.ctypes.data)

    def unmap(self, address: int) -> None:
        """The server has done it, with the region."""


class _PdNumbers:
    def __init__(self, line: Line) -> None:
        self._line = line

    def take(self) -> int:
        return int(self._line.call("alloc_pd")["pd"])

    def give_back(self, number: int) -> None:
        self._line.call("dealloc_pd", pd=number)


class ServedNic:
    """It is also the `Clock` of its context."""

    def __init__(self, name: str, path: Path) -> None:
        if not (found := re.fullmatch(r"mrc([0-9]{1,9})", name)):
            raise DriverError(f"served devices are called mrc0, mrc1 and so on, not {name!r}")
        with ExitStack() as undo, open("/proc/self/mem", "r+b", buffering=0) as memory:
            self._line = line = undo.enter_context(closing(Line(path)))
            line.call("open", [memory.fileno()], version=VERSION, device=int(found[1]))
            config, self.options, self.ip_version, self.timeout_us = self._call("describe")
            undo.pop_all()
        self.config = NicConfig(*config)
        self.device, self.pd_numbers = _OwnMemory(), _PdNumbers(line)
        self.controller = self.control = self
        self._cqs: dict[int, ServedCq] = {}
        self._qps: dict[int, ServedQp] = {}
        self._profiles: set[ServedProfile] = set()
        self._events: Backlog[Event] = Backlog()
        line.on_late = self._late

    def close(self) -> None:
        self._line.close()

    def _call(self, op: str, **arguments: object) -> Any:
        packed = {name: values.pack(value) for name, value in arguments.items()}
        return values.unpack(self._line.call(f"driver.{op}", **packed)["value"])

    def ip(self, version: int) -> Ip:
        address: Ip = self._call("ip", version=version)
        return address

    def counters(self) -> dict[str, int]:
        return dict(self._call("counters"))

    def register_memory(
        self, address: int, length: int, *, remote_write: bool, pd: int
    ) -> MemoryRegion:
        reply = self._line.call(
            "reg_mr", pd=pd, address=address, length=length, iova=address, remote_write=remote_write
        )
        region = MemoryRegion(address, length, reply["r_key"], pd)
        if "file" in reply:
            pages = reply["pin_address"], reply["pin_length"], reply["pin_bus"]
            try:
                Pin(reply["file"], *pages).make(writable=remote_write)
            except DriverError:
                self.deregister_memory(region)
                raise
            finally:
                os.close(reply["file"])
        return region

    def deregister_memory(self, region: MemoryRegion) -> None:
        self._line.call("dereg_mr", l_key=region.l_key)

    def create_cq(self, size: int) -> ServedCq:
        cq = ServedCq(self._call("create_cq", size=size))
        self._cqs[cq.number] = cq
        return cq

    def destroy_cq(self, cq: ServedCq) -> None:
        self._line.call("destroy_cq", cq=cq.number)
        del self._cqs[cq.number]

    def create_qp(
        self, cq: ServedCq, options: QpOptions, *, recv_cq: ServedCq, recv_depth: int, **more: int
    ) -> ServedQp:
        cqs = {"send_cq": cq.number, "recv_cq": recv_cq.number}
        number = self._call("create_qp", options=options, recv_depth=recv_depth, **cqs, **more)
        self._qps[number] = ServedQp(self._call, number, (cq, recv_cq), recv_depth)
        return self._qps[number]

    def destroy_qp(self, qp: ServedQp) -> None:
        self._call("destroy_qp", qp=qp.number)
        self._qps.pop(qp.number).forget()

    def create_ev_profile(
        self,
        evs: Sequence[Ev],
        mode: EvMode = EvMode.UDP,
        *,
        backups: int | None = None,
        min_active: int | None = None,
    ) -> ServedProfile:
        evs = list(evs)
        number = self._call(
            "create_profile", evs=evs, mode=mode, backups=backups, min_active=min_active
        )
        self._profiles.add(profile := ServedProfile(self._call, number, evs))
        return profile

    def check_profile(self, profile: ServedProfile) -> None:
        if profile not in self._profiles:
            raise DriverError("this profile is destroyed, or belongs to another NIC")

    def destroy_ev_profile(self, profile: ServedProfile) -> None:
        self.check_profile(profile)
        self._call("destroy_profile", profile=profile.number)
        self._profiles.remove(profile)

    def probe(self, peer: QpAddress, profile: ServedProfile, ev: int, dscp: int | None) -> int:
        self.check_profile(profile)
        return int(self._call("probe", peer=peer, profile=profile.number, ev=ev, dscp=dscp))

    def fence(self) -> None:
        """Each call has ended when its reply comes."""

    def poll_events(self) -> list[Event]:
        """Those that the last `fetch` brought."""
        return self._events.take()

    @property
    def now_us(self) -> float:
        return float(self._call("now_us"))

    def advance(self, done: Callable[[], object], for_us: float) -> bool:
        while not done():
            if for_us < 0:
                return False
            # Even a wait of no time looks once.
            waited_us = self.fetch(for_us)
            for_us = for_us - waited_us if waited_us < for_us else -1
        return True

    def fetch(self, for_us: float = 0) -> float:
        """Wait for completions or events, at most that long. Returns the time that passed."""
        if self._line.settle():
            for_us = 0  # what the caller waits for may have come with the late reply
        return self._take(*self._call("wait", for_us=min(for_us, 1e15)))

    def _late(self, op: str, reply: Message) -> None:
        if op == "driver.wait":
            self._take(*values.unpack(reply["value"]))

    def _take(self, waited_us: float, completions: Any, events: list[Event]) -> float:
        for cq, completion in completions:
            self._cqs[cq].ready.extend([completion])
            qp = self._qps[completion.qp]
            if completion.status is not Status.SUCCESS and qp.state is State.RTS:
                qp.state = State.ERROR
        for event in events:
            if isinstance(event, QpFailed):
                self._qps[event.qp].state = State.ERROR
        self._events.extend(events)
        return float(waited_us)

    def sleep(self, us: float) -> None:
        self._call("sleep", us=us)
