"""No-op jobs a second on each store, against the other queues that use it."""

import sqlite3
from collections import defaultdict
from contextlib import closing
from typing import NamedTuple

import psycopg

from bench.distributed import stored_results
from bench.harness import median, print_table
from bench.stores.rig import SQL_STORES, fresh, repeats, run, verdict
from bench.stores.tasks import CONCURRENCY
from tests.rig.servers import NATS_SERVER

OVER_PEERS, OVER_NATS = 2, 1  # the targets


class Entrant(NamedTuple):
    label: str
    store: str
    queue: str
    settings: dict


# A connection each to listen, claim and finish, and the largest batch that this concurrency allows.
PGQUEUER = {"connections": 3, "max_concurrent_tasks": CONCURRENCY, "batch_size": CONCURRENCY // 2}
OURS = {store: Entrant("asyncpool", store, "asyncpool", {}) for store in SQL_STORES}
ON_NATS = Entrant("asyncpool on NATS", "NATS", "asyncpool", {})
PEERS = [
    Entrant("pgqueuer, defaults", "PostgreSQL", "pgqueuer", {}),
    Entrant("pgqueuer, 3 connections, batches of 50", "PostgreSQL", "pgqueuer", PGQUEUER),
    # It claims one job at a time, so a larger pool of connections gains it little.
    Entrant("procrastinate", "PostgreSQL", "procrastinate", {}),
    # By default huey leaves `synchronous` as SQLite has it, which is FULL.
    Entrant("huey, 100 threads", "SQLite", "huey", {}),
    Entrant("huey, 1 thread", "SQLite", "huey", {"threads": 1}),
]
SUCCEEDED = {
    "asyncpool": "asyncpool_jobs WHERE outcome = 'succeeded'",
    "pgqueuer": "pgqueuer_log WHERE status = 'successful'",
    "procrastinate": "procrastinate_jobs WHERE status = 'succeeded'",
    "huey": "kv",
}


def succeeded(entrant, url):
    if entrant.store == "NATS":
        return stored_results("asyncpool", url)
    is_file = entrant.store == "SQLite"
    database = sqlite3.connect(url.removeprefix("sqlite:///")) if is_file else psycopg.connect(url)
    with closing(database):
        return database.execute(f"SELECT count(*) FROM {SUCCEEDED[entrant.queue]}").fetchone()[0]


def submit_and_drain(entrant, count, package):
    with fresh(entrant.store) as url:
        job = "queues:timed", entrant.queue, url, count
        submitting = run(package, *job, False, entrant.settings)
        if entrant.store == "PostgreSQL":
            # As autovacuum soon would. Without statistics, procrastinate is several times slower.
            with psycopg.connect(url, autocommit=True) as database:
                database.execute("ANALYZE")
        draining = run(package, *job, True, entrant.settings)
        if (stored := succeeded(entrant, url)) != draining["started"]:
            raise RuntimeError(f"{entrant}: {draining['started']} jobs ran, and {stored} succeeded")
    return {"draining": draining["seconds"], "submitting": submitting["seconds"]}


def rows_for(store, rates):
    def rates_of(entrant):
        return rates[entrant.label, entrant.store]

    def against(label, theirs, target):
        ratios = [ours / other for ours, other in zip(rates_of(OURS[store]), theirs, strict=True)]
        cells = [verdict(f"{ratio:.2f}x", ratio >= target) for ratio in ratios]
        return [f"against {label} (target {target}x)", *cells]

    peers = [peer for peer in PEERS if peer.store == store]
    on_nats = [ON_NATS] if store == "PostgreSQL" and NATS_SERVER else []
    for entrant in OURS[store], *peers, *on_nats:
        yield [entrant.label, *(f"{rate:,.0f}" for rate in rates_of(entrant))]
    yield against("the best peer", map(max, *map(rates_of, peers)), OVER_PEERS)
    if on_nats:
        yield against("NATS", rates_of(ON_NATS), OVER_NATS)


def report(scale, package):
    count = max(300, int(100 * scale) * 100)
    runs = defaultdict(list)
    for _ in repeats(scale):  # in turns, against drift
        for entrant in *OURS.values(), *PEERS, *([ON_NATS] if NATS_SERVER else []):
            runs[entrant.label, entrant.store].append(submit_and_drain(entrant, count, package))
    columns = ["draining", "submitting"]
    rates = {name: [1 / median(each, by)[by] for by in columns] for name, each in runs.items()}
    for store in SQL_STORES:
        print_table(f"No-op jobs on {store}", ["jobs a second", *columns], rows_for(store, rates))
