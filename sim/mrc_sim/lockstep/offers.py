"""Bounds how long the NIC takes to offer its buses what the model has ready for them.

A record's `offered` tells that from a stall of the far end. Without it, all delay counts as one.
"""

from __future__ import annotations

from mrc_driver.config import MAX_FRAME
from mrc_sim.lockstep.bounds import DATA_DEPTH, Bounds, Overdue
from mrc_sim.lockstep.pins import RING, Pins
from mrc_sim.lockstep.trace_file import Record

_WHAT = {
    "tx": "a frame that is ready has not been offered to the MAC of plane {}",
    "dma_read": "a payload has not been asked for on plane {}",
    "dma_write": "a payload has not been offered to host memory on plane {}",
    "ring_read": "a work request has not been asked for",
    "ring_write": "a completion has not been offered to host memory",
}


class Offers:
    def __init__(self, pins: Pins) -> None:
        config = pins.model.config
        self._since = pins.since
        self._most = Bounds(config).base
        # A lane passes over the packets that it could not read at the rate of its bus.
        self._after_fault = self._most + DATA_DEPTH * MAX_FRAME // config.data_bytes
        self._counters = pins.model.shared.counters
        self._faults = pins.model.requestor.read_faults

    def check(self, r: Record, qp: int | None = None) -> None:
        """Call for each record of a bus. The next offer may have had to wait for this one."""
        kind, plane, since = r["kind"], r.get("plane", RING), self._since
        if "offered" in r:
            began = max(since[kind][plane], r.get("answered", 0))
            if (waited := r["offered"] - began) > self._most:
                faulty = self._counters["read_faults"] or any(self._faults)
                if waited > (most := self._after_fault if faulty else self._most):
                    what = _WHAT[kind].format(plane)
                    raise Overdue("bus", what, qp, began, most, waited, "cycles")
        since[kind][plane] = r["cycle"]
        if kind == "tx":
            since["dma_read"][plane] = r["cycle"]  # a read needs room in the buffer

    def restart_writes(self, r: Record) -> None:
        """Call for a write's response, and for a slow frame's write, which has no bound."""
        self._since["dma_write"][r["plane"]] = r["cycle"]
