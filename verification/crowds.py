"""Many senders at once on a fabric with no fault: no QP fails, and the traffic ends in time."""

from __future__ import annotations

import math
import random
from collections import Counter
from typing import Any

from mrc_driver import QpOptions, preset
from mrc_sim.engines.engine import Engine
from mrc_sim.scenario import parse_scenario, transfers
from mrc_sim.scenario.model import SWITCH_PORTS
from mrc_sim.traffic.flows import Traffic
from mrc_sim.traffic.network import Network
from verification import bottleneck
from verification.bottleneck import Load
from verification.cases import Case

PACKETS = 16_000
_PRESETS = {"tiny": 3, "100g": 4, "200g": 1, "400g": 1, "800g": 2, "1600g": 1}
_ON_RTL = {"tiny": 0.6, "100g": 0.15, "800g": 0.05}
"""The share of a preset's crowds that have RTL at the receiver and at one sender."""
_RTL_PACKETS = 2500  # the RTL is about ten times as slow
_MOST_QPS = 512
_LEAST_PACKETS = 8  # of a QP


def draw(seed: int, build: str | None = None, packets: int = PACKETS) -> Case:
    """About that many `packets`. With `build`, on that preset."""
    rng = random.Random(f"crowd {seed}")
    name = rng.choices(list(_PRESETS), list(_PRESETS.values()))[0]
    name = build or name
    mtu = rng.choice([1024, 4096]) if name == "tiny" else 4096
    job = _job(rng, preset(name).qps, min(_MOST_QPS, packets // _LEAST_PACKETS))
    hosts = job["hosts"]
    per_t0 = rng.choice([n for n in (1, 2, 4, 8, 16, 32, 64) if hosts / n < SWITCH_PORTS / 2])
    routing = rng.choice(["ecmp", "ecmp", "structured", "srv6"])
    fabric = {
        "hosts": hosts,
        "hosts_per_t0": per_t0,
        "t1_per_plane": rng.choice([max(1, per_t0 >> rng.randrange(4)), rng.randint(1, 16)]),
        "link_delay_ns": rng.choice([300, 1000, 1000, 2000]),
        "routing": routing,
        "srh": routing == "srv6" and rng.random() < 0.5,
        "trimming": rng.random() < 0.5,
    }
    nic = {
        "preset": name,
        "mtu": mtu,
        "ip": rng.choice([4, 6]),
        "first_psn": rng.choice([rng.getrandbits(24), 0xFFFFFF - rng.randrange(8)]),
        "host_latency_ns": rng.choice([0, 500]),
        "rtl_hosts": [0, hosts - 1] if rng.random() < _ON_RTL.get(name, 0) else [],
    }
    tables = {"nic": nic, "fabric": fabric, "job": [job]}
    pairs = len(transfers(parse_scenario(tables)))
    if nic["rtl_hosts"]:
        packets = min(packets, _RTL_PACKETS)
    job["bytes"] = round(packets * mtu / pairs / job["count"] * rng.uniform(0.5, 1))
    return Case(seed, tables, kind="crowd", steps=0, actions={}, defaults=rng.random() < 0.3)


def _job(rng: random.Random, per_host: int, in_all: int) -> dict[str, Any]:
    """Each size is as likely as its double. The limits are on QPs."""

    def up_to(most: int, least: int = 1) -> int:
        return round(least * math.pow(most / least, rng.random()))

    kind = rng.choice(["incast", "incast", "incast", "all_to_all", "permutation"])
    if kind == "incast":
        senders = up_to(most := min(per_host, in_all), 4)
        hosts, most_qps = senders + 1, most // senders
    elif kind == "all_to_all":
        hosts = up_to(min(per_host // 2, int(in_all**0.5)), 3)
        most_qps = min(per_host // 2, in_all // hosts) // (hosts - 1)
    else:
        hosts = up_to(min(128, in_all), 4)
        most_qps = min(per_host // 2, in_all // hosts)
    qps = rng.choice([1, up_to(most_qps)])
    count = rng.choice([1, 1, 4])
    return {"name": kind, "kind": kind, "hosts": hosts, "bytes": 0, "count": count, "qps": qps}


def run(case: Case, engine: Engine) -> Counter[str]:
    scenario, network = engine.scenario, Network(engine)
    if case.defaults:
        network.options = QpOptions(mtu=scenario.nic.mtu, trimming=scenario.fabric.trimming)
    traffic = Traffic(network)
    network.open_hosts(scenario.flow_hosts)
    traffic.set_up()
    network.start()
    traffic.start()
    flows = [flow.spec for flow in traffic.flows]
    loads = [Load(f.src, f.dst, f.bytes) for f in flows for _ in range(f.qps * f.count)]
    least_us = bottleneck.bottleneck_us(scenario, loads)
    ended = network.advance(
        lambda: not traffic.tally.running, bottleneck.allowed_us(scenario, least_us)
    )
    took_us = network.now_us
    if failed := Counter(flow.failure for flow in traffic.flows if flow.failure):
        raise AssertionError(f"flows failed on a fabric with no fault: {dict(failed)}")
    if not ended:
        raise bottleneck.too_slow(scenario, least_us)
    network.drain()
    engine.finish(drained=True)
    traffic.check_memory()
    if traffic.tally.errors:
        raise AssertionError(traffic.tally.errors[0])
    return Counter(
        crowds=1,
        crowd_qps=sum(flow.qps for flow in flows),
        crowd_writes=sum(flow.meter.packets for flow in traffic.flows),
        crowd_us=round(took_us),
        bottleneck_us=round(least_us),
    )
