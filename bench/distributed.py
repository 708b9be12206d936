"""Drains a backlog of no-op jobs, with results stored, in each queue on its own fresh server."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import nats
import redis

from bench.harness import median, print_table

PATH = f"{os.environ['PATH']}{os.pathsep}/usr/sbin"


def stored_results(name, url):
    async def in_nats():
        async with await nats.connect(url) as client:
            return (
                await client.jetstream().stream_info("KV_asyncpool_bench_results")
            ).state.messages

    if name == "asyncpool":
        return asyncio.run(in_nats())
    with redis.from_url(url) as client:
        if name == "saq":  # which rewrites each job's own record
            return sum(b"complete" in job for job in client.mget(client.keys("saq:job:*")))
        return len(client.keys("*result*:*"))


def wait_until(condition):
    deadline = time.perf_counter() + 120
    while not condition():
        if time.perf_counter() > deadline:
            raise TimeoutError
        time.sleep(0.005)
    return time.perf_counter()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def drain(name, processes, count):
    with ExitStack() as stack:

        def start(*command):
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
            stack.callback(process.kill)

        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        if name == "asyncpool":
            options = [
                "-js",
                "-sd",
                folder,
                "-a",
                "127.0.0.1",
                "-p",
                str(port),
                "-l",
                folder / "log",
            ]
            start(shutil.which("nats-server", path=PATH), *options)
        else:
            start("redis-server", "--dir", folder, "--bind", "127.0.0.1", "--port", str(port))
        wait_until(lambda: is_listening(port))
        url = f"{'nats' if name == 'asyncpool' else 'redis'}://127.0.0.1:{port}"

        program = [sys.executable, "-m", "bench.brokers", name]
        enqueuing = float(subprocess.check_output([*program, "enqueue", url, str(count)]))
        counters = [folder / f"counter{n}" for n in range(processes)]
        for counter in counters:
            counter.write_bytes(bytes(8))
            start(*program, "work", url, counter)

        def done():
            return sum(int.from_bytes(counter.read_bytes(), sys.byteorder) for counter in counters)

        began = wait_until(done)
        seconds = wait_until(lambda: done() >= count) - began
        wait_until(
            lambda: stored_results(name, url) >= 0.99 * count
        )  # saq can leave a few unmarked
        return {"seconds": seconds, "enqueuing": enqueuing}


def report(scale):
    if not (shutil.which("nats-server", path=PATH) and shutil.which("redis-server")):
        print("\nThe distributed benchmark needs nats-server and redis-server.")
        return
    count, rows = max(1000, int(200 * scale) * 100), []
    for name in ("asyncpool", "taskiq", "saq", "streaq"):
        one, two = (median([drain(name, n, count) for _ in range(3)]) for n in (1, 2))
        rates = (count / seconds for seconds in (one["seconds"], two["seconds"], one["enqueuing"]))
        rows.append([name, *(f"{rate:,.0f}" for rate in rates)])
    print_table(
        "Distributed", ["jobs a second", "1 worker process", "2 processes", "submitting"], rows
    )
