"""The `worker` command: one process that works, or one that supervises several."""

import asyncio
import sys
from argparse import Namespace
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, nullcontext, suppress
from functools import partial
from math import inf
from multiprocessing.connection import Connection
from typing import TypeAlias

import asyncpool
from asyncpool import PoolError
from asyncpool._base.spawn import Parent
from asyncpool.distributed._cli import logs
from asyncpool.distributed._cli.health import Family, HealthRegistry, Heartbeat, beating
from asyncpool.distributed._cli.loading import UsageError, as_usage_error, connected, load
from asyncpool.distributed._cli.stopping import StopRequests
from asyncpool.distributed._cli.supervisor import Supervisor
from asyncpool.distributed._client.cluster import Cluster
from asyncpool.distributed._store.interface import Store
from asyncpool.distributed._worker.worker import Worker, default_workers
from asyncpool.distributed.app import App, registry_of

Send: TypeAlias = Callable[[Heartbeat], Awaitable[None]]
Counting: TypeAlias = Callable[[Store], AbstractContextManager[object]]  # for `/metrics`


def run(options: Namespace) -> None:
    if options.metrics_host is not None and options.metrics_port is None:
        raise UsageError("--metrics-host needs --metrics-port")
    stops = StopRequests(None, options.grace, options.lease)
    with logs.fatal_errors_as(options.log_format):
        asyncpool.run(_lead(_load(options), options, stops))


def _run_supervised(options: Namespace, supervisor: Parent, pipe: Connection, stretch: int) -> None:
    async def send(heartbeat: Heartbeat) -> None:
        with suppress(OSError):  # the supervisor is gone, and that stops us
            await asyncio.wrap_future(sender.submit(pipe.send, heartbeat))

    stops = StopRequests(supervisor, options.grace, options.lease)
    options.max_jobs = options.max_jobs and options.max_jobs * stretch
    try:
        # A thread, so that a frozen supervisor blocks no job.
        with ThreadPoolExecutor(1) as sender, logs.fatal_errors_as(options.log_format):
            asyncpool.run(_work(_load(options), options, stops, send, nullcontext))
    except PoolError as error:
        sys.exit(f"asyncpool: {error}")


def _load(options: Namespace) -> App:
    app = load(options.app)
    logs.set_up(options.log_format, options.log_level, _is_supervised(options))
    return app


def _is_supervised(options: Namespace) -> bool:
    return bool(options.processes > 1 or options.max_jobs is not None)


async def _lead(app: App, options: Namespace, stops: StopRequests) -> None:
    _make_worker(app, options)  # so that a mistake fails once, here, and not in each child for ever
    health = HealthRegistry(options.processes, options.lease)

    async def post(heartbeat: Heartbeat) -> None:
        health.post(None, 0, heartbeat)

    with ExitStack() as stack:
        counting: Counting = nullcontext
        if options.metrics_port is not None:
            with as_usage_error(ModuleNotFoundError):
                from asyncpool.distributed._cli.endpoint import serving
            host = options.metrics_host or "127.0.0.1"
            counting = stack.enter_context(serving(app.name, host, options.metrics_port, health)).of
        if _is_supervised(options):
            await _supervise(app, options, stops, health, counting)
        else:
            await _work(
                app, options, stops, None if options.metrics_port is None else post, counting
            )


async def _supervise(
    app: App, options: Namespace, stops: StopRequests, health: HealthRegistry, counting: Counting
) -> None:
    async with AsyncExitStack() as stack:
        store = await stack.enter_async_context(connected(app, options.url))
        await store.prepare()
        stack.enter_context(counting(store))
        if options.metrics_port is None:
            await stack.aclose()
        workers = Supervisor(partial(_run_supervised, options), options.processes, health)
        stops.pass_to(lambda: workers.stop(stops.time_to_kill()))
        await workers.serve()


async def _work(
    app: App, options: Namespace, stops: StopRequests, send: Send | None, counting: Counting
) -> None:
    worker, to_cancel = _make_worker(app, options), asyncio.current_task()

    def stop() -> None:
        if to_cancel is not None:
            to_cancel.cancel()
        worker.stop()

    stops.pass_to(stop)
    try:
        async with AsyncExitStack() as stack:
            store = await stack.enter_async_context(connected(app, options.url, options.lease))
            stack.enter_context(counting(store))
            await store.prepare()
            await worker.open(store, cluster := Cluster(registry_of(app), store))
            await stack.enter_async_context(app.lifespan(cluster))
            logs.set_up_handlers(options.log_format)  # any that the lifespan has added
            if send is not None:
                measure = _meter(app, worker) if options.metrics_port is not None else None
                await stack.enter_async_context(beating(worker, store, measure, send))
            to_cancel = None
            await worker.work()
            if worker.is_stopping:
                to_cancel = asyncio.current_task()  # a further signal cuts the lifespan's end short
    except asyncio.CancelledError:
        if not worker.is_stopping:
            raise


def _make_worker(app: App, options: Namespace) -> Worker:
    lanes, registry = options.lanes, registry_of(app)
    if lanes and not set(lanes) <= set(app.lanes):
        lanes = [lane for given in lanes for lane in given.split(",")]
    with as_usage_error(TypeError, ValueError):
        registry.check_tasks()
        limits = options.lease, options.grace, options.max_jobs or inf
        return Worker(registry, options.workers or default_workers(), lanes, *limits)


def _meter(app: App, worker: Worker) -> Callable[[], list[Family]]:
    from asyncpool.distributed._cli.metrics import WorkerMeter  # it needs an extra

    return WorkerMeter(registry_of(app), worker).measure
