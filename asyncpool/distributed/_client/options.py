"""A job's options, and their checks."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, Final, TypedDict

import msgspec

from asyncpool import JobOptions, Lane, Retry
from asyncpool._base import checks
from asyncpool._base.functions import Spellings, check_not_declared
from asyncpool._base.settings import UNSET, check_key_limit, check_retry, ignores_cost, rate_list
from asyncpool._storage.codec import UNFIT
from asyncpool.distributed import format
from asyncpool.distributed._client.job import RemoteJob, check_id
from asyncpool.distributed.schedules import seconds_in
from asyncpool.distributed.tasks import TaskRegistry

MAX_KEY: Final = 1024  # bytes of JSON, which must fit in an index
MAX_AFTER: Final = 100_000
MAX_KEY_LIMIT: Final = 10**9


class RemoteOptions(TypedDict, total=False):
    """The options of `Cluster.submit`, `run` and `options`."""

    lane: str | None
    id: str | None
    timeout: float | timedelta | None
    retry: Retry | None
    delay: float | timedelta
    at: datetime | None
    expires: float | timedelta | None
    deadline: float | timedelta | None
    cost: float
    priority: float
    key: Hashable
    unique: Hashable
    debounce: float | timedelta | None
    after: Iterable[RemoteJob[Any] | str] | None
    connection: Any


SPELLINGS: Final = Spellings(
    RemoteOptions.__annotations__,
    "write options({0}=...).submit({1}, ...) for the job, "
    "or options().submit({1}, ..., {0}=...) for the task",
    "write options().submit({1}, ..., {0}=...)",
)


def check_keywords(
    app: TaskRegistry, fn: Callable[..., Any], count: int, options: Mapping[str, Any]
) -> None:
    """Refuse a keyword of `submit` that is, or could be, meant for the task."""
    for name in options:
        if name not in RemoteOptions.__annotations__:
            if app.task_for(fn).parameters.has(name):
                raise TypeError(f"{name} is the task's: write options().submit(fn, {name}=...)")
            refuse_unknown(name, RemoteOptions.__annotations__)
    check_not_declared(fn, count, options, SPELLINGS)


def check_options(app: TaskRegistry, given: Mapping[str, Any]) -> dict[str, Any]:
    """The same options as plain data. None turns a default off, or else is left out."""
    checked: dict[str, Any] = {}
    for name, value in given.items():
        refuse_unknown(name, RemoteOptions.__annotations__)
        if name in ("timeout", "expires", "deadline"):
            checked[name] = checks.time_limit(name, seconds_in(value))
        elif name == "retry":
            checked[name] = _as_data(check_retry(value) or Retry(attempts=1))
        elif value is not None:
            checked[name] = _check(app, name, value)
    if "at" in checked and "delay" in checked:
        raise TypeError("a job takes delay or at, not both")
    if "debounce" in checked:
        if "unique" not in checked:
            raise TypeError("debounce needs to know which submits are alike: pass unique too")
        for name in checked.keys() & {"id", "delay", "at", "after"}:
            raise TypeError(f"a job takes debounce or {name}, not both")
    return checked


def refuse_unknown(name: str, known: Iterable[str]) -> None:
    if name in known:
        return
    if name in JobOptions.__annotations__ or name in RemoteOptions.__annotations__:
        raise TypeError(f"{name} cannot be used here: the options are {', '.join(known)}")
    checks.unknown_option(name, known, f"for the task, write options().submit(fn, {name}=...)")


def _check(app: TaskRegistry, name: str, value: Any) -> object:
    match name:
        case "lane":
            return app.lane_named(checks.instance(name, value, str, "a str"))
        case "id":
            return check_id(value)
        case "delay" | "debounce":
            if (delay := checks.not_negative(name, seconds_in(value))) > format.LONGEST_WAIT:
                raise ValueError(f"{name} must be under 1,000 years, not {value} seconds")
            return delay
        case "at":
            if checks.instance(name, value, datetime, "a datetime").utcoffset() is None:
                raise ValueError("at needs a time zone: write datetime(..., tzinfo=UTC)")
            if value.year >= 9999:
                raise ValueError(f"at must be before the year 9999, not {value}")
            return value.timestamp()
        case "cost":
            return float(checks.cost(value, ignores_cost(None, app.lanes)))
        case "priority":
            return checks.number(name, value)
        case "key":
            return check_key(value)
        case "unique":
            if isinstance(value, bool):
                raise TypeError(
                    "unique is the value that jobs share, such as an id, and not a bool"
                )
            return check_key(value, name)
        case "after":
            return _handles(value)
    return value


def check_key(key: Any, name: str = "key") -> str:
    checks.not_a_function(name, key)
    try:
        text = msgspec.json.encode(checks.hashable(name, key), order="deterministic")
    except UnicodeError:
        raise ValueError(f"{name} must be valid Unicode, not {key!r}") from None
    except UNFIT:
        raise TypeError(
            f"{name} must be a str, an int, a UUID or a tuple of them, not {type(key).__name__}"
        ) from None
    if len(text) > MAX_KEY:
        raise ValueError(f"{name} takes {len(text):,} bytes, and the limit is {MAX_KEY:,}")
    return text.decode()


def check_key_settings(lane: Lane | None, key: Any, limit: Any, rate: Any) -> dict[str, Any]:
    """Those of one key's own that are given."""
    if key is None:
        raise ValueError("None is no key: a durable lane's own settings are in its App")
    changes = {name: x for name, x in (("limit", limit), ("rate", rate)) if x is not UNSET}
    if not changes:
        raise TypeError("pass the key's limit or its rate: resize(lane, key=..., limit=2)")
    if changes.get("limit") is not None:
        if checks.count("limit", limit) > MAX_KEY_LIMIT:
            raise ValueError(f"limit must be at most {MAX_KEY_LIMIT:,}, not {limit}")
        check_key_limit(lane or Lane(), limit)
    if changes.get("rate") is not None:
        changes["rate"] = rate_list("rate", rate)
    return changes


def _handles(jobs: Any) -> list[str]:
    if isinstance(jobs, str) or not isinstance(jobs, Iterable):
        raise TypeError(f"after must be a list of jobs or their ids, not {type(jobs).__name__}")
    ids = {job.id if isinstance(job, RemoteJob) else check_id(job) for job in jobs}
    if len(ids) > MAX_AFTER:
        raise ValueError(f"after has {len(ids):,} jobs, and the limit is {MAX_AFTER:,}")
    return sorted(set(map(format.handle_of, ids)))


def _as_data(retry: Retry) -> format.Backoff:
    if retry.on is not Exception or callable(retry.backoff):
        raise TypeError(
            "a retry with on= or a backoff function cannot be sent: set it in @app.task"
        )
    if retry.backoff > format.LONGEST_WAIT:
        raise ValueError(f"backoff must be under 1,000 years, not {retry.backoff} seconds")
    return format.Backoff(retry.attempts, retry.backoff, retry.max_backoff, bool(retry.jitter))
