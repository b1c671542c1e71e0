"""The contract with the host, and the driver that keeps it."""

from mrc_driver.config import PRESETS, ConfigError, NicConfig, preset
from mrc_driver.congestion import CcProfile, FixedWindow, Nscc
from mrc_driver.cq import Completion, CompletionOp, CompletionQueue
from mrc_driver.device import Device, DriverError, read_config
from mrc_driver.dialect import DIALECTS, Dialect
from mrc_driver.entropy import Ev, EvField, EvMode, auto_evs, expand, generated_evs
from mrc_driver.events import EvChanged, PortsChanged, ProbeAnswered, QpFailed
from mrc_driver.memory import MemoryRegion, Sge
from mrc_driver.nic import Nic
from mrc_driver.profile import EvProfile, EvState
from mrc_driver.profile_state import ProfileState
from mrc_driver.qp import QueuePair, State
from mrc_driver.qp_options import QpAddress, QpOptions
from mrc_driver.rings import Status
from mrc_driver.serial_device import SerialDevice

__all__ = [
    "DIALECTS",
    "PRESETS",
    "CcProfile",
    "Completion",
    "CompletionOp",
    "CompletionQueue",
    "ConfigError",
    "Device",
    "Dialect",
    "DriverError",
    "Ev",
    "EvChanged",
    "EvField",
    "EvMode",
    "EvProfile",
    "EvState",
    "FixedWindow",
    "MemoryRegion",
    "Nic",
    "NicConfig",
    "Nscc",
    "PortsChanged",
    "ProbeAnswered",
    "ProfileState",
    "QpAddress",
    "QpFailed",
    "QpOptions",
    "QueuePair",
    "SerialDevice",
    "Sge",
    "State",
    "Status",
    "auto_evs",
    "expand",
    "generated_evs",
    "preset",
    "read_config",
]
