"""Rates that hold across processes, since their state is kept in the store."""

from functools import lru_cache
from math import inf
from typing import Final, NamedTuple

import msgspec

from asyncpool import Lane, Rate
from asyncpool._base.rates import TokenBucket
from asyncpool._base.settings import rate_list

# Starts are booked this many seconds ahead, or a rate could not beat the round trip to the store.
LOOKAHEAD: Final = 0.05
LONGEST_DEBT: Final = 30 * 86_400  # seconds for which one job's cost may close a rate


class Correction(NamedTuple):
    """Of a start that was booked. With no `extra` it was never made."""

    cost: float
    extra: float | None = None


class RateState:
    """How much of some rates has been spent. One that is new, or was changed, starts out rested."""

    def __init__(
        self, rates: tuple[Rate, ...], stored: str | bytes | None, now: float, stored_at: float = 0
    ) -> None:
        self._buckets = {name_of(rate): TokenBucket(rate) for rate in rates}
        stepped_back = max(stored_at - now, 0)
        for name, full_at in msgspec.json.decode(stored).items() if stored else ():
            bucket = self._buckets.get(name)
            if bucket is not None and full_at - stepped_back < now + 2 * _longest_debt(bucket.rate):
                bucket.full_at = full_at - stepped_back

    def opens_at(self, cost: float) -> float:
        return max((bucket.opens_at(cost) for bucket in self._buckets.values()), default=-inf)

    def rested_at(self) -> float:
        return max((bucket.full_at for bucket in self._buckets.values()), default=-inf)

    def take(self, cost: float, at: float) -> None:
        for bucket in self._buckets.values():
            bucket.take(cost, at, False)

    def correct(self, correction: Correction, now: float) -> None:
        for bucket in self._buckets.values():
            if correction.extra is None:
                bucket.full_at -= (correction.cost if bucket.rate.weighted else 1) * bucket.interval
            else:
                bucket.correct(correction.extra, 0, now)
                bucket.full_at = min(bucket.full_at, now + _longest_debt(bucket.rate))

    def encode(self) -> str:
        used = {name: b.full_at for name, b in self._buckets.items() if b.full_at > -inf}
        return msgspec.json.encode(used).decode()


def name_of(rate: Rate) -> str:
    return f"{rate.n:g}/{rate.per:g}/{rate.burst:g}/{rate.weighted:d}"


def encode_rates(rates: tuple[Rate, ...]) -> str:
    return msgspec.json.encode([(x.n, x.per, x.burst, x.weighted) for x in rates]).decode()


@lru_cache(1024)
def decode_rates(stored: str) -> tuple[Rate, ...]:
    rows = msgspec.json.decode(stored)
    return tuple(Rate(n, per, burst=burst, weighted=weighted) for n, per, burst, weighted in rows)


def check_cost(cost: float, lane: Lane) -> None:
    for rate in *rate_list("rate", lane.rate), *rate_list("key_rate", lane.key_rate):
        if rate.weighted and cost > (most := _longest_debt(rate) * rate.n / rate.per):
            raise ValueError(
                f"cost={cost:g} would close {rate} for too long: the limit is {most:g}"
            )


def _longest_debt(rate: Rate) -> float:
    return max(LONGEST_DEBT, rate.per, max(rate.burst, 1) * rate.per / rate.n)
