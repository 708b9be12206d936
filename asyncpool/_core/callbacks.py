"""Users' done callbacks, which are also all that the pool sees of `asyncio.wait`."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any

from asyncpool._base import checks
from asyncpool._core.clock import Clock
from asyncpool._core.cycles import waits_for_itself
from asyncpool._core.nesting import Nesting, Parking
from asyncpool._core.record import JobRecord
from asyncpool._core.watchers import Watchers
from asyncpool._scheduling.phases import SUCCEEDED


class _Callback:
    __slots__ = ("fn", "waits", "parking", "_fire")

    def __init__(self, fn: object, waits: bool, fire: Callable[[JobRecord], object]) -> None:
        self.fn = fn
        self.waits = waits
        self.parking: Parking | None = None
        self._fire = fire

    def __call__(self, job: JobRecord) -> None:
        self._fire(job)


class DoneCallbacks:
    def __init__(self, clock: Clock, watchers: Watchers, nesting: Nesting) -> None:
        self._clock = clock
        self._watchers = watchers
        self._nesting = nesting
        # By the hash of their function, so that removing one does not look at all the rest.
        self._by_job: dict[JobRecord, dict[int, list[_Callback]]] = {}

    def add(
        self, job: JobRecord, fn: Callable[[Any], object], handle: object, context: Context
    ) -> None:
        self._clock.bind()
        checks.plain_function("a done callback", fn)
        waits = getattr(fn, "__module__", None) == "asyncio.tasks"
        callback = _Callback(fn, waits, partial(self._fire, fn, handle, context))
        if job.phase >= SUCCEEDED:
            callback(job)
            return
        if waits and self._nesting.may_be_in_task_of(job):
            raise waits_for_itself("itself")
        self._by_job.setdefault(job, {}).setdefault(_hash(fn), []).append(callback)
        self._watchers.add(job, callback)
        if waits:
            callback.parking = self._nesting.park(job)

    def remove(self, job: JobRecord, fn: object) -> int:
        by_hash = self._by_job.get(job, {})
        alike = by_hash.pop(_hash(fn), [])
        kept = [callback for callback in alike if callback.fn != fn]
        if kept:
            by_hash[_hash(fn)] = kept
        for callback in alike:
            if callback.fn == fn:
                self._watchers.discard(job, callback)
                if callback.parking is not None:
                    callback.parking.end()
        if not by_hash:
            self._by_job.pop(job, None)
        return len(alike) - len(kept)

    def _fire(
        self, fn: Callable[[Any], object], handle: object, context: Context, job: JobRecord
    ) -> None:
        self._by_job.pop(job, None)
        self._clock.loop.call_soon(fn, handle, context=context)


def _hash(fn: object) -> int:
    try:
        return hash(fn)
    except TypeError:
        return 0
