"""`mrc_modify_qp`: the states and attributes of verbs, on the driver's QPs."""

from __future__ import annotations

from dataclasses import replace
from ipaddress import IPv6Address
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from mrc_driver import DriverError, Nscc, QpAddress, QpOptions, QueuePair, State
from mrc_driver.config import MAX_WIMM
from mrc_driver.events import Ip
from mrc_driver.qp_options import AUTO_PSN
from mrc_driver.rings import INDEX_MODULUS
from mrc_driver.served.line import Message
from mrc_sim.live.calls import Flag, Reply
from mrc_sim.live.holdings import HeldQp, Holdings
from mrc_sim.live.station import Route, Station

_Psn = Annotated[int, Field(ge=0, lt=1 << 24)]
_FROM = {"INIT": ("RESET", "INIT"), "RTR": ("INIT",), "RTS": ("RTR", "RTS")}
_NEEDED = {"RTR": {"dest_gid", "dest_qp", "rq_psn", "mtu"}, "RTS": {"sq_psn"}}
_ALLOWED = {
    "RTR": {"max_wimm_dest", "mpr_dest", "dynamic_mpr", "trim_nack", "service_time", "dscp"},
    "RTS": {"max_wimm", "mpr", "mpr_dest", "timeout", "retry_linear", "retry_exponential"},
}


class _Changes(BaseModel):
    """The types. The driver checks the ranges that depend on the NIC."""

    model_config = ConfigDict(strict=True, extra="forbid")

    state: Literal["RESET", "INIT", "RTR", "RTS", "ERR"] = "RESET"
    dest_gid: Annotated[str, Field(pattern="^[0-9a-fA-F]{32}$")] = ""
    dest_qp: _Psn = 0
    rq_psn: _Psn = 0
    sq_psn: _Psn = 0
    mtu: int = 0
    max_wimm: Annotated[int, Field(ge=0, le=MAX_WIMM)] = 0
    max_wimm_dest: int = 0
    mpr: int = 0
    mpr_dest: int = 0
    timeout: Annotated[int, Field(ge=0, le=24)] = 0
    retry_linear: int = 0
    retry_exponential: int = 0
    dscp: int = 0
    dynamic_mpr: Flag = False
    trim_nack: Flag = False
    service_time: Flag = False


def gid_of(ip: Ip) -> str:
    return f"{int(ip) | (0xFFFF << 32 if ip.version == 4 else 0):032x}"


def first_options(station: Station, recv_depth: int) -> QpOptions:
    """Its share of the stash is known only at RTR."""
    return replace(station.options, max_wimm=min(recv_depth, 1))


def defaults(station: Station, recv_depth: int) -> Message:
    """A program that sets no MRC attribute tells its peer none, so both ends must assume these."""
    options, config = station.options, station.nic.config
    mpr, max_wimm = options.mpr or config.mpr, min(16, max(1, config.stash // config.qps))
    return {
        **{"state": "RESET", "sending": False, "dest_gid": "0" * 32, "mtu": options.mtu},
        **dict.fromkeys(("dest_qp", "rq_psn", "sq_psn", "dscp"), 0),
        **{"mpr": mpr, "mpr_dest": mpr, "max_wimm": max_wimm},
        "max_wimm_dest": max_wimm if recv_depth else 0,
        **{
            name: int(getattr(options, name))
            for name in ("timeout", "retry_linear", "retry_exponential")
        },
        **{name: getattr(options, name) for name in ("dynamic_mpr", "trim_nack", "service_time")},
    }


def position(qp: QueuePair) -> Message:
    return {"index": qp.send_queue.producer % INDEX_MODULUS, "generation": qp.generation}


def modify(holdings: Holdings, held: HeldQp, given: Message) -> Reply:
    changes = _Changes.model_validate(given).model_dump(exclude_unset=True)
    qp, station = held.qp, holdings.station
    before = "ERR" if qp.state is State.ERROR else held.attributes["state"]
    after = changes.pop("state", before)
    if before not in _FROM.get(after, (before,)) and "state" in given:
        raise DriverError(f"QP {qp.number} cannot go from {before} to {after}")
    needed = _NEEDED.get(after, set()) if after != before else set()
    allowed = _ALLOWED.get(after, set()) & ({"mpr_dest"} if after == before else changes.keys())
    for names, fault in (
        (needed - changes.keys(), "needs"),
        (changes.keys() - needed - allowed, "takes no"),
    ):
        if names:
            raise DriverError(f"going from {before} to {after} {fault} {', '.join(sorted(names))}")
    wanted = held.attributes | changes | {"state": after}

    def done() -> Message:
        held.attributes = wanted
        return position(qp)

    if after == "RESET":
        qp.reset(AUTO_PSN)
        holdings.nic.set_max_wimm(qp, min(qp.recv_depth, 1))
        wanted = defaults(station, qp.recv_depth)
    elif after == "ERR":
        qp.fail()
    elif after == "RTR" and before == "INIT":
        address = IPv6Address(int(wanted["dest_gid"], 16))
        peer = address.ipv4_mapped or address

        def connect(route: Route) -> Message:
            _connect(holdings, qp, wanted, peer, route, "dscp" in changes)
            return done()

        return holdings.when_routed(peer, connect)
    elif after != "INIT":
        if wanted["mpr_dest"] != held.attributes["mpr_dest"]:
            qp.set_mpr(wanted["mpr_dest"])
        if after == "RTS":
            start_sending(held, wanted, own_timeout="timeout" in changes)
    return done()


def _connect(
    holdings: Holdings, qp: QueuePair, wanted: Message, ip: Ip, route: Route, own_dscp: bool
) -> None:
    base, mtu = holdings.station.options, wanted["mtu"]
    shared = {name: bool(wanted[name]) for name in ("dynamic_mpr", "trim_nack", "service_time")}
    options = replace(
        qp.options,
        mtu=mtu,
        mpr=wanted["mpr_dest"],
        dscp=wanted["dscp"] if own_dscp and wanted["dscp"] else base.dscp,
        congestion=(
            replace(base.congestion, mtu=mtu)
            if isinstance(base.congestion, Nscc)
            else base.congestion
        ),
        timeout_ns=base.timeout_ns,
        **shared,
    )
    options.check(holdings.nic.config)
    qp.options = options
    holdings.nic.set_max_wimm(qp, wanted["max_wimm_dest"] if qp.recv_depth else 0)
    peer = QpAddress(
        mac=route.mac,
        ip=ip,
        qp=wanted["dest_qp"],
        first_psn=wanted["rq_psn"],
        first_msn=base.first_msn,
        mtu=mtu,
        mpr=wanted["mpr"],
        max_wimm=wanted["max_wimm"],
        sack_threshold=base.sack_threshold,
        peer_sid=route.peer_sid,
        **shared,
    )
    holdings.connect(qp, peer, route.profile, receive_only=True)


def start_sending(held: HeldQp, wanted: Message, own_timeout: bool = False) -> None:
    """Also for a QP that failed in RTR, since it is the requestor that flushes work."""
    if wanted["sending"]:
        return
    options = held.qp.options
    options = replace(
        options,
        first_psn=wanted["sq_psn"],
        timeout_ns=1024 << wanted["timeout"] if own_timeout else options.timeout_ns,
        retry_linear=wanted["retry_linear"],
        retry_exponential=wanted["retry_exponential"],
    )
    held.qp.start_sending(options, mpr=wanted["mpr"], max_wimm=wanted["max_wimm"])
    wanted["sending"] = True
