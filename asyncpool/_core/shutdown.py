"""Closing a pool."""

import asyncio
from math import inf

from asyncpool._core.cancelling import Canceller
from asyncpool._core.clock import Clock
from asyncpool._core.dispatcher import Dispatcher
from asyncpool._core.idle import IdleWorkers
from asyncpool._core.settling import Settler
from asyncpool._core.status import POOL_CLOSED, PoolStatus
from asyncpool._core.submitters import BlockedSubmitters
from asyncpool._scheduling.scheduler import Scheduler


class Shutdown:
    def __init__(
        self,
        clock: Clock,
        scheduler: Scheduler,
        status: PoolStatus,
        blocked: BlockedSubmitters,
        canceller: Canceller,
        settler: Settler,
        idle: IdleWorkers,
        dispatcher: Dispatcher,
    ) -> None:
        self._clock = clock
        self._scheduler = scheduler
        self._status = status
        self._blocked = blocked
        self._canceller = canceller
        self._settler = settler
        self._idle = idle
        self._dispatcher = dispatcher
        self._grace_ends = inf
        self._grace_timer: asyncio.Handle | None = None

    async def close(self, grace: float | None, drain: bool) -> None:
        self._begin(grace, drain)
        try:
            await self._status.changed.wait_out(self._is_over, self._abort)
        finally:
            if self._is_over():  # not if this coroutine was merely thrown away
                self._tidy_up()

    def _begin(self, grace: float | None, drain: bool) -> None:
        now = self._clock.now()
        if not self._status.closing:
            self._status.begin_closing()
            self._scheduler.lift_pauses(now)
            self._blocked.refuse_all(spare_nested=True)
        if grace == 0:
            self._abort()
            return
        if not drain:
            self._canceller.cancel_waiting(POOL_CLOSED)
        if grace is not None and now + grace < self._grace_ends:
            self._cancel_grace_timer()
            self._grace_ends = now + grace
            self._grace_timer = self._clock.loop.call_later(grace, self._abort)

    def _abort(self) -> None:
        self._canceller.cancel_all(POOL_CLOSED)

    def _is_over(self) -> bool:
        return not self._scheduler.unfinished and not self._dispatcher.has_task()

    def _tidy_up(self) -> None:
        self._cancel_grace_timer()
        self._idle.dismiss_all()
        self._scheduler.forget_keys()
        self._settler.report_unread_failures()

    def _cancel_grace_timer(self) -> None:
        if self._grace_timer is not None:
            self._grace_timer.cancel()
