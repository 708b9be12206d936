"""Rates that hold across processes, since their state is kept in the store."""

from math import inf
from typing import Final

import msgspec

from asyncpool._base.rates import TokenBucket
from asyncpool._base.settings import Rate

# Starts are booked this many seconds ahead, or a rate could not beat the round trip to the store.
LOOKAHEAD: Final = 0.05


class RateState:
    """A rate that is new, or was changed, starts out rested."""

    def __init__(self, rates: tuple[Rate, ...], stored: str | bytes | None) -> None:
        self._buckets = {
            f"{rate.n:g}/{rate.per:g}/{rate.burst:g}/{rate.weighted:d}": TokenBucket(rate)
            for rate in rates
        }
        for name, full_at in msgspec.json.decode(stored).items() if stored else ():
            if name in self._buckets:
                self._buckets[name].full_at = full_at

    def opens_at(self, cost: float) -> float:
        return max((bucket.opens_at(cost) for bucket in self._buckets.values()), default=-inf)

    def rested_at(self) -> float:
        return max((bucket.full_at for bucket in self._buckets.values()), default=-inf)

    def take(self, cost: float, at: float) -> None:
        for bucket in self._buckets.values():
            bucket.take(cost, at, False)

    def encode(self) -> str:
        used = {name: b.full_at for name, b in self._buckets.items() if b.full_at > -inf}
        return msgspec.json.encode(used).decode()
