"""Frozen snapshots of a pool."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

# Of `within_target`. Two thresholds, so that a lane near one of them does not log at every job.
MISSING_BELOW: Final = 0.95
MEETING_FROM: Final = 0.99


@dataclass(frozen=True, slots=True)
class Percentiles:
    """Seconds, within 5%. All are 0 when there is nothing to measure."""

    p50: float = 0.0
    p95: float = 0.0
    p99: float = 0.0
    max: float = 0.0


@dataclass(frozen=True, slots=True)
class Stats:
    """What a lane and the whole pool both report."""

    # Now
    workers: int
    idle: int
    running: int
    queued: int
    blocked: int
    oldest_wait: float
    open_breakers: int
    # Since the pool was made
    submitted: int
    succeeded: int
    failed: int
    cancelled: int
    expired: int
    dropped: int
    rejected: int
    retried: int
    snoozed: int
    # Over about the last minute
    wait: Percentiles
    run: Percentiles
    throughput: float
    within_target: float


@dataclass(frozen=True, slots=True)
class LaneStats(Stats):
    """A snapshot of one lane. `workers` is the most it may use, and `idle` what it could take."""

    target: float | None
    paused: bool


@dataclass(frozen=True, slots=True)
class PoolStats(Stats):
    """A snapshot of a pool, from `pool.stats()`. Timings cover about the last minute."""

    lanes: Mapping[str, LaneStats]
