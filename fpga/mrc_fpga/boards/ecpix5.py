"""LambdaConcept's ECPIX-5 with the 85F: one gigabit plane, on-chip host memory, a serial port."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from amaranth.hdl import (
    Cat,
    ClockDomain,
    ClockSignal,
    Const,
    DomainRenamer,
    Instance,
    Module,
    ResetSignal,
    Signal,
    Value,
)
from amaranth.lib import wiring
from amaranth.lib.cdc import FFSynchronizer, ResetSynchronizer
from amaranth.lib.fifo import AsyncFIFO
from amaranth.lib.wiring import In, Out

from mrc_driver.config import OPTIONAL, preset
from mrc_driver.serial_device import BAUD
from mrc_fpga import export
from mrc_fpga.boards import gmii
from mrc_fpga.boards.bridge import Bridge
from mrc_fpga.boards.core import Core
from mrc_fpga.boards.crossing import FrameFifo, from_axis, to_axis
from mrc_fpga.boards.host_memory import WORD_PORT, HostMemory
from mrc_fpga.boards.uart import Uart
from mrc_rtl.lib.block import Block

TOP = "mrc_ecpix5"
_CLOCK_MHZ = 50
# The slow path's ring would take all of the board's memory. The rest is left out to keep the
# design small enough to route quickly.
_LEFT_OUT = dict.fromkeys(("slow_path", *OPTIONAL), "false")
CONFIG = replace(preset("tiny"), planes=1, evs=8, link_gbps=1, clock_mhz=_CLOCK_MHZ).with_settings(
    _LEFT_OUT
)
DEVICE_OPTIONS = ("--um5g-85k", "--package", "CABGA554", "--speed", "8")
MEMORY_BYTES = 128 << 10
RGMII_MHZ = 125
_OSCILLATOR_MHZ, _VCO_MHZ = 100, 500
# Project Trellis's values for the charge pump and the loop filter. Left out, they are all 0.
_PLL_LOOP = {"ICP_CURRENT": 12, "LPF_RESISTOR": 8, "MFG_ENABLE_FILTEROPAMP": 1, "MFG_GMCREF_SEL": 2}
_BREAK_BITS = 32
_TX_FIFO_BEATS = 1024  # the longest frame, and most of the next
# The KSZ9031 delays its receive clock itself, but leaves the transmit clock's 2 ns to the MAC.
_TX_CLOCK_TAPS = 80  # of 25 ps

# Each port's place among the resources of amaranth-boards.
_PINS = {
    "clk100": (In(1), "clk100"),
    "button_n": (In(1), "rst"),
    "uart_rx": (In(1), "uart.rx"),
    "uart_tx": (Out(1), "uart.tx"),
    "link_led_n": (Out(1), "rgb_led.g"),
    "phy_reset_n": (Out(1), "eth_rgmii.rst"),
    "tx_clk": (Out(1), "eth_rgmii.tx_clk"),
    "tx_ctl": (Out(1), "eth_rgmii.tx_ctrl"),
    "tx_data": (Out(4), "eth_rgmii.tx_data"),
    "rx_clk": (In(1), "eth_rgmii.rx_clk"),
    "rx_ctl": (In(1), "eth_rgmii.rx_ctrl"),
    "rx_data": (In(4), "eth_rgmii.rx_data"),
}
# As it leaves reset, the PHY reads its mode from these pins. All high is RGMII at every speed.
_STRAPS = {"rx_data": {"PULLMODE": "UP"}}


class Ecpix5(Block):
    """The top level. The button resets everything; a break on the serial line, all but the PHY.

    The parameters let a simulation skip the waiting. The PHY needs 10 ms of reset.
    """

    def __init__(self, baud: int = BAUD, phy_reset_us: int = 20_000) -> None:
        self._divisor = round(CONFIG.clock_mhz * 1e6 / baud)
        self._phy_reset_cycles = phy_reset_us * _CLOCK_MHZ
        super().__init__({name: member for name, (member, _) in _PINS.items()})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        for name in ("board", "sync", "tx", "rx"):
            m.domains += ClockDomain(name)
        core, port = Core(CONFIG), WORD_PORT.create()
        m.submodules.core = core.instance()
        m.submodules.uart = uart = Uart(self._divisor)
        m.submodules.bridge = Bridge(uart, core.bus("s_axil"), port, MEMORY_BYTES)
        masters = core.bus("m_axi_ring"), core.bus("m_axi_data0")
        m.submodules.memory = HostMemory(MEMORY_BYTES, port, masters)
        m.submodules += FFSynchronizer(self.uart_rx, uart.rx, o_domain="board", init=1)
        m.d.comb += [self.uart_tx.eq(uart.tx), self.link_led_n.eq(~core.ports["link_up"])]
        self._resets(m, self._clocks(m), uart.rx)
        self._transmit(m, core)
        self._receive(m, core)
        return m

    def _clocks(self, m: Module) -> Signal:
        locked = Signal()
        m.submodules.pll = Instance(
            "EHXPLLL",
            p_CLKI_DIV=_OSCILLATOR_MHZ // _CLOCK_MHZ,
            p_CLKFB_DIV=1,
            p_FEEDBK_PATH="CLKOP",
            p_CLKOP_ENABLE="ENABLED",
            p_CLKOP_DIV=_VCO_MHZ // _CLOCK_MHZ,
            p_CLKOP_CPHASE=_VCO_MHZ // _CLOCK_MHZ - 1,
            p_CLKOS_ENABLE="ENABLED",
            p_CLKOS_DIV=_VCO_MHZ // RGMII_MHZ,
            p_CLKOS_CPHASE=_VCO_MHZ // RGMII_MHZ - 1,
            i_CLKI=self.clk100,
            i_CLKFB=ClockSignal("board"),
            i_RST=Const(0),
            i_STDBY=Const(0),
            o_CLKOP=ClockSignal("board"),
            o_CLKOS=ClockSignal("tx"),
            o_LOCK=locked,
        )
        m.d.comb += [ClockSignal().eq(ClockSignal("board")), ClockSignal("rx").eq(self.rx_clk)]
        return locked

    def _resets(self, m: Module, locked: Signal, line: Value) -> None:
        m.submodules += ResetSynchronizer(~locked | ~self.button_n, domain="board")
        waited = Signal(range(self._phy_reset_cycles + 1))
        m.d.board += self.phy_reset_n.eq(waited == self._phy_reset_cycles)
        with m.If(waited != self._phy_reset_cycles):
            m.d.board += waited.eq(waited + 1)

        break_cycles = _BREAK_BITS * self._divisor
        low_for, resetting = Signal(range(break_cycles + 1)), Signal(init=1)
        with m.If(line):
            m.d.board += low_for.eq(0)
        with m.Elif(low_for != break_cycles):
            m.d.board += low_for.eq(low_for + 1)
        m.d.board += resetting.eq(~self.phy_reset_n | (low_for == break_cycles))
        m.d.comb += ResetSignal().eq(resetting)
        m.submodules += [ResetSynchronizer(resetting, domain=name) for name in ("tx", "rx")]

    def _transmit(self, m: Module, core: Core) -> None:
        # The core's frames have no gaps, but only in its own clock.
        fifo = FrameFifo(gmii.WIDTH, _TX_FIFO_BEATS, i_domain="sync", o_domain="tx")
        mac = gmii.Transmitter()
        m.submodules.tx_fifo, m.submodules.tx_mac = fifo, DomainRenamer("tx")(mac)
        m.d.comb += from_axis(core.bus("m_axis_tx0"), fifo.i)
        wiring.connect(m, fifo.o, mac.i)
        _ddr_output(m, self.tx_clk, Const(1), Const(0), _TX_CLOCK_TAPS)
        _ddr_output(m, self.tx_ctl, mac.enable, mac.enable)
        for n in range(4):
            _ddr_output(m, self.tx_data[n], mac.data[n], mac.data[n + 4])

    def _receive(self, m: Module, core: Core) -> None:
        # The core never stalls and is over three times as fast as the wire, so this never fills.
        fifo = AsyncFIFO(width=gmii.BEAT.size, depth=16, w_domain="rx", r_domain="sync")
        mac = gmii.Receiver()
        m.submodules.rx_fifo, m.submodules.rx_mac = fifo, DomainRenamer("rx")(mac)
        rising, falling = Signal(5), Signal(5)
        for n, pad in enumerate([*self.rx_data, self.rx_ctl]):
            _ddr_input(m, pad, rising[n], falling[n])
        m.d.rx += [mac.data.eq(Cat(rising[:4], falling[:4])), mac.valid.eq(rising[4])]
        m.d.rx += mac.error.eq(rising[4] ^ falling[4])
        m.d.comb += [fifo.w_en.eq(mac.o.valid), fifo.w_data.eq(mac.o.payload)]
        m.d.comb += to_axis(fifo.r_stream, core.bus("s_axis_rx0"))
        m.submodules += FFSynchronizer(mac.link, core.ports["link_up"])


def _delay(m: Module, source: Value, sink: Value, taps: int) -> None:
    """Pins that need no delay get a cell too, so that its own latency cancels out."""
    m.submodules += Instance(
        "DELAYG", p_DEL_MODE="SCLK_ALIGNED", p_DEL_VALUE=taps, i_A=source, o_Z=sink
    )


def _ddr_output(m: Module, pad: Value, rising: Value, falling: Value, taps: int = 0) -> None:
    early = Signal()
    m.submodules += Instance(
        "ODDRX1F", i_SCLK=ClockSignal("tx"), i_RST=Const(0), i_D0=rising, i_D1=falling, o_Q=early
    )
    _delay(m, early, pad, taps)


def _ddr_input(m: Module, pad: Value, rising: Value, falling: Value) -> None:
    late = Signal()
    _delay(m, pad, late, 0)
    m.submodules += Instance(
        "IDDRX1F", i_SCLK=ClockSignal("rx"), i_RST=Const(0), i_D=late, o_Q0=rising, o_Q1=falling
    )


def verilog(top: Ecpix5) -> str:
    """nextpnr takes the PLL's loop from attributes, which `convert` leaves out."""
    attributes = ", ".join(f'{name} = "{value}"' for name, value in _PLL_LOOP.items())
    before, after = export.convert(top, TOP).split("  EHXPLLL ")
    return f"{before}  (* {attributes} *)\n  EHXPLLL {after}"


def constraints() -> str:
    """The LPF file. nextpnr derives the rates of the PLL's outputs."""
    clocks = {"clk100": _OSCILLATOR_MHZ, "rx_clk": RGMII_MHZ}
    rates = (f'FREQUENCY PORT "{port}" {mhz} MHZ;' for port, mhz in clocks.items())
    return "\n".join([*_locations(), *rates, ""])


def _locations() -> Iterator[str]:
    from amaranth_boards.ecpix5 import ECPIX585Platform

    platform = ECPIX585Platform()
    for port, (_, path) in _PINS.items():
        name, _, part = path.partition(".")
        resource = platform.lookup(name)
        signal = next(s for s in resource.ios if s.name == part) if part else resource
        attributes = {**resource.attrs, **signal.attrs, **_STRAPS.get(port, {})}
        settings = " ".join(f"{k}={v}" for k, v in attributes.items())
        sites = signal.ios[0].names
        for n, site in enumerate(sites):
            bit = f"{port}[{n}]" if len(sites) > 1 else port
            yield f'LOCATE COMP "{bit}" SITE "{site}";'
            yield f'IOBUF PORT "{bit}" {settings};'
