"""Build parameters of a NIC, and the presets."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from mrc_driver.scalars import plain_fields

REVISION = 3
"""Of the NIC's behaviour. It rises whenever an old trace would no longer fit the model."""

MTUS = (256, 512, 1024, 2048, 4096)
MAX_MTU = MTUS[-1]
MAX_MESSAGE = 1 << 31
MAX_SGES = 3
MAX_WIMM = 32
MAX_BANKS = 4
MPR_UNIT = 128
TICK_NS = 128
FIRST_QP = 3
"""The QP number of context 0. QPs 0 and 1 are reserved, and 2 takes endpoint operations."""

MIN_FRAME = 60
MAX_FRAME = 4288
"""The longest frame received, without FCS: an MTU of 4096 under VLAN, SRv6 and an SRH fits."""

FRAME_SLOTS = 16
FRAME_SLOT_BYTES = 8192
"""The slow path's ring in host memory has FRAME_SLOTS places of this size for each plane."""

PAGE = 32
"""PSNs per page of the requestor's record pool."""


class ConfigError(ValueError):
    """A parameter that cannot be built."""


def suggestion(name: str, known: Collection[str]) -> str:
    """What to tell someone who wrote a name that does not exist."""
    if near := difflib.get_close_matches(name.lower(), known, n=1):
        return f"the nearest is {near[0]!r}"
    return f"choose from {', '.join(known)}"


# Inclusive ranges of the parameters that must be powers of two.
_POWERS_OF_TWO = {
    "planes": (1, 8),
    "data_width": (64, 1024),
    "qps": (4, 1 << 14),
    "mpr": (MPR_UNIT, 32 * MPR_UNIT),
    "evs": (2, 256),
    "profiles": (2, 1 << 12),
    "mrs": (2, 1 << 14),
    "cqs": (2, 1 << 14),
    "wqes": (8, 1 << 14),
    "pages": (16, 1 << 14),
    "stash": (32, 1 << 14),
    "tx_buffer": (1 << 14, 1 << 17),
    "rx_buffer": (1 << 14, 1 << 17),
}
OPTIONAL = ("nscc", "srv6", "gather")
"""Features that a small build may leave out. The position gives the bit in `left_out`."""
SWITCHES = ("trace", "slow_path", *OPTIONAL)
"""The parameters that are true or false."""


@dataclass(frozen=True)
class NicConfig:
    """What is fixed when the Verilog is generated. The defaults are the `800g` preset."""

    planes: int = 8
    data_width: int = 512
    link_gbps: int = 100
    clock_mhz: float = 250
    """Kept to the hertz, and as an `int` if it is whole."""
    qps: int = 1024
    mpr: int = 1024
    """The largest PSN window, in packets."""
    evs: int = 256
    """EVs per profile, over all planes."""
    profiles: int = 16
    mrs: int = 256
    cqs: int = 256
    wqes: int = 4096
    """Work requests held on chip from fetch to completion, shared by all QPs."""
    pages: int = 512
    """Pages of per-packet records, shared by all QPs."""
    stash: int = 2048
    """Immediate values waiting for earlier data, shared by all QPs."""
    tx_buffer: int = 32768
    """Bytes per plane."""
    rx_buffer: int = 32768
    """Bytes per plane."""
    trace: bool = False
    banks: int = 0
    """Requestor engines, each with its share of QPs and pools. 0: as many as the rate needs."""
    slow_path: bool = True
    """Frames that are not MRC pass to and from the host."""
    nscc: bool = True
    """Without it, every QP has a fixed window."""
    srv6: bool = True
    """Without it the NIC sends no outer header, but still takes packets that have one."""
    gather: bool = True
    """Without it, only the first entry of a work request's gather list may have bytes."""

    def __post_init__(self) -> None:
        plain_fields(self)
        for name, (low, high) in _POWERS_OF_TWO.items():
            value = getattr(self, name)
            if type(value) is not int or not low <= value <= high or value & (value - 1):
                raise ConfigError(
                    f"{name} must be a power of two from {low} to {high}, not {value!r}"
                )
        if type(self.link_gbps) is not int or not 1 <= self.link_gbps <= 400:
            raise ConfigError(f"link_gbps must be from 1 to 400, not {self.link_gbps!r}")
        if type(self.clock_mhz) not in (int, float) or not 25 <= self.clock_mhz <= 1000:
            raise ConfigError(f"clock_mhz must be from 25 to 1000, not {self.clock_mhz!r}")
        mhz = round(self.clock_mhz, 6)
        vars(self)["clock_mhz"] = mhz if mhz % 1 else int(mhz)
        for name in SWITCHES:
            if type(value := getattr(self, name)) is not bool:
                raise ConfigError(f"{name} must be true or false, not {value!r}")
        if self.evs < 2 * self.planes:
            raise ConfigError(f"evs must be at least {2 * self.planes}: two for each plane")
        if self.data_width * self.clock_mhz < self.link_gbps * 1000:
            raise ConfigError(
                f"data_width {self.data_width} at {self.clock_mhz} MHz"
                f" cannot carry link_gbps {self.link_gbps}"
            )
        if self.pages < 4 * self.mpr // PAGE:
            raise ConfigError(
                f"pages must be at least {4 * self.mpr // PAGE} for mpr {self.mpr},"
                " or one stalled QP could hold most of the pool"
            )
        if type(self.banks) is not int or self.banks not in (0, 1, 2, MAX_BANKS):
            raise ConfigError(f"banks must be 0 (automatic), 1, 2 or 4, not {self.banks!r}")
        if self.banks > self._most_banks:
            raise ConfigError(
                f"banks must be at most {self._most_banks}: each needs 4 of the qps,"
                f" 8 of the wqes and {4 * self.mpr // PAGE} of the pages"
            )

    @property
    def _most_banks(self) -> int:
        return min(MAX_BANKS, self.qps // 4, self.wqes // 8, self.pages // (4 * self.mpr // PAGE))

    @property
    def bank_count(self) -> int:
        """A QP's bank is its context modulo this."""
        return self.banks or (self._most_banks if self.planes * self.link_gbps > 400 else 1)

    @property
    def per_bank(self) -> NicConfig:
        """The share of one bank."""
        shares = {name: getattr(self, name) // self.bank_count for name in ("qps", "wqes", "pages")}
        return replace(self, banks=1, **shares)

    @property
    def clock_extra_hz(self) -> int:
        """What `clock_mhz` has beyond its whole part."""
        return round(self.clock_mhz % 1 * 1e6)

    @property
    def left_out(self) -> int:
        """A bit for each of `OPTIONAL` that it lacks, so a NIC without this register lacks none."""
        return sum((not getattr(self, name)) << bit for bit, name in enumerate(OPTIONAL))

    @property
    def cycles_per_1000_ticks(self) -> int:
        """Exact for the clocks of Ethernet MACs, and otherwise within 0.02%."""
        return round(TICK_NS * self.clock_mhz)

    @property
    def data_bytes(self) -> int:
        return self.data_width // 8

    @property
    def evs_per_plane(self) -> int:
        return self.evs // self.planes

    @property
    def row_size(self) -> int:
        """EVs per row. The NIC picks within a row in one step; a row belongs to one plane."""
        return min(32, self.evs_per_plane)

    @property
    def rows(self) -> int:
        return self.evs // self.row_size

    @property
    def rows_per_plane(self) -> int:
        return self.rows // self.planes

    def with_settings(self, settings: Mapping[str, str]) -> NicConfig:
        """A copy with parameters given as text, as in `--set NAME=VALUE`."""
        known = [field.name for field in fields(self)]
        changes: dict[str, Any] = {}
        for given, text in settings.items():
            name, value = given.strip().lower(), text.strip().lower()
            if name not in known:
                raise ConfigError(f"unknown parameter {given!r}; {suggestion(name, known)}")
            try:
                if name == "clock_mhz" and "." in value:
                    changes[name] = float(value)
                else:
                    changes[name] = _TRUTH[value] if name in SWITCHES else int(value, 0)
            except (KeyError, ValueError):
                wanted = "true or false" if name in SWITCHES else "a whole number"
                wanted = "a number" if name == "clock_mhz" else wanted
                raise ConfigError(f"{name} must be {wanted}, not {text!r}") from None
        if "mpr" in changes and "pages" not in changes:
            changes["pages"] = max(self.pages, self.bank_count * 4 * changes["mpr"] // PAGE)
        return replace(self, **changes)


_TRUTH = {"true": True, "1": True, "false": False, "0": False}

PRESETS = {
    "tiny": NicConfig(
        planes=2,
        data_width=64,
        link_gbps=10,
        clock_mhz=200,
        qps=16,
        mpr=128,
        evs=16,
        profiles=8,
        mrs=64,
        cqs=16,
        wqes=64,
        pages=32,
        stash=512,
        tx_buffer=16384,
        rx_buffer=16384,
    ),
    "100g": NicConfig(planes=1, wqes=1024),
    "200g": NicConfig(planes=2, wqes=1024),
    "400g": NicConfig(planes=4, wqes=1024),
    "800g": NicConfig(planes=8),
    "1600g": NicConfig(planes=8, data_width=1024, link_gbps=200, tx_buffer=65536, rx_buffer=65536),
}


def preset(name: str) -> NicConfig:
    """The preset of that name, in any letter case."""
    try:
        return PRESETS[name.strip().lower()]
    except KeyError:
        raise ConfigError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}") from None
