"""Jobs that several callers share through `unique`."""

from collections.abc import Hashable
from dataclasses import dataclass

from asyncpool._core.record import JobRecord


@dataclass(slots=True)
class _Callers:
    count: int = 1
    held: int = 0  # those that will leave by themselves: a `run`, a group or a map


class SharedJobs:
    def __init__(self) -> None:
        self._by_id: dict[Hashable, JobRecord] = {}
        self._callers: dict[JobRecord, _Callers] = {}

    def twin_of(self, job: JobRecord) -> JobRecord | None:
        return self._by_id.get(job.spec.unique)

    def add(self, job: JobRecord) -> None:
        self._by_id[job.spec.unique] = job
        self._callers[job] = _Callers()

    def join(self, job: JobRecord) -> None:
        self._callers[job].count += 1

    def hold(self, job: JobRecord, change: int) -> None:
        """Count a share that `job.cancel()` must not use up, as taken (+1) or dropped (-1)."""
        if (callers := self._callers.get(job)) is not None:
            callers.held += change

    def callers_of(self, job: JobRecord) -> int:
        return self._callers[job].count if job in self._callers else 1

    def drop_caller(self, job: JobRecord) -> bool:
        """One caller no longer wants the job. Returns whether that was the last."""
        callers = self._callers.get(job)
        if callers is None or callers.count == 1:
            return True
        callers.count = max(callers.count - 1, callers.held)
        return False

    def close_to_newcomers(self, job: JobRecord) -> None:
        if self._by_id.get(job.spec.unique) is job:
            del self._by_id[job.spec.unique]

    def forget(self, job: JobRecord) -> None:
        self.close_to_newcomers(job)
        del self._callers[job]
        if not self._callers:  # a dict keeps its table otherwise
            self._callers.clear()
            self._by_id.clear()
