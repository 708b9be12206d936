"""A pool's observers and wrappers."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from asyncpool._base.durable import durable_call_of
from asyncpool._base.hooks import (
    Attempt,
    Registry,
    Wrapper,
    outcome_of,
    with_own_error,
)
from asyncpool._base.log import guarded, log_retry
from asyncpool._core.coroutines import call_wrapped
from asyncpool._core.job import AttemptReport, handle_of
from asyncpool._core.record import JobRecord

if TYPE_CHECKING:
    from asyncpool._core.pool import PoolCore

Observer: TypeAlias = Callable[[AttemptReport], object]


class Hooks:
    """Runs each attempt inside the wrappers, and reports its end to the observers."""

    def __init__(self, core: PoolCore) -> None:
        self.observers: Registry[Observer] = Registry()
        self.wrappers: Registry[Wrapper] = Registry()
        self.observed: dict[JobRecord, Attempt] = {}  # running, and begun under an observer
        self._core = core
        self._observers, self._wrappers = self.observers.by_token, self.wrappers.by_token

    def in_use(self) -> bool:
        return len(self._observers) > 0 or len(self._wrappers) > 0

    def call(
        self, job: JobRecord, fn: Callable[..., object], wait: float
    ) -> Coroutine[Any, Any, object]:
        return call_wrapped(fn, job.args, self.begin(job, wait), tuple(self.wrappers))

    def begin(self, job: JobRecord, wait: float) -> Attempt:
        spec = job.spec
        attempt = Attempt(self._core.name, spec.name, spec.lane_name, -job.rank, job.attempts, wait)
        if self._observers:
            self.observed[job] = attempt
        return attempt

    def report(
        self,
        job: JobRecord,
        duration: float,
        error: BaseException | None,
        is_own: bool,
        retry_in: float | None,
    ) -> None:
        """Tell the observers. Unless the error `is_own`, it stands for an interruption."""
        if (attempt := self.observed.pop(job, None)) is not None:
            tell = partial(with_own_error, error if is_own else None)
            outcome = tell(partial(outcome_of, error))
            report = AttemptReport(attempt, duration, error, outcome, retry_in, handle_of(job))
            for observer in self.observers:
                call = partial(guarded, "observer", observer, report)
                self._core.settler.afterwards(partial(tell, call))

    def note_retry(self, job: JobRecord, error: BaseException, wait: float) -> None:
        fields = {"job": job.spec.name, "pool": self._core.name, "lane": job.spec.lane_name}
        if (durable := durable_call_of(job.fn)) is not None:
            fields["job_id"] = durable.id
        self._core.settler.afterwards(partial(log_retry, error, job.attempts, wait, **fields))
