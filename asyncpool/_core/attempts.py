"""The two ends of an attempt: making its Task, and deciding what its outcome means."""

from __future__ import annotations

import asyncio
from contextvars import Context
from inspect import CO_COROUTINE
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from asyncpool._base.hooks import Attempt, AttemptReport, Observer, Wrapper
from asyncpool._base.log import guarded
from asyncpool._base.settings import matches
from asyncpool._core.calling import NotAwaitable, call, call_wrapped, cancellation, error_for_phase
from asyncpool._core.job import CURRENT, Job
from asyncpool._core.worker import Inbox
from asyncpool._scheduling.entry import (
    CANCELLED,
    CANCELLING,
    FAILED,
    PREEMPTED,
    RUNNING,
    SUCCEEDED,
    SUSPENDED,
)

if TYPE_CHECKING:
    from asyncpool._core.engine import Engine

_set_current = CURRENT.set


class Attempts:
    def __init__(self, engine: Engine) -> None:
        self.observers: tuple[Observer, ...] = ()
        self.wrappers: tuple[Wrapper, ...] = ()
        self.direct = True  # with no task factory, starting a job runs no user code
        self._now = 0.0
        self._engine = engine
        self._observed: dict[Job[Any], Attempt] = {}
        self._settling = Context()  # one for all done callbacks, which would each copy their own

    def prepare(self, now: float) -> None:
        """Look up once what holds for a whole batch of starts."""
        self._now = now
        self.direct = self._engine.loop.get_task_factory() is None

    def start(self, job: Job[Any], inbox: Inbox) -> float:
        """Run the job in a new Task, which is sent to `inbox` when done. Returns the time."""
        loop, plan, now = self._engine.loop, job.plan, self._now
        job.attempts += 1
        if job.started_at is None:
            job.started_at = now
        wait = now - (job.submitted_at if job.extras is None else job.ready_since())
        plan.meter.record_wait(wait, now)

        context = Context() if job._context is None else job._context.copy()
        context.run(_set_current, job)
        fn, name = job._fn, plan.name
        coroutine: Any = None
        task: Any
        try:
            if self.observers or self.wrappers:
                coroutine = self._hooked(job, wait)
            elif type(fn) in _FUNCTIONS and fn.__code__.co_flags & CO_COROUTINE:
                coroutine = fn(*job.args)  # runs no code yet, and so needs no wrapper
                name = name or fn.__qualname__  # spares making up a name for each task
            else:
                coroutine = call(fn, job.args)
            if self.direct:
                task = asyncio.Task(coroutine, loop=loop, name=name, context=context)
            else:
                task = loop.create_task(coroutine, name=name, context=context)
        except (Exception, asyncio.CancelledError) as error:
            if coroutine is not None:
                coroutine.close()
            task = loop.create_future()
            task.set_exception(_without_our_frame(error))
        job._task = task
        task.add_done_callback(inbox, context=self._settling)
        if job.phase != RUNNING and job.phase != SUSPENDED:
            task.cancel()  # it was started eagerly, and interrupted before we had its task
        return now

    def finish(self, job: Job[Any], began: float) -> None:
        """Settle or requeue a job whose Task has ended."""
        engine, task = self._engine, job._task
        assert task is not None
        job._task = None
        now: float = engine.loop.time()
        job.plan.meter.record_run(now - began, now)
        cancelled = task.cancelled()
        error = _interruption(job, task) if cancelled else task.exception()
        if job.terms.lane.adaptive is not None:
            self._adapt(job, error, began, now)
        if self._observed and (attempt := self._observed.pop(job, None)) is not None:
            report = AttemptReport(attempt, now - began, error or cancellation(cancelled))
            for observer in self.observers:
                guarded("observer", observer, report)

        if error is None and not cancelled:
            engine.settle(job, SUCCEEDED, task.result(), now)
        elif error is None:
            engine.settle(job, CANCELLED, job._outcome, now)
        elif cancelled and job.phase == PREEMPTED:
            job.attempts -= 1
            engine.requeue(job, 0, now)
        elif (wait := self._backoff(job, error)) is not None:
            job.plan.meter.retried += 1
            engine.requeue(job, wait, now)
        else:
            engine.fail(job, FAILED, error, now)

    def _backoff(self, job: Job[Any], error: BaseException) -> float | None:
        retry = job.plan.retry
        if retry is None or job.phase == CANCELLING or not self._engine.draining:
            return None
        if isinstance(error, NotAwaitable):
            return None
        wait = guarded("retry", retry.wait_after, error, job.attempts)
        return None if job.phase == CANCELLING else wait  # the predicate may have cancelled it

    def _adapt(self, job: Job[Any], error: BaseException | None, began: float, now: float) -> None:
        lane = job.terms.lane
        assert lane.adaptive is not None
        if error is None:
            if job.phase == RUNNING:
                lane.adapt(False, began, now)
        elif job.phase != PREEMPTED and guarded(
            "Adaptive.on", matches, lane.adaptive.settings.on, error
        ):
            lane.adapt(True, began, now)

    def _hooked(self, job: Job[Any], wait: float) -> Any:
        attempt = Attempt(self._engine.name, job.name, job.lane, job.priority, job.attempts, wait)
        if self.observers:
            self._observed[job] = attempt
        return call_wrapped(job._fn, job.args, attempt, self.wrappers)


_FUNCTIONS = (FunctionType, MethodType)


def _interruption(job: Job[Any], task: asyncio.Task[Any]) -> BaseException | None:
    """The error that a cancelled task stands for, or None if the job is simply cancelled."""
    if job.phase == CANCELLING:
        return None
    error = error_for_phase(job)
    if error is None:
        job._outcome = "its task was cancelled"
        return None
    try:
        task.result()
    except asyncio.CancelledError as cause:
        error.__cause__ = _without_our_frame(cause)  # shows where the job was stuck
    return error


def _without_our_frame(error: BaseException) -> BaseException:
    """Drop the catching frame, which refers to the job."""
    return error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
