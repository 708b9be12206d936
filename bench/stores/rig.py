"""Empty stores with their default durability, and the processes that use them."""

import tempfile
from contextlib import contextmanager

from bench.harness import measure
from bench.stores.tasks import CONCURRENCY
from bench.workers import worker_process
from tests.rig.postgres import Postgres
from tests.rig.servers import Server

SQL_STORES = ("PostgreSQL", "SQLite")
REPEATS = 3


@contextmanager
def fresh(store):
    """Gives the URL. Each has its own server, so that none tidies up after an earlier run."""
    with tempfile.TemporaryDirectory() as folder:
        if store == "SQLite":
            yield f"sqlite:///{folder}/jobs.db"
            return
        server = Postgres() if store == "PostgreSQL" else Server(folder)
        try:
            yield server.url
        finally:
            server.remove() if store == "PostgreSQL" else server.kill()


def run(package, target, *args):
    """On plain uvloop: `asyncpool.run` would pace the collector, which no peer does."""
    result = measure(
        f"stores.{target}", *args, collector="default", package=package, time_limit=300
    )
    if result is None:
        raise TimeoutError(f"{target}{args} did not finish")
    return result


def worker(app, url):
    return worker_process(f"bench.stores.tasks:{app}", url, CONCURRENCY)


def repeats(scale):
    return range(REPEATS if scale >= 0.1 else 1)


def verdict(figure, is_met):
    return figure if is_met else f"**{figure}, missed**"
