"""Who has which entries of the tables that a NIC's QPs share."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Sequence

from mrc_driver.commands import Algorithm, Op
from mrc_driver.congestion import CongestionProfile
from mrc_driver.device import Control, DriverError, Numbers
from mrc_driver.entropy import Ev, EvMode, auto_evs
from mrc_driver.profile import EvProfile
from mrc_driver.settings import Settings

_Key = tuple[tuple[str, int], ...]


def stash_share(max_wimm: int) -> int:
    """Stash entries that a QP needs: a power of two, so that the RQMSN can index them."""
    return 1 << (max_wimm - 1).bit_length() if max_wimm else 0


class Stash:
    """A share starts at a multiple of its size."""

    def __init__(self, entries: int) -> None:
        self._entries = entries
        self._all = self._free = (1 << entries) - 1

    def find(self, share: int) -> int:
        """The lowest base at which the share is free."""
        if not share:
            return 0
        runs = self._free
        for n in range(share.bit_length() - 1):
            runs &= runs >> (1 << n)
        runs &= self._all // ((1 << share) - 1)  # a bit at each multiple of the share
        if not runs:
            raise DriverError(f"all {self._entries} stash entries are in use; lower max_wimm")
        return (runs & -runs).bit_length() - 1

    def take(self, base: int, share: int) -> None:
        self._free &= ~((1 << share) - 1 << base)

    def give_back(self, base: int, share: int) -> None:
        self._free |= (1 << share) - 1 << base


class CongestionTable:
    """Equal profiles share an entry. One that no QP holds stays loaded until it is needed."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._numbers: dict[_Key, int] = {}
        self._keys: dict[int, _Key] = {}
        self._holders: Counter[int] = Counter()
        self._unheld = OrderedDict.fromkeys(range(control.config.profiles))

    def take(self, profile: CongestionProfile) -> int:
        fields = profile.fields()
        if fields.get("algorithm") == Algorithm.NSCC:
            self._control.require("nscc", "it takes only a FixedWindow")
        key = tuple(fields.items())
        if key not in self._numbers:
            if not self._unheld:
                raise DriverError(f"all {len(self._keys)} congestion-control profiles are in use")
            number = next(iter(self._unheld))
            self._control.command(Op.SET_CC, number, **fields)
            if number in self._keys:
                del self._numbers[self._keys[number]]
            self._numbers[key], self._keys[number] = number, key
        number = self._numbers[key]
        self._holders[number] += 1
        self._unheld.pop(number, None)
        return number

    def give_back(self, number: int) -> None:
        self._holders[number] -= 1
        if not self._holders[number]:
            self._unheld[number] = None


class ProfileTable:
    """The EV profiles that exist."""

    def __init__(self, control: Control, settings: Settings, numbers: Numbers, seed: int) -> None:
        self._control, self._settings, self._numbers, self._seed = control, settings, numbers, seed
        self._live: set[EvProfile] = set()
        self._auto: EvProfile | None = None

    def create(
        self,
        evs: Sequence[Ev] | None,
        mode: EvMode = EvMode.UDP,
        backups: int | None = None,
        min_active: int | None = None,
    ) -> EvProfile:
        if evs is None and (mode, backups, min_active) != (EvMode.UDP, None, None):
            raise DriverError("a profile with no EVs takes its other arguments in `configure`")
        with self._numbers.taking() as number:
            profile = EvProfile(self._control, self._settings, number)
            if evs is not None:
                profile.configure(evs, mode, backups=backups, min_active=min_active)
                profile.bring_online()
        self._live.add(profile)
        return profile

    def check(self, profile: EvProfile) -> None:
        if profile not in self._live:
            raise DriverError("this profile is destroyed, or belongs to another NIC")

    def destroy(self, profile: EvProfile) -> None:
        self.check(profile)
        if profile.users:
            raise DriverError("this profile is in use; reset or close its QPs first")
        self._live.remove(profile)
        profile.destroyed = True
        self._numbers.give_back(profile.number)

    def auto(self) -> EvProfile:
        if self._auto is None:
            config = self._control.config
            ports = range(1, config.planes + 1)
            self._auto = self.create(auto_evs(ports, config.evs, self._seed + self._settings.mac))
            self._auto.users += 1  # the NIC itself, so that it stays ONLINE
        return self._auto
