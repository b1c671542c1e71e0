"""Endpoint operations: EV probes and port status updates."""

from ipaddress import IPv6Address

from mrc_cocotb.conform.case import responder
from mrc_cocotb.conform.sender import Sender, only
from mrc_cocotb.conform.tester import equal, require
from mrc_cocotb.conform.wire import Packet
from mrc_golden.wire.packets import ENDPOINT_QP, Opcode

SRV6_PATHS = tuple(IPv6Address(f"fcbb:bb00:1:{hop:x}:2::") for hop in range(0x100, 0x108))
SRV6_OUTERS = frozenset(map(int, SRV6_PATHS))
_PORT_STATUS, _EV_PROBE = 0, 1


def _ask(s: Sender, op: int, **fields: int) -> Packet:
    # All ports are up, whichever bit is the first.
    mask = 0xFFFFFFFF * (op == _PORT_STATUS)
    request = s.packet(Opcode.ENDPOINT_REQUEST, qp=ENDPOINT_QP, psn=0xABCD, op=op, port_mask=mask)
    request, start = request.but(**fields), len(s.tester.heard)
    s.exchange(request)
    found = only(Opcode.ENDPOINT_RESPONSE, s.tester.heard[start:])
    require(found, "no endpoint response came within the patience")
    answer = [found[0].qp, found[0].psn & 0xFFFF, found[0].op]
    equal("the response's QP, id and op", answer, [ENDPOINT_QP, request.psn, op])
    return found[0]


@responder("7.4.7", "endpoint")
def ev_probe_is_answered(s: Sender) -> None:
    _ask(s, _EV_PROBE)


@responder("7.4.7", "endpoint")
def ev_probe_may_use_a_data_class(s: Sender) -> None:
    _ask(s, _EV_PROBE, dscp=s.design.dscp_no_trim)


@responder("7.4.8", "endpoint")
def port_status_is_answered_in_the_control_class(s: Sender) -> None:
    equal("the response's DSCP", _ask(s, _PORT_STATUS).dscp, s.design.dscp_control)


@responder("7.3", "endpoint")
def endpoint_ids_have_no_order(s: Sender) -> None:
    for request_id in (500, 3, 0xFFFF, 0):
        _ask(s, _EV_PROBE, psn=request_id)


@responder("7.5.6.2", "endpoint")
def endpoint_response_echoes_the_timestamp(s: Sender) -> None:
    equal("its tx_timestamp", _ask(s, _EV_PROBE, ftype=1, tsr=1, stamp=0x4242).stamp, 0x4242)


@responder("7.5.6.2", "endpoint", "service_time", service_time=True)
def endpoint_response_has_the_service_time(s: Sender) -> None:
    s.check_service_time(_ask(s, _EV_PROBE, ftype=1, stamp=0x4242), 0x4242)
    s.check_service_time(_ask(s, _EV_PROBE, psn=1), 0)


@responder("7.4.7", "endpoint", "srv6", "ipv6", srv6_paths=SRV6_PATHS)
def endpoint_response_takes_an_srv6_path(s: Sender) -> None:
    outer = _ask(s, _EV_PROBE).outer
    require(outer in SRV6_OUTERS, "the response is on none of the SRv6 paths to its peer")
