"""The requestor's ports."""

from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from mrc_driver import trace
from mrc_driver.config import NicConfig
from mrc_rtl.congestion.slot import FEEDBACK, WINDOW
from mrc_rtl.credits import LANES, QUEUED
from mrc_rtl.descriptors import READ_FAULT, RX_PACKET
from mrc_rtl.host.contract import COMMAND_BUS, COUNTS, DOORBELL, POST, SETTINGS, pulse, struct
from mrc_rtl.host.ring_port import FETCHED, RING_READ
from mrc_rtl.requestor.ev_selection import reverse_signature
from mrc_rtl.responder.pending import NOTE
from mrc_rtl.router import OUTGOING


def requestor_signature(config: NicConfig) -> wiring.Signature:
    return wiring.Signature(
        {
            "bus": In(COMMAND_BUS),
            "settings": In(SETTINGS),
            "now": In(32),
            "ports": In(config.planes),
            "lanes": In(LANES),
            "command": In(stream.Signature(0)),
            "command_done": Out(1),
            "doorbell": In(stream.Signature(DOORBELL)),
            "ring_read": Out(stream.Signature(RING_READ)),
            "ring_room": In(1),
            "fetched": In(stream.Signature(FETCHED)),
            "post": Out(POST),
            "response": In(stream.Signature(RX_PACKET)),
            "read_fault": In(stream.Signature(READ_FAULT)),
            "outgoing": Out(stream.Signature(OUTGOING)),
            "queued": Out(QUEUED),
            "feedback": Out(stream.Signature(FEEDBACK)),
            "feedback_room": In(1),
            "window": In(stream.Signature(WINDOW)),
            "note": In(stream.Signature(NOTE)),
            "error": Out(stream.Signature(14)),
            "reverse": In(reverse_signature(config)),
            "idle": Out(1),
            "counts": Out(COUNTS),
            "trace": Out(pulse(struct(trace.REQUESTOR))),
        }
    )
