"""EV profiles: the paths that a group of QPs sprays over."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum

from mrc_driver.commands import Encapsulation, Op
from mrc_driver.device import Control, DriverError
from mrc_driver.entropy import Ev, EvMode, reflected_entropy


class EvState(Enum):
    """As the controller sees them: SKIP never shows."""

    GOOD = 1
    ASSUMED_BAD = 2
    DENIED = 4


class EvProfile:
    """Made by `Nic.create_ev_profile`. EVs are named by their position in `evs`.

    On each port the last `backups` EVs are held back until others become ASSUMED_BAD.
    """

    def __init__(
        self,
        control: Control,
        mode: EvMode,
        evs: Sequence[Ev],
        backups: int | None,
        min_active: int | None,
    ) -> None:
        self._control = control
        self.number = 0
        self.destroyed = False
        self.mode = mode
        self.evs = tuple(evs)
        self.denied: set[int] = set()
        config = control.config
        if not evs:
            raise DriverError("a profile needs at least one EV")
        for ev in evs:
            if not 1 <= ev.port <= config.planes:
                raise DriverError(f"port {ev.port} does not exist: ports are 1 to {config.planes}")
            if not 0 <= ev.value < 1 << mode.value:
                raise DriverError(f"EV {ev.value:#x} does not fit {mode.name}'s {mode.value} bits")
        self.slots = [0] * len(evs)
        """Where each EV is in the NIC's table."""
        self._active = [0] * config.rows
        for plane in range(config.planes):
            self._place(plane, backups)
        self.min_active = max(1, len(evs) // 16) if min_active is None else min_active
        if not 1 <= self.min_active <= len(evs):
            raise DriverError(f"min_active must be from 1 to {len(evs)}, not {min_active}")

    def _place(self, plane: int, backups: int | None) -> None:
        """Deal a plane's EVs over its rows, so that each row gets its share of the backups."""
        config = self._control.config
        members = [n for n, ev in enumerate(self.evs) if ev.port == plane + 1]
        if len(members) > config.evs_per_plane:
            raise DriverError(
                f"port {plane + 1} has {len(members)} EVs; this NIC holds {config.evs_per_plane}"
            )
        spare = len(members) // 4 if backups is None else backups
        if members and not 0 <= spare < len(members):
            raise DriverError(f"{spare} backups leave no active EV on port {plane + 1}")
        rows = -(-len(members) // config.row_size)
        for turn, n in enumerate(members):
            row = plane * config.rows_per_plane + turn % rows
            self.slots[n] = row * config.row_size + turn // rows
            self._active[row] += turn < len(members) - spare

    def load(self, number: int, *, swapped: bool) -> None:
        self.number = number
        for slot, ev in zip(self.slots, self.evs, strict=True):
            outer, segment, kind = 0, 0, Encapsulation.PLAIN
            if self.mode is EvMode.SRV6:
                outer, kind = ev.value, Encapsulation.SRV6
            elif self.mode is EvMode.SRV6_SRH:
                outer, segment = divmod(ev.value, 1 << 128)
                kind = Encapsulation.SRH_COPY if segment == outer else Encapsulation.SRH_FURTHER
            self._control.command(
                Op.SET_EV,
                number * self._control.config.evs + slot,
                entropy=reflected_entropy(self.mode, ev.value, slot, swapped),
                outer_dest=outer,
                srh_segment=segment,
                encapsulation=kind,
            )
        self._load_rows()

    def _load_rows(self) -> None:
        config = self._control.config
        present = [0] * config.rows
        for n, slot in enumerate(self.slots):
            if n not in self.denied:
                present[slot // config.row_size] |= 1 << slot % config.row_size
        for row, mask in enumerate(present):
            self._control.command(
                Op.SET_EV_ROW,
                self.number * config.rows + row,
                present=mask,
                active=self._active[row],
                max_bad_row=max(0, mask.bit_count() - max(1, self._active[row] // 4)),
                max_bad=max(0, len(self.evs) - len(self.denied) - self.min_active),
                # Any other kind of EV names its path, and taking them in turn is even already.
                reuse=self.mode is EvMode.UDP,
            )

    def check(self, *evs: int) -> None:
        if self.destroyed:
            raise DriverError("this profile is destroyed")
        for ev in evs:
            if not 0 <= ev < len(self.evs):
                raise DriverError(f"EV {ev} does not exist: the profile has {len(self.evs)}")

    def deny(self, *evs: int) -> None:
        """No packet of any QP takes these EVs until they are restored."""
        self.check(*evs)
        self.denied.update(evs)
        self._load_rows()

    def restore(self, *evs: int) -> None:
        self.check(*evs)
        self.denied.difference_update(evs)
        self._load_rows()
