"""A pool as a `concurrent.futures.Executor`."""

from __future__ import annotations

import time
import warnings
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from functools import partial
from types import TracebackType
from typing import Any, ParamSpec, TypeVar, Unpack, cast

from asyncpool._api.host import Host
from asyncpool._base import checks
from asyncpool._base.options import JobOptions
from asyncpool._core.admission import WhenFull

T = TypeVar("T")
P = ParamSpec("P")


class PoolExecutor(Executor):
    """Made by `pool.executor()`. Cancelling one of its futures cancels the job, even if it runs."""

    def __init__(self, host: Host, options: JobOptions) -> None:
        self._host = host
        self._options = options

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None or isinstance(error, Exception):
            self.shutdown()
        else:
            self._host.interrupt()

    def options(self, **options: Unpack[JobOptions]) -> PoolExecutor:
        """The same executor, with these options for its jobs."""
        self._host.maker.check(options.copy())
        return PoolExecutor(self._host, cast("JobOptions", {**self._options, **options}))

    def submit(  # type: ignore[override]
        self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        """Queue `fn(*args, **kwargs)`, waiting for room. If interrupted, it leaves no job."""
        checks.job_function(fn)
        return self._submit(partial(fn, **kwargs) if kwargs else fn, "obey", args, None)

    def map(  # type: ignore[override]
        self,
        fn: Callable[..., Awaitable[T]],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """The results in order. It reads `buffersize` items ahead, by default twice the workers.

        `timeout` is for all the results, from this call on. `chunksize` has no effect.
        """
        checks.job_function(fn)
        if callable(self._options.get("key")):
            raise TypeError("an executor's key is the same for every item: use submit for each")
        ahead = 2 * self._host.pool.workers if buffersize is None else buffersize
        limits = checks.count("buffersize", ahead), checks.allowance("timeout", timeout)
        return _Results(partial(self._submit, fn, "wait"), zip(*iterables, strict=False), *limits)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuse more jobs and finish the rest. Interrupting the wait cancels them."""
        self._host.shut_down(wait, cancel_futures)

    def _submit(
        self,
        fn: Callable[..., object],
        when_full: WhenFull,
        args: tuple[Any, ...],
        timeout: float | None,
    ) -> Future[Any]:
        make = partial(self._host.maker.make_with, fn, args, self._options.copy())
        return self._host.submit(make, when_full, timeout)


class _Results(Iterator[Any]):
    """An error cancels the jobs that are outstanding, and so does dropping this once it is read."""

    def __init__(
        self,
        submit: Callable[[tuple[Any, ...], float | None], Future[Any]],
        items: Iterator[tuple[Any, ...]],
        ahead: int,
        timeout: float | None,
    ) -> None:
        self._submit = submit
        self._items: Iterator[tuple[Any, ...]] | None = items
        self._ahead = ahead
        self._ends_at = None if timeout is None else time.monotonic() + timeout
        self._futures: deque[Future[Any]] = deque()
        self._input_error: Exception | None = None
        self._was_read = False
        self._top_up()
        if self._input_error is not None and not self._futures:
            raise self._input_error

    def __del__(self) -> None:
        if self._was_read:
            self.close()
        elif self._items is not None or (self._input_error and self._futures):
            text = "executor.map(...) is lazy and was never read, so only its first items ran"
            warnings.warn(text, RuntimeWarning, stacklevel=2, source=self)

    def __next__(self) -> Any:
        self._was_read = True
        try:
            self._top_up()
            if not self._futures:
                error, self._input_error = self._input_error, None
                raise error or StopIteration
            self._futures[0].exception(self._time_left())
            return self._futures.popleft().result()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._items = self._input_error = None
        while self._futures:
            self._futures.pop().cancel()

    def _time_left(self) -> float | None:
        return None if self._ends_at is None else max(0, self._ends_at - time.monotonic())

    def _top_up(self) -> None:
        """An error of the input waits its turn, behind the results of the items before it."""
        while self._items is not None and len(self._futures) < self._ahead:
            try:
                self._futures.append(self._submit(next(self._items), self._time_left()))
            except StopIteration:
                self._items = None
            except Exception as error:
                self._items, self._input_error = None, error
