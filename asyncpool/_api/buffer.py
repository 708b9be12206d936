"""Behind a stream: the jobs that have been made but not consumed, and how many there may be."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, Final

from asyncpool._api.scope import Scope, errors_of
from asyncpool._base import checks
from asyncpool._base.errors import JobCancelled, PoolClosed
from asyncpool._base.functions import Spellings, check_not_declared
from asyncpool._base.iterables import as_input
from asyncpool._base.log import log, note_item
from asyncpool._base.settings import COMPUTED, MapOptions
from asyncpool._base.waiting import Notifier
from asyncpool._core.factory import JobFactory
from asyncpool._core.job import Job, record_of
from asyncpool._core.record import JobRecord
from asyncpool._scheduling.entry import SUCCEEDED
from asyncpool._scheduling.queue_bound import UNBOUNDED

if TYPE_CHECKING:
    from asyncpool._api.journaling import Journaling
    from asyncpool._core.pool import PoolCore

SPELLINGS: Final = Spellings(
    [
        *MapOptions.__annotations__,
        *("buffer", "journal", "max_failures", "ordered", "progress", "return_exceptions"),
        *("stagger", "total"),
    ],
    "bind the function's with functools.partial({1}, {0}=...), "
    "and a {0}= beside that is the pool's",
    "bind it with functools.partial({1}, {0}=...)",
)


class StreamInput:
    """A stream's input, and how to make the job for an item."""

    def __init__(
        self,
        factory: JobFactory,
        fn: Callable[..., object],
        items: Iterable[Any] | AsyncIterable[Any],
        options: Any,
        own_keywords: list[str],
    ) -> None:
        """`own_keywords` are those that the stream itself was given, such as `size`."""
        if options.get("unique") is not None and not callable(options["unique"]):
            raise TypeError("unique must be a function of the item here, such as unique=str")
        if options or own_keywords:
            check_not_declared(fn, 1, [*options, *own_keywords], SPELLINGS)
        self._factory = factory
        self._fn = fn
        self._per_item = [
            (name, options.pop(name)) for name in COMPUTED if callable(options.get(name))
        ]
        for name, of_item in self._per_item:
            checks.plain_function(name, of_item)
        self._options: dict[str, Any] = options
        self.lane = factory.lane_for(fn, options.copy())  # bad options raise here
        self.items = as_input(items)

    def job_for(self, item: object) -> JobRecord:
        options = self._options
        if options or self._per_item:
            options = options.copy()
            for name, of_item in self._per_item:
                options[name] = of_item(item)
        return self._factory.make_with(self._fn, (item,), options)


AHEAD_IF_UNBOUNDED: Final = 1_000  # stands in for a `queue_size` of None
# Reading ahead leaves room for other submitters, and more of it where a full queue costs jobs.
SHARE_OF_QUEUE: Final = 0.9
SHARE_OF_QUEUE_THAT_SHEDS: Final = 0.5


class StreamBuffer:
    """Holds a stream's jobs until they are read, and says how far it may read ahead."""

    def __init__(
        self,
        core: PoolCore,
        source: StreamInput,
        scope: Scope,
        size: int | None,
        ordered: bool,
        journal: Journaling | None = None,
    ) -> None:
        self.journal = journal
        scope.keeps_results = journal is not None
        self.wants_more = Notifier()
        self.waiting_readers = 0
        self._free_workers = core.free_workers
        self._capacity = core.scheduler.capacity
        self._lane = core.scheduler.lanes[source.lane]
        self._source = source
        self._scope = scope
        self._size = size
        self._ordered = ordered
        self._out: deque[Job[Any]] = deque()  # in input order, or else in order of finishing
        self._unconsumed = 0
        self._awaits_free_worker = False
        self._input_ended = False
        self._error: BaseException | None = None  # of the input, until it is read
        self._journal_error: Exception | None = None  # likewise
        self._has_stopped_for_journal = False

    def open(self) -> None:
        on_bad_end = None if self.journal is None else self.journal.note_failure
        self._scope.enter(None if self._ordered else self._collect, on_bad_end)

    def submit(self, item: object) -> Awaitable[Job[Any]] | None:
        """Submit an item. If that has to wait, await what this returns, and `take` the job."""
        try:
            job = self._source.job_for(item)
            reused = None if self.journal is None else self.journal.reuse(job)
        except Exception as error:
            note_item(error, item)
            raise
        if reused is not None:
            self._scope.take_reused(reused)
            self.take(reused)
            return None
        submitted = self._scope.submit(job, "wait")
        if not isinstance(submitted, Job):
            return submitted
        self.take(submitted)
        return None

    def take(self, job: Job[Any]) -> None:
        self._unconsumed += 1
        if self._ordered:
            self._out.append(job)
        if self._scope.owner is not None:
            self._scope.changed.notify()  # the reader may have something new to park on

    def is_full(self) -> bool:
        """Whether to stop reading.

        By default an idle worker allows more, but no slow reader does.
        """
        if self._size is not None:
            return self._unconsumed >= self._size
        extra = self._unconsumed - 2 * self._capacity.workers
        if extra < 0:
            return False
        if not self.waiting_readers or self._has_result():
            return True
        bound = self._lane.bound
        if extra >= (AHEAD_IF_UNBOUNDED if bound.size == UNBOUNDED else bound.size):
            return True
        share = SHARE_OF_QUEUE if bound.overflow == "wait" else SHARE_OF_QUEUE_THAT_SHEDS
        if bound.waiting < bound.size * share and self._free_workers.exists_in(self._lane):
            return False
        if not self._awaits_free_worker:
            self._awaits_free_worker = True
            self._free_workers.tell_of_next(self._lane, self._on_free_worker)
        return True

    def end_input(self, error: BaseException | None) -> None:
        self._input_ended, self._error = True, error
        self._scope.changed.notify()

    def stop_for(self, error: Exception, at_once: bool) -> None:
        """Cancel the jobs, as the journal cannot store what they would cost."""
        if not self._has_stopped_for_journal:
            self._has_stopped_for_journal, self._journal_error = True, error
        if self._scope.is_open:
            if at_once:
                self._scope.cancel_at_once()
            else:
                self._scope.cancel_jobs()
            self._scope.changed.notify()

    def raise_journal_error(self) -> None:
        error, self._journal_error = self._journal_error, None
        if error is not None:
            try:
                raise error
            finally:
                error = None  # or its traceback would be a cycle

    def close(self, discards_errors: bool) -> None:
        """Drop what is left. Its failures are logged, unless it `discards_errors`."""
        if discards_errors:
            errors_of(list(self._out))
        self._out.clear()
        self._free_workers.forget(self._lane, self._on_free_worker)
        error, self._error = self._error, None
        if error is not None and not isinstance(error, PoolClosed | JobCancelled):
            log.error("map's input failed and nobody read it", exc_info=error)
        error, self._journal_error = self._journal_error, None
        if error is not None:
            log.error("a journal could not store some results", exc_info=error)

    def next_finished(self) -> Job[Any] | None:
        if not self._has_result() or self._scope.is_cancelled:
            return None
        self._unconsumed -= 1
        if self.wants_more.waiters:
            self._wake_input()
        return self._out.popleft()

    def before_waiting(self) -> None:
        """Raise if no job will follow. Otherwise a reader that is a job is parked on the next."""
        scope = self._scope
        if not scope.is_open:
            raise RuntimeError("read the results inside `async with pool.map(...) as results`")
        if scope.is_cancelled:
            self.raise_journal_error()
            raise JobCancelled("this map stopped at a failure, and cancelled its other jobs")
        if self._input_ended and not self._out and scope.is_over():
            error, self._error = self._error, None
            if error is None:
                raise StopAsyncIteration
            scope.cancel_jobs()
            try:
                raise error
            finally:
                error = None  # or its traceback would be a cycle
        if self.wants_more.waiters:
            self._wake_input()
        if scope.owner is not None and scope.pending:
            oldest = record_of(self._out[0]) if self._ordered else next(iter(scope.pending))
            scope.park_on_next(oldest, any_will_do=not self._ordered)

    def _has_result(self) -> bool:
        return len(self._out) > 0 and record_of(self._out[0]).phase >= SUCCEEDED

    def _wake_input(self) -> None:
        if not self.is_full():
            self.wants_more.notify()

    def _on_free_worker(self) -> None:
        self._awaits_free_worker = False
        self._wake_input()

    def _collect(self, job: Job[Any], times: int) -> None:
        self._out.extend([job] * times)
