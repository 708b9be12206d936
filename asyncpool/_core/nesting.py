"""Tells the scheduler that a job is waiting on its own pool."""

from typing import Any

from asyncpool._core.job import Job


class Parking:
    """One wait, for a job or for room in the queue. Call it to end the wait; twice is harmless.

    It ends by itself when the awaited job settles. Were that left until the waiter wakes, a
    limit could bend in between for a job that is about to run.
    """

    __slots__ = ("_parent", "_awaited")

    def __init__(self, parent: Job[Any], awaited: Job[Any] | None) -> None:
        self._parent: Job[Any] | None = parent
        self._awaited = awaited
        parent.plan.engine.scheduler.pin(parent)
        self._count(parent, 1)
        if awaited is not None:
            awaited._watch(self)

    def __call__(self, _: object = None) -> None:
        parent, self._parent = self._parent, None
        if parent is not None:
            self._count(parent, -1)
            if self._awaited is not None:
                self._awaited._unwatch(self)

    def _count(self, parent: Job[Any], change: int) -> None:
        engine = parent.plan.engine
        now = engine.now()
        engine.scheduler.park(parent, change, now)
        if self._awaited is not None:
            engine.scheduler.await_job(self._awaited, change, now)
        if engine.scheduler.unfinished:
            engine.dispatcher.wake()
