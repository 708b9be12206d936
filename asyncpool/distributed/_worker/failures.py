"""The task that calls an app's `on_failure` handlers. A store queues it for each job that fails."""

import asyncio
from typing import Final

from asyncpool._base.log import log
from asyncpool.distributed import format
from asyncpool.distributed._client.job import details_of
from asyncpool.distributed._worker.execution import current_execution

HANDLER_TIMEOUT: Final = 60.0


async def call_handlers(handle: str, result: str) -> None:
    """It brings the result along, since the job may have been retried by now."""
    state = current_execution().state
    lane, message = await state.store.locate(handle) or (None, None)
    job_id = (message and format.envelope_of(message).id) or handle
    job = details_of(job_id, lane, message, result.encode())
    for handler in state.app.hooks.failure_handlers:
        try:
            async with asyncio.timeout(HANDLER_TIMEOUT):
                await handler(job)
        except Exception as error:
            log.error("hook failed", hook="on_failure", failed_job=job_id, exc_info=error)
