"""Commands: how the host fills the NIC's tables and moves QPs between states."""

from enum import IntEnum

from mrc_driver.config import NicConfig
from mrc_driver.layout import Layout


class Op(IntEnum):
    """A QP is indexed by its number less 3. An unknown op or index does nothing."""

    SET_MR = 1
    """Ends only when every write admitted under the old entry has reached memory."""
    SET_CQ = 2
    SET_EV = 3
    """Index: profile * evs + EV, where EV = plane * (evs / planes) + rank."""
    SET_EV_ROW = 4
    """Index: profile * rows + row. A row is up to 32 consecutive EVs of one plane."""
    SET_CC = 5
    SET_PATH = 6
    SET_RESPONDER = 7
    SET_REQUESTOR = 8
    START_RESPONDER = 9
    START_REQUESTOR = 10
    FAIL_QP = 11
    RESET_QP = 12
    """Like SET_MR it does not wait for reads, but lowers `drained` until they have ended."""
    SEND_ENDPOINT = 13
    SET_PEER = 14
    """Finds an SRv6 QP by its peer's address, for the answer to an endpoint request."""
    SET_PORT = 15
    """Index: the plane."""
    OPEN_FRAME_RING = 16
    """Opens the slow path for receive, until reset."""
    SEND_FRAME = 17
    """Index: the plane. Does nothing before the FRAME_SENT event of the plane's last frame."""


class QpState(IntEnum):
    """The state of one engine's half of a QP."""

    RESET = 0
    RUNNING = 1
    ERROR = 2


class Algorithm(IntEnum):
    FIXED = 0
    NSCC = 1


class Encapsulation(IntEnum):
    PLAIN = 0
    SRV6 = 1
    SRH_COPY = 2
    SRH_FURTHER = 3


class EndpointOp(IntEnum):
    PORT_STATUS = 0
    EV_PROBE = 1


MR = Layout(
    "mr",
    start=(64, "First virtual address"),
    last=(64, "Last virtual address"),
    offset=(64, "Bus address less virtual address, modulo 2^64"),
    key=(32, "The R_Key. Its low bits are this entry's index; its low 24 bits are the L_Key"),
    pd=(16, "Protection domain"),
    local_read=1,
    remote_write=1,
)
CQ = Layout(
    "cq",
    base=(64, "Bus address of the ring, a multiple of 64"),
    log_size=(4, "log2 of its entries"),
    index=(16, "Its first index, a multiple of twice its entries"),
)
EV = Layout(
    "ev",
    entropy=(32, "Flow label and source port"),
    outer_dest=(128, "SRv6: the outer destination"),
    srh_segment=128,
    encapsulation=(2, "0 plain, 1 SRv6, 2 with an SRH copy, 3 with a further container"),
)
EV_ROW = Layout(
    "ev_row",
    present=(32, "One bit per EV that is set and not DENIED"),
    active=(6, "EVs in use at a QP's start; those after them are backups"),
    max_bad_row=(6, "No more of this row become ASSUMED_BAD while its plane is heard from"),
    max_bad=(9, "No more of the profile become ASSUMED_BAD: the floor on active EVs"),
    reuse=(1, "An EV whose packet came through unmarked is taken again next"),
)
CC = Layout(
    "cc",
    algorithm=(8, "0 fixed window, 1 NSCC"),
    cwnd=(24, "Bytes: the fixed window, or NSCC's first"),
    max_wnd=(24, "Bytes: NSCC's largest cwnd, until a lower base RTT is seen"),
    mtu=(16, "Bytes in a packet"),
    base_rtt=(16, "Ticks"),
    target_qdelay=(16, "Ticks"),
    wnd_per_tick=(16, "max_wnd per tick of base RTT"),
    alpha=(16, "Bytes per tick"),
    eta=(16, "Bytes"),
    fi=(20, "Bytes"),
    fi_scale=(16, "8 fraction bits"),
    gamma=(8, "8 fraction bits"),
    max_cut=(8, "1 - max_md_jump, 8 fraction bits"),
    qa_gate=3,
    disable_qa=1,
    qa_threshold=(16, "Ticks; 65535 turns it off"),
    adjust_bytes=24,
    adjust_period=(16, "Ticks"),
    avg_shift=(3, "A delay sample weighs 2^-avg_shift"),
    least_cwnd=(12, "Bytes: the least cwnd, if that is to be below `mtu`"),
    measure_base=(1, "The first unmarked RTT replaces `base_rtt`, and the delays follow it"),
)
PATH = Layout(
    "path",
    dest_ip=(128, "IPv4 in the low 32 bits. Packets from any other source are dropped"),
    dest_mac=48,
    dest_qp=24,
    ipv6=1,
    profile=(12, "EV profile"),
    peer_ports=(8, "Planes on which the peer is reachable"),
    log_mtu=(3, "MTU = 256 << this"),
    pd=(16, "Protection domain"),
    generation=(7, "Copied into completions, to tell them from those of the QP's earlier lives"),
    has_peer_sid=1,
    peer_sid=(128, "SRv6: ORed into the last container of each EV, to name the peer"),
)
RESPONDER = Layout(
    "responder",
    mpr=(6, "Window, in units of 128 packets. May change at any time under dynamic MPR"),
    dynamic_mpr=1,
    trim_nack=1,
    service_time=1,
    penalty=(1, "Ask for rcv_cwnd_pen when host memory is slow"),
    check_length=(1, "Check the DMA length of First, Middle and Last packets too"),
    sack_threshold=(20, "Bytes"),
    max_wimm=6,
    stash_base=(14, "First stash entry, a multiple of the share"),
    stash_mask=(5, "The QP's share of the stash, less one: a power of two, at least max_wimm"),
    cq=(14, "For receive completions"),
)
REQUESTOR = Layout(
    "requestor",
    sq_base=(64, "Bus address of the work ring, a multiple of 64"),
    sq_log_size=4,
    cq=(14, "For send completions"),
    cc=(12, "Congestion-control profile"),
    mpr=(6, "The peer's window at the start, in units of 128 packets"),
    dynamic_mpr=1,
    trimming=(1, "Send with the trimmable DSCPs"),
    ev_events=(1, "Report EVs that become ASSUMED_BAD or GOOD"),
    max_wimm=6,
    timeout=(5, "T = 1.024 us << this, up to 24"),
    retry_linear=3,
    retry_exponential=(5, "25 means forever"),
    reorder=(16, "Ticks of reordering tolerated, beyond the measured spread of the RTT"),
    tail_probe=(16, "Ticks after the last send at which an unanswered QP probes"),
    probe_interval=(16, "Ticks between rounds of probes for path health"),
    sack_threshold=(20, "The peer's, in bytes"),
    follow_rtt=(1, "`reorder` and `tail_probe` grow with the measured RTT"),
    follow_timeout=(1, "Twice the measured RTT is added to each wait of the timer"),
    own_dscp=(1, "The next two replace the registers' DSCPs"),
    dscp=(6, "Of first transmissions and probes"),
    dscp_retx=(6, "Of resends"),
)
START = Layout(
    "start",
    psn=(24, "First PSN"),
    msn=(24, "First MSN and RQMSN. A receive's index is its RQMSN less one"),
    index=(16, "Requestor only: the work ring's first index"),
)
ENDPOINT = Layout(
    "endpoint",
    dest_ip=128,
    dest_mac=48,
    ipv6=1,
    profile=12,
    ev=(8, "Gives the plane and the path"),
    dscp=6,
    op=(2, "0 port status, 1 EV probe"),
    id=(16, "Request id"),
    port_status_mask=32,
    has_peer_sid=1,
    peer_sid=(128, "As in SET_PATH"),
)
PEER = Layout(
    "peer",
    first=(15, "1 + the first QP whose peer's address folds by XOR to this index; 0 for none"),
    next=(15, "1 + the QP that follows this index's QP in its list; 0 for none"),
)
PORT = Layout(
    "port",
    mac=(48, "Unless 0, our MAC address on this plane, in place of the register's"),
    next_hop=(48, "Unless 0, the destination MAC address of every MRC frame on this plane"),
    vlan=(16, "Unless 0, they get a VLAN tag with this priority and id"),
)
FRAME_RING = Layout(
    "frame_ring",
    base=(64, "Bus address of 16 slots of 8 KiB for each plane in turn, aligned to their whole"),
)
FRAME = Layout(
    "frame",
    address=(64, "Bus address of the frame, which is sent as it is"),
    length=(13, "From 60 to 4,288 bytes; with any other the command does nothing"),
)

ARGUMENTS = {
    Op.SET_MR: MR,
    Op.SET_CQ: CQ,
    Op.SET_EV: EV,
    Op.SET_EV_ROW: EV_ROW,
    Op.SET_CC: CC,
    Op.SET_PATH: PATH,
    Op.SET_RESPONDER: RESPONDER,
    Op.SET_REQUESTOR: REQUESTOR,
    Op.START_RESPONDER: START,
    Op.START_REQUESTOR: START,
    Op.FAIL_QP: Layout("none"),
    Op.RESET_QP: Layout("none"),
    Op.SEND_ENDPOINT: ENDPOINT,
    Op.SET_PEER: PEER,
    Op.SET_PORT: PORT,
    Op.OPEN_FRAME_RING: FRAME_RING,
    Op.SEND_FRAME: FRAME,
}


def peer_list(config: NicConfig, ip: int) -> int:
    """The entry of SET_PEER at which the search for an address starts."""
    index = 0
    while ip:
        ip, part = divmod(ip, config.qps)
        index ^= part
    return index


def index_limit(config: NicConfig, op: Op) -> int:
    """How many entries the table of `op` has."""
    return {
        Op.SET_MR: config.mrs,
        Op.SET_CQ: config.cqs,
        Op.SET_EV: config.profiles * config.evs,
        Op.SET_EV_ROW: config.profiles * config.rows,
        Op.SET_CC: config.profiles,
        Op.SEND_ENDPOINT: 1,
        Op.SET_PEER: config.qps * config.srv6,
        Op.SET_PORT: config.planes,
        Op.OPEN_FRAME_RING: int(config.slow_path),
        Op.SEND_FRAME: config.planes * config.slow_path,
    }.get(op, config.qps)
