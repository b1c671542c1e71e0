"""Queue pairs with the states of verbs."""

from __future__ import annotations

from enum import Enum
from typing import Any

from mrc_driver.device import DriverError
from mrc_driver.profile import EvProfile, EvState
from mrc_driver.qp import QueuePair, State
from mrc_driver.qp_options import AUTO_PSN, QpAddress, QpOptions
from mrc_driver.scalars import plain_arguments
from mrc_driver.verbs.cq import Cq
from mrc_driver.verbs.memory import Domain, RemoteBuffer, bytes_of
from mrc_driver.verbs.resource import Resource


class QpState(Enum):
    RESET = "RESET"
    INIT = "INIT"
    RTR = "RTR"
    RTS = "RTS"
    ERR = "ERR"


_NEXT_CALL = {
    QpState.RESET: "to_init",
    QpState.INIT: "to_rtr",
    QpState.RTR: "to_rts",
    QpState.RTS: "to_reset",
    QpState.ERR: "to_reset",
}


class Qp(Resource):
    """Made by `Pd.create_qp`. RESET > INIT > RTR > RTS, and from any of them to ERR or RESET."""

    def __init__(self, pd: Domain, queue_pair: QueuePair, cqs: tuple[Cq, Cq]) -> None:
        self.pd, self.context, self.qp_num = pd, pd.context, queue_pair.number
        self.send_cq, self.recv_cq = cqs
        self._qp, self._state = queue_pair, QpState.RESET
        self._profile: EvProfile | None = None
        super().__init__(f"QP {self.qp_num}", self.context, pd, *cqs)

    @property
    def state(self) -> QpState:
        """A failure shows once its completion or its event has been polled."""
        return QpState.ERR if self._qp.state is State.ERROR else self._state

    @property
    def options(self) -> QpOptions:
        return self._qp.options

    @property
    def send_room(self) -> int:
        """How many more work requests `post_send` takes now."""
        return self._qp.send_room

    def address(self) -> QpAddress:
        """What the peer's `to_rtr` needs. It changes with `to_reset`."""
        self.check_open()
        return self._qp.address(self.context.ip_version)

    def to_init(self, ev_profile: EvProfile | None = None) -> None:
        """Receives may be posted from here on. With no profile, the EVs are AUTO."""
        self._need("to_init", QpState.RESET)
        if ev_profile:
            self.context.nic.check_profile(ev_profile)
        self._profile, self._state = ev_profile, QpState.INIT

    def to_rtr(self, peer: QpAddress) -> None:
        """The peer may write from here on."""
        self._need("to_rtr", QpState.INIT)
        if not isinstance(peer, QpAddress):
            raise DriverError(f"to_rtr takes the peer's address(), not a {type(peer).__name__}")
        self._qp.connect(peer, self._profile)
        self._state = QpState.RTR

    @plain_arguments
    def to_rts(
        self,
        *,
        timeout: int | None = None,
        retry_linear: int | None = None,
        retry_exponential: int | None = None,
    ) -> None:
        """The ACK timeout is 1.024 us x 2^`timeout`. What is left out stays as in `options`."""
        self._need("to_rts", QpState.RTR)
        if timeout is not None and timeout not in range(25):
            raise DriverError(f"timeout must be from 0 to 24, not {timeout}")
        o = self.options
        self._qp.set_retries(
            o.timeout_ns if timeout is None else 1024 << timeout,
            o.retry_linear if retry_linear is None else retry_linear,
            o.retry_exponential if retry_exponential is None else retry_exponential,
        )
        self._state = QpState.RTS

    def to_err(self) -> None:
        """Unfinished work completes with WR_FLUSH_ERR."""
        self.check_open()
        self._qp.fail()
        self._qp.flush_unconnected()
        self._state = QpState.ERR

    def to_reset(self) -> None:
        """Forgets work, completions and events. The first PSN moves: exchange addresses again."""
        self.check_open()
        self._qp.reset(AUTO_PSN)
        self.context.events.forget(self.qp_num)
        self._state = QpState.RESET

    def post_send(
        self,
        source: Any,
        remote: RemoteBuffer,
        *,
        imm_data: int | None = None,
        wr_id: int = 0,
        signaled: bool = True,
    ) -> None:
        """An RDMA Write, with Immediate if `imm_data` is given.

        `source` is a registered buffer or a part of one, or a list of up to three to gather.
        """
        self._need_connection("post_send", QpState.RTS)
        if not isinstance(remote, RemoteBuffer):
            raise DriverError(f"the target must be an MR's remote(), not a {type(remote).__name__}")
        parts = [bytes_of(part) for part in (source if isinstance(source, list) else [source])]
        parts = [part for part in parts if part.size]
        if (length := sum(part.size for part in parts)) > remote.length:
            raise DriverError(f"the source has {length} bytes, and the target only {remote.length}")
        mrs = [next((mr for mr in self.pd.mrs if mr.holds(part)), None) for part in parts]
        if None in mrs:
            raise DriverError(
                f"the source is not registered in PD {self.pd.number}; pass a buffer given to"
                " reg_mr, or a slice of it, and not a copy"
            )
        self._qp.post_write(
            [mr.flush(part) for mr, part in zip(mrs, parts, strict=True) if mr],
            remote.addr,
            remote.rkey,
            wr_id=wr_id,
            immediate=imm_data,
            signalled=signaled,
        )

    def post_recv(self, wr_id: int = 0) -> None:
        """Allow one Write with Immediate. It needs no buffer: the sender names the memory."""
        self._need_connection("post_recv", QpState.INIT, QpState.RTR, QpState.RTS)
        if not self._qp.recv_depth:
            raise DriverError(f"{self._name} takes no receives; create it with max_recv_wr")
        self._qp.post_receive(wr_id)

    def set_mpr(self, packets: int) -> None:
        """Change our window as a responder. Both ends need the `dynamic_mpr` option."""
        self._need("set_mpr", QpState.RTR, QpState.RTS)
        self._qp.set_mpr(packets)

    def ev_state(self, ev: int) -> EvState:
        """Needs the `ev_events` option."""
        self._need("ev_state", QpState.RTR, QpState.RTS)
        self.context.wait_for(lambda: True, 0)
        return self._qp.ev_state(ev)

    def _need_connection(self, call: str, *states: QpState) -> None:
        """As in verbs, a connection that has failed still takes work, and flushes it."""
        if self._qp.state is not State.ERROR:
            self._need(call, *states)

    def _need(self, call: str, *states: QpState) -> None:
        self.check_open()
        if self.state not in states:
            raise DriverError(
                f"{self._name} is in {self.state.value}, and {call} needs"
                f" {' or '.join(state.value for state in states)};"
                f" call {_NEXT_CALL[self.state]} first"
            )

    def _release(self) -> None:
        self.context.nic.destroy_qp(self._qp)
        self.context.events.forget(self.qp_num)


def connect(a: Qp, b: Qp) -> None:
    """Take two QPs of this process from RESET or INIT to RTS, each as the other's peer."""
    for qp in (a, b):
        qp._need("connect", QpState.RESET, QpState.INIT)
    for qp, peer in ((a, b), (b, a)):
        if qp.state is QpState.RESET:
            qp.to_init()
        qp.to_rtr(peer.address())
        qp.to_rts()
