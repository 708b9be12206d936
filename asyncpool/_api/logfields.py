"""A structlog processor that tells which job a log line came from."""

from collections.abc import MutableMapping
from typing import Any

from asyncpool._base.carried import JOB_ID
from asyncpool._core.running import current_job


def add_job_fields(
    _logger: object, _method: str, event: MutableMapping[str, Any]
) -> MutableMapping[str, Any]:
    """Add `job`, `lane` and `attempt` to events that are logged inside a job."""
    if (job := current_job()) is not None:
        event.setdefault("job", job.name)
        event.setdefault("lane", job.lane)
        event.setdefault("attempt", job.attempts)
    if (job_id := JOB_ID.get()) is not None:
        event.setdefault("job_id", job_id)
    return event
