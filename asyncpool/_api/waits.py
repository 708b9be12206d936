"""The two waits of a `Scope`. They are apart from it since it is compiled, and they must not be."""

from collections.abc import Awaitable, Callable
from typing import Any

from asyncpool._api.scope import Scope
from asyncpool._core.job import Job


async def until_accepted(scope: Scope, submitted: Awaitable[Job[Any]]) -> Job[Any]:
    """Finish a `scope.submit` that has to wait."""
    scope.begin_waiting_submission()
    try:
        return scope.take_in(await submitted)
    finally:
        scope.end_waiting_submission()


async def leave_block(scope: Scope, is_over: Callable[[], bool]) -> None:
    """If cancelled, this abandons the jobs and still waits for them."""
    scope.begin_leaving()
    try:
        await scope.changed.wait_out(is_over, scope.abandon)
    finally:
        scope.close()
