"""`ResourcePool`, and what `acquire` returns."""

from __future__ import annotations

import asyncio
import enum
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import partial
from itertools import count
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

import anyio

from asyncpool._base import checks
from asyncpool._base.errors import PoolClosed
from asyncpool._base.functions import name_of
from asyncpool._base.log import EXITS, guarded, log
from asyncpool._base.settings import ErrorFilter, matches
from asyncpool._base.tasks import LAST_CHANCE, detach
from asyncpool._base.timers import Alarm
from asyncpool._base.waiting import Signal
from asyncpool._core.lowlevel import (
    Borrower,
    Line,
    Loans,
    borrower,
    count_holding,
    leave_job,
    loans_of,
    parked,
)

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


_waiting: dict[object, tuple[Stock, asyncio.Future[Keeper]]] = {}  # by task, over all the pools


class Stock:
    def __init__(self, settings: Settings) -> None:
        self.loop = asyncio.get_running_loop()
        self.is_closed = False
        self.changed = Signal()
        self.keepers: set[Keeper] = set()  # from the start of opening to the end of closing
        self.lent: dict[Keeper, object] = {}  # and the task that has each
        self._settings = settings
        self._context = copy_context()
        self._context.run(leave_job)  # a resource belongs to no job
        self._opening: dict[Keeper, None] = {}  # those that the waiters count on
        self._idle: dict[Keeper, None] = {}  # the newest is lent first, so the rest can time out
        self._line: Line[asyncio.Future[Keeper]] = Line()
        self._sequence = count()

    async def lend(self, job: Borrower) -> Keeper:
        task = asyncio.current_task()
        turn: asyncio.Future[Keeper] = self.loop.create_future()
        try:
            if self.is_stuck(task, set()):
                raise RuntimeError(
                    "this wait could never end: every resource is held by this task, or by tasks "
                    "that wait for what it holds. Take one of a kind, and kinds in one order"
                )
            await self._wait(turn, job)
            self.lent[keeper := turn.result()] = task
        finally:
            del job, task, turn  # an error's traceback holds this frame, and they hold the error
        keeper.uses += 1
        return keeper

    async def _wait(self, turn: asyncio.Future[Keeper], job: Borrower) -> None:
        self._line.join(turn, job, next(self._sequence))
        self._serve()
        _waiting[task := asyncio.current_task()] = self, turn
        try:
            if not turn.done():
                with parked(job):
                    await turn
        except BaseException:
            self._give_up(turn)
            raise
        finally:
            del _waiting[task], job, task, turn

    def is_stuck(self, asker: object, seen: set[Stock]) -> bool:
        """Whether none can come back while `asker` waits."""
        seen.add(self)
        if len(self.lent) < self._settings.size:
            return False
        for holder in self.lent.values():
            if holder is not asker:
                wanted, turn = _waiting.get(holder, (self, None))
                if turn is None or turn.done():
                    return False
                if wanted not in seen and not wanted.is_stuck(asker, seen):
                    return False
        return True

    def take_back(self, keeper: Keeper, is_spoilt: bool) -> None:
        del self.lent[keeper]
        if is_spoilt or keeper.uses == self._settings.max_uses:
            keeper.retire()
        self._shelve(keeper)

    def is_in_use(self) -> bool:
        return bool(self.lent or self._line.waiters)

    def close(self, refuses_waiters: bool) -> None:
        self.is_closed = True
        while refuses_waiters and (turn := self._next_in_line()) is not None:
            turn.set_exception(PoolClosed("the ResourcePool was closed"))
        self._serve()

    def _give_up(self, turn: asyncio.Future[Keeper]) -> None:
        if turn in self._line.waiters:
            self._line.leave(turn)
            if len(self._opening) > len(self._line.waiters):  # it may hang, so count on it no more
                del self._opening[next(iter(self._opening))]
            self._serve()
        elif not turn.cancelled() and turn.exception() is None:
            self.take_back(turn.result(), is_spoilt=False)  # it came just as the wait was cancelled

    def _shelve(self, keeper: Keeper) -> None:
        self._opening.pop(keeper, None)
        if keeper.is_usable:
            self._idle[keeper] = None
        self._serve()
        if keeper in self._idle:
            keeper.idle_alarm.set(self._settings.max_idle, self._retire_idle, keeper)

    def _retire_idle(self, keeper: Keeper) -> None:
        self._idle.pop(keeper, None)
        keeper.retire()

    def _serve(self) -> None:
        while self._idle and self._line.waiters:
            keeper, _ = self._idle.popitem()
            if not keeper.is_usable:
                continue
            if (turn := self._next_in_line()) is None:
                self._idle[keeper] = None
                break
            keeper.idle_alarm.unset()
            self.lent[keeper] = None
            turn.set_result(keeper)
        waiting = len(self._line.waiters)
        while len(self._opening) < waiting and len(self.keepers) < self._settings.size:
            keeper = Keeper(self._settings, self._context.copy(), self._shelve, self._ended)
            self.keepers.add(keeper)
            self._opening[keeper] = None
        if self.is_closed and not waiting:
            for keeper in [*self._idle, *(each for each in self.keepers if not each.has_opened)]:
                self._retire_idle(keeper)
            self.changed.notify()

    def _next_in_line(self) -> asyncio.Future[Keeper] | None:
        while self._line.waiters:
            *_, turn = self._line.first(self.loop.time())
            self._line.leave(turn)
            if not turn.cancelled():
                return turn
        return None

    def _ended(self, keeper: Keeper, error: Exception | None) -> None:
        self.keepers.remove(keeper)
        self._opening.pop(keeper, None)
        self._retire_idle(keeper)
        turn = None if error is None or keeper.has_opened else self._next_in_line()
        self._serve()
        self.changed.notify()
        if error is not None and turn is not None:
            turn.set_exception(error)
        elif error is not None:
            log.error("resource failed", resource=name_of(self._settings.open), exc_info=error)


@dataclass(frozen=True)
class Settings:
    open: Callable[[], AbstractAsyncContextManager[Any]]
    size: int
    max_uses: int | None
    max_idle: float | None
    discard_on: ErrorFilter
    startup: float | None
    cleanup: float | None


class Keeper:
    """No borrower's cancellation reaches its task, so it is closed once, where it was opened."""

    value: Any

    def __init__(
        self,
        settings: Settings,
        context: Context,
        on_open: Callable[[Keeper], None],
        on_end: Callable[[Keeper, Exception | None], None],
    ) -> None:
        self.has_opened = False
        self.uses = 0
        self.idle_alarm = Alarm()
        self._settings = settings
        self._on_open = on_open
        self._retired = asyncio.Event()
        self._task = asyncio.create_task(self._keep(), name="asyncpool resource", context=context)
        self._task.add_done_callback(lambda _: on_end(self, self._error()), context=context)
        detach(self._task)  # a loop that ends must first let the borrowers clean up

    @property
    def is_usable(self) -> bool:
        return not self._retired.is_set()

    def retire(self) -> None:
        if self.is_usable and not self.has_opened:
            self._task.cancel()
        self._retired.set()
        self.idle_alarm.unset()

    def cut_short(self) -> None:
        self._retired.set()
        self._task.cancel()

    async def _keep(self) -> None:
        await asyncio.sleep(0)  # under an eager task factory, until this object is complete
        settings = self._settings
        try:
            async with asyncio.timeout(settings.startup) as limit, self._manager() as self.value:
                if limit.expired():
                    raise TimeoutError  # it swallowed the cancellation
                limit.reschedule(None)
                self.has_opened = True
                try:
                    if self.is_usable:
                        self._on_open(self)
                    await self._retired.wait()
                finally:
                    self._retired.set()  # it may be the resource itself that ends this
                    if settings.cleanup is not None:
                        limit.reschedule(asyncio.get_running_loop().time() + settings.cleanup)
        except TimeoutError as error:
            if not limit.expired():
                raise
            step, setting = ("closing", "cleanup") if self.has_opened else ("opening", "startup")
            took = f"took over {setting}={getattr(settings, setting):g} s"
            raise TimeoutError(f"{step} {name_of(settings.open)}() {took}") from error

    def _manager(self) -> AbstractAsyncContextManager[Any]:
        manager: object = self._settings.open()
        if isinstance(manager, AbstractAsyncContextManager):
            return manager
        if asyncio.iscoroutine(manager):
            manager.close()
        raise TypeError(
            f"{name_of(self._settings.open)}() returned {type(manager).__name__}, not an async "
            "context manager: use contextlib.asynccontextmanager"
        )

    def _error(self) -> Exception | None:
        error = None if self._task.cancelled() else self._task.exception()
        if isinstance(error, Exception):
            return error
        if self.has_opened or not self.is_usable or isinstance(error, EXITS):
            return None
        return RuntimeError(f"{name_of(self._settings.open)}() was cancelled as it opened")


class Step(enum.IntEnum):
    SERVING_WAITERS = enum.auto()
    AWAITING_BORROWERS = enum.auto()
    CLOSING = enum.auto()
    CANCELLING = enum.auto()
    GIVEN_UP = enum.auto()


class Closing:
    """Each step but the first has a time limit. A second interruption does not wait for that."""

    def __init__(self, stock: Stock, cleanup: float | None) -> None:
        self._stock = stock
        self._cleanup = cleanup
        self._step = Step.SERVING_WAITERS
        self._was_interrupted = False
        self._alarm = Alarm()

    async def wait(self, error: BaseException | None) -> None:
        self._stock.close(refuses_waiters=False)
        if error is not None:
            self._interrupted(error)
        try:
            with anyio.CancelScope(shield=error is not None):
                await self._stock.changed.wait_out(self._review, self._interrupted)
        finally:
            self._alarm.unset()

    def _review(self) -> bool:
        """Returns whether it is over."""
        while self._step < Step.CLOSING and not self._stock.is_in_use():
            self._go_on()
        return not self._stock.keepers or self._step is Step.GIVEN_UP

    def _interrupted(self, _: BaseException) -> None:
        if self._was_interrupted or self._step is Step.SERVING_WAITERS:
            self._go_on()
        self._was_interrupted = True

    def _go_on(self) -> None:
        stock, cleanup = self._stock, self._cleanup
        self._step = Step(min(self._step + 1, Step.GIVEN_UP))
        if self._step is Step.AWAITING_BORROWERS:
            stock.close(refuses_waiters=True)
            self._alarm.set(cleanup, self._go_on)
        elif self._step is Step.CLOSING:  # each keeper cancels its own closing after `cleanup`
            for keeper in stock.keepers:
                keeper.retire()
            self._alarm.set(None if cleanup is None else cleanup + LAST_CHANCE, self._go_on)
        elif self._step is Step.CANCELLING:
            for keeper in stock.keepers:
                keeper.cut_short()
            self._alarm.set(LAST_CHANCE, self._go_on)
        else:
            stock.changed.notify()
            log.error("resources would not close, and were abandoned", count=len(stock.keepers))
