"""EVs become ASSUMED_BAD when they lose a packet, and GOOD again when probes are answered."""

from amaranth.hdl import Cat, Const, Mux, Signal, Value, ValueLike, unsigned
from amaranth.lib import enum

from mrc_driver.profile import EvState
from mrc_driver.rings import CqeKind
from mrc_driver.trace import RequestorEvent as Event
from mrc_rtl.lib.bits import from_bit, named, none_set, priority
from mrc_rtl.lib.block import Declared, assign, field
from mrc_rtl.lib.steps import wait
from mrc_rtl.requestor.ev_selection import DEBT_BITS, EvSelection, bad_evs, of_class
from mrc_rtl.requestor.packetiser import Packetiser
from mrc_rtl.requestor.qp import Qp
from mrc_rtl.requestor.round_trip import RoundTrip
from mrc_rtl.requestor.steps import Step

_FIRST_DEBT = 3  # answered probes that revive an EV which lost one packet
_FULL_DEBT = 7  # and in a row, one which has also lost a probe
_MOST_FRUITLESS = 5


class News(enum.IntEnum, shape=unsigned(3)):
    """What has become known of an EV."""

    MARKED = 0
    LOST = 1
    ANSWERED = 2
    ANSWERED_MARKED = 3
    PROBING = 4  # a probe is about to take it


class Ev(Declared):
    """The EV that has news."""

    bit = field(lambda c: c.row_size)  # in its row
    bad = field()  # 9.3.1: it is ASSUMED_BAD
    debt = field(DEBT_BITS)  # answered probes that it needs to be GOOD again
    awaiting = field()  # its last probe has no answer
    may_retire = field()  # its row and its profile would keep enough others
    probing = field()
    answered = field()
    marked = field()  # 9.3.1: it goes to SKIP
    retires = field()
    revives = field()


class PathHealth:
    def __init__(self, qp: Qp, evs: EvSelection, packetiser: Packetiser, rtt: RoundTrip) -> None:
        self._qp, self._evs, self._packetiser = qp, evs, packetiser
        # The wait doubles with every second round that brings no news, up to four times.
        qp.follow(qp.round_wait, rtt.probe_wait << qp.s.fruitless[1:])
        self._news = Signal(3, name="ev_news")

    def tell(self, ev: Value, news: ValueLike) -> None:
        """Update one EV, and then go on as the running event needs."""
        self._qp.m.d.sync += [self._evs.ev.eq(ev), self._news.eq(news)]
        self._qp.m.next = Step.EV_READ

    def steps(self) -> None:
        self._update_steps()
        self._round_steps()

    def _changed(self, state: EvState) -> None:
        qp, m = self._qp, self._qp.m
        counts = qp.counts
        m.d.comb += (counts.evs_revived if state is EvState.GOOD else counts.evs_retired).eq(1)
        with m.If(qp.options.ev_events):
            qp.set_notice(CqeKind.EV_STATE, index=self._evs.ev, value=state.value)

    def _update_steps(self) -> None:
        qp, m, s, evs, news = self._qp, self._qp.m, self._qp.s, self._evs, self._news
        row, plane = evs.row, evs.plane_of(evs.ev)
        x = Ev("ev", qp.whole)
        with m.State(Step.EV_READ):
            m.d.sync += x.bit.eq(1 << evs.rank)
            m.next = Step.EV_WAIT
        wait(m, Step.EV_WAIT, Step.EV_LOAD)
        with m.State(Step.EV_LOAD):
            evs.rely_on_row()
            stored, limits = evs.stored, evs.profile
            # Loss must not empty a row: its plane needs EVs the moment that it works again.
            row_allows = stored.bad_count < limits.max_bad_row
            m.d.sync += row.eq(stored)
            m.d.sync += assign(
                x,
                bad=(bad_evs(stored.debts) & x.bit).any(),
                awaiting=(stored.awaiting & x.bit).any(),
                may_retire=row_allows & (s.evs_bad < limits.max_bad),
                debt=Cat((word & x.bit).any() for word in stored.debts),
            )
            m.next = Step.EV_JUDGE
        with m.State(Step.EV_JUDGE):
            probing = news == News.PROBING
            answered = news.matches(News.ANSWERED, News.ANSWERED_MARKED)
            lost = (news == News.LOST) | probing & x.awaiting
            m.d.sync += assign(
                x,
                probing=probing,
                answered=answered,
                marked=news.matches(News.MARKED, News.ANSWERED_MARKED),
                retires=lost & ~x.bad & x.may_retire,
                revives=answered & x.awaiting & (x.debt == 1),
            )
            m.next = Step.EV_APPLY
        with m.State(Step.EV_APPLY):
            with m.If(x.marked):
                m.d.sync += row.skip.eq(row.skip | x.bit)
            with m.If(x.retires | x.answered & x.bad):
                m.d.sync += s.fruitless.eq(0)
            with m.If(x.retires):
                self._count_bad(1)
                # Only a probe sent after this may revive it.
                m.d.sync += row.awaiting.eq(row.awaiting & ~x.bit)
                m.d.sync += x.debt.eq(_FIRST_DEBT)
                self._changed(EvState.ASSUMED_BAD)
                qp.plan_round()
            with m.If(x.probing):
                m.d.sync += row.awaiting.eq(row.awaiting | x.bit)
                with m.If(x.awaiting & (x.bad | x.may_retire)):
                    m.d.sync += x.debt.eq(_FULL_DEBT)
            with m.If(x.answered):
                m.d.sync += row.awaiting.eq(row.awaiting & ~x.bit)
                with m.If(x.bad & x.awaiting):
                    m.d.sync += x.debt.eq(x.debt - 1)
            with m.If(x.revives):
                self._count_bad(-1)
                m.d.sync += s.empty_planes.eq(s.empty_planes & ~named(m, 1 << plane, 8))
                self._changed(EvState.GOOD)
            m.next = Step.EV_WRITE
        with m.State(Step.EV_WRITE):
            for n, word in enumerate(row.debts):
                m.d.comb += evs.new_row.debts[n].eq(Mux(x.debt[n], word | x.bit, word & ~x.bit))
            with m.If(x.bad | x.debt.any()):
                evs.write(debts_too=True)
            with m.Else():
                evs.write()
            with m.Switch(qp.event):
                with m.Case(Event.SEND):
                    m.next = Step.RESEND_PICK
                with m.Case(Event.PROBE):
                    self._packetiser.probe(evs.ev, plane, s.round_serial << 8 | evs.ev)
                    qp.finish()
                with m.Default():
                    m.next = Step.RELEASE

    def _count_bad(self, change: int) -> None:
        m, s, row = self._qp.m, self._qp.s, self._evs.row
        m.d.sync += row.bad_count.eq(row.bad_count + change)
        m.d.sync += [row.in_use.eq(row.in_use + change), s.evs_bad.eq(s.evs_bad + change)]

    def _round_steps(self) -> None:
        """9.3.1: an event probes the next EV that is bad, unanswered, or a reverse path."""
        qp, m, s, evs, config = self._qp, self._qp.m, self._qp.s, self._evs, self._qp.config
        plane, size = evs.plane_of(evs.ev), config.row_size
        wanted, reverse, allowed = (
            Signal(size, name=f"probe_{name}", reset_less=True)
            for name in ("wanted", "reverse", "allowed")
        )
        with m.State(Step.PROBE):
            m.d.sync += [s.queued_probe.eq(0), evs.ev.eq(s.probe_from)]
            with m.If(~s.probing):
                qp.nothing_to_do()
            with m.Elif(s.probe_from == config.evs):
                m.next = Step.ROUND_OVER
            with m.Else():
                m.next = Step.PROBE_READ
        wait(m, Step.ROUND_OVER, Step.ROUND_WAIT, Step.ROUND_NEXT, Step.ROUND_END)
        wait(m, Step.PROBE_READ, Step.PROBE_WAIT, Step.PROBE_MASK)
        with m.State(Step.PROBE_MASK):
            evs.rely_on_row()
            row, present = evs.stored, evs.profile.present
            first_of_plane = evs.number[: (config.rows_per_plane - 1).bit_length()] == 0
            bad = named(m, bad_evs(row.debts))
            good = of_class(present & ~bad, s.round_serial[:2])
            reachable = (qp.ports & qp.path.peer_ports).bit_select(plane, 1)
            # One probe is enough to learn that a silent plane is back.
            silent = named(m, s.silent.bit_select(plane, 1))
            m.d.sync += [
                wanted.eq(Mux(silent, 0, bad | row.awaiting)),
                reverse.eq(Mux((s.check_reverse | silent) & first_of_plane, good, 0)),
                allowed.eq(Mux(reachable, present & from_bit(evs.rank, size), 0)),
            ]
            m.next = Step.PROBE_MERGE
        with m.State(Step.PROBE_MERGE):
            m.d.sync += wanted.eq((wanted | reverse & -reverse) & allowed)
            m.next = Step.PROBE_FIND
        with m.State(Step.PROBE_FIND):
            with m.If(~none_set(m, wanted)):
                m.d.sync += evs.rank.eq(priority(m, wanted))
                m.next = Step.PROBE_SEND
            with m.Elif(evs.number.all()):
                m.next = Step.ROUND_END
            with m.Else():
                m.d.sync += evs.ev.eq(Cat(Const(0, len(evs.rank)), evs.number + 1))
                m.next = Step.PROBE_READ
        with m.State(Step.PROBE_SEND):
            m.d.sync += s.probe_from.eq(evs.ev + 1)
            m.d.comb += qp.wake.probe.eq(1)
            with m.If(qp.io.lanes.control_room.bit_select(plane, 1)):
                m.d.sync += qp.chose.eq(1)
                self.tell(evs.ev, News.PROBING)
            with m.Else():
                qp.finish()
        with m.State(Step.ROUND_END):
            qp.rely_on(qp.round_wait, qp.next_round)
            # The next round also judges this one's probes, so it keeps its distance.
            m.d.sync += assign(s, probing=0, round_at=qp.next_round)
            again = qp.in_doubt | s.receiving
            fruitless = s.fruitless + (s.fruitless != _MOST_FRUITLESS)
            m.d.sync += assign(s, round_armed=again, fruitless=Mux(again, fruitless, 0))
            qp.finish()
