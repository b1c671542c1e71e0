"""DCQCN's sender (Zhu et al., SIGCOMM 2015). The switches' part is in `fabric.thresholds`."""

from __future__ import annotations

from mrc_sim.kernel import NEVER, US
from mrc_sim.scenario.thresholds import DCQCN_GBPS

CNP_INTERVAL_PS = 50 * US
_PERIOD_PS = 55 * US  # of both the alpha timer and the rate timer
_GAIN = 1 / 256
_FAST_RECOVERY_STEPS = 5
# These hold at DCQCN_GBPS, and grow with the link rate.
_BYTE_COUNTER = 10e6
_ADDITIVE_GBPS, _HYPER_GBPS, _LEAST_GBPS = 0.04, 0.2, 0.1


class Dcqcn:
    """A QP's rate. The timers cost no events: they catch up whenever the rate is used."""

    def __init__(self, link_gbps: float) -> None:
        self._link = self._current = self._target = link_gbps
        self._scale = link_gbps / DCQCN_GBPS
        self._alpha = 1.0
        self._tick_at = NEVER
        self._ticks = self._byte_steps = self._bytes = 0

    def notified(self, now_ps: int) -> None:
        """A CNP has arrived."""
        self._target = self.gbps(now_ps)
        self._current = max(self._current * (1 - self._alpha / 2), _LEAST_GBPS * self._scale)
        self._alpha += _GAIN * (1 - self._alpha)
        self._tick_at = now_ps + _PERIOD_PS
        self._ticks = self._byte_steps = self._bytes = 0

    def sent(self, length: int) -> None:
        self._bytes += length
        if self._bytes >= _BYTE_COUNTER * self._scale:
            self._bytes = 0
            self._byte_steps += 1
            self._increase()

    def gbps(self, now_ps: int) -> float:
        while self._tick_at <= now_ps:
            self._tick_at += _PERIOD_PS
            self._alpha *= 1 - _GAIN
            self._ticks += 1
            self._increase()
        return self._current

    def _increase(self) -> None:
        fewer, more = sorted((self._ticks, self._byte_steps))
        step = 0.0
        if fewer > _FAST_RECOVERY_STEPS:
            step = (fewer - _FAST_RECOVERY_STEPS) * _HYPER_GBPS
        elif more > _FAST_RECOVERY_STEPS:
            step = _ADDITIVE_GBPS
        self._target = min(self._link, self._target + step * self._scale)
        self._current = (self._current + self._target) / 2
