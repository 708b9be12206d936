"""A pool's observers and wrappers."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from asyncpool._base.hooks import Attempt, AttemptReport, Observer, Wrapper
from asyncpool._base.log import guarded
from asyncpool._core.calling import call_wrapped
from asyncpool._core.record import JobRecord
from asyncpool._core.settling import Settler


class Hooks:
    def __init__(self, pool_name: str, settler: Settler) -> None:
        self.in_use = False
        self.observed: dict[JobRecord, Attempt] = {}  # running, and begun under an observer
        self._pool_name = pool_name
        self._settler = settler
        self._observers: tuple[Observer, ...] = ()
        self._wrappers: tuple[Wrapper, ...] = ()

    def add_observer(self, observer: Observer) -> Callable[[], None]:
        self._set((*self._observers, observer), self._wrappers)
        return lambda: self._set(
            tuple(o for o in self._observers if o is not observer), self._wrappers
        )

    def add_wrapper(self, wrapper: Wrapper) -> Callable[[], None]:
        self._set(self._observers, (*self._wrappers, wrapper))
        return lambda: self._set(
            self._observers, tuple(w for w in self._wrappers if w is not wrapper)
        )

    def call(
        self, job: JobRecord, fn: Callable[..., object], wait: float
    ) -> Coroutine[Any, Any, object]:
        spec = job.spec
        attempt = Attempt(self._pool_name, spec.name, spec.lane_name, -job.rank, job.attempts, wait)
        if self._observers:
            self.observed[job] = attempt
        return call_wrapped(fn, job.args, attempt, self._wrappers)

    def report(self, job: JobRecord, duration: float, error: BaseException | None) -> None:
        if (attempt := self.observed.pop(job, None)) is not None:
            report = AttemptReport(attempt, duration, error)
            for observer in self._observers:
                self._settler.afterwards(partial(guarded, "observer", observer, report))

    def _set(self, observers: tuple[Observer, ...], wrappers: tuple[Wrapper, ...]) -> None:
        self._observers, self._wrappers = observers, wrappers
        self.in_use = bool(observers or wrappers)
