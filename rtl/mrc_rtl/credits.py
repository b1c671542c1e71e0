"""How full each lane's transmit queues are."""

from typing import Any

from amaranth.hdl import Module, Mux, Signal
from amaranth.lib import data
from amaranth.lib.wiring import In, Out

from mrc_driver.config import NicConfig
from mrc_rtl.descriptors import CONTROL_DEPTH, DATA_DEPTH, DATA_DONE
from mrc_rtl.lib.block import Block

QUEUED = data.StructLayout({"data": 1, "control": 1, "plane": 3, "payload_length": 13})
"""An engine has decided to send a packet."""

LANES = data.StructLayout(
    {
        "idle": 8,  # the backlog is below `tx_backlog`
        "room": 8,  # below twice that: for a resend that would rather wait than repeat its plane
        "control_room": 8,
    }
)


class LaneCredits(Block):
    """Keeps the engines within what the lanes can queue. The masks lag by 2 cycles."""

    def __init__(self, config: NicConfig) -> None:
        self._planes = config.planes
        # Packets that are decided on but not yet counted in the masks.
        self._margin = config.bank_count + 3
        super().__init__(
            {
                "tx_backlog": In(18),
                "queued": In(QUEUED).array(2),  # only the first sends data
                "data_done": In(data.ArrayLayout(DATA_DONE, config.planes)),
                "control_done": In(config.planes),
                "lanes": Out(LANES),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        for plane in range(self._planes):
            backlog = Signal(range(DATA_DEPTH * 4096 + 1), name=f"backlog{plane}")
            writes = Signal(range(DATA_DEPTH + 1), name=f"writes{plane}")
            controls = Signal(range(CONTROL_DEPTH + 1), name=f"controls{plane}")
            write, done = self.queued[0], self.data_done[plane]
            sent = write.data & (write.plane == plane)
            control = sum(queued.control & (queued.plane == plane) for queued in self.queued)
            added = Mux(sent, write.payload_length, 0)
            fits = writes < DATA_DEPTH - self._margin
            m.d.sync += [
                backlog.eq(backlog + added - Mux(done.valid, done.payload_length, 0)),
                writes.eq(writes + sent - done.valid),
                controls.eq(controls + control - self.control_done[plane]),
                self.lanes.idle[plane].eq(fits & (backlog < self.tx_backlog)),
                self.lanes.room[plane].eq(fits & (backlog[1:] < self.tx_backlog)),
                self.lanes.control_room[plane].eq(controls < CONTROL_DEPTH - self._margin),
            ]
        return m
