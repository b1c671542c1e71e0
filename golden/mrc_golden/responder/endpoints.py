"""Endpoint requests and their answers. 7.3: both go to QP 2, with an id for a PSN."""

from __future__ import annotations

from collections.abc import Callable

from mrc_driver.commands import EndpointOp, Op, peer_list
from mrc_driver.rings import CqeKind
from mrc_golden.completions import Completions
from mrc_golden.shared import Entry, Shared, from_peer
from mrc_golden.wire.formats import ECN_CAPABLE
from mrc_golden.wire.packets import ENDPOINT_QP, Endpoint, Opcode, Packet, Route


class Endpoints:
    def __init__(
        self, shared: Shared, completions: Completions, bad_evs: Callable[[int, int], int]
    ) -> None:
        self._shared, self._completions, self._bad_evs = shared, completions, bad_evs

    def request(self, ask: Entry, now: int) -> Packet:
        """The packet for the argument of SEND_ENDPOINT."""
        shared = self._shared
        ecn = 0 if ask.dscp == shared.settings["dscp_control"] else ECN_CAPABLE
        route = shared.route(ask, ask.ev % shared.config.evs, ask.dscp, ecn)
        header = Endpoint(ask.op, ask.port_status_mask)
        packet = Packet(route, Opcode.ENDPOINT_REQUEST, ENDPOINT_QP, ask.id, header)
        packet.tx_timestamp = now & 0xFFFF
        return packet

    def answer(self, request: Packet, plane: int, service_time: int) -> Packet:
        """7.4.7, 7.4.8: the answer echoes the id, in the control class."""
        assert isinstance(request.header, Endpoint)
        request_id = request.psn & 0xFFFF
        # 7.4.8: the peer's ports go to the driver, which knows the QPs that they concern.
        if request.header.op == EndpointOp.PORT_STATUS:
            self._completions.event(
                CqeKind.PEER_PORTS,
                status=request.route.ipv6,
                address=request.route.source_ip,
                index=request_id,
                value=request.header.port_status_mask,
            )
        route, header = self._way_back(request, plane), Endpoint(request.header.op)
        packet = Packet(route, Opcode.ENDPOINT_RESPONSE, ENDPOINT_QP, request_id, header)
        # 7.3, 7.5.6.2: add the service time, unless the timestamp's unit is the requestor's own.
        packet.tx_timestamp = (request.tx_timestamp or 0) + service_time * (
            not request.tsr
        ) & 0xFFFF
        return packet

    def _way_back(self, request: Packet, plane: int) -> Route:
        """7.4.7: the request's source address selects the EV format of the answer.

        Policy: it is that of an SRv6 QP to this peer, and the id picks an EV of the plane's first
        row. Any other peer is reached by its address, with the request's own entropy.
        """
        shared, came, dscp = self._shared, request.route, self._shared.settings["dscp_control"]
        if (context := self._qp_to_source(request)) is not None:
            path = shared.paths[context]
            size, row = shared.config.row_size, plane * shared.config.rows_per_plane
            present = shared.ev_row(path.profile, row).present
            # A lost answer would be held against the path that was probed.
            if isinstance(request.header, Endpoint) and request.header.op != EndpointOp.PORT_STATUS:
                present = present & ~self._bad_evs(context, row) or present
            ranks = ((request.psn + n) % size for n in range(size))
            if (rank := next((r for r in ranks if present >> r & 1), None)) is not None:
                return shared.route(path, row * size + rank, dscp, 0)
        dest_mac, source_mac, vlan = shared.link(plane, came.source_mac)
        addresses = dest_mac, source_mac, came.ipv6, came.dest_ip, came.source_ip
        return Route(*addresses, dscp, 0, came.entropy, vlan=vlan)

    def _qp_to_source(self, request: Packet) -> int | None:
        shared, qps = self._shared, self._shared.config.qps
        peers = shared.tables[Op.SET_PEER]
        link = peers[peer_list(shared.config, request.route.source_ip)].first % (2 * qps)
        # Bounded, as the host could have made a loop.
        for _ in range(qps):
            if not link:
                break
            context: int = (link - 1) % qps
            if from_peer(shared.paths[context], request):
                return context
            link = peers[context].next % (2 * qps)
        return None
