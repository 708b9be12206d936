"""`for_each`: a stream of which only the failures are kept."""

from typing import Any, Final

from asyncpool._api.scope import errors_of, has_failed
from asyncpool._api.stream import Stream
from asyncpool._base import checks
from asyncpool._core.job import Job

JUDGED_FROM: Final = 100  # finished jobs; a share of fewer would be chance


class FailureBudget:
    def __init__(self, most: float | None) -> None:
        if most is not None and checks.not_negative("max_failures", most) >= 1 and most % 1:
            raise ValueError(f"max_failures is a whole number or a share below 1, not {most}")
        self._most = most

    def is_spent(self, failed: int, finished: int) -> bool:
        if self._most is None:
            return False
        if 0 < self._most < 1:
            return finished >= JUDGED_FROM and failed / finished > self._most
        return failed > self._most


async def failures_among(jobs: Stream[Job[Any]], budget: FailureBudget) -> list[Job[Any]]:
    """Those that are returned are still unread, so a caller that ignores them loses nothing."""
    failed: list[Job[Any]] = []
    finished, is_spent = 0, False
    async with jobs:
        async for job in jobs:
            finished += 1
            if has_failed(job):
                failed.append(job)
            if is_spent := budget.is_spent(len(failed), finished):
                break
    if is_spent:
        message = f"{len(failed)} of {finished} jobs failed, which is more than max_failures"
        raise BaseExceptionGroup(message, list(errors_of(failed).values()))
    return failed
