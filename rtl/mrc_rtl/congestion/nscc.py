"""NSCC in fixed point, and the fixed window.

8.2: congestion control should be NSCC, as UEC 3.6.13.3 to 3.6.13.7 define it. Names in parentheses
are those of its functions. The model's `nscc.py` gives the reasons where we depart from it.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import auto
from typing import Any, ClassVar

from amaranth.hdl import Cat, Module, Mux, Signal, Value, ValueLike, signed

from mrc_driver.commands import Algorithm
from mrc_rtl.congestion.slot import Cause, CongestionControl
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Declared, Struct, assign, field
from mrc_rtl.lib.contracts import Followers
from mrc_rtl.lib.divider import Divider
from mrc_rtl.lib.steps import Steps, wait
from mrc_rtl.serial import larger, saturate, smaller

_NO_DELAY = 8  # ticks: under 1 us counts as none


class Step(Steps):
    # Most SACKs take only these.
    ENTER = auto()
    SAMPLE = auto()
    QUICK_ADAPT = auto()
    INCREASE = auto()
    SAVE_WAIT = auto()
    SAVE = auto()
    ADJUST = auto()
    # A change of cwnd.
    ADD = auto()
    CAP = auto()
    SUBTRACT = auto()
    FLOOR = auto()
    SMALL = auto()
    RETURN = auto()
    # The receiver's penalty, and the base RTT.
    PENALTY_WAIT = auto()
    PENALTY = auto()
    PENALTY_CUT = auto()
    PENALTY_FLOOR = auto()
    BASE = auto()
    MAX_WND_WAIT = auto()
    MAX_WND = auto()
    WHOLE = auto()
    AGAIN = auto()
    # Trims and losses.
    TRIMMED = auto()
    HIT = auto()
    TRIM_CUT = auto()
    TRIM = auto()
    LOSS = auto()
    LOSS_CUT = auto()
    LOSS_COUNT = auto()
    # A window below one packet.
    CROWD = auto()
    CROWD_STEP = auto()
    CROWD_GROW = auto()
    CROWD_LEAVE = auto()
    # Growth and decrease.
    FAST_WAIT = auto()
    FAST = auto()
    AVERAGE = auto()
    AVERAGED = auto()
    DECREASE = auto()
    EXCESS_WAIT = auto()
    EXCESS = auto()
    SHARE = auto()
    CUT_WAIT = auto()
    CUT = auto()
    PERIOD = auto()
    GROW = auto()
    DONE = auto()


_RETURNS = (
    Step.AGAIN,
    Step.HIT,
    Step.ADJUST,
    Step.LOSS,
    Step.LOSS_COUNT,
    Step.CROWD_LEAVE,
    Step.DONE,
)


class _Work(Declared):
    a = field(24)
    b = field(16)
    product = field(40)
    wanted = field(signed(28))  # a new cwnd, before its floor or its cap
    amount = field(25)  # by which `wanted` is about to change
    then = field(range(len(_RETURNS)))  # where that change returns to
    delay = field(16)  # the RTT above the base
    sample = field(16)  # for the average; or a crowd's step
    step = field(signed(25))  # of the average
    averaging = field()  # `step` is added in this cycle
    elapsed = field(19)  # ticks since t_dec, unless the step before asked for another time
    based = field()  # the base RTT has been brought up to date
    whole = field()  # cwnd is to follow max_wnd up
    queued = field()  # the delay has reached the target
    overdue = field()  # it calls for quick adapt
    calm = field()  # it is about zero
    closes = field()  # quick adapt's period has ended
    period_up = field()  # and so has that of adjustments


class _Known(Declared):
    """These follow the state and the feedback a cycle behind."""

    penalised = field()
    any_lost = field()
    may_crowd = field()  # the profile allows a window below one packet
    small = field()  # cwnd is at most one packet
    below_max = field()
    seeds = field()  # the RTT is the first to be measured, and replaces the profile's guess
    lower = field()  # than the base
    higher = field()
    most_of_rtt = field(16)
    period = field(17)  # of quick adapt
    starved = field()  # little was delivered in it
    muted = field()  # the mark is on a packet that was in flight at the last quick adapt
    late = field()  # the average delay is above the target
    enough = field()  # bytes have arrived for an adjustment


class Nscc(CongestionControl):
    """One multiplier, one serial divider and one adder of windows serve all steps.

    A SACK takes 6 to 8 cycles while cwnd is at its most. Below that it takes 5 more in a fast
    increase, and about 40 more when it ends in an adjustment or a decrease.
    """

    # UEC 3.6.13.4, under shorter names.
    STATE: ClassVar[Mapping[str, Any]] = {
        "max_wnd": 24,
        "saved": 24,  # cwnd before a penalty, or 0
        "rcvd": 24,  # bytes since the last adjustment
        "achieved": 24,  # bytes in quick adapt's period
        "calm": 24,  # fi_count: bytes with no delay
        "ignored": 24,  # bytes since the last quick adapt
        "to_ignore": 24,  # those in flight then
        "inc": 32,  # the increase that has been saved up, times cwnd / 256
        "t_adj": 32,
        "t_dec": 32,
        "qa_start": 32,
        "fast": 1,  # increase_mode
        "armed": 1,  # trigger_qa
        "qa_begun": 1,
        "crowded": 1,  # cwnd has fallen below one packet, and is not yet back at two
        "measured": 1,  # the base RTT is
        "base": 16,
        "target": 16,
        "avg": 24,  # delay, with 8 fraction bits
    }
    FIRST = Step.ENTER

    def prepare(self, m: Module) -> None:
        m.submodules.divider = self._divider = Divider()
        self._x = x = _Work("x", self._config)
        m.d.sync += x.product.eq(x.a * x.b)

    def define_steps(self, m: Module, s: Struct, profile: Struct, feedback: Struct) -> None:
        self._m, self._s, self._p, self._f = m, s, profile, feedback
        self._follow()
        self._shared()
        self._entry_steps()
        self._window_steps()
        self._base_steps()
        self._sample_step()
        self._quick_adapt_steps()
        self._increase_steps()
        self._decrease_steps()
        self._adjust_steps()
        self._loss_steps()
        self._crowd_steps()

    def _follow(self) -> None:
        s, p, f = self._s, self._p, self._f
        self._is, followers = _Known("is", self._config), Followers(self._m)
        self._rely_on = followers.rely_on
        unmarked = f.rtt_valid & ~f.ecn & (f.cause == Cause.SACK)
        rules = {
            "penalised": f.penalty != 0,
            "any_lost": f.lost != 0,
            "may_crowd": p.least_cwnd != 0,
            "small": s.cwnd <= p.mtu,
            "below_max": s.cwnd < s.max_wnd,
            "seeds": p.measure_base & ~s.measured & unmarked,
            "lower": f.rtt_valid & (f.rtt < s.base),
            "higher": f.rtt > s.base,
            "most_of_rtt": f.rtt - f.rtt[2:],
            "period": s.base + s.target,
            "starved": s.achieved < s.max_wnd >> p.qa_gate,
            "muted": (f.ecn | f.trimmed) & (s.ignored < s.to_ignore),
            "late": s.avg[8:] > s.target,
            "enough": s.rcvd > p.adjust_bytes,
        }
        for name, rule in rules.items():
            followers.follow(self._is.signals[name], rule)

    def _shared(self) -> None:
        """Arithmetic that several steps use, each by driving a signal."""
        m, s, f, x = self._m, self._s, self._f, self._x
        self._since = Signal(32, name="since")
        m.d.comb += self._since.eq(s.t_dec)
        elapsed = named(m, f.now - self._since, 32)
        m.d.sync += x.elapsed.eq(Cat(elapsed[:18], elapsed[18:].any()))
        self._adding = Signal(name="adding")
        self._sum = named(
            m, x.wanted + Mux(self._adding, x.amount, ~x.amount | -1 << 25) + ~self._adding
        )
        self._limited = named(m, smaller(x.wanted, f.inflight))
        self._counted = Signal(24, name="counted")
        m.d.comb += self._counted.eq(f.lost)
        self._ignored = named(m, saturate(named(m, s.ignored + self._counted), 24))
        self._least = Signal.like(self._p.mtu, name="least")
        m.d.comb += self._least.eq(self._p.mtu)
        self._floored = named(m, larger(x.wanted, self._least), 24)
        m.d.sync += [x.averaging.eq(0), s.avg.eq(Mux(x.averaging, s.avg + x.step, s.avg))]
        divisor = Cat(s.cwnd[8] | (s.cwnd[8:] == 0), s.cwnd[9:])
        m.d.comb += assign(self._divider, dividend=s.inc, divisor=divisor)

    def _multiply(self, a: ValueLike, b: ValueLike, then: Step) -> None:
        self._m.d.sync += assign(self._x, a=a, b=b)
        self._m.next = Step[f"{then}_WAIT"]

    @contextmanager
    def _with_product(self, step: Step) -> Iterator[Signal]:
        wait(self._m, Step[f"{step}_WAIT"], step)
        with self._m.State(step):
            yield self._x.product

    def _count(self, counter: Signal, amount: Value) -> None:
        self._m.d.sync += counter.eq(saturate(named(self._m, counter + amount), 24))

    def _change(self, wanted: Value, step: Step, then: Step) -> None:
        self._m.d.sync += assign(self._x, wanted=wanted, then=_RETURNS.index(then))
        self._m.next = step

    def _raise_by(self, amount: Value, then: Step) -> None:
        self._m.d.sync += self._x.amount.eq(_amount(amount))
        self._change(self._s.cwnd, Step.ADD, then)

    def _lower_by(self, amount: Value, then: Step) -> None:
        self._m.d.sync += self._x.amount.eq(amount)
        self._change(self._s.cwnd, Step.SUBTRACT, then)

    def _add(self) -> None:
        self._m.d.comb += self._adding.eq(1)
        self._m.d.sync += self._x.wanted.eq(self._sum)

    def _subtract(self) -> None:
        self._m.d.sync += self._x.wanted.eq(self._sum)

    def _window_steps(self) -> None:
        """Every change of cwnd but a jump to max_wnd. They end in the step that `then` names."""
        m, s, p, f, x, known = self._m, self._s, self._p, self._f, self._x, self._is
        with m.State(Step.ADD):
            self._add()
            m.next = Step.CAP
        with m.State(Step.CAP):
            m.d.sync += s.cwnd.eq(smaller(x.wanted, s.max_wnd))
            m.next = Step.RETURN
        with m.State(Step.SUBTRACT):
            self._subtract()
            m.next = Step.FLOOR
        with m.State(Step.FLOOR):
            with m.If(known.may_crowd):
                m.d.comb += self._least.eq(p.least_cwnd)
            m.next = Step.SMALL
            with m.If(s.crowded | ~known.may_crowd | (x.wanted >= p.mtu)):
                m.d.sync += s.cwnd.eq(self._floored)
                m.next = Step.RETURN
        with m.State(Step.SMALL):
            # A few senders overflow a queue too, so without trimming one packet is tried first.
            self._rely_on(known.small)
            crowded = f.trimmed | known.small
            m.d.sync += assign(s, crowded=crowded, cwnd=Mux(crowded, p.mtu[1:], p.mtu))
            m.d.sync += assign(s, t_dec=f.now, to_ignore=f.inflight, ignored=0, saved=0)
            m.next = Step.RETURN
        with m.State(Step.RETURN), m.Switch(x.then):
            for n, step in enumerate(_RETURNS):
                with m.Case(n):
                    m.next = step

    def _entry_steps(self) -> None:
        m, s, p, f, x = self._m, self._s, self._p, self._f, self._x
        with m.State(Step.ENTER):
            m.d.comb += [self._since.eq(s.qa_start), self._counted.eq(f.acked)]
            m.d.sync += assign(x, delay=f.rtt - s.base, based=0, whole=0)
            m.next = Step.SAMPLE
            with m.If(f.cause == Cause.START):
                m.d.sync += assign(s, cwnd=p.cwnd, max_wnd=p.max_wnd, t_adj=f.now, t_dec=f.now)
                m.d.sync += assign(s, base=p.base_rtt, target=p.target_qdelay)
                self.finish()
            with m.Elif(p.algorithm != Algorithm.NSCC):
                self.finish()
            with m.Elif(f.cause == Cause.TIMER):
                m.next = Step.LOSS
            with m.Elif(f.cause == Cause.SACK):  # UEC 3.6.13.5 (OnACK)
                self._count(s.rcvd, f.acked)
                self._count(s.achieved, f.acked)
                m.d.sync += s.ignored.eq(self._ignored)
                self._heed_receiver()
        with m.State(Step.PENALTY_WAIT):
            m.d.sync += x.wanted.eq(self._limited)
            m.next = Step.PENALTY
        with m.State(Step.PENALTY):
            m.d.sync += x.amount.eq(x.product[7:31])
            m.next = Step.PENALTY_CUT
        with m.State(Step.PENALTY_CUT):
            self._subtract()
            m.next = Step.PENALTY_FLOOR
        with m.State(Step.PENALTY_FLOOR):
            # A host may be slow whatever its load, so its penalty stops at one packet.
            m.d.sync += s.cwnd.eq(self._floored)
            m.next = Step.AGAIN
        with m.State(Step.AGAIN):
            m.d.comb += self._since.eq(s.qa_start)
            m.next = Step.SAMPLE

    def _heed_receiver(self) -> None:
        """7.5.1, UEC 3.6.13.6 (apply_cwnd_penalty): cut in proportion, and restore afterwards."""
        m, s, f = self._m, self._s, self._f
        penalised, saved = named(m, f.penalty != 0), named(m, s.saved != 0)
        with m.If(penalised & ~s.crowded):
            with m.If(~saved):
                m.d.sync += s.saved.eq(s.cwnd)
            m.d.sync += self._x.wanted.eq(s.cwnd)
            self._multiply(f.acked, f.penalty, Step.PENALTY)
        with m.Elif(f.restore & saved & ~penalised):
            m.d.sync += s.saved.eq(0)
            self._change(s.saved, Step.CAP, Step.AGAIN)

    def _base_steps(self) -> None:
        """UEC 3.6.13.6 (update_base_rtt): the least RTT is the base, and sets max_wnd."""
        m, s, p, f, x, known = self._m, self._s, self._p, self._f, self._x, self._is
        with m.State(Step.BASE):
            self._rely_on(known.seeds, known.lower, known.higher, known.below_max)
            m.d.sync += x.based.eq(1)
            m.next = Step.AGAIN
            raises = named(m, known.seeds & known.higher)
            with m.If(known.seeds):
                m.d.sync += s.measured.eq(1)
            # The profile's base RTT was a guess. The window follows, unless it has been cut.
            with m.If(raises):
                m.d.sync += s.target.eq(larger(s.target, known.most_of_rtt))
                m.d.sync += x.whole.eq(~known.below_max)
            with m.If(raises | known.lower):
                m.d.sync += x.delay.eq(0)
            with m.If(raises | known.lower & ~f.short):
                m.d.sync += s.base.eq(f.rtt)
                self._multiply(f.rtt, p.wnd_per_tick, Step.MAX_WND)
        with self._with_product(Step.MAX_WND) as product:
            m.d.sync += s.max_wnd.eq(Mux(product < p.mtu, p.mtu, saturate(product, 24)))
            m.next = Step.WHOLE
        with m.State(Step.WHOLE):
            with m.If(x.whole):
                m.d.sync += s.cwnd.eq(s.max_wnd)
            m.next = Step.AGAIN

    def _sample_step(self) -> None:
        m, s, p, f, x, known = self._m, self._s, self._p, self._f, self._x, self._is
        with m.State(Step.SAMPLE):
            self._rely_on(known.seeds, known.lower, known.small, known.period)
            m.d.comb += self._since.eq(s.t_adj)
            nack = named(m, f.cause == Cause.NACK)
            # A long delay without a mark is one slow path, which path choice deals with.
            one_path = (x.delay > s.target) & ~f.ecn
            overdue = (x.delay > p.qa_threshold) & ~(s.measured & (x.delay[2:] < s.target))
            m.d.sync += assign(
                x,
                sample=Mux(nack, p.base_rtt, Mux(one_path, s.base[2:], x.delay)),
                overdue=overdue & ~nack,
                queued=x.delay >= s.target,
                calm=x.delay < _NO_DELAY,
                closes=~s.qa_begun | (x.elapsed >= known.period),
                a=p.alpha,  # INCREASE may need this product
                b=s.target - x.delay,
            )
            with m.If(~x.based & (known.seeds | known.lower)):
                m.next = Step.BASE
            with m.Elif(nack):  # UEC 3.6.13.5 (OnNACK)
                # So small a window heeds any NACK, or a crowd would overrun the responder for good.
                with m.If(s.crowded | known.may_crowd & ~f.trimmed & known.small):
                    m.next = Step.LOSS
                with m.Elif(f.trimmed):
                    m.d.sync += assign(s, ignored=self._ignored, armed=1)
                    m.next = Step.TRIMMED
                with m.Else():
                    self.finish()
            with m.Elif(~f.rtt_valid):
                m.next = Step.LOSS
            with m.Elif(s.crowded):
                m.next = Step.CROWD
            with m.Else():
                m.next = Step.QUICK_ADAPT
        wait(m, Step.TRIMMED, Step.QUICK_ADAPT)

    def _quick_adapt_steps(self) -> None:
        """UEC 3.6.13.6 (quick_adapt): a starved QP's window becomes what it last delivered."""
        m, s, p, f, x, known = self._m, self._s, self._p, self._f, self._x, self._is
        with m.State(Step.QUICK_ADAPT):
            self._rely_on(known.starved, known.muted)
            m.d.sync += assign(x, step=((x.sample << 8) - s.avg) >> p.avg_shift, averaging=1)
            m.d.sync += x.period_up.eq(x.elapsed >= p.adjust_period)
            closes = named(m, ~p.disable_qa & ~known.muted & x.closes)
            with m.If(closes):
                m.d.sync += assign(s, achieved=0, qa_start=f.now, qa_begun=1)
            with m.If(~p.disable_qa & known.muted):
                m.next = Step.HIT
            with m.Elif(closes & s.qa_begun & known.starved & (s.armed | x.overdue)):
                m.d.sync += assign(s, to_ignore=f.inflight, ignored=0, armed=0)
                self._change(s.achieved, Step.FLOOR, Step.HIT)
            with m.Elif(f.cause == Cause.NACK):
                m.d.sync += x.amount.eq(f.lost)
                self._change(s.cwnd, Step.TRIM_CUT, Step.DONE)
            # 8.2: a mark cuts the window if the delay is long too. Without a mark it grows.
            with m.Elif(f.ecn & x.queued):
                m.next = Step.AVERAGE
            with m.Elif(~f.ecn & ~known.penalised):
                with m.If(~x.queued & x.calm):
                    self._count(s.calm, f.acked)
                with m.Elif(~x.queued):
                    m.d.sync += assign(s, calm=0, fast=0)
                m.next = Step.INCREASE
            with m.Else():
                m.next = Step.ADJUST
        with m.State(Step.HIT):
            m.d.sync += assign(s, inc=0, rcvd=0)
            m.next = Step.LOSS
            with m.If(f.cause == Cause.NACK):
                m.next = Step.DONE
        with m.State(Step.TRIM_CUT):
            self._subtract()
            m.next = Step.TRIM
        with m.State(Step.TRIM):
            with m.If(known.may_crowd):  # what is left of the window would only be trimmed too
                m.d.sync += x.wanted.eq(self._limited)
            m.next = Step.FLOOR

    def _increase_steps(self) -> None:
        """UEC 3.6.13.6 (fair_increase, proportional_increase and fast_increase)."""
        m, s, p, f, x = self._m, self._s, self._p, self._f, self._x
        with m.State(Step.INCREASE):
            self._rely_on(self._is.below_max)
            units = named(m, saturate(f.acked[8:], 12))
            fast = named(m, ~x.queued & (s.fast | (s.calm > s.cwnd)))
            gain = Mux(x.queued, p.fi, saturate(x.product, 20))
            self._multiply(Mux(fast, p.fi_scale, gain), units, Step.SAVE)
            with m.If(fast):
                m.d.sync += s.fast.eq(1)
                m.next = Step.FAST_WAIT
                with m.If(~self._is.below_max):
                    m.d.sync += s.cwnd.eq(s.max_wnd)
                    m.next = Step.ADJUST
        with self._with_product(Step.FAST) as product:
            self._raise_by(product[:28], Step.ADJUST)
        with self._with_product(Step.SAVE) as product:
            m.d.sync += s.inc.eq(saturate(named(m, s.inc + product[:32]), 32))
            m.next = Step.ADJUST

    def _decrease_steps(self) -> None:
        """UEC 3.6.13.6 (multiplicative_decrease): by the excess delay, once per base RTT."""
        m, s, p, x, divider = self._m, self._s, self._p, self._x, self._divider
        avg = s.avg[8:]
        wait(m, Step.AVERAGE, Step.AVERAGED, Step.DECREASE)
        with m.State(Step.DECREASE):
            self._rely_on(self._is.late)
            m.d.sync += assign(s, calm=0, fast=0)
            m.next = Step.ADJUST
            with m.If(self._is.late & (x.elapsed > s.base)):
                m.d.sync += s.t_dec.eq(self._f.now)
                self._multiply((avg - s.target)[:16], p.gamma, Step.EXCESS)
        with self._with_product(Step.EXCESS) as product:
            m.d.comb += assign(divider, start=1, dividend=product, divisor=avg)
            m.next = Step.SHARE
        with m.State(Step.SHARE), m.If(~divider.busy):
            self._multiply(s.cwnd, smaller(divider.quotient[:8], p.max_cut), Step.CUT)
        with self._with_product(Step.CUT) as product:
            self._lower_by(product[8:32], Step.ADJUST)

    def _adjust_steps(self) -> None:
        """UEC 3.6.13.6 (fulfill_adjustment): apply the increase that has been saved up."""
        m, s, p, f, x, known = self._m, self._s, self._p, self._f, self._x, self._is
        divider = self._divider
        with m.State(Step.ADJUST):
            self._rely_on(known.enough, known.below_max)
            due = named(m, x.period_up | known.enough)
            with m.If(due):
                m.d.sync += assign(s, inc=0, rcvd=0)
                with m.If(~known.below_max):  # the quotient cannot matter
                    m.d.sync += s.cwnd.eq(s.max_wnd)
            with m.If(x.period_up):
                m.d.sync += s.t_adj.eq(f.now)
            with m.If(due & known.below_max):
                m.d.comb += divider.start.eq(1)
                m.d.sync += x.amount.eq(p.eta)
                self._change(s.cwnd, Step.PERIOD, Step.LOSS)
            with m.Elif(known.any_lost):
                m.next = Step.LOSS
            with m.Else():
                self.finish()
        with m.State(Step.PERIOD):
            with m.If(x.period_up):
                self._add()
            m.next = Step.GROW
        with m.State(Step.GROW), m.If(~divider.busy):
            m.d.sync += x.amount.eq(_amount(divider.quotient))
            m.next = Step.ADD

    def _loss_steps(self) -> None:
        """UEC 3.6.13.5 (OnInferredLoss): the window loses the bytes that were lost."""
        m, s, f, x, known = self._m, self._s, self._f, self._x, self._is
        with m.State(Step.LOSS):
            with m.If(known.any_lost):
                m.next = Step.LOSS_CUT
            with m.Else():
                self.finish()
        with m.State(Step.LOSS_CUT):
            self._rely_on(known.small)
            m.next = Step.LOSS_COUNT
            with m.If(~known.small & ~s.crowded | ~known.may_crowd):
                self._lower_by(f.lost, Step.LOSS_COUNT)
            # So small a window is cut once per packet sent, not for each one of a larger window.
            with m.Elif(x.elapsed > s.base << 1):
                self._lower_by(s.cwnd[2:], Step.LOSS_COUNT)
                m.d.sync += s.t_dec.eq(f.now)
        with m.State(Step.LOSS_COUNT):
            m.d.sync += s.ignored.eq(self._ignored)
            self.finish()

    def _crowd_steps(self) -> None:
        """Equal steps up and proportional steps down, so that the crowd's windows converge."""
        m, s, p, f, x = self._m, self._s, self._p, self._f, self._x
        with m.State(Step.CROWD):
            m.d.sync += x.sample.eq(Mux(self._is.small, s.cwnd, p.mtu))
            m.next = Step.CROWD_STEP
            with m.If(f.ecn & x.queued):
                self._lower_by(s.cwnd[4:], Step.LOSS)
        with m.State(Step.CROWD_STEP):
            m.d.sync += x.sample.eq(
                Mux(x.calm & ~f.ecn, x.sample[1:] + p.mtu[4:], smaller(x.sample, p.mtu[5:]))
            )
            m.next = Step.CROWD_GROW
        with m.State(Step.CROWD_GROW):
            self._raise_by(x.sample, Step.CROWD_LEAVE)
        with m.State(Step.CROWD_LEAVE):
            m.d.sync += s.crowded.eq(s.cwnd[1:] < p.mtu)
            m.next = Step.LOSS


def _amount(growth: Value) -> Value:
    """Any growth of 2^24 or more reaches max_wnd, so one bit can stand for all those above."""
    return Cat(growth[:24], growth[24:].any()) if len(growth) > 25 else growth
