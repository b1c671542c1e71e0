"""What a QP has agreed with its peer, as the NIC's tables hold it."""

from __future__ import annotations

from mrc_driver.commands import Op
from mrc_driver.config import MAX_WIMM, MPR_UNIT, MTUS
from mrc_driver.congestion import AssumedRtt, FixedWindow, Nscc, ticks
from mrc_driver.profile import EvProfile
from mrc_driver.profile_state import Profile
from mrc_driver.qp_options import QpAddress, QpOptions
from mrc_driver.resources import Resources
from mrc_driver.send_queue import SendQueue
from mrc_driver.tables import stash_share


class Connection:
    """Lasts from a QP's `connect` to its next reset, and holds its EV and congestion profiles."""

    def __init__(
        self,
        resources: Resources,
        context: int,
        generation: int,
        pd: int,
        options: QpOptions,
        peer: QpAddress,
        profile: EvProfile | None,
    ) -> None:
        self._resources, self._control = resources, resources.control
        self._context, self._generation, self._pd = context, generation, pd
        config = self._control.config
        peer.check(config)
        resources.settings.ip(peer.ip.version)
        self._control.refuse_on_revision_1(
            peer_sid=peer.peer_sid,
            dscp=options.dscp is not None,
            dscp_retx=options.dscp_retx is not None,
        )
        if profile:
            resources.profiles.check(profile)
            profile.check_online()
        self._listed = False
        self.peer, self.mtu = peer, min(options.mtu, peer.mtu)
        congestion = options.congestion or Nscc(
            options.base_rtt_ns,
            config.planes * config.link_gbps,
            self.mtu,
            options.trimming,
            sack_bytes=options.sack_threshold + self.mtu,
        )
        if not (config.nscc or options.congestion):
            congestion = FixedWindow(congestion.fields()["cwnd"])
        self.profile = profile or resources.profiles.auto()
        self.cc = resources.congestion.take(congestion)
        self._profiles = [p for p in (self.profile, congestion) if isinstance(p, Profile)]
        for used in self._profiles:
            used.users += 1

    def list_peer(self) -> None:
        """Once the path is written: let the NIC find it by the peer's address."""
        if self.profile.is_srv6:
            self._resources.peers.add(self.peer.ip, self._context)
            self._listed = True

    def release(self) -> None:
        if self._listed:
            self._resources.peers.remove(self.peer.ip, self._context)
        self._resources.congestion.give_back(self.cc)
        for used in self._profiles:
            used.users -= 1

    def set_path(self, peer_ports: int) -> None:
        """Write where packets go. `peer_ports` is a mask of the planes that they may take."""
        self._control.command(
            Op.SET_PATH,
            self._context,
            dest_ip=int(self.peer.ip),
            dest_mac=self.peer.mac,
            dest_qp=self.peer.qp,
            ipv6=self.peer.ip.version == 6,
            profile=self.profile.number,
            peer_ports=peer_ports,
            log_mtu=MTUS.index(self.mtu),
            pd=self._pd,
            generation=self._generation,
            has_peer_sid=bool(self.peer.peer_sid),
            peer_sid=self.peer.peer_sid,
        )

    def set_requestor(self, options: QpOptions, sq: SendQueue, cq: int) -> None:
        o, peer, config = options, self.peer, self._control.config
        rtt, settings = o.base_rtt_ns, self._resources.settings
        dscp = (
            settings["dscp_trimmable" if o.trimming else "dscp_no_trim"]
            if o.dscp is None
            else o.dscp
        )
        dscp_retx = settings["dscp_trimmable_retx"] if o.trimming and o.dscp is None else dscp
        self._control.command(
            Op.SET_REQUESTOR,
            self._context,
            sq_base=sq.address,
            sq_log_size=sq.log_size,
            cq=cq,
            cc=self.cc,
            mpr=min(peer.mpr, config.mpr) // MPR_UNIT,
            dynamic_mpr=o.dynamic_mpr and peer.dynamic_mpr,
            trimming=o.trimming,
            ev_events=o.ev_events,
            max_wimm=min(peer.max_wimm, MAX_WIMM),
            timeout=o.timeout,
            retry_linear=o.retry_linear,
            retry_exponential=o.retry_exponential,
            reorder=ticks(o.reorder_ns or rtt / 4),
            tail_probe=ticks(o.tail_probe_ns or 1.125 * rtt),
            probe_interval=ticks(o.probe_interval_ns or 1.5 * rtt),
            sack_threshold=peer.sack_threshold,
            follow_rtt=o.reorder_ns is None and o.tail_probe_ns is None,
            follow_timeout=o.timeout_ns is None and isinstance(rtt, AssumedRtt),
            own_dscp=o.dscp is not None or o.dscp_retx is not None,
            dscp=dscp,
            dscp_retx=dscp_retx if o.dscp_retx is None else o.dscp_retx,
        )

    def set_responder(self, options: QpOptions, stash_base: int, cq: int) -> None:
        o, dialect = options, self._resources.dialect
        self._control.command(
            Op.SET_RESPONDER,
            self._context,
            mpr=(o.mpr or self._control.config.mpr) // MPR_UNIT,
            dynamic_mpr=o.dynamic_mpr and self.peer.dynamic_mpr,
            trim_nack=o.trim_nack and (dialect.per_direction or self.peer.trim_nack),
            service_time=o.service_time and (dialect.per_direction or self.peer.service_time),
            penalty=o.penalty,
            check_length=o.check_length or dialect.check_length,
            sack_threshold=o.sack_threshold,
            max_wimm=o.max_wimm,
            stash_base=stash_base,
            stash_mask=max(0, stash_share(o.max_wimm) - 1),
            cq=cq,
        )
