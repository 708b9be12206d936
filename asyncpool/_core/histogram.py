"""Percentiles of durations, in constant memory."""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate
from math import floor, log
from typing import Final

from asyncpool._base.stats import Percentiles

GROWTH: Final = 1.06  # the middle of a bucket is within 3% of anything in it
SHORTEST: Final = 1e-7  # anything shorter counts as zero


class Histogram:
    __slots__ = ("counts", "max")

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()
        self.max = 0.0

    def add(self, samples: list[float]) -> None:
        """Sorting first makes the cost one step per bucket, not one per sample."""
        samples = sorted(samples)
        start = 0
        while start < len(samples):
            value = samples[start]
            bucket = floor(log(value / SHORTEST, GROWTH)) if value >= SHORTEST else -1
            end = bisect_left(samples, SHORTEST * GROWTH ** (bucket + 1), start + 1)
            self.counts[bucket] += end - start
            start = end
        if samples:
            self.max = max(self.max, samples[-1])

    def merge(self, other: "Histogram") -> None:
        self.counts.update(other.counts)
        self.max = max(self.max, other.max)

    def percentiles(self) -> Percentiles:
        if not self.counts:
            return Percentiles()
        buckets = sorted(self.counts)
        up_to = list(accumulate(self.counts[bucket] for bucket in buckets))

        def at(share: float) -> float:
            bucket = buckets[bisect_left(up_to, share * up_to[-1])]
            return 0.0 if bucket < 0 else min(SHORTEST * GROWTH ** (bucket + 0.5), self.max)

        return Percentiles(at(0.5), at(0.95), at(0.99), self.max)
