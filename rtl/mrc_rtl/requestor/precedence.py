"""When sending gives way to a bank's other events, and when they give way to it."""

from amaranth.hdl import Const, Mux, Signal, Value

from mrc_driver.trace import RequestorEvent as Event
from mrc_rtl.lib.bits import named
from mrc_rtl.requestor.qp import Qp

_MOST_AHEAD = 16  # events that may go ahead of the packet after one with AckReq
_ARRIVAL_CYCLES = 15  # between work requests that are read one after another, on any bus
_LEAST_RUN = 8


def sending_waits(qp: Qp) -> Value:
    """A packet's replies take longer than the packet, and would swamp the engine if each asked.

    So after one that did, waiting replies go first. So do work requests that are arriving one by
    one, since short messages share a reply only if they are on chip together.
    """
    m, io = qp.m, qp.io
    passed = Signal(range(_MOST_AHEAD), name="events_ahead")
    asked = Signal(name="reply_asked")
    arriving = Signal(range(_ARRIVAL_CYCLES + 1) if qp.batch == 1 else 0, name="work_arriving")
    appended = qp.engine.write_back & (qp.event == Event.WQE) & (qp.s.fetching != 0)
    m.d.sync += arriving.eq(Mux(appended, _ARRIVAL_CYCLES, arriving - arriving.any()))
    with m.If(io.order.valid & ~io.order.payload.probe):
        m.d.sync += [passed.eq(0), asked.eq(io.order.payload.ack_req)]
    with m.Elif(io.response.ready | io.checked.ready & (qp.batch == 1)):
        m.d.sync += [passed.eq(passed + 1), asked.eq(asked & ~passed.all())]
    return named(m, asked & (io.response.valid | arriving.any()))


def others_wait(qp: Qp, sends: Value) -> Value:
    """They let a run get under way, as each break costs it a packet's time.

    `sends` says that the event which is being loaded is a SEND.
    """
    if not qp.sends_in_runs:
        return Const(0)
    m = qp.m
    packets = Signal(range(_LEAST_RUN), name="run_packets")
    young = Signal(name="run_young")
    with m.If(qp.engine.load):
        m.d.sync += [packets.eq(0), young.eq(sends)]
    with m.Elif(qp.io.order.valid):
        m.d.sync += [packets.eq(packets + 1), young.eq(young & (packets != _LEAST_RUN - 2))]
    return named(m, young & ~qp.engine.between)
