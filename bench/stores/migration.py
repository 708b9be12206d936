"""The time to migrate a large store that release 0.2.0 wrote."""

import os
import subprocess
import sys
import tempfile
import time

from bench.harness import print_table
from bench.stores.rig import SQL_STORES, count_rows, fresh, run
from bench.stores.tasks import (
    CONCURRENCY,
    FILLERS,
    MANY_KEYS,
    noop,
    roomy,
    submitter,
    time_submits,
    until_started,
)
from tests.rig.released import RELEASE_0_2_0, released_code


async def write(url, tenth):
    async with roomy.connect(url, workers=CONCURRENCY) as cluster:
        await time_submits(submitter(cluster), tenth, FILLERS)
        await until_started(tenth)
    async with roomy.connect(url) as cluster:
        await time_submits(lambda: cluster.submit(noop, delay=86_400), tenth, FILLERS)
        await time_submits(submitter(cluster, MANY_KEYS), tenth, FILLERS)
        await time_submits(submitter(cluster), 7 * tenth, FILLERS)
    return {}


def migrate(url, package):
    command = [sys.executable, "-P", "-m", "asyncpool", "migrate", "--url", url]
    environment = os.environ | {"PYTHONPATH": str(package)}
    began = time.perf_counter()
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def report(scale, package):
    tenth, rows = max(100, int(100_000 * scale)), []
    with tempfile.TemporaryDirectory() as folder:
        released = released_code(folder, RELEASE_0_2_0)
        for store in SQL_STORES:
            with fresh(store) as url:
                run(released, "migration:write", url, tenth)
                seconds = migrate(url, package)
                found = [count_rows(url, f"asyncpool_{table}") for table in ("jobs", "history")]
            if found != [9 * tenth, tenth]:
                raise RuntimeError(f"{store} has {found[0]} live jobs and {found[1]} ended ones")
            rows.append([store, f"{10 * tenth:,}", f"{seconds:.1f} s"])
    print_table("Migrating from 0.2.0", ["", "jobs", "time"], rows)
