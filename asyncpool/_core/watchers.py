"""The pool's own callbacks for the end of a job."""

from collections.abc import Callable
from typing import TypeAlias

from asyncpool._core.record import JobRecord

# It runs while the job is settled, so it must neither raise nor call user code.
Watcher: TypeAlias = Callable[[JobRecord], object]


class Watchers:
    def __init__(self) -> None:
        # Most jobs have one at most, which is not worth a dict of its own.
        self.by_job: dict[JobRecord, Watcher | dict[Watcher, None]] = {}

    def add(self, job: JobRecord, watcher: Watcher) -> None:
        known = self.by_job.setdefault(job, watcher)
        if known is watcher:
            return
        if isinstance(known, dict):
            known[watcher] = None
        else:
            self.by_job[job] = {known: None, watcher: None}

    def discard(self, job: JobRecord, watcher: Watcher) -> None:
        known = self.by_job.get(job)
        if known is watcher:
            del self.by_job[job]
        elif isinstance(known, dict):
            known.pop(watcher, None)

    def is_awaited(self, job: JobRecord) -> bool:
        """Whether somebody waits for it. A watcher that only listens has `waits` set to False."""
        known = self.by_job.get(job)
        if known is None:
            return False
        watchers = known if isinstance(known, dict) else [known]
        return any(getattr(watcher, "waits", True) for watcher in watchers)

    def notify(self, job: JobRecord) -> None:
        known = self.by_job.pop(job, None)
        if isinstance(known, dict):
            for watcher in known:
                watcher(job)
        elif known is not None:
            known(job)
