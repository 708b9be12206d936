"""A Prometheus collector for pools."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import Final, TypeAlias

from asyncpool._base.extras import needs_extra
from asyncpool._base.hooks import AttemptEnd, ObservablePool

with needs_extra("prometheus", "asyncpool.prometheus"):
    from prometheus_client.core import (
        CounterMetricFamily,
        GaugeMetricFamily,
        HistogramMetricFamily,
        Metric,
    )
    from prometheus_client.registry import Collector

BUCKETS: Final = (
    *(0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 1800.0),
)
_LABELS: Final = ("pool", "lane")
_OUTCOMES: Final = ("succeeded", "failed", "cancelled", "expired", "dropped")
# The family, its name after "asyncpool_", the field of LaneStats, and the help text.
_SERIES: Final = (
    (GaugeMetricFamily, "workers", "workers", "The most workers that the lane may use."),
    (GaugeMetricFamily, "workers_idle", "idle", "Workers that the lane could take now."),
    (GaugeMetricFamily, "jobs_running", "running", "Jobs that hold a worker."),
    (GaugeMetricFamily, "jobs_queued", "queued", "Accepted jobs that wait."),
    (GaugeMetricFamily, "submitters_blocked", "blocked", "Submitters that wait for room."),
    (GaugeMetricFamily, "oldest_wait_seconds", "oldest_wait", "Wait of the oldest ready job."),
    (GaugeMetricFamily, "within_target_ratio", "within_target", "Recent jobs that met the target."),
    (GaugeMetricFamily, "paused", "paused", "1 while the lane is paused."),
    (GaugeMetricFamily, "breakers_open", "open_breakers", "Breakers that are open."),
    (CounterMetricFamily, "jobs_submitted", "submitted", "Jobs accepted."),
    (CounterMetricFamily, "jobs_rejected", "rejected", "Submissions refused by a full queue."),
    (CounterMetricFamily, "jobs_retried", "retried", "Failed attempts that were retried."),
    (CounterMetricFamily, "jobs_snoozed", "snoozed", "Attempts that ended in a snooze."),
)


class _Durations:
    def __init__(self) -> None:
        self._counts = [0] * (len(BUCKETS) + 1)
        self._sum = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(BUCKETS, seconds)] += 1
        self._sum += seconds

    def export(self, family: HistogramMetricFamily, labels: tuple[str, str]) -> None:
        totals = accumulate(self._counts.copy())  # one atomic read, so the buckets agree
        bounds = [*map(str, BUCKETS), "+Inf"]
        family.add_metric(labels, list(zip(bounds, totals, strict=True)), self._sum)


_ByLane: TypeAlias = dict[str, tuple[_Durations, _Durations]]  # waits and runs


class PoolCollector(Collector):
    """Register one of these for all the pools of a registry. Any thread may scrape it."""

    def __init__(self, *pools: ObservablePool) -> None:
        # Replaced, never changed, so that a scrape needs no lock.
        self._pools: tuple[tuple[ObservablePool, _ByLane], ...] = ()
        for pool in pools:
            self.add(pool)

    def add(self, pool: ObservablePool) -> None:
        """Export another pool, under its name."""
        if any(pool.name == other.name for other, _ in self._pools):
            raise ValueError(f"two pools are named {pool.name!r}: give each a Pool(name=...)")
        lanes = {lane: (_Durations(), _Durations()) for lane in pool.lanes}

        def observe(report: AttemptEnd) -> None:
            wait, run = lanes[report.attempt.lane]
            wait.add(report.attempt.wait)
            run.add(report.duration)

        pool.add_observer(observe)
        self._pools = (*self._pools, (pool, lanes))

    def collect(self) -> Iterator[Metric]:
        """The metrics as they stand, for the registry."""
        series = [
            (family(f"asyncpool_{name}", text, labels=_LABELS), field)
            for family, name, field, text in _SERIES
        ]
        finished = CounterMetricFamily(
            "asyncpool_jobs_finished", "Jobs finished, by outcome.", labels=(*_LABELS, "outcome")
        )
        waits = HistogramMetricFamily(
            "asyncpool_wait_seconds", "Time from ready to started, per attempt.", labels=_LABELS
        )
        runs = HistogramMetricFamily("asyncpool_run_seconds", "Length of attempts.", labels=_LABELS)
        for pool, durations in self._pools:
            for lane, stats in pool.stats().lanes.items():
                labels = (pool.name, lane)
                for metric, field in series:
                    metric.add_metric(labels, float(getattr(stats, field)))
                for outcome in _OUTCOMES:
                    finished.add_metric((*labels, outcome), getattr(stats, outcome))
                for family, values in zip((waits, runs), durations[lane], strict=True):
                    values.export(family, labels)
        yield from (metric for metric, _ in series)
        yield from (finished, waits, runs)

    describe = collect  # so that a registry refuses a second collector, whose names would clash
