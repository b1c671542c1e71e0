"""The parts of a bank that both sending and responses work on."""

from mrc_rtl.requestor.ev_selection import EvSelection
from mrc_rtl.requestor.mpr_window import MprWindow
from mrc_rtl.requestor.pacing import Pacing
from mrc_rtl.requestor.packetiser import Packetiser
from mrc_rtl.requestor.path_health import PathHealth
from mrc_rtl.requestor.plane_balance import PlaneBalance
from mrc_rtl.requestor.qp import Qp
from mrc_rtl.requestor.retransmission_queue import RetransmissionQueue
from mrc_rtl.requestor.round_trip import RoundTrip
from mrc_rtl.requestor.work_queue import WorkQueue


class Parts:
    def __init__(self, qp: Qp) -> None:
        self.window, self.rtt, self.pacing = MprWindow(qp), RoundTrip(qp), Pacing(qp)
        self.packetiser, self.work, self.balance = Packetiser(qp), WorkQueue(qp), PlaneBalance(qp)
        self.evs = EvSelection(qp)
        self.queue = RetransmissionQueue(qp, self.rtt, self.balance.laggards)
        self.health = PathHealth(qp, self.evs, self.packetiser, self.rtt)
