"""How revision 2 of the NIC differed, so that its traces can still be judged.

It had one MAC address for all planes, no slow path, and no register that tells when reads end.
"""

from __future__ import annotations

from mrc_driver import registers
from mrc_driver.commands import Op
from mrc_golden import nic

_LATER_REGISTERS = (registers.DRAINED.offset, registers.PARAMETERS["slow_path"].offset)
_LATER_OPS = (Op.SET_PORT, Op.OPEN_FRAME_RING, Op.SEND_FRAME)


class Model(nic.Model):
    revision = 2

    def read32(self, offset: int) -> int:
        return 0 if offset in _LATER_REGISTERS else super().read32(offset)

    def write32(self, offset: int, value: int) -> None:
        op = registers.COMMAND_WORD.unpack(value)["op"] if offset == registers.COMMAND.offset else 0
        if op not in _LATER_OPS:
            super().write32(offset, value)
