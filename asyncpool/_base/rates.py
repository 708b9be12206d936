"""The arithmetic of rates, for pools and for durable lanes."""

from math import inf
from typing import Final

from asyncpool._base.numbers import CLOCK_TICK, EPSILON
from asyncpool._base.settings import Rate

MAX_CATCH_UP: Final = 0.01
# A tick is lost in the noise of any span this long.
LONG_ENOUGH: Final = 0.1


class TokenBucket:
    """One rate, stored as the time at which it will be full.

    A timer that fires late would cost a fast rate most of its starts, so those are made up.
    Bunching them could overfill a window of `per` seconds. To rule that out, each period ends
    with a gap as long as the worst lateness in it.
    """

    __slots__ = (
        "rate",
        "interval",
        "quota",
        "full_at",
        "spent",
        "worst_lateness",
        "_credit",
        "_credit_until",
    )

    def __init__(self, rate: Rate) -> None:
        self.rate = rate
        self.interval = rate.per / rate.n
        self.quota = rate.n * max(1, LONG_ENOUGH / rate.per)
        self.full_at = -inf
        self.spent = 0.0
        self.worst_lateness = 0.0
        self._credit = 0.0  # of a refund that found the bucket full, in seconds
        self._credit_until = -inf

    def opens_at(self, cost: float) -> float:
        spare = self.rate.burst - (cost if self.rate.weighted else 1)
        return self.full_at - spare * self.interval if spare > 0 else self.full_at

    def allowance(self, cost: float, now: float) -> float:
        """How many starts of this cost it allows at `now`, given that it allows one."""
        if not self.rate.weighted:
            cost = 1.0
        tokens = self.rate.burst - max(0, self.full_at - now - EPSILON) / self.interval
        return max(1, tokens // cost) if cost else inf

    def take(self, cost: float, now: float, catching_up: bool) -> None:
        if not self.rate.weighted:
            cost = 1.0
        span = cost * self.interval
        due = max(self.full_at, now - MAX_CATCH_UP if catching_up and span < LONG_ENOUGH else now)
        self.full_at = due + (self._beyond_credit(span, now) if self._credit else span)
        if now - due > EPSILON:
            self.worst_lateness = max(self.worst_lateness, now - due + CLOCK_TICK)
        self.spent += cost
        if self.spent >= self.quota:
            self.spent %= self.quota
            self.full_at += self.worst_lateness
            self.worst_lateness = 0.0

    def correct(self, extra: float, age: float, now: float) -> None:
        """Charge a start `extra` more, or refund it if that is negative.

        What a refund cannot put in the bucket goes to the jobs that start at once. Otherwise a
        small `burst` would lose most of it. That is only for an attempt whose `age`, from its end,
        is next to nothing. One from an earlier period gets no refund, which would overfill this.
        """
        if not self.rate.weighted or (extra < 0 and age > self.rate.per):
            return
        self.spent = max(0.0, self.spent + extra)
        if extra > 0:
            self.full_at = max(self.full_at, now) + self._beyond_credit(extra * self.interval, now)
            return
        refund = -extra * self.interval
        fits = min(refund, max(0.0, self.full_at - now))
        self.full_at -= fits
        if now > self._credit_until:
            self._credit, self._credit_until = 0.0, now + MAX_CATCH_UP
        if age <= MAX_CATCH_UP:
            self._credit += refund - fits

    def take_over(self, old: "TokenBucket", now: float) -> None:
        """Begin with what `old` has spent. A smaller `burst` is only emptied, not overdrawn."""
        spent = (old.full_at - now) / old.interval
        if spent > 0:
            overdrawn = max(0.0, spent - old.rate.burst)
            self.full_at = now + min(spent, self.rate.burst + overdrawn) * self.interval

    def _beyond_credit(self, span: float, now: float) -> float:
        credit = self._credit if now <= self._credit_until else 0.0
        self._credit = max(0.0, credit - span)
        return max(0.0, span - credit)


class RateLimiter:
    """Any number of rates, which must all allow a start."""

    __slots__ = ("_buckets", "_catch_up_until")

    def __init__(self, rates: tuple[Rate, ...]) -> None:
        self._buckets = tuple(map(TokenBucket, rates))
        self._catch_up_until = -inf

    def fresh(self) -> "RateLimiter":
        return RateLimiter(tuple(bucket.rate for bucket in self._buckets))

    def change(self, rates: tuple[Rate, ...], now: float) -> None:
        """Keep to other rates. Each new one takes over from the next that it replaces."""
        kept = {bucket.rate: bucket for bucket in self._buckets}
        replaced = [bucket for bucket in self._buckets if bucket.rate not in rates]
        buckets = []
        for rate in rates:
            if (bucket := kept.pop(rate, None)) is None:
                bucket = TokenBucket(rate)
                if alike := [old for old in replaced if old.rate.weighted == rate.weighted]:
                    bucket.take_over(alike[0], now)
                    replaced.remove(alike[0])
            buckets.append(bucket)
        self._buckets = tuple(buckets)

    def opens_at(self, cost: float) -> float:
        when = -inf
        for bucket in self._buckets:
            when = max(when, bucket.opens_at(cost))
        return when

    def allowance(self, cost: float, now: float) -> float:
        """How many jobs of this cost could start at `now`."""
        if self.opens_at(cost) > now + EPSILON:
            return 0
        return min((bucket.allowance(cost, now) for bucket in self._buckets), default=inf)

    def take(self, cost: float, now: float) -> None:
        for bucket in self._buckets:
            bucket.take(cost, now, now <= self._catch_up_until)

    def correct(self, extra: float, age: float, now: float) -> None:
        for bucket in self._buckets:
            bucket.correct(extra, age, now)

    def note_timer(self, due: float, now: float) -> None:
        """Make up the starts that were missed as a wait for `due` ended only at `now`."""
        if now > due + EPSILON:
            self._catch_up_until = now + MAX_CATCH_UP

    def rested_at(self) -> float:
        """When it becomes no different from a new one."""
        return max((b.full_at + b.worst_lateness for b in self._buckets), default=-inf)
