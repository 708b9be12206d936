"""The one way from a call of `submit` to a stored job."""

import os
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import msgspec

from asyncpool import Lane
from asyncpool._base.hooks import Wrapped
from asyncpool._base.log import log
from asyncpool._storage.values import find_unset
from asyncpool.distributed import format
from asyncpool.distributed._client.caller import CALLER
from asyncpool.distributed._store.interface import Destination, NewJob
from asyncpool.distributed._store.rates import check_cost
from asyncpool.distributed.hooks import Submission
from asyncpool.distributed.tasks import Task, TaskRegistry

T = TypeVar("T")


async def submit(
    app: TaskRegistry,
    destination: Destination,
    task: Task,
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    options: Mapping[str, Any],
    given: Mapping[str, Any],
    handle: str = "",
) -> NewJob:
    """`options` are the `given` ones, checked."""
    hooks, handle = app.hooks, handle or format.new_handle()

    async def store() -> NewJob:
        job = await make_job(app, destination, task, args, kwargs, options, handle)
        if (caller := CALLER.get()) is not None and caller.app_name == app.name:
            job.parent = caller.handle
        await destination.submit(job)
        if job.found_as not in (None, "succeeded"):
            log.warning(
                "this id's job has ended, and will not run again: for that use unique, not id",
                job_id=job.name,
                state=job.found_as,
            )
        return job

    if not (hooks.submit_wrappers or hooks.recordings):
        return await store()
    lane = app.lane_named(options.get("lane") or task.lane)
    call = Submission(options.get("id", handle), task.fn, args, kwargs, lane, given, task.name)
    with Wrapped("submit wrapper", hooks.submit_wrappers, call):
        job = await store()
    for recording in hooks.recordings:
        recording.append(replace(call, id=job.name or job.handle))
    return job


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that only uses a blocking connection, and so needs no event loop."""
    try:
        work.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("it waited")


async def make_job(
    app: TaskRegistry,
    store: Destination,
    task: Task,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    options: Mapping[str, Any],
    handle: str = "",  # for a job with no id
) -> NewJob:
    lane = app.lane_named(options.get("lane") or task.lane)
    settings, job_id = app.lanes[lane], options.get("id")
    if "cost" in options:
        check_cost(options["cost"], settings)
    _ = task.parameters.result  # which refuses a hint that cannot be sent
    encoded_args, encoded_kwargs = task.parameters.encode(args, kwargs)
    message = format.Message(
        2,
        task.name,
        encoded_args,
        options.get("timeout", msgspec.UNSET),
        options.get("retry"),
        id=job_id,
        unset=find_unset((args, kwargs)) if args or kwargs else {},
        headers=app.hooks.headers() if app.hooks.propagators and "headers" not in options else {},
        django=options.get("django"),
        kwargs=encoded_kwargs,
        cost=options.get("cost"),
        unique=options.get("unique"),
        nonce=job_id and os.urandom(8).hex(),
    )
    await _set_times(message, store, settings, options)
    if len(data := msgspec.json.encode(message)) > store.size_limit:
        raise ValueError(
            f"the arguments of {task.name!r} take {len(data):,} bytes and the limit is "
            f"{store.size_limit:,}: store the data elsewhere and pass a reference"
        )
    priority = options.get("priority", 0)
    if settings.priority_range is not None:
        priority = min(max(settings.priority_range[0], priority), settings.priority_range[1])
    job = NewJob(
        handle if job_id is None else format.handle_of(job_id),
        lane,
        task.name,
        data,
        job_id,
        message.not_before,
        message.not_before is None and not options.get("after"),
        priority=float(priority),
        gives_up_at=format.gives_up_at(message, has_started=False),
    )
    if options:
        job.key, job.after = options.get("key", ""), options.get("after", ())
        job.cost, job.is_ordered = options.get("cost", 1), settings.key_order and "key" in options
        job.unique, job.debounce = message.unique, options.get("debounce")
    return job


async def _set_times(
    message: format.Message, store: Destination, lane: Lane, options: Mapping[str, Any]
) -> None:
    expires, deadline = options.get("expires", lane.expires), options.get("deadline", lane.deadline)
    if not (
        expires or deadline or options.get("delay") or "at" in options or "debounce" in options
    ):
        return
    now = await store.now()
    due_at = options.get("at", now + options.get("debounce", options.get("delay", 0)))
    if due_at > now or "debounce" in options:
        message.not_before = due_at
    message.start_by = expires and max(due_at, now) + expires
    message.end_by = deadline and now + deadline
