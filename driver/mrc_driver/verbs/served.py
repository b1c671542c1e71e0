"""A context on a NIC that `mrc serve` runs."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import cast

from mrc_driver.device import Numbers
from mrc_driver.events import Event
from mrc_driver.nic import Nic
from mrc_driver.served.line import server_path
from mrc_driver.served.nic import ServedNic
from mrc_driver.verbs.context import Context


class _ServedContext(Context):
    def __init__(self, served: ServedNic) -> None:
        super().__init__(
            cast(Nic, served),
            options=served.options,
            ip_version=served.ip_version,
            clock=served,
            timeout_us=served.timeout_us,
        )
        self._served, self.pd_numbers = served, cast(Numbers, served.pd_numbers)

    def get_async_events(self) -> list[Event]:
        self.check_open()
        self._served.fetch()
        return super().get_async_events()

    def sleep(self, us: float) -> None:
        self.check_open()
        self._served.sleep(us)

    def close(self) -> None:
        try:
            super().close()
        finally:
            # The server frees whatever is left, so this also holds if it refused, or has gone.
            self._served.close()
            self.closed = True


def open_device(name: str = "mrc0", *, server: str | PathLike[str] | None = None) -> Context:
    """A device of `mrc serve`. `server` is its socket: by default $MRC_SERVER, or the user's."""
    return _ServedContext(ServedNic(name, server_path() if server is None else Path(server)))
