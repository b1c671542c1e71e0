"""The fixed-point NSCC against worked figures, and against the algorithm in floating point."""

import random

import pytest

import mrc_driver
from mrc_golden.congestion.nscc import Nscc
from mrc_golden.congestion.slot import Cause, Feedback
from mrc_golden.shared import Entry

MTU, TICK = 4096, 128


def start(gbps=100, trimming=True, **changes):
    fields = mrc_driver.Nscc(12_000, gbps, MTU, trimming, sack_bytes=MTU).fields()
    profile, nscc = Entry(**fields | changes), Nscc()
    nscc.update(profile, Feedback(Cause.START, 0))
    return nscc, profile


def test_the_constants_at_100_gbps():
    _, p = start()
    assert (p.cwnd, p.target_qdelay, p.alpha, p.fi, p.eta) == (225000, 70, 175, 20480, 614)
    assert (p.wnd_per_tick, p.gamma, p.max_cut, p.fi_scale) == (2400, 205, 128, 64)


def test_increase_decrease_and_quick_adapt_by_hand():
    nscc, p = start(adjust_period=60_000)
    nscc.cwnd = 100_000
    assert nscc.update(p, Feedback(Cause.SACK, 1, acked=36864, rtt=94 + 20)) == 103230
    nscc.avg = 100 << 8
    assert nscc.update(p, Feedback(Cause.SACK, 100, rtt=94 + 120, ecn=True)) == 78633
    nscc.achieved = 20_000
    assert nscc.update(p, Feedback(Cause.NACK, 400, lost=MTU, trimmed=True)) == 20_000


def test_a_penalty_of_64_for_one_rtt_halves_the_window_until_it_is_restored():
    nscc, p = start()
    for _ in range(225000 // MTU):
        nscc.update(p, Feedback(Cause.SACK, 1, 225000, MTU, rtt=94, penalty=64))
    assert nscc.cwnd == pytest.approx(225000 / 2, rel=0.02)
    assert nscc.update(p, Feedback(Cause.SACK, 1, restore=True)) == 225000


class Floating:
    """In nanoseconds and bytes, with the specification's own formulas and nothing rounded."""

    def __init__(self, gbps, trimming, weight):
        self.rate, self.base, self.weight, self.trimming = gbps / 8, 12_000, weight, trimming
        self.target = self.base * (0.75 if trimming else 1)
        self.a = self.base * self.rate / 150_000
        self.cwnd = self.max_wnd = 1.5 * self.base * self.rate
        self.avg = self.inc = self.rcvd = self.achieved = self.calm = 0
        self.ignored = self.to_ignore = self.t_adj = self.t_dec = self.qa_end = 0
        self.fast = self.armed = False

    def quick_adapt(self, now, marked, delay, inflight):
        hit = marked and self.ignored < self.to_ignore
        if not hit and now >= self.qa_end:
            overdue = not self.trimming and delay > 4 * self.target
            if self.qa_end and self.achieved < self.max_wnd / 8 and (self.armed or overdue):
                self.cwnd, self.to_ignore = max(self.achieved, MTU), inflight
                self.ignored, self.armed, hit = 0, False, True
            self.achieved, self.qa_end = 0, now + self.base + self.target
        if hit:
            self.inc = self.rcvd = 0
        return hit

    def sack(self, now, acked, rtt, ecn, inflight):
        self.rcvd += acked
        self.achieved += acked
        self.ignored += acked
        delay = max(rtt - self.base, 0)
        sample = self.base / 4 if delay > self.target and not ecn else delay
        self.avg += (sample - self.avg) * self.weight
        if self.quick_adapt(now, ecn, delay, inflight):
            return
        if not ecn and delay >= self.target:
            self.inc += 5 * self.a * MTU * acked
        elif not ecn:
            self.calm = self.calm + acked if delay < 1000 else 0
            self.fast = delay < 1000 and (self.fast or self.calm > self.cwnd)
            if self.fast:
                self.cwnd = min(self.cwnd + 0.25 * self.a * acked, self.max_wnd)
            else:
                self.inc += self.a * MTU / 3000 * acked * (self.target - delay)
        elif delay >= self.target:
            self.calm, self.fast = 0, False
            if self.avg > self.target and now - self.t_dec > self.base:
                scale = max(1 - 0.8 * (self.avg - self.target) / self.avg, 0.5)
                self.cwnd, self.t_dec = max(self.cwnd * scale, MTU), now
        period_up = now - self.t_adj >= 12_000
        if period_up or self.rcvd > 8 * MTU:
            self.cwnd += self.inc / self.cwnd + period_up * 0.15 * self.a * MTU
            self.cwnd, self.inc, self.rcvd = min(self.cwnd, self.max_wnd), 0, 0
            self.t_adj = now if period_up else self.t_adj

    def trim(self, now, inflight):
        self.avg += (12_000 - self.avg) * self.weight
        self.ignored, self.armed = self.ignored + MTU, True
        if not self.quick_adapt(now, True, 0, inflight):
            self.cwnd = max(self.cwnd - MTU, MTU)


def closed_loop(gbps, trimming, window, sack, trim):
    """One flow through a bottleneck whose share changes. Gives the mean cwnd of each phase."""
    rng, now, means = random.Random(7), 1000.0, []
    for share in (1, 0.25, 0.6, 0.05, 1):
        rate, samples = share * gbps / 8, []
        for _ in range(8000):
            cwnd = window()
            now += MTU / min(rate, cwnd / 12_000)
            queue_ns = max(cwnd / rate - 12_000, 0)
            if trimming and queue_ns > 12_000 and rng.random() < 1 - 12_000 / queue_ns:
                trim(now, cwnd)
            else:
                marked = rng.random() < (queue_ns / 12_000 - 0.2) / 0.6
                sack(now, 12_040 + min(queue_ns, 12_000 if trimming else 60_000), marked, cwnd)
            samples.append(cwnd)
        means.append(sum(samples) / len(samples))
    return means


@pytest.mark.parametrize("trimming", [False, True])
@pytest.mark.parametrize("gbps", [20, 100, 800])
def test_fixed_point_follows_floating_point_in_a_closed_loop(gbps, trimming):
    nscc, p = start(gbps, trimming, least_cwnd=0)  # the specification stops at one packet
    exact = Floating(gbps, trimming, 2.0**-p.avg_shift)

    def feed(cause, now, inflight, **fields):
        nscc.update(p, Feedback(cause, int(now / TICK), int(inflight), **fields))

    fixed = closed_loop(
        gbps,
        trimming,
        lambda: nscc.cwnd,
        lambda now, rtt, ecn, n: feed(Cause.SACK, now, n, acked=MTU, rtt=int(rtt / TICK), ecn=ecn),
        lambda now, n: feed(Cause.NACK, now, n, lost=MTU, trimmed=True),
    )
    floating = closed_loop(
        gbps,
        trimming,
        lambda: exact.cwnd,
        lambda now, rtt, ecn, n: exact.sack(now, MTU, rtt, ecn, n),
        exact.trim,
    )
    assert fixed == pytest.approx(floating, rel=0.05)
    assert min(fixed) < max(fixed) / 5


@pytest.mark.parametrize(("least_cwnd", "floor"), [(0, MTU), (4, 4), (300, 300)])
@pytest.mark.parametrize("cause", [Cause.NACK, Cause.TIMER])
def test_steady_loss_takes_the_window_to_its_floor_and_calm_brings_it_back(
    cause, least_cwnd, floor
):
    nscc, p = start(least_cwnd=least_cwnd)
    times = iter(range(1000, 10**7, 1000))
    for _ in range(100):
        nscc.update(p, Feedback(cause, next(times), lost=MTU, trimmed=cause is Cause.NACK))
    assert nscc.cwnd == floor
    for _ in range(10):
        nscc.update(p, Feedback(Cause.SACK, next(times), acked=MTU, rtt=p.base_rtt))
    assert nscc.cwnd >= MTU
