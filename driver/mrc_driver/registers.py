"""The AXI-Lite register map. Registers wider than 32 bits take several words, lowest first."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from mrc_driver.config import OPTIONAL
from mrc_driver.layout import Layout

ADDRESS_BITS = 16
MAGIC = 0x4D524331  # "MRC1"


class Access(Enum):
    READ = "r"
    WRITE = "w"
    BOTH = "rw"


@dataclass(frozen=True)
class Register:
    name: str
    offset: int
    bits: int
    access: Access
    reset: int
    doc: str

    @property
    def words(self) -> int:
        return (self.bits + 31) // 32


REGISTERS: dict[str, Register] = {}


def _add(name: str, offset: int, bits: int, access: Access, reset: int, doc: str) -> Register:
    REGISTERS[name] = Register(name, offset, bits, access, reset, doc)
    return REGISTERS[name]


def _setting(name: str, offset: int, bits: int, reset: int, doc: str) -> Register:
    return _add(name, offset, bits, Access.BOTH, reset, doc)


ID = _add("id", 0x000, 32, Access.READ, MAGIC, "Reads as `MRC1` in ASCII")
LINK = _add("link", 0x004, 8, Access.READ, 0, "`link_up`, one bit per plane")
TIME = _add("time", 0x008, 32, Access.BOTH, 0, "Ticks of 128 ns. Write only while no QP is started")
REVISION = _add("revision", 0x00C, 32, Access.READ, 0, "Of the NIC's behaviour; 0 on revision 1")
DRAINED = _add(
    "drained", 0x010, 1, Access.READ, 1, "0 while an access from before SET_MR or RESET_QP lasts"
)

# New parameters go at the end: the position gives the offset.
_PARAMETERS = "planes data_width link_gbps clock_mhz qps mpr evs profiles mrs cqs wqes pages stash"
_PARAMETERS += " tx_buffer rx_buffer trace banks slow_path clock_extra_hz left_out"
_DERIVED = {
    "clock_mhz": "Build parameter `clock_mhz`, rounded down",
    "clock_extra_hz": "The rest of `clock_mhz`, in Hz",
    "left_out": "Set if a build parameter is false: "
    + ", ".join(f"bit {bit} for `{name}`" for bit, name in enumerate(OPTIONAL)),
}
PARAMETERS = {
    name: _add(
        name, 0x040 + 4 * n, 32, Access.READ, 0, _DERIVED.get(name, f"Build parameter `{name}`")
    )
    for n, name in enumerate(_PARAMETERS.split())
}

MAC = _setting("mac", 0x100, 48, 0, "Our MAC address, where SET_PORT gives a plane none")
IPV4 = _setting("ipv4", 0x108, 32, 0, "Our IPv4 address")
IPV6 = _setting("ipv6", 0x110, 128, 0, "Our IPv6 address; also the outer source under SRv6")
UDP_PORT = _setting("udp_port", 0x120, 16, 4791, "UDP destination port, sent and accepted")
P_KEY = _setting("p_key", 0x124, 16, 0xFFFF, "P_Key of Writes and ACKs; bits 14:0 are checked")
HOP_LIMIT = _setting("hop_limit", 0x128, 8, 64, "TTL or hop limit")
EV_SWAP = _setting("ev_swap", 0x12C, 1, 0, "1: EV[31:16] is the source port and EV[15:0] the label")
DSCP_NO_TRIM = _setting("dscp_no_trim", 0x130, 6, 24, "Data of QPs without trimming")
DSCP_TRIMMABLE = _setting("dscp_trimmable", 0x134, 6, 26, "Data and probes of QPs with trimming")
DSCP_TRIMMABLE_RETX = _setting("dscp_trimmable_retx", 0x138, 6, 28, "Resends of QPs with trimming")
DSCP_TRIMMED = _setting("dscp_trimmed", 0x13C, 6, 44, "Set by a switch that trimmed the packet")
DSCP_TRIMMED_LASTHOP = _setting("dscp_trimmed_lasthop", 0x140, 6, 46, "The same, by the last one")
DSCP_CONTROL = _setting("dscp_control", 0x144, 6, 48, "SACK, NACK, ACK and endpoint responses")
NACK_OUT_OF_WINDOW = _setting(
    "nack_out_of_window", 0x148, 1, 0, "1: NACK a PSN beyond the window; 0: drop it silently"
)
PENALTY_START = _setting(
    "penalty_start", 0x14C, 16, 24, "Ticks from admission to commit above which a penalty is asked"
)
PENALTY_GAIN = _setting("penalty_gain", 0x150, 2, 1, "rcv_cwnd_pen = further ticks << this")
TX_BACKLOG = _setting(
    "tx_backlog", 0x154, 18, 24576, "A lane with this many payload bytes queued is busy"
)
BURST = _setting(
    "burst", 0x158, 8, 16, "Packets in a QP's turn while others wait, from the next turn on"
)
PORT_ENABLE = _setting("port_enable", 0x15C, 8, 0xFF, "A plane whose bit is 0 is not sent on")
COALESCE = _setting(
    "coalesce", 0x160, 1, 0, "1: a one-packet Write has no AckReq if the next is ready to follow"
)
CONTROL_P_KEY = _setting(
    "control_p_key", 0x164, 16, 0, "Unless 0, the P_Key of all other packets, which may have either"
)
RESTART_TIMER = _setting(
    "restart_timer", 0x168, 1, 0, "1: a fast resend restarts the packet's timer, as a NACK does"
)

DOORBELL = Layout(
    "doorbell",
    index=(16, "Entries posted (or consumed) so far, modulo 2^16"),
    queue=(15, "The QP number less 3, the CQ number, or the plane"),
    arm=(1, "CQ only: raise `irq` once when the ring is not empty"),
)
SQ_DOORBELL = _add("sq_doorbell", 0x180, 32, Access.WRITE, 0, "Work requests were posted")
RQ_DOORBELL = _add("rq_doorbell", 0x184, 32, Access.WRITE, 0, "Receives were posted")
CQ_DOORBELL = _add("cq_doorbell", 0x188, 32, Access.WRITE, 0, "Completions were consumed")
IRQ_CLEAR = _add("irq_clear", 0x18C, 32, Access.WRITE, 0, "Any write lowers `irq`")
FRAME_DOORBELL = _add("frame_doorbell", 0x190, 32, Access.WRITE, 0, "Slow frames were consumed")

COMMAND_WORD = Layout("command", index=(24, "Which table entry"), op=(8, "The command"))
COMMAND = _add(
    "command", 0x1FC, 32, Access.WRITE, 0, "Runs a command; the write response waits for its end"
)
MAILBOX = _add("mailbox", 0x200, 512, Access.WRITE, 0, "The command's argument; keeps its value")

SETTINGS = [r for r in REGISTERS.values() if r.access is Access.BOTH and r is not TIME]
"""Change these only while no frame is under way, except `tx_backlog`, `burst`, `port_enable`."""

# New counters go at the end: the position gives the offset.
_COUNTERS = {
    "rx_requests": "Frames passed to the responder",
    "rx_responses": "Frames passed to the requestor",
    "drop_overflow": "Frames dropped: the lane had no room",
    "drop_mac_error": "Frames dropped: marked bad by the MAC",
    "drop_runt": "Frames dropped: shorter than 60 bytes",
    "drop_oversize": "Frames dropped: longer than 4,288 bytes",
    "drop_foreign": "Frames dropped: not MRC, or not for our addresses or P_Key",
    "drop_malformed": "Frames dropped: lengths that do not add up",
    "drop_icrc": "Frames dropped: wrong iCRC",
    "rx_no_buffer": "Writes whose payload found no room, and whose header was passed on for a NACK",
    "drop_request_qp": "Requests dropped: no such QP, or its responder is not running",
    "drop_request_source": "Requests dropped: not from the QP's peer",
    "drop_out_of_window": "Requests dropped: PSN beyond the MPR window",
    "drop_duplicate": "Requests dropped: PSN already admitted",
    "drop_trimmed": "Requests that arrived without their payload",
    "drop_invalid_request": "Requests refused: bad opcode or length, or the stash is full",
    "drop_access": "Requests refused: bad key, bounds, rights or protection domain",
    "drop_no_receive": "Requests refused: no receive posted for a Write with Immediate",
    "rx_admitted": "Writes admitted",
    "rx_ecn": "Writes admitted with an ECN mark",
    "tx_sacks": "SACKs sent",
    "tx_acks": "Transport ACKs and NAKs sent",
    "tx_nacks": "NACKs sent",
    "drop_reply": "Replies not sent: no plane had a link, room and an EV",
    "write_faults": "Payload writes that got an AXI error",
    "drop_receive_completion": "Receive completions lost to a full ring; the QP fails",
    "drop_response_qp": "Responses dropped: no such QP, or its requestor is not running",
    "drop_response_source": "Responses dropped: not from the QP's peer",
    "drop_response_psn": "Responses dropped: about a PSN not outstanding, or an unknown NACK",
    "rx_sacks": "SACKs taken",
    "rx_acks": "Transport ACKs and NAKs taken",
    "rx_nacks": "NACKs taken",
    "tx_packets": "Writes sent for the first time",
    "tx_retransmits": "Writes sent again",
    "tx_probes": "Reliability probes sent",
    "fast_losses": "SACKs from which a loss was inferred",
    "timeouts": "Timer expiries that found a packet or an ACK overdue",
    "evs_retired": "EVs that became ASSUMED_BAD",
    "evs_revived": "EVs that probes brought back",
    "read_faults": "Payload reads that got an AXI error",
    "qp_errors": "Requestors that entered ERROR",
    "drop_event": "Events lost to a full event ring",
    "ring_write_faults": "Completion writes that got an AXI error",
    "rx_mpr_zero": "SACKs that gave no window although dynamic MPR is on",
    "rx_slow": "Frames passed to the host by the slow path",
    "drop_slow": "Frames dropped: the slow path had no room",
    "tx_slow": "Frames that the host gave to the slow path to send",
}
COUNTERS = {
    name: _add(name, 0x400 + 4 * n, 32, Access.READ, 0, doc)
    for n, (name, doc) in enumerate(_COUNTERS.items())
}
"""They wrap at 2^32 and are cleared only by reset."""
VERDICT_COUNTERS = [*list(COUNTERS)[:10], "rx_slow", "drop_slow"]
"""By `Verdict`."""
