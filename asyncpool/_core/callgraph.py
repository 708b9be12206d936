"""Shows who awaits a job in asyncio's call graph, which Python has from 3.14."""

import asyncio
from collections.abc import Mapping
from typing import Any, Final

from asyncpool._core.record import JobRecord

_add: Final = getattr(asyncio, "future_add_to_awaited_by", None)
_discard: Final = getattr(asyncio, "future_discard_from_awaited_by", None)


class CallGraph:
    """A job has no task while it is queued, and a new one for each attempt."""

    def __init__(self, tasks: Mapping[JobRecord, asyncio.Future[Any] | None]) -> None:
        self.waiters: dict[JobRecord, set[asyncio.Future[Any]]] = {}
        self._tasks = tasks

    def add(self, job: JobRecord, waiter: asyncio.Future[Any]) -> None:
        if _add is not None:
            self.waiters.setdefault(job, set()).add(waiter)
            if (task := self._tasks.get(job)) is not None:
                _add(task, waiter)

    def discard(self, job: JobRecord, waiter: asyncio.Future[Any]) -> None:
        if _discard is not None and waiter in self.waiters.get(job, ()):
            self.waiters[job].remove(waiter)
            if not self.waiters[job]:
                del self.waiters[job]
            if (task := self._tasks.get(job)) is not None:
                _discard(task, waiter)

    def link(self, job: JobRecord, task: asyncio.Future[Any]) -> None:
        assert _add is not None
        for waiter in self.waiters.get(job, ()):
            _add(task, waiter)
