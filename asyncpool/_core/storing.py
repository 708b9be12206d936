"""The last step of a job whose result must be stored, as in a journal, before anyone sees it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, TypeAlias

from asyncpool._core.record import JobRecord, core_of
from asyncpool._scheduling.entry import CANCELLING


class Storing(asyncio.Future[Any]):
    """Stands in for a task that has returned. Its job keeps the worker until every keeper is done.

    So a crash loses no more results than there are workers.
    """

    # `Attempts` sets these, as an `__init__` would double the cost of making one.
    __slots__ = ("job", "keepers_left")

    job: JobRecord
    keepers_left: int

    def cancel(self, msg: object = None) -> bool:
        """No timeout or cancellation is a reason to pay for the work again."""
        return False

    def cancelling(self) -> int:
        return 0

    def stored(self, value: object) -> None:
        """The job succeeds with `value`."""
        self.keepers_left -= 1
        if not (self.keepers_left or self.done()):
            self.set_result(value)
            core_of(self.job).attempts.finish(self.job)

    def not_stored(self, value: object) -> None:
        """The job ends as if its task had been cancelled, unless other callers may share it."""
        if self.job.spec.unique is not None and self.job.phase != CANCELLING:
            self.stored(value)
        elif super().cancel():
            core_of(self.job).attempts.finish(self.job)


# It is given a job's value, and answers through the `Storing` in a later step of the loop.
Keeper: TypeAlias = Callable[[object, Storing], None]
