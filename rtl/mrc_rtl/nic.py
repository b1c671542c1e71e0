"""The top level: names the blocks, joins them, and flattens the buses into ports."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from mrc_driver.config import NicConfig
from mrc_driver.trace import trace_ports
from mrc_rtl.congestion.fixed import FixedWindows
from mrc_rtl.congestion.nscc import Nscc
from mrc_rtl.congestion.slot import CongestionControl
from mrc_rtl.credits import LaneCredits
from mrc_rtl.datapath.buses import axi4_signature, axis_signature
from mrc_rtl.datapath.datapath import Datapath
from mrc_rtl.descriptors import PORT_SETTINGS
from mrc_rtl.host.commands import Commands
from mrc_rtl.host.completions import Completions
from mrc_rtl.host.fence import Fence
from mrc_rtl.host.port_table import PortTable
from mrc_rtl.host.registers import AXI_LITE, Registers
from mrc_rtl.host.ring_port import RingPort
from mrc_rtl.host.slow_path import SlowPath
from mrc_rtl.lib.bits import tree
from mrc_rtl.lib.block import Block, assign, copy
from mrc_rtl.lib.streams import Fifo
from mrc_rtl.requestor.banks import Requestor
from mrc_rtl.requestor.ports import NOTE
from mrc_rtl.responder.commit import Commit
from mrc_rtl.responder.engine import Responder
from mrc_rtl.router import Router

_NOTES = 16


def _buses(config: NicConfig) -> dict[str, Any]:
    axi, axis = axi4_signature(config.data_width), axis_signature(config.data_width)
    buses: dict[str, Any] = {"s_axil": AXI_LITE.flip(), "m_axi_ring": axi}
    for n in range(config.planes):
        buses |= {f"m_axi_data{n}": axi, f"m_axis_tx{n}": axis, f"s_axis_rx{n}": axis.flip()}
    return buses


class MrcNic(Block):
    """The whole NIC, in one clock domain. `link_up` must be synchronous to it."""

    def __init__(self, config: NicConfig, congestion: type[CongestionControl] = Nscc) -> None:
        if congestion is Nscc and not config.nscc:
            congestion = FixedWindows
        self._config, self._congestion = config, congestion
        members = {
            f"{bus}_{name}": member
            for bus, signature in _buses(config).items()
            for name, member in signature.members.items()
        }
        members |= {"link_up": In(config.planes), "irq": Out(1)}
        if config.trace:
            ports = trace_ports(config)
            members["trace_valid"] = Out(len(ports))
            members |= {f"trace_{name}": Out(layout.bits) for name, layout in ports.items()}
        super().__init__(members)

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config = self._config
        m.submodules.registers = registers = Registers(config)
        m.submodules.commands = commands = Commands(config)
        clients = config.bank_count + 1 + config.slow_path
        m.submodules.completions = completions = Completions(config, clients)
        m.submodules.port_table = port_table = PortTable(config)
        m.submodules.fence = fence = Fence(config)
        m.submodules.ring_port = ring_port = RingPort(config)
        m.submodules.requestor = requestor = Requestor(config)
        m.submodules.congestion = congestion = self._congestion(config)
        m.submodules.responder = responder = Responder(config)
        m.submodules.commit = commit = Commit(config)
        m.submodules.router = router = Router(config)
        m.submodules.credits = credits = LaneCredits(config)
        m.submodules.datapath = datapath = Datapath(config)
        # A QP fails once per life, so these two never fill.
        m.submodules.requestor_errors = requestor_errors = Fifo(range(config.qps), config.qps)
        m.submodules.commit_errors = commit_errors = Fifo(range(config.qps), config.qps)
        m.submodules.notes = notes = Fifo(NOTE, _NOTES)
        core = datapath.core

        for source, sink in (
            (registers.command, commands.command),
            (registers.sq_doorbell, requestor.doorbell),
            (registers.rq_doorbell, responder.doorbell),
            (registers.cq_doorbell, completions.doorbell),
            (registers.irq_clear, completions.irq_clear),
            (commands.requestor, requestor.command),
            (commands.responder, responder.command),
            (requestor.ring_read, ring_port.read),
            (ring_port.fetched, requestor.fetched),
            *zip([*requestor.posts, commit.post], completions.posts, strict=False),
            (completions.write, ring_port.write),
            (requestor.feedback, congestion.feedback),
            (congestion.window, requestor.window),
            (requestor.outgoing, router.i[0]),
            (commit.outgoing, router.i[1]),
            (router.o, core.tx),
            (core.read_fault, requestor.read_fault),
            (core.responses, requestor.response),
            (core.requests, responder.request),
            (responder.placement, core.placement),
            (responder.pending, commit.pending),
            (commit.reverse, requestor.reverse),
            (requestor.error, requestor_errors.i),
            (requestor_errors.o, responder.requestor_error),
            (commit.error, commit_errors.i),
            (commit_errors.o, responder.commit_error),
            (responder.note, notes.i),
            (notes.o, requestor.note),
        ):
            wiring.connect(m, source, sink)

        settings = registers.settings
        link = Signal(config.planes, init=(1 << config.planes) - 1)
        ports = Signal(config.planes)
        m.d.sync += [link.eq(self.link_up), ports.eq(link & settings.port_enable)]
        table_readers = [requestor, responder, commit, congestion, completions, router]
        between_engines = (requestor_errors, commit_errors, notes)
        counters = [requestor, responder, commit, completions, ring_port]
        ring_events = [completions.trace]
        if config.slow_path:
            m.submodules.slow_path = slow_path = SlowPath(config)
            wiring.connect(m, registers.frame_doorbell, slow_path.doorbell)
            wiring.connect(m, slow_path.post, completions.posts[-1])
            wiring.connect(m, slow_path.raw, router.raw)
            for ours, theirs in zip(slow_path.lanes, datapath.slow, strict=True):
                wiring.connect(m, ours, theirs)
            m.d.comb += slow_path.retry.eq(completions.doorbell.ready)
            table_readers.append(slow_path)
            counters.append(slow_path)
            ring_events.append(slow_path.trace)
        m.d.comb += [block.bus.eq(commands.bus) for block in (*table_readers, port_table)]
        for engine in (requestor, responder, commit):
            m.d.comb += assign(engine, settings=settings, now=registers.now)
        for sender, queued in zip((requestor, commit), credits.queued, strict=True):
            m.d.comb += [
                *assign(sender, ports=ports, lanes=credits.lanes),
                queued.eq(sender.queued),
            ]
        m.d.comb += [
            *copy(core.settings, settings, PORT_SETTINGS.members),
            *copy(credits, core, ("data_done", "control_done")),
            credits.tx_backlog.eq(settings.tx_backlog),
            *assign(registers, link=link, verdicts=core.verdict, drained=fence.drained),
            port_table.mac.eq(settings.mac),
            router.ports.eq(port_table.ports),
            core.macs.eq(Cat(port.mac for port in port_table.ports)),
            *assign(
                fence,
                start=commands.revoked,
                queued=requestor.queued,
                raw=(router.raw.valid & router.raw.ready) << router.raw.payload.plane,
                payload_read=core.payload_read,
                fetch=ring_port.reads_begun,
                fetched=ring_port.read_done,
                completion=completions.began,
                completed=ring_port.write_done,
            ),
            registers.counts.eq(tree(lambda a, b: a | b, [Value.cast(b.counts) for b in counters])),
            *assign(
                commands,
                mailbox=registers.mailbox,
                paused=Cat(block.idle for block in table_readers).all(),
                quiet=Cat(fifo.level == 0 for fifo in between_engines).all() & ~router.raw.valid,
                requestor_done=requestor.command_done,
                responder_done=commit.fenced,
            ),
            *assign(completions, link=link, interrupt=ring_port.interrupt),
            *assign(requestor, ring_room=ring_port.read_room, feedback_room=congestion.room),
            *assign(commit, seal=responder.seal, written=core.written),
            self.irq.eq(completions.irq),
        ]

        m.d.sync += responder.room.eq(commit.room & (notes.level < _NOTES - 6))

        inner = {"s_axil": registers.axil, "m_axi_ring": ring_port.axi}
        for n in range(config.planes):
            inner |= {f"m_axi_data{n}": datapath.axi[n], f"m_axis_tx{n}": datapath.tx[n]}
            inner[f"s_axis_rx{n}"] = datapath.rx[n]
        for bus, signature in _buses(config).items():
            for name, member in signature.members.items():
                outside, inside = getattr(self, f"{bus}_{name}"), getattr(inner[bus], name)
                m.d.comb += outside.eq(inside) if member.flow is Out else inside.eq(outside)

        if config.trace:
            blocks: dict[str, Any] = {"command": commands, "responder": responder}
            blocks |= {"commit": commit, "requestor": requestor}
            events = {name: (b.trace.valid, b.trace.payload) for name, b in blocks.items()}
            last = ring_events[-1]
            events["ring"] = (
                Cat(event.valid for event in ring_events).any(),
                Mux(last.valid, last.payload, completions.trace.payload),
            )
            events |= {f"lane{n}": (v.valid, v.verdict) for n, v in enumerate(core.verdict)}
            for n, name in enumerate(trace_ports(config)):
                valid, payload = events[name]
                m.d.comb += [
                    self.trace_valid[n].eq(valid),
                    getattr(self, f"trace_{name}").eq(payload),
                ]
        return m
