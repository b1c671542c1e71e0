"""Completion queues that can be waited for."""

from __future__ import annotations

from itertools import islice

from mrc_driver.cq import Completion, CompletionQueue
from mrc_driver.device import DriverError
from mrc_driver.rings import Status
from mrc_driver.scalars import plain_arguments
from mrc_driver.verbs.resource import Resource
from mrc_driver.verbs.session import Session

_ADVICE = {
    Status.LOC_PROT_ERR: "the NIC could not read the source",
    Status.WR_FLUSH_ERR: "the QP was already in ERR; `Context.get_async_events` may say why",
    Status.BAD_RESP_ERR: "the peer's reply is not MRC; check a capture with `mrc check`",
    Status.REM_INV_REQ_ERR: "the peer refused the request; compare both ends' mtu and max_wimm",
    Status.REM_ACCESS_ERR: "register the target with Access.REMOTE_WRITE in the PD of the peer's"
    " QP, and keep it registered",
    Status.REM_OP_ERR: "the peer must post_recv before a Write with Immediate arrives",
    Status.RETRY_EXC_ERR: "the peer did not answer; check that its QP is in RTR or RTS, and that"
    " the links are up",
}


class CompletionError(DriverError):
    """A work request failed, so its QP is in ERR. `completions` are all that `wait` had taken."""

    def __init__(self, completions: list[Completion], failed: Completion) -> None:
        advice = _ADVICE.get(failed.status, "the NIC refused the work request")
        request = f"work request {failed.wr_id} of QP {failed.qp}"
        super().__init__(f"{request} ended with {failed.status.name}: {advice}")
        self.completions, self.status = completions, failed.status


class WaitTimeout(DriverError, TimeoutError):
    """Too few completions came. Those that did are still in the queue."""


class Cq(Resource):
    """Made by `Context.create_cq`."""

    def __init__(self, context: Session, ring: CompletionQueue) -> None:
        self.context, self.ring = context, ring
        super().__init__(f"CQ {ring.number}", context)

    def poll(self, num_entries: int | None = None) -> list[Completion]:
        """What has completed, failures too. An empty poll lets a little simulated time pass."""
        self.check_open()
        if num_entries is not None and num_entries < 1:
            raise DriverError(f"num_entries must be at least 1, not {num_entries}")
        self.context.wait_for(lambda: self._has(1), 0.1)
        return self.ring.poll(num_entries)

    @plain_arguments
    def wait(self, count: int = 1, timeout_us: float | None = None) -> list[Completion]:
        """The next `count` completions. A failed one ends the wait with `CompletionError`."""
        self.check_open()
        if count < 0:
            raise DriverError(f"count must be at least 0, not {count}")
        timeout_us = self.context.timeout_us if timeout_us is None else timeout_us
        ready, seen = self.ring.ready, 0

        def enough_or_failed() -> bool:
            nonlocal seen
            if self._has(count):
                return True
            new, seen = len(ready) - seen, len(ready)
            return new > 0 and any(
                c.status is not Status.SUCCESS for c in islice(reversed(ready), new)
            )

        if not self.context.wait_for(enough_or_failed, timeout_us):
            raise WaitTimeout(
                f"{len(ready)} of {count} completions came in {timeout_us:g} us;"
                " post that many signaled requests, or raise timeout_us"
            )
        if len(ready) < count:
            # Earlier requests are flushed before the one at fault completes, so give it time.
            self.context.wait_for(lambda: self._has(count), self.context.options.base_rtt_ns / 1000)
        completions = self.ring.poll(count)
        if failed := [c for c in completions if c.status is not Status.SUCCESS]:
            cause = min(failed, key=lambda c: c.status is Status.WR_FLUSH_ERR)
            raise CompletionError(completions, cause)
        return completions

    def req_notify(self) -> None:
        """Raise the NIC's `irq` once, as soon as this queue is not empty."""
        self.check_open()
        self.ring.arm()

    def _has(self, count: int) -> bool:
        self.ring.collect(count)
        return len(self.ring.ready) >= count

    def _release(self) -> None:
        self.context.nic.destroy_cq(self.ring)
