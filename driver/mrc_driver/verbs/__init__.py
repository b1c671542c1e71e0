"""The driver under the names and state rules of verbs and of OCP's MRC API."""

from mrc_driver.verbs.context import Context
from mrc_driver.verbs.cq import CompletionError, Cq, WaitTimeout
from mrc_driver.verbs.memory import Access, Mr, RemoteBuffer
from mrc_driver.verbs.pd import Pd
from mrc_driver.verbs.qp import Qp, QpState, connect
from mrc_driver.verbs.served import open_device
from mrc_driver.verbs.session import Clock, WallClock

__all__ = [
    "Access",
    "Clock",
    "CompletionError",
    "Context",
    "Cq",
    "Mr",
    "Pd",
    "Qp",
    "QpState",
    "RemoteBuffer",
    "WaitTimeout",
    "WallClock",
    "connect",
    "open_device",
]
