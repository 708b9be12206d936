"""`ResourcePool`, and what `acquire` returns."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from types import TracebackType
from typing import Generic, Self, TypeVar

from asyncpool._adapters.resources.closing import Closing
from asyncpool._adapters.resources.keeper import Settings
from asyncpool._adapters.resources.stock import Stock
from asyncpool._base import checks
from asyncpool._base.errors import PoolClosed
from asyncpool._base.loans import Loans
from asyncpool._base.log import guarded
from asyncpool._base.names import name_of
from asyncpool._base.settings import ErrorFilter, matches
from asyncpool._core.running import Borrower, borrower, count_holding, loans_of

T = TypeVar("T")


class ResourcePool(Generic[T]):
    """Lends out at most `size` of what `open()`, an async context manager, gives.

    Each is opened on demand. It is replaced after `max_uses`, or when its borrower raises one of
    `discard_on`, times out or is cancelled, and closed after `max_idle` seconds unused. It gets
    `startup` seconds to open and `cleanup` seconds to close.
    """

    def __init__(
        self,
        open: Callable[[], AbstractAsyncContextManager[T]],
        size: int,
        *,
        max_uses: int | None = None,
        max_idle: float | None = None,
        discard_on: ErrorFilter = (),
        startup: float | None = 600,
        cleanup: float | None = 10,
    ) -> None:
        checks.manager_factory("open", open)
        checks.error_filter("discard_on", discard_on)
        self._settings = Settings(
            open,
            checks.count("size", size),
            None if max_uses is None else checks.count("max_uses", max_uses),
            checks.time_limit("max_idle", max_idle),
            discard_on,
            checks.time_limit("startup", startup),
            checks.allowance("cleanup", cleanup),
        )
        self._stock: Stock | None = None
        self._is_entered = False
        self._loans: dict[Borrower, Loans] = {}

    def __repr__(self) -> str:
        return f"<ResourcePool of {name_of(self._settings.open)} size={self._settings.size}>"

    async def __aenter__(self) -> Self:
        if self._is_entered:
            raise RuntimeError("this ResourcePool is entered already: share it, or make another")
        self._stock, self._is_entered = Stock(self._settings), True
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Close every resource once it is returned. After an error, that is waited for briefly."""
        assert self._stock is not None
        try:
            await Closing(self._stock, self._settings.cleanup).wait(error)
        finally:
            self._is_entered = False

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[T]:
        """Borrow one, in the order of job priority. If cancelled as it waits, it has taken none."""
        stock, job = self._open_stock(), borrower()
        loans = self._loans_of(job)
        loans.count(waiting=1, running=0)
        try:
            keeper = await stock.lend(job)
        except BaseException:
            loans.count(waiting=-1, running=0)
            del job, loans  # the error's traceback holds this frame, and the job holds the error
            raise
        loans.count(waiting=-1, running=1)
        count_holding(job, 1)
        is_spoilt = True
        try:
            yield keeper.value
            is_spoilt = False
        except Exception as error:
            verdict = guarded("discard_on", matches, self._settings.discard_on, error)
            is_spoilt = isinstance(error, TimeoutError) or verdict is not False
            raise
        finally:
            count_holding(job, -1)
            loans.count(waiting=0, running=-1)
            stock.take_back(keeper, is_spoilt)

    def _open_stock(self) -> Stock:
        if self._stock is None:
            raise RuntimeError("enter the ResourcePool first: async with ResourcePool(...) as pool")
        if self._stock.is_closed:
            raise PoolClosed("this ResourcePool is closed: enter it before the pool that uses it")
        if self._stock.loop is not asyncio.get_running_loop():
            raise RuntimeError("this ResourcePool belongs to another thread or event loop")
        return self._stock

    def _loans_of(self, job: Borrower) -> Loans:
        """A job's clock runs while it holds one of these, or a hung loan could keep it stopped."""
        if job not in self._loans:
            self._loans[job] = Loans(partial(self._loans_changed, job, []))
        return self._loans[job]

    def _loans_changed(self, job: Borrower, stopped: list[Loans], here: Loans) -> None:
        if here.only_waits and not stopped and (overall := loans_of(job)) is not None:
            stopped.append(overall)
            overall.count(waiting=1, running=0)
        elif stopped and not here.only_waits:
            stopped.pop().count(waiting=-1, running=0)
        if here.are_over:
            del self._loans[job]
