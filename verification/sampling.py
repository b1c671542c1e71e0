"""Counts the test plan's cover points in a trace. Only what the RTL did is looked at."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from enum import IntEnum
from pathlib import Path

from mrc_driver import registers
from mrc_driver.commands import Op, QpState
from mrc_driver.config import MPR_UNIT
from mrc_driver.rings import CQE, CqeKind, Status
from mrc_driver.trace import RequestorEvent, ResponderEvent
from mrc_driver.verdict import Verdict
from mrc_golden.serial import psn_diff
from mrc_golden.wire import formats
from mrc_golden.wire.packets import WRITES, Opcode, Reason, Syndrome
from mrc_sim.fabric import Packet
from mrc_sim.lockstep.trace_file import Record, TraceReader

_COUNTERS = {register.offset: name for name, register in registers.COUNTERS.items()}
_AT_ONCE = 6  # cycles between two commits, within which the second was chosen during the first


def sample(path: Path) -> Counter[str]:
    points: Counter[str] = Counter()
    states: dict[tuple[str, int], Record] = {}
    latest: dict[str, Record] = {}
    arrived: dict[int, list[bytes]] = {}
    with closing(TraceReader(path)) as reader:
        for r in reader.records(reader.header()):
            kind = r["kind"]
            if kind in ("requestor", "responder"):
                before = states.get((kind, r["context"]), r)
                found = _engine(r, before, latest.get(kind))
                points.update(f"{kind} {name}" for name, hit in found.items() if hit)
                states[kind, r["context"]] = latest[kind] = r
            elif kind == "rx":
                arrived.setdefault(r["plane"], []).append(r["data"])
            elif kind.startswith("lane"):
                frame = arrived[int(kind[4:])].pop(0)
                points[f"lane {Verdict(r['verdict']).name}"] += 1
                if r["verdict"] in (Verdict.REQUEST, Verdict.RESPONSE):
                    points.update(f"rx {name}" for name in _frame(frame))
            else:
                points.update(_pins(r))
    return points


def _name(members: type[IntEnum], value: int) -> str:
    return members(value).name if value in list(members) else "reserved"


def _pins(r: Record) -> Iterator[str]:
    kind = r["kind"]
    if kind == "tx":
        yield from (f"tx {name}" for name in _frame(r["data"]))
    elif kind == "ring_write":
        entry = CQE.unpack(int.from_bytes(r["data"], "little"))
        yield f"cqe {CqeKind(entry['kind']).name}"
        if entry["kind"] == CqeKind.SEND:
            yield f"cqe status {Status(entry['status']).name}"
    elif kind in ("dma_read", "dma_write"):
        if (r["addr"] + len(r["data"])) % 4096 == 0:
            yield f"dma {kind[4:]} to a page end"
        yield f"dma {kind[4:]} at byte {r['addr'] % 8}"
    elif kind == "ring_read" and r["error"]:
        yield "dma ring read fails"
    elif kind == "reg_read" and r["addr"] in _COUNTERS and r["value"]:
        yield f"counter {_COUNTERS[r['addr']]}"
    elif kind == "command":
        yield f"command {Op(r['op']).name}"
    elif kind == "irq" and r["level"]:
        yield "irq rises"


def _frame(frame: bytes) -> Iterator[str]:
    packet = Packet(0, 0, frame, 0)
    if packet.opcode is None:
        yield "not MRC"
        return
    opcode, body = packet.opcode, frame[packet.udp + 20 :]
    yield _name(Opcode, opcode)
    outer = {0: "", 40: "SRv6 "}.get(packet.inner - packet.outer, "SRH ")
    yield f"{outer}IPv{frame[packet.inner] >> 4}"
    if packet.outer > 14:
        yield "VLAN"
    if opcode in WRITES:
        yield f"pad {frame[packet.udp + 9] >> 4 & 3}"
        if not frame[packet.udp + 16] & formats.TS:
            yield "write without TSETH"
        if opcode == Opcode.WRITE_FIRST:
            yield f"PMTU {packet.payload_bytes}"
        elif not packet.payload_bytes:
            yield "empty write"
    elif opcode == Opcode.ACK:
        yield f"AETH {_name(Syndrome, body[0])}"
    elif opcode == Opcode.NACK:
        yield f"NACK {_name(Reason, body[2])}"
    elif opcode == Opcode.SACK:
        bits, offset, _, _, _, _, mpr, base, _, _, _, cc = formats.SETH.unpack_from(body)
        found = {
            f"m {bits >> 5 & 3}": True,
            "marked": bits >> 5 & 3 == 1,
            "for a probe": bits & 2,
            "for a resend": packet.rtx,
            "for a duplicate": offset < 0 and not bits & 2,
            "of a later slice": base > 0,
            "with mpr": mpr,
            "with a penalty": cc >> 24 & 0x7F,
            "restoring cwnd": cc >> 31,
        }
        yield from (f"SACK {name}" for name, hit in found.items() if hit)


def _engine(r: Record, before: Record, latest: Record | None) -> dict[str, object]:
    """`before` is the QP's last event, and `latest` the engine's."""
    running = r["state"] == before["state"] == QpState.RUNNING
    was_reset = before["state"] == QpState.RUNNING and r["state"] == QpState.RESET
    at_once = latest is not None and r["cycle"] - latest["cycle"] <= _AT_ONCE
    same = latest is not None and latest["context"] == r["context"]
    events = RequestorEvent if r["kind"] == "requestor" else ResponderEvent
    found: dict[str, object] = {
        f"event {events(r['event']).name}": True,
        "same QP at once": at_once and same,
        "other QP at once": at_once and not same,
        "PSN wraps": running and r["cack_psn"] < before["cack_psn"],
    }
    if r["kind"] == "responder":
        return found | {
            "MSN wraps": running and r["msn"] < before["msn"],
            "RQMSN wraps": running and r["rqmsn"] < before["rqmsn"],
            "holds a gap": r["ooo_count"],
            "holds 64 or more": r["ooo_count"] >= 64,
            "passes 32 or more at once": running
            and psn_diff(r["cack_psn"], before["cack_psn"]) > 31,
            "completes several receives at once": running and r["rqmsn"] > before["rqmsn"] + 1,
            "is reset with a gap": was_reset and before["ooo_count"],
        }
    out = psn_diff(r["next_psn"], r["cack_psn"]) - 1
    sends = running and r["event"] == RequestorEvent.SEND and r["chose"]
    return found | {
        "ring index wraps": running and r["fetched"] < before["fetched"],
        "clock wraps": running and r["now"] < before["now"],
        "window is full": sends and out == r["mpr"] * MPR_UNIT,
        "mpr grows": running and r["mpr"] > before["mpr"],
        "mpr shrinks": running and r["mpr"] < before["mpr"],
        "has all SACKed and waits for an ACK": running
        and not out
        and r["acked_psn"] != r["cack_psn"],
        "has an empty plane": r["empty_planes"],
        "sends with a port down": sends and r["ports"] in (1, 2),
        "cwnd grows": running and r["cwnd"] > before["cwnd"] > 0,
        "cwnd shrinks": running and r["cwnd"] < before["cwnd"],
        "cwnd is full": sends and r["cwnd"] <= r["inflight"] < 1 << 31,
        "has 32 immediates out": r["wimm"] == 32,
        "is reset with packets out": was_reset and before["inflight"],
    }
