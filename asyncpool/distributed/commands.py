"""What the `asyncpool` command does."""

import asyncio
import importlib
import json
import logging
import os
import sys
from argparse import Namespace
from datetime import UTC, datetime
from functools import partial

import asyncpool
from asyncpool import PoolError
from asyncpool._base.lifeline import Parent
from asyncpool._base.terminal import printable
from asyncpool.distributed.app import App
from asyncpool.distributed.cluster import check_id
from asyncpool.distributed.jetstream import NatsStore
from asyncpool.distributed.supervisor import StopRequests, Supervisor
from asyncpool.distributed.worker import Worker, local_pool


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


async def _worker(app: App, options: Namespace, stops: StopRequests) -> None:
    lanes = options.lanes
    if lanes and not set(lanes) <= set(app.lanes):
        lanes = [lane for given in lanes for lane in given.split(",")]
    try:
        app.check_tasks()
        pool = local_pool(app, options.workers, lanes)
    except (TypeError, ValueError) as error:
        raise UsageError(error) from None
    if options.processes == 1:
        worker = Worker(app, pool, options.lease, options.grace)
        stops.pass_to(worker.stop)
        return await worker.serve(options.url)
    async with app.connect(options.url):
        pass  # so that a wrong URL fails once, here, and not in each child for ever
    workers = Supervisor(partial(_run_supervised, options), options.processes)
    stops.pass_to(workers.stop)
    await workers.serve()


async def _status(app: App, options: Namespace) -> None:
    width = max(len("lane"), *(len(printable(lane)) for lane in app.lanes))
    async with NatsStore.connect(app, options.url, app.nats_options) as store:
        while True:
            lanes = await store.status()
            if options.json:
                print(json.dumps(lanes), flush=True)
            else:
                rows = [f"{'lane':{width}} {'backlog':>10} {'in flight':>10} {'failed':>10}"]
                for lane, counts in lanes.items():
                    rows.append(
                        printable(lane).ljust(width) + "".join(f" {n:10,}" for n in counts.values())
                    )
                clear = "\x1b[H\x1b[J" if options.watch and sys.stdout.isatty() else ""
                print(clear + "\n".join(rows), flush=True)
            if not options.watch:
                return
            await asyncio.sleep(1)


async def _failed(app: App, options: Namespace) -> None:
    try:
        for job_id in {options.retry, options.discard} - {None}:
            check_id(job_id)
    except ValueError as error:
        raise UsageError(error) from None
    async with NatsStore.connect(app, options.url, app.nats_options) as store:
        if options.retry:
            await store.layout.ensure()
            await store.retry(options.retry)
            print(f"queued {options.retry} again")
        elif options.discard:
            await store.failed.discard(options.discard)
            print(f"discarded {options.discard}")
        else:
            async for lane, job_id, failure in store.failed.list():
                when = f"{datetime.fromtimestamp(failure.failed_at, UTC):%Y-%m-%dT%H:%M:%SZ}"
                error_text = f"{failure.type}: {failure.message}"
                print(printable("  ".join((job_id, when, lane, failure.task or "?", error_text))))
