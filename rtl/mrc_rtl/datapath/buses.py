"""The AXI buses, with the specification's signal names in lower case."""

from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

ADDRESS_WIDTH = 64
BOUNDARY = 4096
"""No burst crosses a multiple of this many bytes."""
MAX_BURST_BEATS = 256
BURST_INCR = 0b01
CACHE_BUFFERABLE_MODIFIABLE = 0b0011
PROT_NONSECURE_DATA = 0b010


def _address_channel(channel: str) -> dict[str, wiring.Member]:
    return {
        f"{channel}id": Out(1),
        f"{channel}addr": Out(ADDRESS_WIDTH),
        f"{channel}len": Out(8),
        f"{channel}size": Out(3),
        f"{channel}burst": Out(2),
        f"{channel}lock": Out(1),
        f"{channel}cache": Out(4),
        f"{channel}prot": Out(3),
        f"{channel}valid": Out(1),
        f"{channel}ready": In(1),
    }


def axi4_write_signature(data_width: int) -> wiring.Signature:
    """The AW, W and B channels of `axi4_signature`."""
    return wiring.Signature(
        {
            **_address_channel("aw"),
            "wdata": Out(data_width),
            "wstrb": Out(data_width // 8),
            "wlast": Out(1),
            "wvalid": Out(1),
            "wready": In(1),
            "bid": In(1),
            "bresp": In(2),
            "bvalid": In(1),
            "bready": Out(1),
        }
    )


def axi4_read_signature(data_width: int) -> wiring.Signature:
    """The AR and R channels of `axi4_signature`."""
    return wiring.Signature(
        {
            **_address_channel("ar"),
            "rid": In(1),
            "rdata": In(data_width),
            "rresp": In(2),
            "rlast": In(1),
            "rvalid": In(1),
            "rready": Out(1),
        }
    )


def axi4_signature(data_width: int) -> wiring.Signature:
    """AXI4 as its master sees it. There is one ID, 0, so responses come in order."""
    halves = axi4_write_signature(data_width), axi4_read_signature(data_width)
    return wiring.Signature({**halves[0].members, **halves[1].members})


def axis_signature(data_width: int) -> wiring.Signature:
    """AXI-Stream as its source sees it. `tuser` on the last beat marks a bad frame."""
    return wiring.Signature(
        {
            "tdata": Out(data_width),
            "tkeep": Out(data_width // 8),
            "tvalid": Out(1),
            "tready": In(1),
            "tlast": Out(1),
            "tuser": Out(1),
        }
    )
