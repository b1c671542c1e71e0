"""Protection domains."""

from __future__ import annotations

from dataclasses import fields, replace
from typing import Any

from mrc_driver.device import DriverError
from mrc_driver.qp_options import QpOptions
from mrc_driver.verbs.cq import Cq
from mrc_driver.verbs.memory import Domain
from mrc_driver.verbs.qp import Qp

_DEFAULT_MAX_WIMM = 16


class Pd(Domain):
    """Made by `Context.alloc_pd`. A QP reads, and lets its peer write, only its domain's MRs."""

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
