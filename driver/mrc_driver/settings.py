"""A NIC's addresses, and the other settings that are written when it is opened."""

from __future__ import annotations

from collections.abc import Mapping
from ipaddress import IPv4Address, IPv6Address

from mrc_driver import registers
from mrc_driver.config import MAX_MTU
from mrc_driver.device import Control, DriverError
from mrc_driver.scalars import plain


class Settings:
    """Chooses the value of each register in `registers.SETTINGS`, writes it and remembers it."""

    def __init__(
        self,
        control: Control,
        mac: int,
        ipv4: IPv4Address | str | None,
        ipv6: IPv6Address | str | None,
        host_latency_ns: float,
        overrides: Mapping[str, int],
    ) -> None:
        config = control.config
        self.mac = mac
        self._ips: dict[int, IPv4Address | IPv6Address] = {}
        try:
            self._ips |= {4: IPv4Address(ipv4)} if ipv4 is not None else {}
            self._ips |= {6: IPv6Address(ipv6)} if ipv6 is not None else {}
        except ValueError as error:
            raise DriverError(f"bad IP address: {error}") from None
        latency_bytes = round(host_latency_ns * config.link_gbps / 8)
        self._values = {r.name: r.reset for r in registers.SETTINGS} | {
            "mac": mac,
            "ipv4": int(self._ips.get(4, 0)),
            "ipv6": int(self._ips.get(6, 0)),
            # One packet on the wire, one being read, and enough to cover the read's latency. The
            # lane's own latency needs a third packet even if the host has none.
            "tx_backlog": min(max(1, latency_bytes) + 2 * MAX_MTU, 1 << 17),
            "burst": 2 * config.planes,
            # A write is slow once it has waited four packet times beyond the usual latency.
            "penalty_start": round((host_latency_ns + 32 * MAX_MTU / config.link_gbps) / 128) + 4,
        }
        for name, value in overrides.items():
            if name not in self._values:
                raise DriverError(f"no setting is called {name!r}")
            self._values[name] = plain(value)
        later = (registers.CONTROL_P_KEY.name, registers.RESTART_TIMER.name)
        control.refuse_on_revision_1(**{name: self._values[name] for name in later})
        for register in registers.SETTINGS:
            if self._values[register.name] != register.reset:
                control.set(register, self._values[register.name])

    def ip(self, version: int) -> IPv4Address | IPv6Address:
        if version not in self._ips:
            raise DriverError(f"this NIC was opened without an IPv{version} address")
        return self._ips[version]

    @property
    def ips(self) -> list[IPv4Address | IPv6Address]:
        return list(self._ips.values())

    def __getitem__(self, name: str) -> int:
        return self._values[name]
