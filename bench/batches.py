"""What a real batch gets: its share of a token quota, and its pace of HTTP calls."""

import asyncio
import random
import subprocess
import sys
from contextlib import contextmanager
from itertools import product
from time import monotonic, perf_counter

import uvloop

from asyncpool import Journal, Pool, Rate, current_job
from bench.contenders import task_group
from bench.harness import measure, median, print_table

QUOTA, WINDOW, WORKERS = 100_000, 2, 100  # tokens in each window of that many seconds


async def spend_quota(corrects, burst, windows):
    """Estimates are four times the real cost, which a call learns after 50 to 150 ms."""

    async def call(real):
        start = monotonic()
        await asyncio.sleep(rng.uniform(0.05, 0.15))
        if corrects:
            current_job().cost = real
        calls.append((start, monotonic(), real))

    def costs():
        while monotonic() < ends:
            yield rng.randint(50, 150)

    rng, calls, ends = random.Random(1), [], monotonic() + windows * WINDOW
    async with Pool(WORKERS, rate=Rate(QUOTA, per=WINDOW, burst=burst, weighted=True)) as pool:
        await pool.for_each(call, costs(), cost=lambda real: 4 * real, buffer=2 * WORKERS)
    starts = [start for start, _, _ in calls]

    def used_from(begin):
        return sum(real for start, _, real in calls if begin <= start < begin + WINDOW)

    def in_flight_at(moment):
        return sum(4 * real for start, end, real in calls if start < moment <= end)

    overall = sum(real for *_, real in calls) / (max(starts) - min(starts)) * WINDOW
    return {
        "used": overall / QUOTA,
        "fullest": max(map(used_from, starts)) / QUOTA,
        "beyond": max(used_from(at) - in_flight_at(at) for at in starts) / QUOTA,
    }


async def fetch_pages(name, url, count, journal=None, returns_page=False):
    import aiohttp

    async def fetch(_):
        async with session.get(url) as response:
            sizes.append(len(page := await response.read()))
        return page.decode() if returns_page else None

    sizes = []
    async with aiohttp.ClientSession() as session:
        began = perf_counter()
        if name == "semaphore":
            await task_group(fetch, count, WORKERS, None)
        else:
            async with Pool(WORKERS) as pool:
                journal = journal and Journal(journal, name="fetch")
                await pool.for_each(fetch, range(count), journal=journal)
        seconds = perf_counter() - began
    assert sizes == [1_000] * count
    return {"seconds": seconds}


class Server(asyncio.Protocol):
    """As little as can be, so that the client is what is measured."""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        reply = b"HTTP/1.1 200 OK\r\nContent-Length: 1000\r\n\r\n" + b"x" * 1_000
        self.transport.write(reply * data.count(b"\r\n\r\n"))


async def serve():
    server = await asyncio.get_running_loop().create_server(Server, "127.0.0.1", 0, backlog=1_000)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


@contextmanager
def page_server():
    with subprocess.Popen([sys.executable, "-m", __name__], stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}/"
        finally:
            server.kill()


def http_row(scale, builds):
    count, default_build = max(100, int(30_000 * scale)), next(iter(builds.values()))
    entrants = {"semaphore": default_build, **builds}
    runs = {name: [] for name in entrants}
    with page_server() as url:
        for _, (name, package) in product(range(5), entrants.items()):
            arguments = "batches:fetch_pages", name, url, count
            runs[name].append(measure(*arguments, collector="default", package=package))
    peer, *ours = (median(each)["seconds"] for each in runs.values())
    return [f"{count / peer:,.0f}/s", *(f"{count / t:,.0f}/s ({t / peer:.2f}x)" for t in ours)]


def report(scale, builds):
    rows, package = [], next(iter(builds.values()))
    for corrects, burst in (False, 1), (True, 1), (True, 2_000):
        arguments = "batches:spend_quota", corrects, burst, max(1, int(5 * scale))
        shares = measure(*arguments, collector="default", package=package)
        cells = [f"{shares[name]:.1%}" for name in ("used", "fullest", "beyond")]
        rows.append(["corrected" if corrects else "left as estimated", f"{burst:,}", *cells])
    header = ["costs", "`burst`", "quota used", "fullest window", "less what was in flight"]
    print_table("A token quota", header, rows)
    print_table("HTTP calls", ["`TaskGroup` + Semaphore", *builds], [http_row(scale, builds)])


if __name__ == "__main__":
    uvloop.run(serve())
