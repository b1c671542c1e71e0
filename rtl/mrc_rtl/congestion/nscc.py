"""NSCC in fixed point, and the fixed window."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

from amaranth.hdl import Module, Mux, Signal, signed

from mrc_driver.commands import Algorithm
from mrc_rtl.congestion.slot import Cause, CongestionControl
from mrc_rtl.lib.block import Fields, assign
from mrc_rtl.lib.divider import Divider
from mrc_rtl.serial import larger, saturate, smaller

_NO_DELAY = 8  # ticks: under 1 us counts as none
_FLAGS = "overdue starved muted queued period_up enough below_max runs penalised saved lower late"
_FLAGS += " may_crowd small seeds higher whole"
_AFTER_FLOOR = ("HIT", "ADJUST", "LOSS", "LOSS_COUNT", "DONE")


class Nscc(CongestionControl):
    """One multiplier and one serial divider serve all steps.

    A SACK takes about 20 cycles, and 35 more when it ends in an adjustment or a decrease.
    """

    STATE: ClassVar[Mapping[str, Any]] = {
        **dict.fromkeys(
            ("max_wnd", "saved", "rcvd", "achieved", "calm", "ignored", "to_ignore"), 24
        ),
        **dict.fromkeys(("inc", "t_adj", "t_dec", "qa_start"), 32),
        **dict.fromkeys(("fast", "armed", "qa_begun", "crowded", "measured"), 1),
        **dict.fromkeys(("base", "target"), 16),
        "avg": 24,  # 8 fraction bits
    }

    def prepare(self, m: Module) -> None:
        m.submodules.divider = self._divider = Divider()
        self._x = Fields(
            "x",
            {
                "a": 24,
                "b": 16,
                "product": 40,
                "wanted": signed(27),  # a new cwnd, before its floor
                "then": range(len(_AFTER_FLOOR)),
                "most_of_rtt": 16,
                "delay": 16,
                "sample": 16,
                "step": signed(25),
                "elapsed": 32,
                "growth": 33,
                "period": 17,
                **dict.fromkeys(_FLAGS.split(), 1),
            },
        )
        m.d.sync += self._x.product.eq(self._x.a * self._x.b)

    def define_steps(self, m: Module, s: Any, profile: Any, feedback: Any) -> None:
        self._m, self._s, self._p, self._f = m, s, profile, feedback
        # Of values that have stood for a cycle by the step that asks.
        m.d.sync += assign(
            self._x,
            runs=profile.algorithm == Algorithm.NSCC,
            penalised=feedback.penalty != 0,
            saved=s.saved != 0,
            lower=feedback.rtt_valid & (feedback.rtt < s.base),
            period=s.base + s.target,
            late=s.avg[8:] > s.target,
            enough=s.rcvd > profile.adjust_bytes,
            below_max=s.cwnd < s.max_wnd,
            may_crowd=profile.least_cwnd != 0,
            small=s.cwnd <= profile.mtu,
            seeds=profile.measure_base & feedback.rtt_valid & ~feedback.ecn,
            higher=feedback.rtt > s.base,
            most_of_rtt=feedback.rtt - feedback.rtt[2:],
        )
        self._entry_steps()
        self._floor_steps()
        self._loss_steps()
        self._crowd_steps()
        self._delay_steps()
        self._quick_adapt_steps()
        self._increase_steps()
        self._decrease_steps()
        self._adjust_steps()

    def _multiply(self, a: Any, b: Any, then: str) -> None:
        self._m.d.sync += assign(self._x, a=a, b=b)
        self._m.next = f"{then}_WAIT"

    @contextmanager
    def _with_product(self, name: str) -> Iterator[Any]:
        with self._m.State(f"{name}_WAIT"):
            self._m.next = name
        with self._m.State(name):
            yield self._x.product

    def _lower_to(self, cwnd: Any, then: str) -> None:
        self._m.d.sync += assign(self._x, wanted=cwnd, then=_AFTER_FLOOR.index(then))
        self._m.next = "FLOOR"

    def _floor_steps(self) -> None:
        m, s, p, f, x = self._m, self._s, self._p, self._f, self._x
        with m.State("FLOOR"):
            with m.If(s.crowded | ~x.may_crowd | (x.wanted >= p.mtu)):
                m.d.sync += s.cwnd.eq(larger(x.wanted, Mux(x.may_crowd, p.least_cwnd, p.mtu)))
                self._go_on()
            with m.Else():
                m.next = "SMALL"
        with m.State("SMALL"):
            # A few senders overflow a queue too, so without trimming one packet is tried first.
            crowded = f.trimmed | x.small
            m.d.sync += assign(s, crowded=crowded, cwnd=Mux(crowded, p.mtu[1:], p.mtu))
            m.d.sync += assign(s, t_dec=f.now, to_ignore=f.inflight, ignored=0, saved=0)
            self._go_on()

    def _go_on(self) -> None:
        with self._m.Switch(self._x.then):
            for n, name in enumerate(_AFTER_FLOOR):
                with self._m.Case(n):
                    self._m.next = name

    def _count(self, counter: Signal, amount: Any) -> None:
        self._m.d.sync += counter.eq(saturate(counter + amount, 24))

    def _entry_steps(self) -> None:
        m, s, p, f, x = self._m, self._s, self._p, self._f, self._x
        with m.State("ENTER"):
            m.next = "DONE"
            with m.If(f.cause == Cause.START):
                m.d.sync += assign(
                    s, cwnd=p.cwnd, max_wnd=p.max_wnd, base=p.base_rtt, t_adj=f.now, t_dec=f.now
                )
                m.d.sync += s.target.eq(p.target_qdelay)
            with m.Elif(x.runs), m.Switch(f.cause):
                with m.Case(Cause.TIMER):
                    m.next = "LOSS"
                with m.Case(Cause.NACK):
                    m.next = "BASE"
                with m.Default():
                    for counter in (s.rcvd, s.achieved, s.ignored):
                        self._count(counter, f.acked)
                    m.d.sync += x.wanted.eq(smaller(s.cwnd, f.inflight))
                    m.next = "BASE"
                    # A host may be slow whatever its load, so its penalty stops at one packet.
                    with m.If(x.penalised & ~s.crowded):
                        m.d.sync += s.saved.eq(Mux(x.saved, s.saved, s.cwnd))
                        self._multiply(f.acked, f.penalty, "PENALTY")
                    with m.Elif(f.restore & x.saved & ~x.penalised):
                        m.d.sync += assign(s, cwnd=smaller(s.saved, s.max_wnd), saved=0)
        with self._with_product("PENALTY") as product:
            m.d.sync += x.wanted.eq(x.wanted - product[7:31])
            m.next = "PENALTY_FLOOR"
        with m.State("PENALTY_FLOOR"):
            m.d.sync += s.cwnd.eq(larger(x.wanted, p.mtu))
            m.next = "BASE"

    def _loss_steps(self) -> None:
        m, s, f, x = self._m, self._s, self._f, self._x
        with m.State("LOSS"):
            m.d.sync += x.elapsed.eq(f.now - s.t_dec)
            m.next = "DONE"
            with m.If(f.lost != 0):
                m.next = "LOSS_CUT"
        with m.State("LOSS_CUT"):
            m.next = "LOSS_COUNT"
            with m.If(~x.small & ~s.crowded | ~x.may_crowd):
                self._lower_to(s.cwnd - f.lost, "LOSS_COUNT")
            # So small a window is cut once per packet sent, not for each one of a larger window.
            with m.Elif(x.elapsed > s.base << 1):
                self._lower_to(s.cwnd - s.cwnd[2:], "LOSS_COUNT")
                m.d.sync += s.t_dec.eq(f.now)
        with m.State("LOSS_COUNT"):
            self._count(s.ignored, f.lost)
            m.next = "DONE"

    def _crowd_steps(self) -> None:
        """Equal steps up and proportional steps down, so that the crowd's windows converge."""
        m, s, p, f, x = self._m, self._s, self._p, self._f, self._x
        with m.State("CROWD"):
            m.d.sync += x.sample.eq(Mux(x.small, s.cwnd, p.mtu))
            m.next = "CROWD_STEP"
            with m.If(f.ecn & x.queued):
                self._lower_to(s.cwnd - s.cwnd[4:], "LOSS")
        with m.State("CROWD_STEP"):
            calm = (x.delay < _NO_DELAY) & ~f.ecn
            m.d.sync += x.sample.eq(
                Mux(calm, x.sample[1:] + p.mtu[4:], smaller(x.sample, p.mtu[5:]))
            )
            m.next = "CROWD_GROW"
        with m.State("CROWD_GROW"):
            m.d.sync += x.growth.eq(s.cwnd + x.sample)
            m.next = "CROWD_CAP"
        with m.State("CROWD_CAP"):
            m.d.sync += s.cwnd.eq(smaller(x.growth, s.max_wnd))
            m.next = "CROWD_LEAVE"
        with m.State("CROWD_LEAVE"):
            m.d.sync += s.crowded.eq(s.cwnd[1:] < p.mtu)
            m.next = "LOSS"

    def _delay_steps(self) -> None:
        m, s, p, f, x = self._m, self._s, self._p, self._f, self._x
        with m.State("BASE"):
            m.d.sync += assign(x, delay=f.rtt - s.base, whole=0)
            m.next = "SAMPLE"
            # The profile's base RTT was a guess. The window follows, unless it has been cut.
            with m.If(x.seeds & ~s.measured & (f.cause == Cause.SACK)):
                m.d.sync += s.measured.eq(1)
                with m.If(x.higher):
                    m.d.sync += assign(s, base=f.rtt, target=larger(s.target, x.most_of_rtt))
                    m.d.sync += assign(x, delay=0, whole=s.cwnd >= s.max_wnd)
                    self._multiply(f.rtt, p.wnd_per_tick, "MAX_WND")
            with m.If(x.lower):
                m.d.sync += x.delay.eq(0)
                with m.If(~f.short):
                    m.d.sync += s.base.eq(f.rtt)
                    self._multiply(f.rtt, p.wnd_per_tick, "MAX_WND")
        with self._with_product("MAX_WND") as product:
            m.d.sync += s.max_wnd.eq(Mux(product < p.mtu, p.mtu, saturate(product, 24)))
            m.next = "SAMPLE"
        with m.State("SAMPLE"):
            m.next = "AVERAGE"
            with m.If(x.whole):
                m.d.sync += s.cwnd.eq(s.max_wnd)
                m.d.sync += x.whole.eq(0)
                m.next = "SAMPLE"  # again, for the flags that follow cwnd
            with m.Elif(f.cause == Cause.NACK):
                m.d.sync += [x.sample.eq(p.base_rtt), x.overdue.eq(0)]
                # So small a window heeds any NACK, or a crowd would overrun the responder for good.
                with m.If(s.crowded | x.may_crowd & ~f.trimmed & x.small):
                    m.next = "LOSS"
                with m.Elif(f.trimmed):
                    self._count(s.ignored, f.lost)
                    m.d.sync += s.armed.eq(1)
                with m.Else():
                    m.next = "DONE"
            with m.Elif(f.rtt_valid):
                # A long delay without a mark is one slow path, which path choice deals with.
                one_path = (x.delay > s.target) & ~f.ecn
                m.d.sync += x.sample.eq(Mux(one_path, s.base[2:], x.delay))
                overdue = (x.delay > p.qa_threshold) & ~(s.measured & (x.delay[2:] < s.target))
                m.d.sync += assign(x, overdue=overdue, queued=x.delay >= s.target)
                with m.If(s.crowded):
                    m.next = "CROWD"
            with m.Else():
                m.next = "LOSS"
        with m.State("AVERAGE"):
            m.d.sync += assign(
                x,
                step=((x.sample << 8) - s.avg) >> p.avg_shift,
                elapsed=f.now - s.qa_start,
                starved=s.achieved < s.max_wnd >> p.qa_gate,
                muted=(f.ecn | f.trimmed) & (s.ignored < s.to_ignore),
            )
            m.next = "QUICK_ADAPT"

    def _quick_adapt_steps(self) -> None:
        m, s, p, f, x = self._m, self._s, self._p, self._f, self._x
        with m.State("QUICK_ADAPT"):
            m.d.sync += s.avg.eq(s.avg + x.step)
            closes = ~s.qa_begun | (x.elapsed >= x.period)
            m.next = "NO_HIT"
            with m.If(~p.disable_qa & x.muted):
                m.next = "HIT"
            with m.Elif(~p.disable_qa & closes):
                m.d.sync += assign(s, achieved=0, qa_start=f.now, qa_begun=1)
                with m.If(s.qa_begun & x.starved & (s.armed | x.overdue)):
                    m.d.sync += assign(s, to_ignore=f.inflight, ignored=0, armed=0)
                    self._lower_to(s.achieved, "HIT")
        with m.State("HIT"):
            m.d.sync += assign(s, inc=0, rcvd=0)
            m.next = "LOSS"
            with m.If(f.cause == Cause.NACK):
                m.next = "DONE"
        with m.State("NO_HIT"):
            m.d.sync += x.elapsed.eq(f.now - s.t_dec)
            m.next = "ADJUST"
            with m.If(f.cause == Cause.NACK):
                m.d.sync += x.wanted.eq(s.cwnd - f.lost)
                m.next = "TRIM"
            with m.Elif(f.ecn & x.queued):
                m.next = "DECREASE"
            with m.Elif(~f.ecn & ~x.penalised):
                m.next = "INCREASE"
        with m.State("TRIM"):
            # What is left of the window would only be trimmed too.
            self._lower_to(Mux(x.may_crowd, smaller(x.wanted, f.inflight), x.wanted), "DONE")

    def _increase_steps(self) -> None:
        m, s, p, f, x = self._m, self._s, self._p, self._f, self._x
        units = saturate(f.acked[8:], 12)
        with m.State("INCREASE"):
            m.next = "CALM"
            with m.If(x.queued):
                self._multiply(p.fi, units, "ADD")
            with m.Elif(x.delay < _NO_DELAY):
                self._count(s.calm, f.acked)
            with m.Else():
                m.d.sync += assign(s, calm=0, fast=0)
        with m.State("CALM"):
            with m.If(s.fast | (s.calm > s.cwnd)):
                m.d.sync += s.fast.eq(1)
                self._multiply(p.fi_scale, units, "FAST")
            with m.Else():
                self._multiply(p.alpha, s.target - x.delay, "GAIN")
        with self._with_product("FAST") as product:
            m.d.sync += x.growth.eq(s.cwnd + product[:28])
            m.next = "FAST_CAP"
        with m.State("FAST_CAP"):
            m.d.sync += s.cwnd.eq(smaller(x.growth, s.max_wnd))
            m.next = "ADJUST"
        with self._with_product("GAIN") as product:
            self._multiply(saturate(product, 20), units, "ADD")
        with self._with_product("ADD") as product:
            m.d.sync += s.inc.eq(saturate(s.inc + product[:32], 32))
            m.next = "ADJUST"

    def _decrease_steps(self) -> None:
        m, s, p, x, divider = self._m, self._s, self._p, self._x, self._divider
        avg = s.avg[8:]
        with m.State("DECREASE"):
            m.d.sync += assign(s, calm=0, fast=0)
            m.next = "ADJUST"
            with m.If(x.late & (x.elapsed > s.base)):
                m.d.sync += s.t_dec.eq(self._f.now)
                self._multiply((avg - s.target)[:16], p.gamma, "EXCESS")
        with self._with_product("EXCESS") as product:
            m.d.comb += assign(divider, start=1, dividend=product, divisor=avg)
            m.next = "SHARE"
        with m.State("SHARE"), m.If(~divider.busy):
            self._multiply(s.cwnd, smaller(divider.quotient[:8], p.max_cut), "CUT")
        with self._with_product("CUT") as product:
            self._lower_to(s.cwnd - product[8:32], "ADJUST")

    def _adjust_steps(self) -> None:
        m, s, p, f, x, divider = self._m, self._s, self._p, self._f, self._x, self._divider
        with m.State("ADJUST"):
            m.d.sync += x.period_up.eq((f.now - s.t_adj)[:32] >= p.adjust_period)
            m.next = "ADJUST_TEST"
        with m.State("ADJUST_TEST"):
            m.next = "LOSS"
            with m.If(x.period_up | x.enough):
                m.d.sync += assign(s, inc=0, rcvd=0, t_adj=Mux(x.period_up, f.now, s.t_adj))
                m.d.sync += x.growth.eq(s.cwnd + Mux(x.period_up, p.eta, 0))
                m.next = "CAP"
                with m.If(x.below_max):  # else the quotient cannot matter
                    divisor = Mux(s.cwnd[8:] == 0, 1, s.cwnd[8:])
                    m.d.comb += assign(divider, start=1, dividend=s.inc, divisor=divisor)
                    m.next = "GROW"
        with m.State("GROW"), m.If(~divider.busy):
            m.d.sync += x.growth.eq(x.growth + divider.quotient)
            m.next = "CAP"
        with m.State("CAP"):
            m.d.sync += s.cwnd.eq(smaller(x.growth, s.max_wnd))
            m.next = "LOSS"
