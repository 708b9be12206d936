"""The records that are stored: jobs, results and failures, each in version 1.

What a release has stored must open in every later one. Add only optional fields; any other
change needs a new version and a migration. The samples are in `tests/fixtures/format1/`.
"""

import re
import time
import traceback
from functools import cache
from typing import Final, Literal

import msgspec

from asyncpool.distributed.errors import RemoteError

JOB_ID: Final = re.compile("[0-9a-f]{32}")
HEADROOM: Final = 4096  # bytes of a server's max_payload that are kept for headers
MAX_NAME: Final = 100  # two of them must fit in a stream name, which is a file name


class Backoff(msgspec.Struct):
    """The part of a `Retry` that is plain data."""

    attempts: int
    backoff: float = 0
    max_backoff: float = 0
    jitter: bool = False


class Message(msgspec.Struct, omit_defaults=True):
    """A job. Its id is the last token of its subject. Unset options come from the task."""

    v: Literal[1]
    task: str
    args: list[msgspec.Raw]
    timeout: float | msgspec.UnsetType | None = msgspec.UNSET
    retry: Backoff | None = None
    not_before: float = 0  # Unix time


class _Timing(msgspec.Struct):
    not_before: float = 0


def seconds_until_due(message: bytes) -> float:
    """A message that cannot be read is due, so that a worker records it as malformed."""
    try:
        return msgspec.json.decode(message, type=_Timing).not_before - time.time()
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return 0


class Error(msgspec.Struct):
    type: str
    message: str
    traceback: str = ""


class Result(msgspec.Struct, omit_defaults=True):
    v: Literal[1]
    task: str
    value: msgspec.Raw = msgspec.Raw(b"null")
    error: Error | None = None


def failure_in(result: bytes) -> Error | None:
    return msgspec.json.decode(result, type=Result).error


class Progress(msgspec.Struct):
    """Kept only for a job that has failed an attempt or been delivered again."""

    v: Literal[1]
    attempts: int = 0  # that failed
    strikes: int = 0  # runs that began and never reported back


class Summary(msgspec.Struct):
    """The header of a failed job's record, whose body is the job's message."""

    v: Literal[1]
    task: str
    type: str
    message: str
    failed_at: float  # Unix time


def describe(error: BaseException, limit: int) -> Error:
    """An exception as text, cut to fit in `limit` bytes of JSON."""
    if isinstance(error, Verdict):
        return Error(error.type, storable(error.message)[: limit // 32])
    report = traceback.TracebackException.from_exception(error)  # copes with a broken __str__
    text = "".join(report.format())
    return Error(
        type(error).__qualname__,
        storable(str(report))[: limit // 32],
        storable(text)[-(limit // 12) :],
    )


class Verdict(RemoteError):
    """A failure that is the pool's finding, not the task's, and that no retry would change."""


def storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


@cache
def token(name: str) -> str:
    """A user's name as one token of a subject or stream name. No two names share a token."""
    return re.sub(rb"[^a-zA-Z0-9]", lambda byte: b"-%02x" % byte[0][0], name.encode()).decode()
