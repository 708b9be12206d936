"""Builds `PoolStats`. It only reads, so any thread may call it."""

from typing import Any

from asyncpool._base.stats import LaneStats, PoolStats
from asyncpool._core.clock import Clock
from asyncpool._core.meter import Meter, Period, window_start
from asyncpool._scheduling.capacity import Capacity
from asyncpool._scheduling.phases import CANCELLED, DROPPED, EXPIRED, FAILED, SUCCEEDED


def take_snapshot(clock: Clock, capacity: Capacity, meters: list[Meter]) -> PoolStats:
    now = clock.now_from_any_thread()
    # A young pool's throughput is over its own life, not over a minute that it did not see.
    span = max(now - max(window_start(now), clock.bound_at), 1.0)
    lanes: dict[str, LaneStats] = {}
    sums: dict[str, Any] = {}
    overall = Period(now)
    for lane in capacity.lanes:
        meter = meters[lane.index]
        counts: dict[str, Any] = {
            "running": lane.running - lane.lingering,
            "queued": lane.room.waiting,
            "blocked": len(lane.room.blocked),
            "submitted": lane.room.accepted,
            "succeeded": meter.ended[SUCCEEDED],
            "failed": meter.ended[FAILED],
            "cancelled": meter.ended[CANCELLED],
            "expired": meter.ended[EXPIRED],
            "dropped": meter.ended[DROPPED],
            "rejected": meter.rejected,
            "retried": meter.retried,
        }
        recent = meter.recent(now)
        overall.merge(recent)
        sums = {name: sums.get(name, 0) + count for name, count in counts.items()}
        lanes[lane.name] = LaneStats(
            workers=capacity.most_for(lane),
            idle=max(0, capacity.free_for(lane)),
            oldest_wait=lane.oldest_wait(now),
            target=meter.target,
            paused=lane.is_paused(now) or capacity.is_paused(now),
            **counts,
            **_timings(recent, span),
        )
    return PoolStats(
        workers=capacity.workers,
        idle=max(0, capacity.workers - capacity.running),
        oldest_wait=max(lane.oldest_wait for lane in lanes.values()),
        lanes=lanes,
        **sums,
        **_timings(overall, span),
    )


def _timings(period: Period, span: float) -> dict[str, Any]:
    return {
        "wait": period.wait.percentiles(),
        "run": period.run.percentiles(),
        "throughput": period.finished / span,
        "within_target": period.on_target / period.judged if period.judged else 1.0,
    }
