"""Protection domains."""

from __future__ import annotations

from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from mrc_driver.device import DriverError
from mrc_driver.qp_options import QpOptions
from mrc_driver.verbs.cq import Cq
from mrc_driver.verbs.memory import Access, Mr
from mrc_driver.verbs.qp import Qp
from mrc_driver.verbs.resource import Resource

if TYPE_CHECKING:
    from mrc_driver.verbs.context import Context

_DEFAULT_MAX_WIMM = 16


class Pd(Resource):
    """Made by `Context.alloc_pd`. A QP reads, and lets its peer write, only its domain's MRs."""

    def __init__(self, context: Context) -> None:
        self.context, self.number = context, context.pd_numbers.take()
        self.mrs: dict[Mr, None] = {}
        super().__init__(f"PD {self.number}", context)

    def reg_mr(self, buffer: Any, access: Access = Access.LOCAL_READ) -> Mr:
        """Register a contiguous NumPy array, or any other bytes-like object.

        The NIC works on a copy: the buffer shows what a peer wrote only after `Mr.sync`.
        """
        self.check_open()
        mr = Mr(self, buffer, access)
        self.mrs[mr] = None
        return mr

    def create_qp(
        self,
        send_cq: Cq,
        recv_cq: Cq | None = None,
        *,
        max_send_wr: int = 64,
        max_recv_wr: int = 0,
        **options: Any,
    ) -> Qp:
        """A QP in RESET. `options` replace fields of the context's `QpOptions`."""
        cqs = send_cq, recv_cq or send_cq
        for resource in (self, *cqs):
            resource.check_open()
        if any(cq.context is not self.context for cq in cqs):
            raise DriverError("the CQ belongs to another device; make one from this PD's context")
        known = [field.name for field in fields(QpOptions)]
        for name in options.keys() - known:
            raise DriverError(f"a QP has no option {name!r}; choose from {', '.join(known)}")
        options.setdefault("max_wimm", min(max_recv_wr, _DEFAULT_MAX_WIMM))
        queue_pair = self.context.nic.create_qp(
            cqs[0].ring,
            replace(self.context.options, **options),
            send_depth=max_send_wr,
            recv_depth=max_recv_wr,
            recv_cq=cqs[1].ring,
            pd=self.number,
        )
        return Qp(self, queue_pair, cqs)

    def _release(self) -> None:
        self.context.pd_numbers.give_back(self.number)
