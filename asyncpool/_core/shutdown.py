"""Closing a pool."""

from asyncpool._base.waiting import Deadlock
from asyncpool._core.cancelling import Canceller
from asyncpool._core.cleanup import CleanupClock
from asyncpool._core.clock import Clock
from asyncpool._core.dispatcher import Dispatcher
from asyncpool._core.grace import Grace
from asyncpool._core.idle import IdleWorkers
from asyncpool._core.lingering import Lingering
from asyncpool._core.record import JobRecord
from asyncpool._core.status import POOL_CLOSED, PoolStatus
from asyncpool._core.submitters import BlockedSubmitters
from asyncpool._core.timer import Timer
from asyncpool._core.unread import Unread
from asyncpool._scheduling.scheduler import Scheduler


class Shutdown:
    def __init__(
        self,
        clock: Clock,
        scheduler: Scheduler,
        status: PoolStatus,
        blocked: BlockedSubmitters,
        canceller: Canceller,
        lingering: Lingering,
        cleanup: CleanupClock[JobRecord],
        unread: Unread,
        idle: IdleWorkers,
        dispatcher: Dispatcher,
    ) -> None:
        self._clock = clock
        self._scheduler = scheduler
        self._status = status
        self._blocked = blocked
        self._canceller = canceller
        self._lingering = lingering
        self._cleanup = cleanup
        self._unread = unread
        self._idle = idle
        self._dispatcher = dispatcher
        self._grace_timer = Timer(self._abort)

    async def close(self, grace: float | None, drain: bool, if_cancelled: Grace | None) -> None:
        """A cancellation cancels every job, but the first one grants them `if_cancelled`."""

        def hurry(error: BaseException) -> None:
            nonlocal if_cancelled
            if isinstance(error, Deadlock):
                raise error  # a job waits for this call, and the rest can go on draining
            self._begin(0 if if_cancelled is None else if_cancelled.left_after(error), drain=False)
            if_cancelled = None

        self._begin(grace, drain)
        try:
            await self._status.changed.wait_out(self._is_over, hurry)
        finally:
            if self._is_over():  # not if this coroutine was merely thrown away
                self._tidy_up()

    def _begin(self, grace: float | None, drain: bool) -> None:
        now, was_open = self._clock.now(), not self._status.closing
        self._status.begin_closing()
        if grace == 0:
            self._abort()
        elif not drain:
            self._canceller.cancel_waiting(POOL_CLOSED)
        if grace:
            self._grace_timer.ring_by(self._clock.loop, now + grace)
        self._lingering.begin_closing(now)
        if was_open:
            self._scheduler.lift_pauses(now)
            self._blocked.refuse_all(spare_nested=True)

    def _abort(self) -> None:
        self._canceller.cancel_all(POOL_CLOSED)

    def _is_over(self) -> bool:
        is_busy = self._scheduler.unfinished or self._lingering.threads
        return self._status.is_over or not (is_busy or self._dispatcher.has_task())

    def _tidy_up(self) -> None:
        self._grace_timer.cancel()
        self._cleanup.close()
        self._idle.dismiss_all()
        self._scheduler.forget_keys()
        self._unread.report_all()
