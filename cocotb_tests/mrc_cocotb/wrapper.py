"""The Verilog top around the NICs, which lets Python sleep through every cycle it can.

At each falling clock edge the wrapper knows which handshakes the next rising edge will complete.
If there is any, or the cycle count has reached `alarm`, it changes `status`: the one signal that
Python waits on. Python answers by writing `*_next` registers, which the rising edge copies to the
NIC's inputs. So there is no race on any simulator, and the NIC's logic is evaluated once a cycle.

Rules that hold in every cycle are checked here too, since Python may be asleep.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from mrc_cocotb.channels import Channel, channels
from mrc_driver.config import NicConfig
from mrc_driver.trace import trace_ports

TOP = "mrc_bench"
CYCLE_BITS = 48
PAUSE_BITS = 8


@dataclass(frozen=True)
class Wrapper:
    config: NicConfig
    nics: int
    stock: bool = False
    """Leave the NICs' bus inputs for cocotbext-axi's own models to drive."""

    @cached_property
    def channels(self) -> dict[str, Channel]:
        return channels(self.config)

    @cached_property
    def traces(self) -> dict[str, int]:
        """The width of each trace port."""
        return {name: layout.bits for name, layout in trace_ports(self.config).items()}

    @cached_property
    def ports(self) -> list[tuple[str, int, bool]]:
        """Name, width and being an input, for every port of the NIC but `clk` and `rst`."""
        return [
            *(port for channel in self.channels.values() for port in channel.ports),
            ("link_up", self.config.planes, True),
            ("irq", 1, False),
            ("trace_valid", len(self.traces), False),
            *((f"trace_{name}", width, False) for name, width in self.traces.items()),
        ]

    @cached_property
    def events(self) -> list[str]:
        """One NIC's bits of `status`, lowest first. Within a cycle, causes precede effects."""
        inward = [name for name, channel in self.channels.items() if channel.to_nic]
        outward = [name for name in self.channels if name not in inward]
        traces = [f"trace_{name}" for name in self.traces]
        return ["broken", "link", *inward, *traces, *outward, "irq"]

    @cached_property
    def rules(self) -> list[tuple[str, str]]:
        """Per bit of `broken`: what went wrong, and the Verilog for it, with `@` for the NIC."""
        rules = []
        traced = {f"trace_{name}": bit for bit, name in enumerate(self.traces)}
        for port, _, is_input in self.ports:
            if not is_input:
                when = f"@trace_valid[{traced[port]}] && " if port in traced else ""
                rules.append((f"output {port} is X or Z", f"{when}`UNKNOWN(@{port})"))
        for name, channel in self.channels.items():
            bus = channel.prefix
            if name.startswith("rx"):
                rules.append(
                    (f"{bus}ready is low: a MAC cannot wait", f"@{bus}valid && !@{bus}ready")
                )
            if name.startswith("tx"):
                rules.append((f"{bus}valid fell inside a frame", f"@{name}_inside && !@{bus}valid"))
            if not channel.to_nic:
                waited = f"@{name}_waited != 0"
                rules.append((f"{bus}valid fell before ready", f"{waited} && !@{bus}valid"))
                changed = f"{waited} && @{name}_beat != @{name}_held"
                rules.append((f"{bus}* changed while waiting for ready", changed))
        return rules

    def verilog(self) -> str:
        events = ", ".join(f"nic{nic}_events" for nic in reversed(range(self.nics)))
        width = self.nics * len(self.events)
        head = f"""\
`ifdef VERILATOR
`define UNKNOWN(signal) 1'b0
`else
`define UNKNOWN(signal) (^signal === 1'bx)
`endif
module {TOP}(input clk);
reg rst = 1, rst_next = 1;
reg [{CYCLE_BITS - 1}:0] cycle = 0, alarm = 0;
always @(posedge clk) begin rst <= rst_next; cycle <= rst ? 0 : cycle + 1; end
"""
        tail = f"""
wire [{width - 1}:0] events = {{{events}}};
reg [{width + CYCLE_BITS}:0] status = 0;
always @(negedge clk)
  if (!rst && (events != 0 || cycle >= alarm)) status <= {{events, cycle, !status[0]}};
endmodule
"""
        body = "\n".join(self._nic())
        nics = (_for_nic(body, nic) for nic in range(self.nics))
        return head + "\n".join(nics) + tail

    def visibility(self) -> str:
        """A Verilator control file. With all else private, the build is several times faster."""
        written = ["clk", "rst_next", "alarm", "*_next"]
        read = ["rst", "status", "*_beat", "*_broken", "*_irq", "*_link_up", "nic*_trace_*"]
        read += ["*_ar_waited", "*_aw_waited", "*_tx?_waited"]
        if self.stock:
            written += ["nic*_s_axi*", "nic*_m_axi*"]
        lines = [f'public_flat_rw -module "{TOP}" -var "{name}"' for name in written]
        lines += [f'public_flat_rd -module "{TOP}" -var "{name}"' for name in read]
        return "\n".join(["`verilator_config", *lines, ""])

    def _nic(self) -> Iterator[str]:
        for port, width, is_input in self.ports:
            driven = is_input and self.stock and port != "link_up"
            yield (
                f"reg [{width - 1}:0] @{port} = 0;" if driven else f"wire [{width - 1}:0] @{port};"
            )
        pins = "".join(f",\n  .{port}(@{port})" for port, _, _ in self.ports)
        yield f"mrc_nic @dut(.clk(clk), .rst(rst){pins});"
        for channel in self.channels.values():
            yield from self._channel(channel)

        planes = self.config.planes
        yield f"reg [{planes - 1}:0] @link_next = ~0, @link_now = ~0, @link_was = ~0;"
        yield "reg @irq_was = 0;"
        yield "assign @link_up = @link_now;"
        yield "always @(posedge clk) begin @link_now <= @link_next; @link_was <= @link_now; end"
        yield "always @(posedge clk) @irq_was <= !rst && @irq;"

        yield _flags("@broken", [condition for _, condition in self.rules])
        conditions = {
            "broken": "@broken != 0",
            "link": "@link_now != @link_was",
            "irq": "@irq != @irq_was",
            **{f"trace_{name}": f"@trace_valid[{bit}]" for bit, name in enumerate(self.traces)},
            **{name: f"@{c.prefix}valid && @{c.prefix}ready" for name, c in self.channels.items()},
        }
        yield _flags("@events", [conditions[event] for event in self.events])

    def _channel(self, channel: Channel) -> Iterator[str]:
        name, bus, width = f"@{channel.name}", f"@{channel.prefix}", channel.width
        payload = ", ".join(bus + field for field, _ in reversed(channel.fields))
        if self.stock or not channel.to_nic:
            yield f"wire [{width - 1}:0] {name}_beat = {{{payload}}};"
        if not channel.to_nic:
            yield f"reg [{width - 1}:0] {name}_held = 0;"
            yield f"reg [31:0] {name}_waited = 0;"
            yield f"always @(posedge clk) if (!rst && {bus}valid && !{bus}ready) begin"
            yield f"  {name}_held <= {name}_beat; {name}_waited <= {name}_waited + 1;"
            yield f"end else {name}_waited <= 0;"
        if channel.name.startswith("tx"):
            yield f"reg {name}_inside = 0;"
            yield f"always @(posedge clk) if (rst) {name}_inside <= 0;"
            yield f"  else if ({bus}valid && {bus}ready) {name}_inside <= !{bus}last;"
        if self.stock:
            return
        # Towards the NIC: {valid, beat}. From it: {cycles a beat must wait, first ready cycle}.
        top = width if channel.to_nic else CYCLE_BITS + PAUSE_BITS - 1
        yield f"reg [{top}:0] {name}_next = 0, {name}_now = 0;"
        yield f"always @(posedge clk) {name}_now <= {name}_next;"
        if channel.to_nic:
            yield f"assign {{{bus}valid, {payload}}} = {name}_now;"
        else:
            yield f"assign {bus}ready = cycle >= {name}_now[{CYCLE_BITS - 1}:0]"
            yield f"  && {name}_waited >= {name}_now[{top}:{CYCLE_BITS}];"


def _flags(name: str, conditions: list[str]) -> str:
    bits = ",\n".join(f"  ({condition}) === 1'b1" for condition in reversed(conditions))
    return f"wire [{len(conditions) - 1}:0] {name} = {{\n{bits}}};"


def _for_nic(text: str, nic: int) -> str:
    return text.replace("@", f"nic{nic}_").replace(f"always nic{nic}_(", "always @(")
