"""Finds the SRv6 QP whose peer sent an endpoint request, so that the answer can take its paths."""

from enum import auto

from amaranth.hdl import Cat, Module, Signal

from mrc_driver.commands import Op
from mrc_driver.config import NicConfig
from mrc_rtl.host.contract import Table
from mrc_rtl.lib.bits import any_by_part, tree
from mrc_rtl.lib.block import Struct
from mrc_rtl.lib.steps import Steps, wait


class Step(Steps):
    PEER_START = auto()
    PEER_READ_LIST = auto()
    PEER_FIRST = auto()
    PEER_FOLLOW = auto()
    PEER_READ = auto()
    PEER_LINK = auto()
    PEER_COMPARE = auto()
    PEER_TEST = auto()


class PeerSearch:
    """7.4.7: a request's source address selects the EV format of its answer.

    These steps of the commit stage walk a list that the driver keeps, at 4 cycles for a QP. They
    are entered at PEER_START with the address in `ask`, and leave `context` at the QP that is
    found. `path` is the entry of `context`, two cycles later.
    """

    def __init__(
        self, m: Module, config: NicConfig, bus: Struct, context: Signal, path: Struct, ask: Struct
    ) -> None:
        self._m, self._context, self._ask = m, context, ask
        self._peers = Table(m, config, bus, Op.SET_PEER, wipe=("first", "next")).read(context)
        mismatch = Cat(ask.dest_ip ^ path.dest_ip, ask.ipv6 ^ path.ipv6)
        self._differs = Signal(4, name="peer_differs", reset_less=True)
        m.d.sync += self._differs.eq(any_by_part(mismatch, 4))

    def steps(self, found: Steps, otherwise: Steps) -> None:
        m, context, address, bits = self._m, self._context, self._ask.dest_ip, len(self._context)
        link = Signal(bits + 1, name="peer_link", reset_less=True)
        # Bounded, as the host could have made a loop.
        tried = Signal(bits + 1, name="peers_tried", reset_less=True)

        def follow() -> None:
            m.d.sync += [context.eq(link - 1), tried.eq(tried + 1)]
            m.next = Step.PEER_READ
            with m.If((link == 0) | tried[-1]):
                m.next = otherwise

        with m.State(Step.PEER_START):
            parts = [address[at : at + bits] for at in range(0, len(address), bits)]
            m.d.sync += [context.eq(tree(lambda a, b: a ^ b, parts)), tried.eq(0)]
            m.next = Step.PEER_READ_LIST
        wait(m, Step.PEER_READ_LIST, Step.PEER_FIRST)
        with m.State(Step.PEER_FIRST):
            m.d.sync += link.eq(self._peers.first)
            m.next = Step.PEER_FOLLOW
        with m.State(Step.PEER_FOLLOW):
            follow()
        wait(m, Step.PEER_READ, Step.PEER_LINK)
        with m.State(Step.PEER_LINK):
            m.d.sync += link.eq(self._peers.next)
            m.next = Step.PEER_COMPARE
        wait(m, Step.PEER_COMPARE, Step.PEER_TEST)
        with m.State(Step.PEER_TEST):
            with m.If(self._differs.any()):
                follow()
            with m.Else():
                m.next = found
