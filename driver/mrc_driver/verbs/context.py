"""An open device, from which the other objects are made."""

from __future__ import annotations

from mrc_driver.verbs.cq import Cq
from mrc_driver.verbs.pd import Pd
from mrc_driver.verbs.qp import Qp
from mrc_driver.verbs.session import Session


class Context(Session):
    """One NIC. Closing it closes all that was made from it.

    `options` are the defaults of its QPs, and `timeout_us` that of `Cq.wait`.
    """

    def alloc_pd(self) -> Pd:
        self.check_open()
        return Pd(self)

    def create_cq(self, cqe: int = 256) -> Cq:
        """With room for at least `cqe` completions."""
        self.check_open()
        return Cq(self, self.nic.create_cq(cqe))

    def close(self) -> None:
        # QPs first, since their unfinished work holds regions; then the newest first.
        for user in sorted(reversed(self._users), key=lambda user: not isinstance(user, Qp)):
            user.close()
        super().close()
