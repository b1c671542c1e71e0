"""Finds the SRv6 QP whose peer sent an endpoint request, so that the answer can take its paths."""

from typing import Any

from amaranth.hdl import Cat, Module, Signal

from mrc_driver.commands import Op
from mrc_driver.config import NicConfig
from mrc_rtl.host.contract import Table
from mrc_rtl.lib.bits import tree


class PeerSearch:
    """Steps of the commit stage. They walk a list that the driver keeps, at 4 cycles for a QP.

    Entered at PEER_START with the address in `ask`. They leave `context` at the QP that is found.
    `path` is the entry of `context`, a cycle later.
    """

    def __init__(
        self, m: Module, config: NicConfig, bus: Any, context: Any, path: Any, ask: Any
    ) -> None:
        self._m, self._context, self._ask = m, context, ask
        self._peers = Table(m, config, bus, Op.SET_PEER, wipe=("first", "next")).read(context)
        mismatch = Cat(ask.dest_ip ^ path.dest_ip, ask.ipv6 ^ path.ipv6)
        self._differs = Signal(4, name="peer_differs", reset_less=True)
        m.d.sync += self._differs.eq(Cat(mismatch[n::4].any() for n in range(4)))
        self.found = Signal(name="peer_found")

    def steps(self, then: str) -> None:
        m, context, address, bits = self._m, self._context, self._ask.dest_ip, len(self._context)
        link = Signal(bits + 1, name="peer_link", reset_less=True)
        # Bounded, as the host could have made a loop.
        tried = Signal(bits + 1, name="peers_tried", reset_less=True)
        with m.State("PEER_START"):
            parts = [address[at : at + bits] for at in range(0, len(address), bits)]
            m.d.sync += [context.eq(tree(lambda a, b: a ^ b, parts)), tried.eq(0), self.found.eq(0)]
            m.next = "PEER_READ_LIST"
        with m.State("PEER_READ_LIST"):
            m.next = "PEER_FIRST"
        with m.State("PEER_FIRST"):
            m.d.sync += link.eq(self._peers.first)
            m.next = "PEER_FOLLOW"
        with m.State("PEER_FOLLOW"):
            m.d.sync += [context.eq(link - 1), tried.eq(tried + 1)]
            m.next = "PEER_READ"
            with m.If((link == 0) | tried[-1]):
                m.next = then
        with m.State("PEER_READ"):
            m.next = "PEER_COMPARE"
        with m.State("PEER_COMPARE"):
            m.d.sync += link.eq(self._peers.next)
            m.next = "PEER_TEST"
        with m.State("PEER_TEST"):
            m.next = "PEER_FOLLOW"
            with m.If(~self._differs.any()):
                m.d.sync += self.found.eq(1)
                m.next = then
