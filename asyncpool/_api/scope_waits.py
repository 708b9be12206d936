"""The two waits of a `Scope`. They are apart from it since it is compiled, and they must not be."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any

import anyio

from asyncpool._api.scope import Scope, is_cancellation
from asyncpool._core.job import Job


async def until_accepted(scope: Scope, submitted: Awaitable[Job[Any]]) -> Job[Any]:
    """Finish a `scope.submit` that has to wait."""
    scope.begin_waiting_submission()
    try:
        return scope.take_in(await submitted)
    finally:
        scope.end_waiting_submission()


async def leave_block(
    scope: Scope, is_over: Callable[[], bool], error: BaseException | None
) -> None:
    """Wait for the jobs. An error in the block, or a cancellation here, stops them first."""
    try:
        if error is not None:
            scope.interrupt(error)
        scope.begin_leaving()
        # The anyio scope that cancelled the block would otherwise cancel the grace too.
        with anyio.CancelScope(shield=True) if is_cancellation(error) else nullcontext():
            await scope.changed.wait_through_cancellation(is_over, scope.interrupt)
    finally:
        scope.close()
