"""What observers are given."""

from dataclasses import dataclass
from typing import Any

from asyncpool._base.hooks import AttemptEnd
from asyncpool._core.job import Job


@dataclass(frozen=True, slots=True)
class AttemptReport(AttemptEnd):
    """How an attempt of `job` ended.

    `retry_in` is the seconds until it may run again, or None if this attempt was its last.
    """

    job: Job[Any]
