import argparse
import asyncio
import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.chaos.nats_store import NatsStore
from tests.chaos.postgres_store import PgBouncerStore, PostgresStore
from tests.chaos.rules import plan
from tests.chaos.run import run
from tests.chaos.sqlite_store import SqliteStore

STORES = {
    "nats": NatsStore,
    "sqlite": SqliteStore,
    "postgres": PostgresStore,
    "pgbouncer": PgBouncerStore,
}


def parse_options():
    parser = argparse.ArgumentParser(
        prog="python -m tests.chaos", description="Check that faults lose no accepted job."
    )
    add = parser.add_argument
    add("--store", choices=STORES, default="nats", help="where the jobs are kept (nats)")
    add("--seed", type=int, default=random.randrange(10**6), help="of faults and jobs (random)")
    add("--seconds", type=float, default=60, help="of faults, after a first outage (60)")
    add("--nodes", type=int, choices=(1, 3), default=1, help="NATS servers, and replicas (1)")
    add("--server", metavar="PATH", help="the NATS binary ($NATS_SERVER, or that on PATH)")
    add("--latency", metavar="MS", type=float, default=0, help="of a round trip to PostgreSQL (0)")
    add("--without", nargs="+", default=[], metavar="RULE", help="drop rules, to see checks fail")
    add("--keep", metavar="FOLDER", type=Path, help="keep the logs, store and ledger here")
    options = parser.parse_args()
    if options.store != "nats" and (options.server or options.nodes > 1):
        parser.error("--server and --nodes need --store nats")
    if options.latency and not issubclass(STORES[options.store], PostgresStore):
        parser.error("--latency needs --store postgres or pgbouncer")
    rules = [rule for rule in STORES[options.store].rules if rule not in plan.ALWAYS_IN_FORCE]
    if not set(options.without) <= set(rules):
        parser.error(f"--without: this run can drop: {' '.join(rules)}")
    if options.server and not shutil.which(options.server):
        parser.error(f"--server: cannot run {options.server}")
    if options.keep and options.keep.exists() and any(options.keep.iterdir()):
        parser.error(f"--keep: {options.keep} is not empty")
    return options


async def main(options, folder):
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, asyncio.current_task().cancel)
    async with STORES[options.store](folder / "store", options) as store:
        return await run(store, folder, options)


if __name__ == "__main__":
    options = parse_options()
    folder = Path(options.keep or tempfile.mkdtemp(prefix="asyncpool-chaos-")).absolute()
    sys.stdout.reconfigure(line_buffering=True)
    passed = False
    try:
        passed = asyncio.run(main(options, folder))
    except asyncio.CancelledError:
        print("FAILED: interrupted")
    finally:
        if passed and not options.keep:
            shutil.rmtree(folder)
        else:
            print(f"The logs, store and ledger are in {folder}")
    sys.exit(0 if passed else 1)
