"""Work requests, as the send ring holds them."""

from __future__ import annotations

from collections.abc import Sequence

from mrc_driver.config import MAX_MESSAGE, MAX_SGES
from mrc_driver.device import DriverError
from mrc_driver.memory import Sge
from mrc_driver.rings import WQE, WQE_BYTES, WqeOp
from mrc_driver.scalars import plain


def pack_write(
    sges: Sequence[Sge], remote_address: int, r_key: int, immediate: int | None, signalled: bool
) -> tuple[bytes, int]:
    """The ring's entry for a Write, and the length of its message."""
    length = sum(plain(sge.length) for sge in sges)
    if len(sges) > MAX_SGES:
        raise DriverError(f"a gather list has at most {MAX_SGES} entries, not {len(sges)}")
    if length > MAX_MESSAGE:
        raise DriverError(f"a message has at most {MAX_MESSAGE} bytes, not {length}")
    gather: dict[str, int] = {}
    for n, sge in enumerate(sges):
        gather |= {f"address{n}": sge.address, f"length{n}": sge.length, f"l_key{n}": sge.l_key}
    try:
        entry = WQE.pack(
            op=WqeOp.WRITE if immediate is None else WqeOp.WRITE_IMM,
            remote_address=remote_address,
            r_key=r_key,
            immediate=immediate or 0,
            signalled=signalled,
            **gather,
        )
    except ValueError as error:
        raise DriverError(str(error)) from None
    return entry.to_bytes(WQE_BYTES, "little"), int(length)
