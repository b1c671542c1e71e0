"""How late the NIC may be, and how much its lanes hold. All follows from the build's parameters."""

from __future__ import annotations

from mrc_driver.config import MAX_MTU, NicConfig
from mrc_sim.lockstep.pins import Difference

ROUND = 256
"""Cycles in which an engine takes one event of each kind, if none of them walks a window."""
WALK = 12
"""Cycles for each packet of a walk."""
SPIN = 2048
"""Cycles for which a QP keeps its turn while its own planes are busy and others are not."""
DATA_DEPTH = 32
CONTROL_DEPTH = 16
REQUESTS_STORED = 64
WOKEN_TURNS = 7
UNANSWERED_SHARE = 64


class Overdue(Difference):
    """A wait has passed its bound."""

    def __init__(
        self, bound: str, what: str, qp: int | None, began: int, most: int, waited: int, unit: str
    ) -> None:
        super().__init__(
            f"the {bound} bound is exceeded: {what}",
            f"at most {most} {unit}",
            f"{waited} {unit}, in a wait that began by cycle {began}",
            qp,
        )


class Bounds:
    def __init__(self, config: NicConfig) -> None:
        bank = config.per_bank
        self._banks = config.bank_count
        self._send_cycles = 3 if config.bank_count > 1 else 5  # the fewest that a packet takes
        self.longest = max(WALK * config.mpr, 4 * config.qps) + 2 * bank.wqes
        """Cycles of the longest event: a walk of a window or of all QPs, and a QP's reset."""
        self.base = self.longest + ROUND * (config.planes + 4)
        """Cycles for which the oldest entry of a queue may wait."""
        self.lap = 4 * config.planes
        """New packets in a row that may pass over an empty lane."""
        self.queued = 16 if config.data_width == 64 else 32
        """Requests that a lane queues, and as many responses."""
        self.controls = CONTROL_DEPTH - (config.bank_count + 3)
        """Control packets at which a lane takes no more."""
        packet = MAX_MTU * 8 * config.clock_mhz / (1000 * config.planes * config.link_gbps)
        self._unanswered_every = round(UNANSWERED_SHARE * config.bank_count * packet)

    def in_line(self, qps: int) -> int:
        """Cycles for which a QP may wait in line with the others of its bank."""
        return self.base + ROUND * qps

    def turns(self, qps: int, burst: int, unanswered: int) -> int:
        """Packets that may go ahead of a QP. `unanswered` is the length of its line, if that."""
        turn = max(burst, 1) + WOKEN_TURNS * max(burst // 4, 1)
        # Banks race for the lanes, so a QP can lose a turn.
        ahead = qps * turn * min(self._banks, 2)
        return ahead + unanswered * (turn + self._unanswered_every // self._send_cycles)

    @staticmethod
    def round(qps: int, burst: int, arrivals: int) -> int:
        """The same for a QP that cannot lose a turn, while so many work requests reach its bank."""
        return qps * max(burst, 1) + (qps + arrivals) * max(burst // 4, 1)
