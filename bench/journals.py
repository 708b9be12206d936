"""What a journal costs: on a first run, on a rerun, and on HTTP calls."""

import asyncio
import json
import os
import tempfile
from itertools import product
from pathlib import Path
from time import perf_counter

from asyncpool import Pool
from bench.batches import WORKERS, page_server
from bench.harness import measure, median, print_table

PEER = "hand-written"


async def answer(item):
    return item if type(item) is int else {"id": item["id"], "text": item["prompt"] * 10}


def items_of(kind, count):
    rows = ({"id": n, "prompt": f"{n:>100}", "temperature": 0.5} for n in range(count))
    return rows if kind == "rows" else range(count)


async def by_hand(items, path):
    """The usual journal: a line of JSON for each result, synced as it is written."""

    async def work():
        for item in items:
            if (key := json.dumps(item, sort_keys=True)) not in done:
                print(json.dumps([key, await answer(item)]), file=file, flush=True)
                os.fdatasync(file)

    items = iter(items)
    with open(path, "a+") as file:
        file.seek(0)
        done = dict(map(json.loads, file))
        await asyncio.gather(*(work() for _ in range(WORKERS)))


async def run_batch(name, path, kind, count):
    import asyncpool._api.journaling  # noqa: F401

    began = perf_counter()
    if name == PEER:
        await by_hand(items_of(kind, count), path)
    else:
        async with Pool() as pool, pool.map(answer, items_of(kind, count), journal=path) as results:
            async for _ in results:
                count -= 1
        assert count == 0
    return {"seconds": perf_counter() - began}


def rows_for(kind, count, builds):
    entrants = {PEER: next(iter(builds.values())), **builds}
    runs = {(which, name): [] for which in ("first run", "rerun") for name in entrants}
    for _, (name, package) in product(range(3), entrants.items()):
        with tempfile.TemporaryDirectory() as folder:
            arguments = "journals:run_batch", name, f"{folder}/run", kind, count
            for which in "first run", "rerun":
                run = measure(*arguments, collector="default", package=package, time_limit=600)
                runs[which, name].append(run)
    for which in "first run", "rerun":
        peer, *_ = medians = [median(runs[which, name]) for name in entrants]
        cells = [
            f"{count / run['seconds']:,.0f}/s"
            + ("" if run is peer else f" ({run['seconds'] / peer['seconds']:.2f}x)")
            + f", {run['megabytes']:.0f} MB"
            for run in medians
        ]
        yield [f"{count:,} {kind}, {which}", *cells]


def http_row(url, count, returns_page, builds):
    runs = {key: [] for key in product(builds, [False, True])}
    for _, (name, is_journaled) in product(range(5), runs):
        with tempfile.TemporaryDirectory() as folder:
            journal = f"{folder}/run" if is_journaled else None
            arguments = "batches:fetch_pages", name, url, count, journal, returns_page
            run = measure(*arguments, collector="default", package=builds[name])
            runs[name, is_journaled].append(run)
    yield "the page" if returns_page else "`None`"
    for name in builds:
        plain, stored = (median(runs[name, each])["seconds"] for each in (False, True))
        yield f"{count / plain:,.0f}/s, then {count / stored:,.0f}/s ({stored / plain:.2f}x)"


def sync_time():
    with tempfile.TemporaryDirectory() as folder, Path(folder, "file").open("wb", 0) as file:
        began = perf_counter()
        for _ in range(1_000):
            file.write(b"x")
            os.fdatasync(file)
        return (perf_counter() - began) / 1_000


def report(scale, builds):
    sizes = ("numbers", 1_000), ("numbers", 100_000), ("numbers", 1_000_000), ("rows", 100_000)
    rows = [row for kind, n in sizes for row in rows_for(kind, max(1, int(n * scale)), builds)]
    title = f"a sync takes {sync_time() * 1e6:,.0f} µs"
    print_table("A journaled map", [title, PEER, *builds], rows)
    with page_server() as url:
        count = max(100, int(30_000 * scale))
        rows = [list(http_row(url, count, each, builds)) for each in (False, True)]
    print_table("HTTP calls with a journal", ["the job returns", *builds], rows)
