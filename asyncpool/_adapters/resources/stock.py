"""The resources of one `ResourcePool`, and the line for them."""

import asyncio
from contextvars import copy_context
from itertools import count

from asyncpool._adapters.resources.keeper import Keeper, Settings
from asyncpool._base.errors import PoolClosed
from asyncpool._base.log import log
from asyncpool._base.names import name_of
from asyncpool._base.waiting import Signal
from asyncpool._core.running import Borrower, Line, leave_job, parked

_waiting: dict[object, tuple["Stock", asyncio.Future[Keeper]]] = {}  # by task, over all the pools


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

    def is_stuck(self, asker: object, seen: set["Stock"]) -> bool:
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
