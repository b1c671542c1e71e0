"""Tells the host when memory that it has taken from the NIC may be unmapped."""

from typing import Any

from amaranth.hdl import Cat, Module, Signal, Value
from amaranth.lib.wiring import In, Out

from mrc_driver.config import NicConfig
from mrc_rtl.credits import QUEUED
from mrc_rtl.datapath.words import registered
from mrc_rtl.descriptors import DATA_DEPTH
from mrc_rtl.host.ring_port import batch_size, most_under_way
from mrc_rtl.lib.block import Block


class Fence(Block):
    """`drained` is low from `start` until the accesses that were under way then have ended.

    An access is under way from the event that decides on it. Each queue of them ends in order, so
    counts are enough, and later accesses cannot prolong the wait. Payload writes are not counted:
    the command itself waits for those.

    Latency: 2 cycles from `start`, which is before the host can have read the register.
    """

    def __init__(self, config: NicConfig) -> None:
        self._most = most_under_way(config)
        super().__init__(
            {
                "start": In(1),
                "queued": In(QUEUED),
                "raw": In(config.planes),  # the slow path's frames share the payloads' queues
                "payload_read": In(config.planes),
                "fetch": In(range(batch_size(config) + 1)),  # how many
                "fetched": In(1),
                "completion": In(range(batch_size(config) + 1)),
                "completed": In(1),
                "drained": Out(1, init=1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        queued, start = self.queued, registered(m, self.start, "started", reset=True)
        reads = queued.data & (queued.payload_length != 0)

        def owes(name: str, most: int, begins: Value, ends: Value) -> Value:
            began = registered(m, begins, f"{name}_began", reset=True)
            under_way = Signal(range(2 * most), name=f"{name}_under_way")
            owed = Signal.like(under_way, name=f"{name}_owed")
            following = under_way + began - ends
            m.d.sync += under_way.eq(following)
            with m.If(start):
                m.d.sync += owed.eq(following)
            with m.Elif(ends & (owed != 0)):
                m.d.sync += owed.eq(owed - 1)
            return owed != 0

        waits = [
            owes("fetches", self._most, self.fetch, self.fetched),
            owes("completions", self._most, self.completion, self.completed),
        ]
        for n, ends in enumerate(self.payload_read):
            begins = (reads & (queued.plane == n)) + self.raw[n]
            waits.append(owes(f"payloads{n}", DATA_DEPTH, begins, ends))
        m.d.sync += self.drained.eq(~start & ~Cat(waits).any())
        return m
