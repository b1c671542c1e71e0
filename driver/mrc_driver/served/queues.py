"""Stand-ins for a served NIC's queues and profiles. The server has the driver's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mrc_driver.cq import Backlog, Completion
from mrc_driver.device import DriverError
from mrc_driver.entropy import Ev
from mrc_driver.memory import Sge
from mrc_driver.profile import EvState
from mrc_driver.qp import State
from mrc_driver.qp_options import QpAddress, QpOptions

Call = Callable[..., Any]


class ServedCq:
    """Its completions arrive in `ready` while the client waits."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.ready: Backlog[Completion] = Backlog()

    def collect(self, limit: int | None = None) -> None:
        """The wait that calls this has fetched them already."""

    def poll(self, limit: int | None = None) -> list[Completion]:
        return self.ready.take(limit)

    def arm(self) -> None:
        raise DriverError("the interrupt of a served NIC is the server's; use `Cq.wait`")


class ServedProfile:
    def __init__(self, call: Call, number: int, evs: Sequence[Ev]) -> None:
        self._call, self.number, self.evs = call, number, tuple(evs)

    def check(self, *evs: int) -> None:
        self._call("check_evs", profile=self.number, evs=evs)

    def deny(self, *evs: int) -> None:
        self._call("deny_evs", profile=self.number, evs=evs)

    def restore(self, *evs: int) -> None:
        self._call("restore_evs", profile=self.number, evs=evs)


class ServedQp:
    def __init__(self, call: Call, number: int, cqs: Sequence[ServedCq], recv_depth: int) -> None:
        self._call, self._cqs = call, cqs
        self.number, self.recv_depth, self.state = number, recv_depth, State.INIT

    def _ask(self, op: str, **arguments: object) -> Any:
        return self._call(op, qp=self.number, **arguments)

    @property
    def options(self) -> QpOptions:
        options: QpOptions = self._ask("options")
        return options

    @property
    def send_room(self) -> int:
        return int(self._ask("send_room"))

    def address(self, ip: int) -> QpAddress:
        address: QpAddress = self._ask("address", ip=ip)
        return address

    def connect(self, peer: QpAddress, profile: ServedProfile | None) -> None:
        self._ask("connect", peer=peer, profile=profile and profile.number)
        self.state = State.RTS

    def set_retries(self, timeout_ns: float | None, linear: int, exponential: int) -> None:
        self._ask("set_retries", timeout_ns=timeout_ns, linear=linear, exponential=exponential)

    def set_mpr(self, packets: int) -> None:
        self._ask("set_mpr", packets=packets)

    def ev_state(self, ev: int) -> EvState:
        return EvState(self._ask("ev_state", ev=ev))

    def post_write(
        self,
        source: Sequence[Sge],
        remote_address: int,
        r_key: int,
        *,
        wr_id: int,
        immediate: int | None,
        signalled: bool,
    ) -> None:
        request = {"wr_id": wr_id, "immediate": immediate, "signalled": bool(signalled)}
        self._ask("post_write", source=source, address=remote_address, r_key=r_key, **request)

    def post_receive(self, wr_id: int) -> None:
        self._ask("post_receive", wr_id=wr_id)

    def fail(self) -> None:
        self._ask("fail")
        if self.state is State.RTS:
            self.state = State.ERROR

    def flush_unconnected(self) -> None:
        self._ask("flush_unconnected")

    def reset(self, _auto_psn: int) -> None:
        self._ask("reset")
        self.forget()

    def forget(self) -> None:
        self.state = State.INIT
        for cq in self._cqs:
            cq.ready.forget(self.number)
