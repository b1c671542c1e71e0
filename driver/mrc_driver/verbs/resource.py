"""What all verbs objects share: `with`, and the rule that users are closed before what they use."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Self

from mrc_driver.device import DriverError


class Resource(ABC):
    def __init__(self, name: str, *uses: Resource) -> None:
        self._name, self._uses = name, uses
        self._users: dict[Resource, None] = {}
        self.closed = False
        for used in uses:
            used._users[self] = None

    @abstractmethod
    def _release(self) -> None: ...

    def check_open(self) -> None:
        if self.closed:
            raise DriverError(f"{self._name} is closed; make a new one")

    def close(self) -> None:
        """Refused while another object uses this one. A second call does nothing."""
        if self.closed:
            return
        if self._users:
            users = ", ".join(user._name for user in self._users)
            raise DriverError(f"{self._name} is in use; first close {users}")
        self._release()
        self.closed = True
        for used in self._uses:
            used._users.pop(self, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            self.close()
        except DriverError:
            # The error that ended the block is the cause, and this one only its consequence.
            if kind is None:
                raise
