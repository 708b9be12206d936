"""What a submitter waits on while the queue is full."""

import asyncio
from typing import Any

from asyncpool._core.job import Job
from asyncpool._scheduling.entry import NEW


class Ticket(asyncio.Future[None]):
    """Every way out takes effect at once, not when the submitter wakes a loop step later.

    The dispatcher could otherwise start the job of a submitter that has given up.
    """

    def __init__(self, job: Job[Any]) -> None:
        engine = job.plan.engine
        super().__init__(loop=engine.loop)
        self._job: Job[Any] | None = job
        self._unpark = engine.park(None)
        engine.intake.tickets.setdefault(job, {})[self] = None

    def admit(self) -> None:
        if self._unpark is not None:
            self._unpark()
        self.set_result(None)

    def refuse(self, error: BaseException) -> None:
        if not self.done():
            self.give_up()
            self.set_exception(error)

    def cancel(self, msg: Any = None) -> bool:
        if not self.done():
            self.give_up()
        return super().cancel(msg)

    def give_up(self) -> None:
        job, self._job = self._job, None
        if job is None:
            return
        if self._unpark is not None:
            self._unpark()
        engine = job.plan.engine
        engine.intake.tickets.get(job, {}).pop(self, None)
        if job.phase != NEW and not job.done():
            engine.leave(job)
