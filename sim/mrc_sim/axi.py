"""Host memory as the AXI slave of an RTL NIC, whichever bench clocks it."""

from mrc_sim.memory import BusError, HostMemory

OKAY, SLVERR, DECERR = 0, 2, 3
FILLER = b"\xee"
"""For lanes that hold nothing. It is not 0, so that a NIC which uses them is found out."""


def read(memory: HostMemory, address: int, length: int) -> tuple[bytes, int]:
    """The data and RRESP."""
    try:
        return memory.read(address, length), OKAY
    except BusError as error:
        return FILLER * length, _response(error)


def write(memory: HostMemory, address: int, data: bytes) -> int:
    """BRESP."""
    try:
        memory.write(address, data)
    except BusError as error:
        return _response(error)
    return OKAY


def _response(error: BusError) -> int:
    return SLVERR if error.mapped else DECERR
