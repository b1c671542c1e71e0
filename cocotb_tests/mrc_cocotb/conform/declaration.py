"""Loading a user's adapter, refusing a faulty one, and what follows from its declaration."""

from __future__ import annotations

import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Any

from mrc_cocotb.conform.adapter import FEATURES, Adapter
from mrc_driver.config import MPR_UNIT, MTUS
from mrc_driver.dialect import DIALECTS
from mrc_sim.errors import InputError

_MODULE = "mrc_conform_adapter"


def abilities(adapter: type[Adapter]) -> set[str]:
    """All that a test may need: the features, and what the limits allow."""
    implied = {
        "ipv4": adapter.ipv4,
        "ipv6": adapter.ipv6,
        "dscp_trimmed_lasthop": adapter.dscp_trimmed_lasthop is not None,
        "max_wimm >= 1": adapter.max_wimm >= 1,
        "max_wimm >= 2": adapter.max_wimm >= 2,
        "mpr >= 256": adapter.mpr >= 256,
        "qps >= 2": adapter.qps >= 2,
        "two ports": len(adapter.ports) >= 2,
    }
    return {*adapter.features, *(name for name, has in implied.items() if has)}


def load_adapter(path: Path) -> type[Adapter]:
    """The one subclass of `Adapter` that the file defines. It may import files beside it."""
    if not path.is_file():
        raise InputError(f"cannot read the adapter {path}: no such file")
    spec = importlib.util.spec_from_file_location(_MODULE, path.absolute())
    if not spec or not spec.loader:
        raise InputError(f"the adapter {path} must be a .py file")
    sys.path.append(str(path.absolute().parent))
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    try:
        with redirect_stdout(sys.stderr):  # Our stdout may be JSON.
            spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"the adapter {path} does not import: {describe(error)}") from None
    found = {
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Adapter) and value.__module__ == _MODULE
    }
    if len(found) != 1:
        raise InputError(
            f"{path} must define one subclass of mrc_cocotb.conform.Adapter, not {len(found)}"
        )
    adapter = found.pop()
    for complaint in _complaints(adapter):
        raise InputError(f"{path}: {adapter.__name__} {complaint}")
    return adapter


def describe(error: BaseException) -> str:
    """An exception in a user's code, with the last line of the adapter that it passed."""
    lines = [
        line
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == _MODULE
    ]
    return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")


def _whole(low: int, high: int) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, int) and low <= value <= high


def _complaints(adapter: type[Adapter]) -> Iterator[str]:
    def sound_macs(macs: Any) -> bool:
        each = [macs] * len(adapter.ports) if isinstance(macs, int) else macs
        return len(each) == len(adapter.ports) and all(map(_whole(0, 2**48 - 1), each))

    def sound_ports(ports: Any) -> bool:
        return bool(ports) and all(
            not isinstance(pair, str) and [type(name) for name in pair] == [str, str]
            for pair in ports
        )

    dscp = _whole(0, 63)
    rules: list[tuple[str, str, Callable[[Any], object]]] = [
        ("clock reset", "a signal's name", lambda v: isinstance(v, str)),
        ("clock_ns patience_us", "from 0.01 to 1,000,000", lambda v: 0.01 <= v <= 1e6),
        ("reset_level bitmap_reversed", "0 or 1", _whole(0, 1)),
        ("ports", "a list of (input prefix, output prefix)", sound_ports),
        ("features", f"a set of {', '.join(FEATURES)}", lambda v: set(v) <= set(FEATURES)),
        ("features", "a set with a role in it", lambda v: {"responder", "requestor"} & set(v)),
        ("mtu", f"one of {', '.join(map(str, MTUS))}", lambda v: isinstance(v, int) and v in MTUS),
        ("mpr", "a multiple of 128", lambda v: _whole(1, 255 * MPR_UNIT)(v) and not v % MPR_UNIT),
        ("max_wimm", "from 0 to 127", _whole(0, 127)),
        ("qps", "1 or more", _whole(1, 1 << 24)),
        ("mac", "a 48-bit number, or one for each port", sound_macs),
        ("ipv4", "an IPv4 address or None", lambda v: v is None or IPv4Address(v)),
        ("ipv6", "an IPv6 address, unless `ipv4` is set", lambda v: v or adapter.ipv4),
        ("ipv6", "an IPv6 address or None", lambda v: v is None or IPv6Address(v)),
        ("dialect", f"one of {', '.join(DIALECTS)}", lambda v: v in DIALECTS),
        ("p_key control_p_key", "a 16-bit number", _whole(0, 0xFFFF)),
        ("dscp_no_trim dscp_control", "from 0 to 63", dscp),
        (
            "dscp_trimmable dscp_trimmed dscp_trimmed_lasthop",
            "from 0 to 63, or None",
            lambda v: v is None or dscp(v),
        ),
    ]
    for names, wanted, sound in rules:
        for name in names.split():
            try:
                good = sound(getattr(adapter, name))
            except (TypeError, ValueError):
                good = False
            if not good:
                yield f"has `{name}` = {getattr(adapter, name)!r}; it must be {wanted}"

    needed = ["connect", "register"]
    if "responder" in adapter.features:
        needed += ["read", "post_receive", "poll"] if adapter.max_wimm else ["read"]
    if "requestor" in adapter.features:
        needed += ["post_write", "poll"]
    for name in needed:
        if getattr(adapter, name) is getattr(Adapter, name) or not callable(getattr(adapter, name)):
            yield f"lacks the method `{name}`"
