"""A worker's metrics under the names of a pool's, and the store's beside them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Final

from asyncpool import PoolStats
from asyncpool._base.extras import needs_extra
from asyncpool._base.hooks import AttemptEnd, Wrapper
from asyncpool.distributed._cli.health import Family
from asyncpool.distributed._store.interface import QueueCounts
from asyncpool.distributed._worker.worker import Worker
from asyncpool.distributed.tasks import TaskRegistry

with needs_extra("prometheus", "--metrics-port"):
    from prometheus_client import CollectorRegistry, generate_latest
    from prometheus_client.core import GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector

    from asyncpool.prometheus import PoolCollector

# A pool's other metrics are about its queue, and here that is the store.
_OF_A_WORKER: Final = {
    *("workers", "workers_idle", "jobs_running", "jobs_finished", "jobs_retried"),
    *("wait_seconds", "run_seconds"),
}
_TALLIED: Final = ("succeeded", "failed", "cancelled", "expired", "retried")


class WorkerMeter:
    """Shows a worker to a `PoolCollector` as one pool."""

    def __init__(self, app: TaskRegistry, worker: Worker) -> None:
        self.name = app.name
        self.lanes: Mapping[str, object] = worker.pool.lanes
        self._hooks = app.hooks
        self._worker = worker
        self._collector = PoolCollector(self)

    def add_observer(self, observer: Callable[[AttemptEnd], object]) -> Callable[[], None]:
        return self._hooks.observers.add(observer)

    def add_wrapper(self, wrapper: Wrapper) -> Callable[[], None]:
        return self._hooks.wrappers.add(wrapper)

    def stats(self) -> PoolStats:
        worker = self._worker
        stats, held, total = worker.pool.stats(), worker.slots_held(), worker.slots.workers
        lanes = {}
        for name, lane in stats.lanes.items():
            workers = 0 if worker.has_retired else worker.slots.most_for(name)
            idle = max(0, min(workers - held[name], total - held.total()))
            totals = {what: worker.state.tally[name, what] for what in _TALLIED}
            lanes[name] = replace(lane, workers=workers, idle=idle, running=held[name], **totals)  # type: ignore[arg-type]
        return replace(stats, lanes=lanes)

    def measure(self) -> list[Family]:
        return [
            Family(
                metric.name,
                metric.type,
                metric.documentation,
                {(x.name, tuple(x.labels.items())): x.value for x in metric.samples},
            )
            for metric in self._collector.collect()
            if metric.name.removeprefix("asyncpool_") in _OF_A_WORKER
        ]


def exposition(app: str, families: Iterable[Family], census: QueueCounts | None) -> bytes:
    """With no `census`, the store did not answer."""

    class Everything(Collector):
        def collect(self) -> Iterator[Metric]:
            for family in families:
                metric = Metric(family.name, family.text, family.kind)
                for (name, labels), value in family.samples.items():
                    metric.add_sample(name, dict(labels), value)
                yield metric
            yield from _of_the_store(app, census)

    registry = CollectorRegistry()
    registry.register(Everything())
    return generate_latest(registry)


def _of_the_store(app: str, census: QueueCounts | None) -> Iterator[Metric]:
    def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"asyncpool_store_{name}", text, labels=("pool", *labels))

    up = gauge("up", "1 if the store answered.")
    up.add_metric([app], census is not None)
    yield up
    if census is None:
        return
    jobs = gauge("jobs", "Jobs in the store, by state.", "lane", "state")
    waits = gauge("oldest_wait_seconds", "Wait of the oldest ready job.", "lane")
    paused = gauge("paused", "1 while the lane is paused.", "lane")
    workers = gauge("worker_processes", "Live processes that serve the lane.", "lane")
    for lane, counts in census.lanes.items():
        for state in "ready", "delayed", "running", "failed":
            jobs.add_metric([app, lane, state], getattr(counts, state))
        waits.add_metric([app, lane], counts.oldest_wait)
        paused.add_metric([app, lane], counts.paused)
        workers.add_metric([app, lane], sum(lane in each.lanes for each in census.workers))
    yield from (jobs, waits, paused, workers)
