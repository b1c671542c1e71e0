"""The tester's end of one connection, in either role."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

from mrc_cocotb.conform.adapter import Connection
from mrc_cocotb.conform.tester import TESTER_MAC, Tester
from mrc_cocotb.conform.wire import Packet
from mrc_driver import Completion
from mrc_golden.wire.packets import WRITES, Opcode

_FIRST_QP = 0x012344  # Wider than spdcid and dpdcid, which take the low 16 bits.
_ECN_CAPABLE = 2


class Peer:
    """`options` are fields of `Connection`. IPv6 is used if the design has it."""

    def __init__(self, tester: Tester, ip: int | None = None, **options: Any) -> None:
        self.tester, self.design, self.mtu = tester, tester.design, tester.design.mtu
        self.ip = ip or (6 if self.design.ipv6 else 4)
        self.own_qp = _FIRST_QP + len(tester.listeners)
        self._random = random.Random(self.own_qp)
        self._own_ip, self._design_ip = tester.addresses(self.ip)
        self.connection = Connection(TESTER_MAC, self._own_ip, self.own_qp, **options)
        tester.listeners[self.own_qp] = self.hear
        self.qp: int = tester.call("connect", self.connection, gives=int)

    def hear(self, packet: Packet) -> None:
        """Takes each packet that the design sends to this end."""
        raise NotImplementedError

    def packet(self, opcode: int, **fields: Any) -> Packet:
        """A packet to the design's QP, in the class that its opcode calls for (7.5.5.1)."""
        design = self.design
        data = opcode in WRITES or opcode == Opcode.PROBE
        return Packet(
            opcode,
            source_mac=TESTER_MAC,
            ip=self.ip,
            source_ip=int(self._own_ip),
            dest_ip=self._design_ip,
            dscp=design.dscp_no_trim if data else design.dscp_control,
            ecn=_ECN_CAPABLE * data,
            label=0x2B1D * (self.ip == 6),
            port=0xC123,
            udp_port=self.tester.dialect.udp_port,
            p_key=design.p_key if opcode in (*WRITES, Opcode.ACK) else design.control_p_key,
            qp=self.qp,
        ).but(**fields)

    def entropy(self, packet: Packet) -> int:
        """7.5.2.1: what a reply to the packet reflects. The dialect orders the halves."""
        label, port = packet.label & 0xFFFF, packet.port
        return port << 16 | label if self.tester.dialect.ev_swap else label << 16 | port

    def bitmap(self, bits: Sequence[bool]) -> int:
        """A SACK's bitmap, from its lowest PSN up."""
        ordered = reversed(bits) if self.design.bitmap_reversed else bits
        return sum(bit << n for n, bit in enumerate(ordered))

    def data(self, length: int) -> bytes:
        return self._random.randbytes(length)

    def completions(self) -> list[Completion]:
        return self.tester.completions(self.qp)
