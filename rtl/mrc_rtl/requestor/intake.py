"""Checks each fetched work request, for all banks."""

from typing import Any

from amaranth.hdl import Module, Mux, Signal
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from mrc_driver.commands import Op
from mrc_driver.config import MAX_MESSAGE, MAX_SGES, NicConfig
from mrc_driver.rings import Status, WqeOp
from mrc_rtl.host.contract import COMMAND_BUS, Table, low, mtu_bits
from mrc_rtl.host.regions import RegionCheck
from mrc_rtl.host.ring_port import FETCHED
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Block, Fields, assign, copy, view
from mrc_rtl.requestor.cutter import MESSAGE

CHECKED = data.StructLayout(
    {
        "context": 14,
        "slot": 14,
        "further_packets": 23,
        "last_length": 13,
        "immediate": 1,
        "signalled": 1,
        "status": 4,
    }
)
"""What a QP needs to know of a work request. The rest goes straight to the cutter."""


class Intake(Block):
    """The entries of the gather list go through the region check one after another.

    Latency: 3 cycles with one entry, and 5 with more. Throughput: 1 per 4 or 6 cycles.
    """

    def __init__(self, config: NicConfig) -> None:
        self._config = config
        super().__init__(
            {
                "bus": In(COMMAND_BUS),
                "i": In(stream.Signature(FETCHED)),
                "o": Out(stream.Signature(CHECKED)),
                "store": Out(stream.Signature(MESSAGE, always_ready=True)),
                "idle": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config, fetched, wqe = self._config, self.i.payload, self.i.payload.wqe
        context = low(fetched.context, config.qps)
        path = Table(m, config, self.bus, Op.SET_PATH, "pd", "log_mtu").read(context)
        options = Table(m, config, self.bus, Op.SET_REQUESTOR, "max_wimm").read(context)
        m.submodules.regions = regions = RegionCheck(config, remote=False)
        m.d.comb += assign(regions, bus=self.bus, pd=path.pd)

        message, checked = view(MESSAGE, "message"), view(CHECKED, "checked")
        total, stored = Signal(34, name="message_length", reset_less=True), view(MESSAGE, "stored")
        flags = ("known", "any_bytes", "too_long", "denied")
        x = Fields(
            "wqe", {"used": MAX_SGES, "final_byte": 31, "log_mtu": 3, **dict.fromkeys(flags, 1)}
        )
        immediate = wqe.op == WqeOp.WRITE_IMM
        m.d.sync += [x.used[n].eq(wqe[f"length{n}"] != 0) for n in range(MAX_SGES)]
        m.d.sync += assign(
            x,
            known=~fetched.error & Mux(immediate, options.max_wimm != 0, wqe.op == WqeOp.WRITE),
            log_mtu=mtu_bits(path.log_mtu),
            any_bytes=x.used.any(),
            too_long=total > MAX_MESSAGE,
            final_byte=total - x.used.any(),
        )
        m.d.comb += [self.o.payload.eq(checked), self.store.payload.eq(stored)]
        m.d.comb += [
            *copy(stored, message, ("addresses", "ends")),
            *assign(stored, va=wqe.remote_address, r_key=wqe.r_key, immdt=wqe.immediate),
            stored.immediate.eq(checked.immediate),
        ]
        with m.If(self.o.ready):
            m.d.sync += self.o.valid.eq(0)

        def look_up(n: int) -> None:
            length = wqe[f"length{n}"]
            m.d.comb += assign(
                regions, key=wqe[f"l_key{n}"], address=wqe[f"address{n}"], length=length
            )
            end = named(m, total + length) if n else length
            m.d.sync += [total.eq(end), message.ends[n].eq(end)]

        def judge(n: int) -> Any:
            denied = named(m, x.denied | x.used[n] & ~regions.allowed)
            m.d.sync += [message.addresses[n].eq(regions.bus_address), x.denied.eq(denied)]
            return denied

        def conclude(denied: Any) -> None:
            status = Mux(denied, Status.LOC_PROT_ERR, Status.SUCCESS)
            status = Mux(x.too_long, Status.LOC_LEN_ERR, status)
            m.d.sync += [self.o.valid.eq(1), *copy(checked, fetched, ("context", "slot"))]
            m.d.sync += assign(
                checked,
                further_packets=x.final_byte[8:] >> x.log_mtu,
                last_length=(x.final_byte & ~(-256 << x.log_mtu))[:12] + x.any_bytes,
                immediate=immediate,
                signalled=wqe.signalled,
                status=Mux(x.known, status, Status.LOC_QP_OP_ERR),
            )
            m.next = "STORE"

        with m.FSM(name="step"):
            with m.State("FIRST"):
                look_up(0)
                m.d.sync += x.denied.eq(0)
                m.d.comb += self.idle.eq(~self.o.valid)
                with m.If(self.i.valid & ~self.bus.hold & (self.o.ready | ~self.o.valid)):
                    m.next = "SECOND"
            with m.State("SECOND"):
                look_up(1)
                m.next = "THIRD"
            with m.State("THIRD"):
                look_up(2)
                denied = judge(0)
                m.next = "JUDGE_SECOND"
                with m.If(x.used[1:] == 0):
                    conclude(denied)
            with m.State("JUDGE_SECOND"):
                judge(1)
                m.next = "JUDGE_THIRD"
            with m.State("JUDGE_THIRD"):
                conclude(judge(2))
            with m.State("STORE"):
                m.d.comb += [self.store.valid.eq(1), self.i.ready.eq(1)]
                m.next = "FIRST"
        return m
