"""The trace monitor as Verilog, for a bench that has no Python in it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from importlib.resources import files
from string import Template

from mrc_driver import NicConfig, registers
from mrc_driver.config import REVISION
from mrc_driver.trace import trace_ports

FILE_NAME = "mrc_trace_monitor.v"


def monitor_verilog(config: NicConfig) -> str:
    """Module `mrc_trace_monitor`, for the `trace=true` build of this configuration."""
    config = replace(config, trace=True)
    settings = json.dumps({"config": asdict(config)}, separators=(",", ":"))[1:-1]
    return Template((files(__package__) / "monitor.v.in").read_text()).substitute(
        ports=",\n".join(f"  input wire [{bits - 1}:0] {name}" for name, bits in _ports(config)),
        revision=REVISION,
        planes=config.planes,
        lanes=config.data_bytes,
        config=settings.replace('"', r"\""),
        inputs=_indented(_inputs(config)),
        traces=_indented(_traces(config)),
        outputs=_indented(_outputs(config)),
    )


def _indented(lines: Iterator[str]) -> str:
    return "\n".join(f"    {line}" for line in lines)


def _memories(config: NicConfig) -> dict[str, str]:
    """Each bus's prefix, and its number in the Verilog."""
    return {"m_axi_ring_": "RING"} | {f"m_axi_data{n}_": str(n) for n in range(config.planes)}


def _ports(config: NicConfig) -> Iterator[tuple[str, int]]:
    width, lanes, address = config.data_width, config.data_bytes, registers.ADDRESS_BITS
    lite = {"aw": {"addr": address}, "w": {"data": 32}, "ar": {"addr": address}, "r": {"data": 32}}
    memory = {
        "aw": {"addr": 64},
        "w": {"data": width, "strb": lanes, "last": 1},
        "b": {"resp": 2},
        "ar": {"addr": 64},
        "r": {"data": width, "resp": 2, "last": 1},
    }
    stream = {"t": {"data": width, "keep": lanes, "user": 1, "last": 1}}
    buses = {"s_axil_": lite} | dict.fromkeys(_memories(config), memory)
    for n in range(config.planes):
        buses |= {f"m_axis_tx{n}_": stream, f"s_axis_rx{n}_": stream}
    yield from {"clk": 1, "rst": 1, "link_up": config.planes, "irq": 1}.items()
    for bus, channels in buses.items():
        for channel, signals in channels.items():
            for signal, bits in (signals | {"valid": 1, "ready": 1}).items():
                yield bus + channel + signal, bits
    yield "trace_valid", len(trace_ports(config))
    yield from ((f"trace_{name}", layout.bits) for name, layout in trace_ports(config).items())


def _on(channel: str, action: str) -> str:
    """`@` in the action stands for the channel's prefix."""
    return f"if ({channel}valid && {channel}ready)\n      {action.replace('@', channel)}"


def _inputs(config: NicConfig) -> Iterator[str]:
    for bus, n in _memories(config).items():
        if n != "RING":
            done = f'begin record("dma_done"); field("plane", {n}); last("error", |@resp); end'
            yield _on(f"{bus}b", done)
        else:
            yield _on(f"{bus}b", "ring_answered = cycle;")
        yield f"if ({bus}arvalid) offer(READ + {n});"
        yield _on(f"{bus}ar", f"address(READ + {n}, @addr);")
        yield _on(f"{bus}r", f"read_beat({n}, @data, @resp, @last);")
    for plane in range(config.planes):
        yield _on(f"s_axis_rx{plane}_t", f"frame_beat(RX, {plane}, @data, @keep, @user, @last);")


def _traces(config: NicConfig) -> Iterator[str]:
    for bit, (name, layout) in enumerate(trace_ports(config).items()):
        yield f"if (trace_valid[{bit}]) begin"
        yield f'  record("{name}");'
        for f in layout:
            task = "last" if f.offset + f.bits == layout.bits else "field"
            yield f'  {task}("{f.name}", trace_{name}[{f.offset} +: {f.bits}]);'
        yield "end"


def _outputs(config: NicConfig) -> Iterator[str]:
    for bus, n in _memories(config).items():
        yield f"if ({bus}awvalid) offer(WRITE + {n});"
        yield _on(f"{bus}aw", f"address(WRITE + {n}, @addr);")
        yield _on(f"{bus}w", f"write_beat(WRITE + {n}, @data, @strb, @last);")
        yield f"write_if_whole({n});"
    for plane in range(config.planes):
        yield f"if (m_axis_tx{plane}_tvalid) offer(TX + {plane});"
        yield _on(f"m_axis_tx{plane}_t", f"frame_beat(TX, {plane}, @data, @keep, @user, @last);")
