"""Work requests from fetch to completion, and how each is cut into packets."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from mrc_driver.config import MAX_MESSAGE, MAX_SGES
from mrc_driver.rings import WQE, Status, WqeOp
from mrc_golden.serial import ADDRESS_MASK, PSN_MASK
from mrc_golden.shared import Entry, Segment, Shared, mtu_of
from mrc_golden.wire.packets import Opcode, Write

# 8.3.1: a packet's nominal size is its UDP length plus 40.
# The terms are UDP, BTH, METH, TSETH, RETH, iCRC and those 40.
_NOMINAL_HEADERS = 8 + 12 + 4 + 4 + 16 + 4 + 40


@dataclass(slots=True)
class Message:
    """A work request that has been fetched and given its PSNs."""

    status: Status
    """Anything but SUCCESS stops the QP when this message's turn comes."""
    signalled: bool
    immediate: bool
    header: Write
    """The METH, RETH and ImmDt of its first packet."""
    segments: list[Segment]
    first_psn: int
    mtu: int
    last_psn: int = field(init=False)

    def __post_init__(self) -> None:
        self.last_psn = self.first_psn + max(self.header.dma_length - 1, 0) // self.mtu & PSN_MASK

    def packet(self, psn: int) -> tuple[Opcode, Write, list[Segment], int]:
        """The opcode, headers, payload and nominal size of the packet with this PSN.

        6.2.2.2: each packet but the last carries one MTU. Each has its own address, and the whole
        message's key and length.
        """
        rqmsn, msn, va, r_key, whole, immdt = self.header
        offset = (psn - self.first_psn & PSN_MASK) * self.mtu
        length, immediate = whole - offset, False
        if length > self.mtu:
            length = self.mtu
            opcode = Opcode.WRITE_MIDDLE if offset else Opcode.WRITE_FIRST
        elif self.immediate:
            opcode, immediate = Opcode.WRITE_LAST_IMM if offset else Opcode.WRITE_ONLY_IMM, True
        else:
            opcode = Opcode.WRITE_LAST if offset else Opcode.WRITE_ONLY
        payload, skip, left = [], offset, length
        for address, size in self.segments:
            if left and skip < size:
                part = left if skip + left <= size else size - skip
                payload.append(Segment(address + skip & ADDRESS_MASK, part))
                skip, left = 0, left - part
            else:
                skip -= size
        header = Write(rqmsn, msn, va + offset & ADDRESS_MASK, r_key, whole, immdt)
        return opcode, header, payload, _NOMINAL_HEADERS + 4 * immediate + length + -length % 4


@dataclass(slots=True)
class WorkQueue:
    """One QP's work requests on chip, and its ring's indices, which count modulo 2^16."""

    posted: int = 0
    fetched: int = 0
    completed: int = 0
    unsent: deque[Message] = field(default_factory=deque)
    """The first may be partly sent."""
    sent: deque[Message] = field(default_factory=deque)
    tail_psn: int = 0
    msn: int = 0
    rqmsn: int = 0

    def add(self, shared: Shared, path: Entry, max_wimm: int, entry: bytes | None) -> None:
        """Check an entry of the ring, and queue its message. None means that reading it failed."""
        wqe = WQE.unpack(int.from_bytes(entry or b"", "little"))
        immediate = wqe["op"] == WqeOp.WRITE_IMM
        entries = MAX_SGES if shared.config.gather else 1
        length = sum(wqe[f"length{n}"] for n in range(entries))
        unsupported = any(wqe[f"length{n}"] for n in range(entries, MAX_SGES))
        # 6.2.4: a bad local key, length or opcode is an error, as in RC.
        status, segments = Status.SUCCESS, []
        for n in range(entries):
            address, size = wqe[f"address{n}"], wqe[f"length{n}"]
            if size:
                region = shared.region(wqe[f"l_key{n}"], 24, path.pd, address, size)
                if region and region.local_read:
                    segments.append(Segment(address + region.offset, size))
                else:
                    status = Status.LOC_PROT_ERR
        if length > MAX_MESSAGE:
            status = Status.LOC_LEN_ERR
        if unsupported or not (max_wimm if immediate else wqe["op"] == WqeOp.WRITE):
            status = Status.LOC_QP_OP_ERR
        # 6.2.2.4: MSN numbers all messages, and RQMSN those with Immediate. In the others it is
        # undefined, and we send 0.
        self.msn = self.msn + 1 & 0xFFFF
        self.rqmsn = self.rqmsn + immediate & 0xFFFF
        header = Write(
            self.rqmsn if immediate else 0,
            self.msn,
            wqe["remote_address"],
            wqe["r_key"],
            length,
            wqe["immediate"],
        )
        message = Message(
            status, bool(wqe["signalled"]), immediate, header, segments, self.tail_psn, mtu_of(path)
        )
        self.tail_psn = message.last_psn + 1 & PSN_MASK
        self.unsent.append(message)
