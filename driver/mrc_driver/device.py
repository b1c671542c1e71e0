"""What the driver needs of a NIC, and register access on top of it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

from mrc_driver import registers
from mrc_driver.commands import ARGUMENTS, Op
from mrc_driver.config import OPTIONAL, SWITCHES, NicConfig
from mrc_driver.registers import Register

PAGE_BYTES = 4096
_FENCED_SINCE = 3  # the revision that brought the `drained` register
_FENCE_READS = 200_000  # over PCIe, longer than any read of the NIC's can take before it times out


class DriverError(Exception):
    """A call that cannot be carried out. Nothing has changed."""


class Device(Protocol):
    """A NIC's registers, and the memory that it can reach.

    Register writes may be posted but stay in order, and a read waits for earlier writes.
    It may also have `free(address)`, which takes back what one `alloc` gave.
    """

    def read32(self, offset: int) -> int: ...

    def write32(self, offset: int, value: int) -> None: ...

    def alloc(self, size: int) -> int:
        """The bus address of new memory: contiguous, zeroed and aligned to 4 KiB."""

    def read(self, address: int, length: int) -> bytes: ...

    def write(self, address: int, data: bytes) -> None: ...


def read_config(read32: Callable[[int], int]) -> NicConfig:
    """The parameters that a NIC was built with."""
    found = read32(registers.ID.offset)
    if found != registers.MAGIC:
        raise DriverError(f"not an MRC NIC: its ID register reads {found:#010x}")
    values = {name: read32(r.offset) for name, r in registers.PARAMETERS.items()}
    left_out = values.pop("left_out")
    values |= {name: ~left_out >> bit & 1 for bit, name in enumerate(OPTIONAL)}
    switches = {name: bool(values.pop(name)) for name in SWITCHES}
    mhz = values.pop("clock_mhz") + values.pop("clock_extra_hz") / 1e6
    return replace(NicConfig(clock_mhz=mhz, **values), **switches)  # type: ignore[arg-type]


class Control:
    """Registers and commands of one device."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.config = read_config(device.read32)
        self.revision = self.get(registers.REVISION) or 1
        self.fences_reads = self.revision >= _FENCED_SINCE
        """Whether `fence` also waits for the NIC's reads and completions."""
        self._mailbox: dict[int, int] = {}
        self._revoked = False

    def set(self, register: Register, value: int) -> None:
        if not 0 <= value < 1 << register.bits:
            limit = (1 << register.bits) - 1
            raise DriverError(f"{register.name} must be from 0 to {limit}, not {value}")
        for word in range(register.words):
            self.device.write32(register.offset + 4 * word, value >> 32 * word & 0xFFFFFFFF)

    def get(self, register: Register) -> int:
        return int(self.device.read32(register.offset))

    def ring(self, doorbell: Register, queue: int, index: int, arm: bool = False) -> None:
        word = registers.DOORBELL.pack(queue=queue, index=index & 0xFFFF, arm=arm)
        self.device.write32(doorbell.offset, word)

    def command(self, op: Op, index: int, /, **fields: int) -> None:
        layout = ARGUMENTS[op]
        try:
            argument = layout.pack(**fields)
        except ValueError as error:
            raise DriverError(str(error)) from None
        for word in range((layout.bits + 31) // 32):
            value = argument >> 32 * word & 0xFFFFFFFF
            # The mailbox keeps its words, and table entries in a row differ in few of them.
            if self._mailbox.get(word) != value:
                self._mailbox[word] = value
                self.device.write32(registers.MAILBOX.offset + 4 * word, value)
        self.set(registers.COMMAND, registers.COMMAND_WORD.pack(op=op, index=index))
        self._revoked |= op is Op.RESET_QP or (op is Op.SET_MR and not argument)

    def refuse_on_revision_1(self, **features: int) -> None:
        """Such a NIC would ignore those of them that are not 0."""
        for name, used in features.items():
            if used and self.revision == 1:
                raise DriverError(f"this NIC is of revision 1, which cannot take a {name}")

    def require(self, feature: str, advice: str) -> None:
        """Refuse what the NIC was built without."""
        if not getattr(self.config, feature):
            raise DriverError(f"this NIC was built with {feature}=false, so {advice}")

    def fence(self) -> None:
        """Wait until every command so far has ended.

        If one reset a QP or emptied a region's entry, wait for the accesses from before it too.
        """
        if not (self._revoked and self.fences_reads):
            self.get(registers.ID)
        elif any(self.get(registers.DRAINED) for _ in range(_FENCE_READS)):
            self._revoked = False
        else:
            raise DriverError(
                "the NIC's accesses to memory do not end, so keep that memory mapped;"
                " its host bridge or a MAC has stalled"
            )


class Numbers:
    """Hands out the indices of one table, the longest unused first."""

    def __init__(self, what: str, indices: range) -> None:
        self._what = what
        self._count = len(indices)
        self._fresh = iter(indices)
        self._returned: deque[int] = deque()

    def take(self) -> int:
        index = next(self._fresh, None)
        if index is not None:
            return index
        if not self._returned:
            raise DriverError(f"all {self._count} {self._what} of this NIC are in use")
        return self._returned.popleft()

    @contextmanager
    def taking(self) -> Iterator[int]:
        """`take`, undone if the block fails, as it does when a board's memory is full."""
        index = self.take()
        try:
            yield index
        except BaseException:
            self.give_back(index)
            raise

    def give_back(self, index: int) -> None:
        self._returned.append(index)
