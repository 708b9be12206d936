"""Limits on when a job may start: pauses and rates."""

from math import inf

from asyncpool._base.rates import RateLimiter
from asyncpool._base.settings import Rate
from asyncpool._base.timing import EPSILON
from asyncpool._scheduling.deadlines import Alarmed


class Throttle(Alarmed):
    """The pause and the rates of a pool, a lane or a key."""

    __slots__ = ("restricts", "paused_until", "_firm_until", "_rates", "_second_gate")

    def __init__(self, rates: tuple[Rate, ...]) -> None:
        self.alarm = None
        self.restricts = bool(rates)  # False lets callers skip the throttle
        self.paused_until = -inf
        self._firm_until = -inf  # the part of the pause that closing does not lift
        self._rates = RateLimiter(rates) if rates else None
        self._second_gate: RateLimiter | None = None

    def second_gate(self) -> RateLimiter | None:
        """The same rates, for jobs that have started but whose work begins only after a wait."""
        if self._second_gate is None and self._rates is not None:
            self._second_gate = self._rates.fresh()
        return self._second_gate

    def pause(self, until: float, firm: bool) -> None:
        if firm:
            self._firm_until = max(self._firm_until, until)
        self.paused_until = max(self.paused_until, until)
        self.restricts = True

    def resume(self) -> None:
        self._firm_until = -inf
        self.lift()

    def lift(self) -> None:
        self.paused_until = self._firm_until
        self.restricts = self._rates is not None or self._firm_until > -inf

    def is_paused(self, now: float) -> bool:
        return self.paused_until > now + EPSILON

    def opens_at(self, cost: float) -> float:
        if self._rates is None:
            return self.paused_until
        return max(self.paused_until, self._rates.opens_at(cost))

    def allowance(self, cost: float, now: float) -> float:
        """How many jobs of this cost could start at `now`."""
        if self.is_paused(now):
            return 0
        return inf if self._rates is None else self._rates.allowance(cost, now)

    def take(self, cost: float, now: float) -> None:
        if self._rates is not None:
            self._rates.take(cost, now)

    def correct(self, extra: float, age: float, now: float) -> None:
        if self._rates is not None:
            self._rates.correct(extra, age, now)

    def ring(self, due: float, now: float) -> None:
        """Note that the alarm set for `due` went off at `now`."""
        if self._rates is None:
            if not self.is_paused(now):
                self.resume()
        elif due > self.paused_until:
            self._rates.note_timer(due, now)

    def rested_at(self) -> float:
        """When it becomes no different from a new one."""
        if self._rates is None:
            return self.paused_until
        return max(self.paused_until, self._rates.rested_at())
