"""The states that the controller moves EV and congestion-control profiles through."""

from __future__ import annotations

from enum import Enum

from mrc_driver.device import DriverError


class ProfileState(Enum):
    INIT = 0
    """It has no contents."""
    OFFLINE = 1
    """It has contents, which may be replaced. No QP can use it."""
    ONLINE = 2
    """QPs can use it, and its contents are fixed."""


class Profile:
    """A subclass's `configure` leads from INIT to OFFLINE."""

    def __init__(self) -> None:
        self.state = ProfileState.INIT
        self.users = 0

    def bring_online(self) -> None:
        self._need("bring_online", ProfileState.OFFLINE)
        self._load()
        self.state = ProfileState.ONLINE

    def take_offline(self) -> None:
        self._need("take_offline", ProfileState.ONLINE)
        if self.users:
            raise DriverError("this profile is in use; reset or close its QPs first")
        self.state = ProfileState.OFFLINE

    def clear(self) -> None:
        """Go back from OFFLINE to INIT."""
        self._need("clear", ProfileState.OFFLINE)
        self.state = ProfileState.INIT

    def check_online(self) -> None:
        self._need("a QP or a probe", ProfileState.ONLINE)

    def _need(self, what: str, *states: ProfileState) -> None:
        if self.state not in states:
            wanted = " or ".join(state.name for state in states)
            raise DriverError(f"this profile is in {self.state.name}; {what} needs {wanted}")

    def _load(self) -> None:
        """Write the contents to the NIC, if that is not left to the first QP."""
