"""The driver's values as JSON, for both ends of the socket."""

from __future__ import annotations

from enum import Enum
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any

from mrc_driver.congestion import AssumedRtt, FixedWindow, Nscc
from mrc_driver.cq import Completion, CompletionOp
from mrc_driver.device import DriverError
from mrc_driver.entropy import Ev, EvMode
from mrc_driver.events import EvChanged, PortsChanged, ProbeAnswered, QpFailed
from mrc_driver.profile import EvState
from mrc_driver.qp_options import AutoPsn, QpAddress, QpOptions
from mrc_driver.rings import Status

_RECORDS = (Completion, Ev, EvChanged, FixedWindow, Nscc, PortsChanged, ProbeAnswered)
_RECORDS_BY_NAME = {cls.__name__: cls for cls in (*_RECORDS, QpAddress, QpFailed, QpOptions)}
# Each of these is made again from one plain value.
_WRAPPERS = (AssumedRtt, AutoPsn, CompletionOp, EvMode, EvState, Status, frozenset, ip_address)
_WRAPPERS_BY_NAME: dict[str, Any] = {make.__name__: make for make in _WRAPPERS}


def pack(value: Any) -> Any:
    """A value of a known class becomes `{"is": CLASS, "of": CONTENTS}`."""
    name = type(value).__name__
    if isinstance(value, IPv4Address | IPv6Address):
        return {"is": ip_address.__name__, "of": str(value)}
    if _RECORDS_BY_NAME.get(name) is type(value):
        return {"is": name, "of": {field: pack(inner) for field, inner in vars(value).items()}}
    if name in _WRAPPERS_BY_NAME:
        if isinstance(value, Enum):
            return {"is": name, "of": value.value}
        return {"is": name, "of": sorted(value) if isinstance(value, frozenset) else value}
    if hasattr(value, "fields"):
        raise DriverError(f"a served NIC takes an Nscc or a FixedWindow, not a {name}")
    return [pack(inner) for inner in value] if isinstance(value, list | tuple) else value


def unpack(value: Any) -> Any:
    if isinstance(value, list):
        return [unpack(inner) for inner in value]
    if not isinstance(value, dict):
        return value
    name, contents = value["is"], value["of"]
    if name in _WRAPPERS_BY_NAME:
        return _WRAPPERS_BY_NAME[name](contents)
    return _RECORDS_BY_NAME[name](**{field: unpack(inner) for field, inner in contents.items()})
