"""What a submitter waits on: room in a full queue, or a turn of the loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Generator
from typing import Any

from asyncpool._base.errors import JobCancelled
from asyncpool._core.nesting import Parking
from asyncpool._core.record import JobRecord, core_of
from asyncpool._scheduling.entry import CANCELLING, NEW, SUCCEEDED


class BlockedSubmit(asyncio.Future[Any]):
    """A submitter's wait for room, whose result is the job's handle.

    Every way out takes effect at once, not when the submitter wakes a loop step later. The
    dispatcher could otherwise start the job of a submitter that has given up.
    """

    # `BlockedSubmitters.add` sets these, as an `__init__` would double the cost of making one.
    __slots__ = ("job", "peers", "parking", "gate")

    job: JobRecord | None  # until its submitter gives up
    peers: dict[BlockedSubmit, None]  # all that wait for this job: several only through `unique`
    parking: Parking | None
    gate: SubmitGate | None

    def refuse(self, error: BaseException) -> None:
        if not self.done():
            self._give_up()
            self.set_exception(error)

    def let_in(self, handle: object) -> None:
        if not self.done():
            self.stop_waiting()
            self.set_result(handle)

    def cancel(self, msg: object = None) -> bool:
        if not self.done():
            self._give_up()
        return super().cancel(msg)

    def __await__(self) -> Generator[Any, None, Any]:
        try:
            return (yield from asyncio.Future.__await__(self))
        except BaseException:
            self._give_up()  # it may have been let in, in the step that cancelled its submitter
            raise

    def stop_waiting(self) -> None:
        if self.parking is not None:
            self.parking.end()
        if self.gate is not None:
            self.gate.waiting.discard(self)

    def _give_up(self) -> None:
        job, self.job = self.job, None
        if job is None:
            return
        self.peers.pop(self, None)
        self.stop_waiting()
        if NEW < job.phase < SUCCEEDED:
            core_of(job).canceller.drop_caller(job)
        if self.gate is not None and job.phase == CANCELLING:
            self.gate.late_starters.append(job)


class SubmitGate:
    """Lets a block, such as a group, call off the submissions that were made through it."""

    def __init__(self) -> None:
        self.is_closed = False
        self.waiting: set[BlockedSubmit] = set()
        # Jobs that got a worker in the step in which their submitter gave up, and still clean up.
        self.late_starters: list[JobRecord] = []

    def check_open(self) -> None:
        if self.is_closed:
            raise _stopping()

    def close(self) -> None:
        self.is_closed = True
        for submit in list(self.waiting):
            submit.refuse(_stopping())


async def after_yielding(accept: Callable[[], Any]) -> Any:
    await asyncio.sleep(0)
    submitted = accept()
    return await submitted if isinstance(submitted, BlockedSubmit) else submitted


def _stopping() -> JobCancelled:
    return JobCancelled("the block is stopping, and takes no more jobs")
