"""Verbs contexts on golden NICs, on the RTL or on boards, so that one script runs on all three."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from mrc_driver import Device, QpOptions, SerialDevice
from mrc_driver.scalars import plain
from mrc_driver.verbs import Context
from mrc_sim.engines.engine import Engine
from mrc_sim.engines.verilated.engine import open_engine
from mrc_sim.errors import InputError
from mrc_sim.hosts.host import KernelTimer, open_card, open_nic
from mrc_sim.scenario import Scenario, defaults, parse_scenario
from mrc_sim.traffic.network import Network

VARIABLE = "MRC_DEVICES"
# A generous guess for two ECPIX-5 boards on one cable; no board has been measured.
_BOARD_RTT_NS = 150_000
# A report takes milliseconds of the serial line.
_BOARD_REPORT_NS = 1e9
_LEAST_WAIT_US = 100_000


@contextmanager
def open_devices(
    count: int = 2,
    *,
    on: str | Sequence[Device] | None = None,
    out: Path | str = "out/devices",
    **tables: Any,
) -> Iterator[list[Context]]:
    """`count` NICs that reach each other. `on` is by default $MRC_DEVICES, or else "golden".

    It is "golden"; "rtl", the Verilog in lockstep, with traces in `out`; serial ports with commas
    between them; or `Device`s. `tables` are a scenario's `seed`, `nic`, `fabric` and `fault`, on
    preset `tiny` by default. Of those, boards take only `nic`'s `mtu`, `ip` and `dialect`.
    """
    count = plain(count)
    scenario = _scenario(count, _plain_table(tables))
    chosen = (os.environ.get(VARIABLE, "").strip() or "golden") if on is None else on
    with ExitStack() as stack:
        if isinstance(chosen, str) and chosen.lower() in ("golden", "rtl"):
            engine = Engine(scenario)
            if chosen.lower() == "rtl":
                engine = stack.enter_context(closing(open_engine(scenario, Path(out), check=True)))
            contexts = stack.enter_context(_simulated(engine, count, chosen.lower() == "rtl"))
        else:
            contexts = _boards(chosen, count, scenario, stack)
        yield [stack.enter_context(context) for context in contexts]


def _plain_table(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain_table(inner) for name, inner in value.items()}
    return [_plain_table(inner) for inner in value] if isinstance(value, list) else plain(value)


def _scenario(count: int, tables: dict[str, Any]) -> Scenario:
    for name in tables.keys() - {"seed", "nic", "fabric", "fault"}:
        raise InputError(f"open_devices takes seed, nic, fabric and fault, not {name!r}")
    if count < 1:
        raise InputError(f"open_devices opens at least 1 device, not {count}")
    nic = {"preset": "tiny", "rtl_hosts": list(range(count)), **tables.get("nic", {})}
    fabric = {"hosts": max(2, count), **tables.get("fabric", {})}
    scenario = parse_scenario(tables | {"nic": nic, "fabric": fabric})
    if scenario.fabric.hosts < count:
        raise InputError(f"fabric.hosts: must be at least {count}, one for each device")
    if scenario.nic.transport != "mrc":
        raise InputError('nic.transport: the driver speaks only "mrc"')
    if scenario.nic.evs is not None:
        raise InputError("nic.evs: a script chooses its EVs with `create_ev_profile`")
    return scenario


@contextmanager
def _simulated(engine: Engine, count: int, rtl: bool) -> Iterator[list[Context]]:
    network, scenario = Network(engine), engine.scenario
    parts = network.plug_in(range(count))
    nics = [
        open_card(card, memory, host, scenario, KernelTimer(engine.kernel))
        for host, memory, card in parts
    ]
    network.start()
    options = network.program_options
    # The RTL would take hours over the seconds of the driver's retries.
    retries_us = defaults.retries_ns(network.options) / 1000 if rtl else _retries_us(options)
    timeout_us = max(_LEAST_WAIT_US, retries_us)
    yield [
        Context(
            nic,
            options=options,
            ip_version=scenario.nic.ip,
            clock=network,
            timeout_us=timeout_us,
        )
        for nic in nics
    ]
    network.drain()
    engine.finish(drained=True)


def _retries_us(options: QpOptions) -> float:
    """Long enough that a QP which hears nothing reports its own error before a wait gives up."""
    doublings = range(1, min(options.retry_exponential, 24) + 1)
    timeouts = [options.timeout] * (1 + options.retry_linear)
    timeouts += [min(options.timeout + n, 24) for n in doublings]
    return 2 * 1.024 * sum(1 << timeout for timeout in timeouts)


def _boards(
    chosen: str | Sequence[Device], count: int, scenario: Scenario, stack: ExitStack
) -> list[Context]:
    ports = [port.strip() for port in chosen.split(",")] if isinstance(chosen, str) else []
    devices: list[Device] = [] if isinstance(chosen, str) else list(chosen[:count])
    if len(ports) + len(devices) < count:
        raise InputError(
            f"{VARIABLE} or `on` must be golden, rtl, or {count} serial ports with commas between"
            f" them, not {chosen!r}"
        )
    devices += [stack.enter_context(SerialDevice(port)) for port in ports[:count]]
    options, ip = QpOptions(mtu=scenario.nic.mtu, base_rtt_ns=_BOARD_RTT_NS), scenario.nic.ip
    nics = [
        open_nic(device, host, port_report_ns=_BOARD_REPORT_NS, dialect=scenario.nic.dialect)
        for host, device in enumerate(devices)
    ]
    timeout_us = _retries_us(options)
    return [Context(nic, options=options, ip_version=ip, timeout_us=timeout_us) for nic in nics]
