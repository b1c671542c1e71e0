"""EV profiles: the paths that a group of QPs sprays over."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum

from mrc_driver.commands import Encapsulation, Op
from mrc_driver.config import NicConfig
from mrc_driver.device import Control, DriverError
from mrc_driver.entropy import Ev, EvMode, reflected_entropy
from mrc_driver.profile_state import Profile, ProfileState
from mrc_driver.scalars import plain_arguments
from mrc_driver.settings import Settings

_SRV6 = (EvMode.SRV6, EvMode.SRV6_SRH)


class EvState(Enum):
    """As the controller sees them: SKIP never shows."""

    GOOD = 1
    ASSUMED_BAD = 2
    DENIED = 4


class EvProfile(Profile):
    """Made by `Nic.create_ev_profile`. EVs are named by their position in `evs`."""

    def __init__(self, control: Control, settings: Settings, number: int) -> None:
        super().__init__()
        self._control, self._settings, self.number = control, settings, number
        self.destroyed = False
        self._empty()

    def _empty(self) -> None:
        self.mode, self.min_active = EvMode.UDP, 0
        self.evs: tuple[Ev, ...] = ()
        self.denied: set[int] = set()
        self.slots: list[int] = []
        """Where each EV is in the NIC's table."""
        self._active: list[int] = []

    @property
    def is_srv6(self) -> bool:
        return self.mode in _SRV6

    @plain_arguments
    def configure(
        self,
        evs: Sequence[Ev],
        mode: EvMode = EvMode.UDP,
        *,
        backups: int | None = None,
        min_active: int | None = None,
    ) -> None:
        """Give it new EVs, none of them denied, and leave it OFFLINE.

        On each port the last `backups` EVs are held back until others become ASSUMED_BAD.
        """
        self._need("configure", ProfileState.INIT, ProfileState.OFFLINE)
        config = self._control.config
        if not evs:
            raise DriverError("a profile needs at least one EV")
        if not isinstance(mode, EvMode) or not all(isinstance(ev, Ev) for ev in evs):
            raise DriverError("a profile takes a list of `Ev` and an `EvMode`")
        for ev in evs:
            if not 1 <= ev.port <= config.planes:
                raise DriverError(f"port {ev.port} does not exist: ports are 1 to {config.planes}")
            if ev.value % 1:
                raise DriverError(f"an EV is a whole number, not {ev.value}")
            if not 0 <= ev.value < 1 << mode.value:
                raise DriverError(f"EV {ev.value:#x} does not fit {mode.name}'s {mode.value} bits")
        slots, active = _place(config, evs, backups)
        min_active = max(1, len(evs) // 16) if min_active is None else min_active
        if not 1 <= min_active <= len(evs):
            raise DriverError(f"min_active must be from 1 to {len(evs)}, not {min_active}")
        if mode in _SRV6:
            self._control.require("srv6", "it cannot send on SRv6 EVs")
            self._settings.ip(6)
        self.mode, self.evs, self.min_active, self.denied = mode, tuple(evs), min_active, set()
        self.slots, self._active, self.state = slots, active, ProfileState.OFFLINE

    def clear(self) -> None:
        super().clear()
        self._empty()

    def _need(self, what: str, *states: ProfileState) -> None:
        self.check()
        super()._need(what, *states)

    def _load(self) -> None:
        swapped = bool(self._settings["ev_swap"])
        for slot, ev in zip(self.slots, self.evs, strict=True):
            outer, segment, kind = 0, 0, Encapsulation.PLAIN
            if self.mode is EvMode.SRV6:
                outer, kind = ev.value, Encapsulation.SRV6
            elif self.mode is EvMode.SRV6_SRH:
                outer, segment = divmod(ev.value, 1 << 128)
                kind = Encapsulation.SRH_COPY if segment == outer else Encapsulation.SRH_FURTHER
            self._control.command(
                Op.SET_EV,
                self.number * self._control.config.evs + slot,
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
        self._denied_changed()

    def restore(self, *evs: int) -> None:
        self.check(*evs)
        self.denied.difference_update(evs)
        self._denied_changed()

    def _denied_changed(self) -> None:
        if self.state is ProfileState.ONLINE:
            self._load_rows()


def _place(
    config: NicConfig, evs: Sequence[Ev], backups: int | None
) -> tuple[list[int], list[int]]:
    """Each EV's slot, and each row's number of active EVs.

    A plane's EVs are dealt over its rows, so that each row gets its share of the backups.
    """
    slots, active = [0] * len(evs), [0] * config.rows
    for plane in range(config.planes):
        members = [n for n, ev in enumerate(evs) if ev.port == plane + 1]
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
            slots[n] = row * config.row_size + turn // rows
            active[row] += turn < len(members) - spare
    return slots, active
