"""Spaces garbage collections in proportion to the live jobs."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock
from typing import Final

# More than a running job allocates, so that starting jobs alone sets off no collection.
OBJECTS_PER_JOB: Final = 25


class _Collector:
    """The collector is one per process, so this is too."""

    lock = RLock()
    live_jobs = 0
    users = 0
    original = gc.get_threshold()

    def adjust(self) -> None:
        young = OBJECTS_PER_JOB * self.live_jobs
        if self.users and 0 < self.original[0] < young:
            # With young collections this rare, the older ones must not wait ten times longer.
            gc.set_threshold(young, 2, 2)
        else:
            gc.set_threshold(*self.original)


_collector = _Collector()


class Pacer:
    """Keeps one pool's share of the count of live jobs, roughly."""

    def __init__(self) -> None:
        self._reported = self._low = 0
        self._high = 64

    def report(self, live_jobs: int) -> None:
        if self._low <= live_jobs <= self._high:
            return
        counted = live_jobs * 5 // 4
        self._low, self._high = (live_jobs + 1) // 2, counted + 64
        with _collector.lock:
            _collector.live_jobs += counted - self._reported
            self._reported = counted
            if _collector.users:
                _collector.adjust()


@contextmanager
def paced_gc() -> Iterator[None]:
    """Collect garbage less often the more jobs are live, and restore the settings afterwards.

    With 200,000 live jobs the default settings spend half the time rescanning them.
    Reference cycles are still collected.
    """
    with _collector.lock:
        if not _collector.users:
            _collector.original = gc.get_threshold()
        _collector.users += 1
        _collector.adjust()
    try:
        yield
    finally:
        with _collector.lock:
            _collector.users -= 1
            _collector.adjust()
