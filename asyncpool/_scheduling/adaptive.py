"""A limit that finds what a downstream service can bear."""

from math import inf
from typing import Final

from asyncpool._base.settings import Adaptive

# As shares of the limit at which overload was last seen.
CUT_TO: Final = 0.8
PLATEAU: Final = 0.94
OUTGROWN: Final = 1.05  # past this the service has grown, so climb by a tenth a round
# A round is as many successes as the limit.
ROUNDS_TO_PLATEAU: Final = 24


class AdaptiveLimit:
    """Doubles each round until the first overload, then follows a cubic, as TCP does.

    The cubic climbs back quickly, lingers just below the known ceiling, and then probes
    above it.
    """

    __slots__ = ("settings", "value", "in_use", "_ceiling", "_rounds", "_cut_at")

    def __init__(self, settings: Adaptive) -> None:
        self.settings = settings
        self.value = float(settings.min)
        self.in_use = 0  # running jobs at the latest start
        self._ceiling: float | None = None
        self._rounds = 0.0
        self._cut_at = -inf

    def learn(self, overloaded: bool, began: float, now: float) -> int:
        """Take in how an attempt went, and return the new limit."""
        if overloaded:
            self._cut(began, now)
        else:
            self._grow()
        return int(self.value)

    def _grow(self) -> None:
        if self.value >= 2 * self.in_use + 1:
            return  # success under a light load says nothing about a heavier one
        if self._ceiling is None:
            value = self.value + 1
        elif self.value > OUTGROWN * self._ceiling + 1:
            value = self.value + 0.1
        else:
            self._rounds += 1 / self.value
            curve = (self._rounds / ROUNDS_TO_PLATEAU - 1) ** 3
            value = self._ceiling * (PLATEAU + (PLATEAU - CUT_TO) * curve)
        self.value = min(max(value, self.settings.min), self.settings.max)

    def _cut(self, began: float, now: float) -> None:
        if began < self._cut_at:
            return  # the last cut has answered for this attempt already
        self._ceiling = min(self.value, max(self.in_use, self.settings.min))
        self._rounds = 0.0
        self._cut_at = now
        self.value = max(self._ceiling * CUT_TO, self.settings.min)
