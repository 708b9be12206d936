"""Closing a pool."""

from __future__ import annotations

import asyncio
from math import inf
from typing import TYPE_CHECKING, Final

from asyncpool._scheduling import pauses
from asyncpool._scheduling.entry import CANCELLING, READY

if TYPE_CHECKING:
    from asyncpool._core.engine import Engine

POOL_CLOSED: Final = "its pool closed"


class Shutdown:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._grace_ends = inf
        self._grace_timer: asyncio.Handle | None = None

    async def close(self, grace: float | None, drain: bool) -> None:
        self._begin(grace, drain)
        try:
            await self._engine.changed.wait_out(self._is_over, lambda: self.abort(POOL_CLOSED))
        finally:
            if self._is_over():  # not if this coroutine was merely thrown away
                self._tidy_up()

    def abort(self, reason: str, spare_cancelling: bool = False) -> None:
        """Cancel everything. `spare_cancelling` is for when the loop may have done so already."""
        self._engine.closing = True
        self._cancel_up_to(CANCELLING, reason, spare_cancelling)

    def _begin(self, grace: float | None, drain: bool) -> None:
        engine = self._engine
        if not engine.closing:
            engine.closing = True
            pauses.lift_all(engine.scheduler.capacity, engine.now())
            engine.intake.refuse_blocked(outsiders_only=True)
            if engine.dispatcher.task is not None:
                engine.dispatcher.wake()
        if grace == 0:
            self.abort(POOL_CLOSED)
            return
        if not drain:
            self._cancel_up_to(READY, POOL_CLOSED)
        if grace is not None and engine.now() + grace < self._grace_ends:
            self._cancel_grace_timer()
            self._grace_ends = engine.now() + grace
            self._grace_timer = engine.loop.call_later(grace, self.abort, POOL_CLOSED)

    def _cancel_up_to(self, phase: int, reason: str, spare_cancelling: bool = False) -> None:
        engine = self._engine
        engine.draining = False
        engine.intake.refuse_blocked(outsiders_only=False)
        for job in engine.scheduler.entries():
            if job.phase <= phase:
                engine.cancel(job, reason, spare_cancelling)

    def _is_over(self) -> bool:
        return not self._engine.scheduler.unfinished and self._engine.dispatcher.task is None

    def _tidy_up(self) -> None:
        engine = self._engine
        self._cancel_grace_timer()
        engine.dispatcher.dismiss_idle()
        for lane in engine.scheduler.capacity.lanes:
            lane.keys.forget_all()
        engine.failures.report_unread()

    def _cancel_grace_timer(self) -> None:
        if self._grace_timer is not None:
            self._grace_timer.cancel()
