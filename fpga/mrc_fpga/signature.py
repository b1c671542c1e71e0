"""The core's ports, found without the time that elaborating it takes."""

from __future__ import annotations

from typing import Any

from amaranth.lib import wiring

from mrc_driver.config import NicConfig
from mrc_rtl.nic import MrcNic


def core_signature(config: NicConfig) -> wiring.Signature:
    """The ports of `mrc_nic`, but for `clk` and `rst`."""
    nic: Any = MrcNic(config)
    nic._MustUse__silence = True  # it is never elaborated, on purpose
    signature: wiring.Signature = nic.signature
    return signature
