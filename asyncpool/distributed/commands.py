"""What the `asyncpool` command does."""

import asyncio
import importlib
import json
import logging
import os
import sys
from argparse import Namespace
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from math import inf

import asyncpool
from asyncpool import PoolError
from asyncpool._base.lifeline import Parent
from asyncpool._base.terminal import printable
from asyncpool.distributed.app import App
from asyncpool.distributed.cluster import Cluster
from asyncpool.distributed.job import check_id
from asyncpool.distributed.store import Store
from asyncpool.distributed.supervisor import StopRequests, Supervisor
from asyncpool.distributed.urls import open_store, scheme_of
from asyncpool.distributed.wire import handle_of
from asyncpool.distributed.worker import Worker


class UsageError(PoolError):
    """A mistake in the command, which is shown without a traceback."""


def run(options: Namespace, supervisor: Parent | None = None) -> None:
    stops = StopRequests(supervisor)
    app = _load(options.app)
    # Does nothing if the app has set up logging itself.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    if options.command == "worker" and not logging.getLogger("asyncpool").level:
        logging.getLogger("asyncpool").setLevel(logging.INFO)
    if options.command == "worker":
        asyncpool.run(_worker(app, options, stops))
    else:
        asyncpool.run({"status": _status, "failed": _failed}[options.command](app, options))


def _run_supervised(options: Namespace, supervisor: Parent) -> None:
    try:
        run(Namespace(**vars(options) | {"processes": 1}), supervisor)
    except PoolError as error:
        sys.exit(f"asyncpool: {error}")


def _load(target: str) -> App:
    module_name, _, attribute = target.partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), attribute)):
        raise UsageError(f"name the app as module:name, such as mail:app, not {target!r}")
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the app's own import failed, and its traceback says where
        raise UsageError(f"no module {module_name!r} in {os.getcwd()} or on the path") from None
    if not isinstance(app := getattr(module, attribute, None), App):
        raise UsageError(f"module {module_name!r} has no App named {attribute!r}")
    return app


@asynccontextmanager
async def _connected(app: App, url: str, lease: float = inf) -> AsyncIterator[Store]:
    async with AsyncExitStack() as stack:
        try:
            if scheme_of(url) == "memory":
                raise ValueError("no other process can reach memory://: use sqlite:///jobs.db")
            store = await stack.enter_async_context(open_store(app, url, app.nats_options, lease))
        except (ValueError, ModuleNotFoundError) as error:
            raise UsageError(error) from None
        yield store


async def _worker(app: App, options: Namespace, stops: StopRequests) -> None:
    lanes = options.lanes
    if lanes and not set(lanes) <= set(app.lanes):
        lanes = [lane for given in lanes for lane in given.split(",")]
    try:
        app.check_tasks()
        worker = Worker(app, options.workers, lanes, options.lease, options.grace)
    except (TypeError, ValueError) as error:
        raise UsageError(error) from None
    if options.processes == 1:
        return await _serve(app, worker, options, stops)
    async with _connected(app, options.url) as store:
        await (
            store.prepare()
        )  # so that a wrong URL fails once, here, and not in each child for ever
    workers = Supervisor(partial(_run_supervised, options), options.processes)
    stops.pass_to(workers.stop)
    await workers.serve()


async def _serve(app: App, worker: Worker, options: Namespace, stops: StopRequests) -> None:
    starting = asyncio.current_task()

    def stop() -> None:
        if starting is not None:
            starting.cancel()
        worker.stop()

    stops.pass_to(stop)
    try:
        async with _connected(app, options.url, options.lease) as store:
            session, cluster = await worker.open(store), Cluster(app, store)
            async with app.lifespan(cluster):
                starting = None
                await worker.work(store, session, cluster)
    except asyncio.CancelledError:
        if not worker.is_stopping:
            raise


async def _status(app: App, options: Namespace) -> None:
    async with _connected(app, options.url) as store:
        while True:
            lanes = {lane: asdict(counts) for lane, counts in (await store.counts()).items()}
            clear = "\x1b[H\x1b[J" if options.watch and sys.stdout.isatty() else ""
            print(json.dumps(lanes) if options.json else clear + _table(app, lanes), flush=True)
            if not options.watch:
                return
            await asyncio.sleep(1)


def _table(app: App, lanes: dict[str, dict[str, int]]) -> str:
    width = max(len("lane"), *(len(printable(lane)) for lane in lanes))
    rows = ["lane".ljust(width) + "".join(f" {name:>10}" for name in next(iter(lanes.values())))]
    for lane, counts in lanes.items():
        row = printable(lane).ljust(width) + "".join(f" {n:10,}" for n in counts.values())
        rows.append(row if lane in app.lanes else f"{row}  (no longer in the app)")
    return "\n".join(rows)


async def _failed(app: App, options: Namespace) -> None:
    try:
        ids = list(dict.fromkeys(map(check_id, options.retry or options.discard or ())))
    except ValueError as error:
        raise UsageError(error) from None
    async with _connected(app, options.url) as store:
        if not ids:
            return await _list_failures(store)
        if options.retry:
            await store.prepare()
        missing = []
        for job_id in ids:
            if not await (store.retry if options.retry else store.discard)(handle_of(job_id)):
                missing.append(job_id)
            else:
                print(
                    printable(f"queued {job_id} again" if options.retry else f"discarded {job_id}")
                )
    if missing:
        raise UsageError(printable(f"not on the list of failed jobs: {', '.join(missing)}"))


async def _list_failures(store: Store) -> None:
    async for job in store.failures():
        when = f"{datetime.fromtimestamp(job.failed_at, UTC):%Y-%m-%dT%H:%M:%SZ}"
        error = f"{job.error.type[:64]}: {job.error.message[:160]}"
        print(printable("  ".join((job.id, when, job.lane, job.task[:64] or "?", error))))
