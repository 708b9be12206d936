import asyncio
import functools
import inspect
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from functools import partial

import pytest

from asyncpool import (
    JobTimeout,
    Lane,
    Pool,
    Rate,
    Retry,
    Snooze,
    current_job,
    in_process,
    in_thread,
)
from tests.helpers import ROOT, Trace, assert_at_rest, echo, forever, now, quiet

shared = Pool(workers=2, rate=Rate(1000, burst=10), timeout=60)


@shared.limit(key=lambda text: text[0])
async def shout(text):
    await asyncio.sleep(0.001)
    return text.upper()


@shared.limit
@in_process
def snooze_once(path):
    if not path.exists():
        path.touch()
        raise Snooze(0.01, pause=True)
    return os.getpid()


async def test_each_call_is_a_job_and_every_argument_is_the_functions():
    pool, failures = Pool(workers=2, retry=Retry(2, backoff=1, jitter=False)), [OSError()]

    @pool.limit(timeout=3, priority=lambda url, **_: len(url), name=lambda url, **_: f"get {url}")
    async def call(url, *, timeout=5, priority=None, key=None):
        """Its own words."""
        if failures:
            raise failures.pop()
        await asyncio.sleep(timeout)
        job = current_job()
        return job.name, job.priority, job.key, job.attempts, priority, key

    assert await call("ab", timeout=2, priority="p", key="k") == ("get ab", 2, None, 2, "p", "k")
    with pytest.raises(JobTimeout):
        await call(url="a")
    assert now() == 3 + 7
    assert (call.__name__, call.__doc__) == ("call", "Its own words.")
    assert str(inspect.signature(call)) == "(url, *, timeout=5, priority=None, key=None)"
    assert inspect.iscoroutinefunction(call)
    assert_at_rest(pool)


async def test_calls_from_many_places_share_the_limits():
    pool, trace = Pool(workers=3, key_limit=1), Trace()
    call = pool.limit(key=lambda label: label % 4)(trace)
    assert await asyncio.gather(*map(call, range(12))) == list(range(12))
    assert (trace.peak, now()) == (3, 4)


async def test_cancelling_a_call_cancels_its_job():
    pool = Pool()
    task = asyncio.create_task(pool.limit(forever)())
    await quiet()
    task.cancel()
    await pool.join()
    assert pool.stats().cancelled == 1


async def test_calls_share_a_job_through_unique():
    pool, trace = Pool(), Trace()
    by_label, single = pool.limit(trace, unique=str), pool.limit(trace, unique="token")
    results = await asyncio.gather(*map(by_label, "aba"), *map(single, "xy"))
    assert (results, trace.order) == (list("abaxx"), list("abx"))


async def test_it_works_on_methods_of_every_kind():
    pool = Pool()

    class Client:
        host = "h"

        @pool.limit(key=lambda self, path, **_: self.host + path)
        async def get(self, path, suffix=""):
            return current_job().key + suffix, current_job().args[-1]

        @classmethod
        @pool.limit
        async def make(cls):
            return cls()

        @staticmethod
        @pool.limit
        async def version():
            return current_job().name

    client = await Client.make()
    assert (await client.version()).endswith("Client.version")
    assert await client.get("/a") == ("h/a", "/a")
    assert await pool.map(partial(client.get, suffix="!"), ["/b"]) == [("h/b!", "/b")]
    assert pool.stats().submitted == 4


async def test_given_to_its_own_pool_it_is_one_job_and_the_calls_options_win():
    pool = Pool(lanes={"a": Lane(), "b": Lane()})

    @pool.lanes["a"].limit(priority=1, key=lambda item, tag="": item + tag)
    async def call(item, tag=""):
        job = current_job()
        return job.lane, job.priority, job.key, job.args

    assert await pool.map(call, "x") == [("a", 1, "x", ("x",))]
    assert await pool.run(partial(call, "x"), "y", priority=2) == ("a", 2, "xy", ("y",))
    assert await pool.lanes["b"].map(call, "x", key=len) == [("b", 1, 1, ("x",))]
    assert await pool.options(lane="b").run(call, "x", tag="z") == ("b", 1, "xz", ("x",))
    async with pool.group() as group:
        await group.submit(call, "x")
    assert (await pool.limit(call, lane="b", priority=3)("x"))[:3] == ("b", 3, "x")
    assert (await asyncio.wrap_future(pool.executor().submit(call, "x")))[0] == "a"
    assert (await pool.options(priority=4).run(call, "x"))[:2] == ("a", 4)
    assert pool.stats().submitted == 8
    with pytest.raises(ValueError, match="no default lane"):
        pool.limit(echo)


async def test_another_pool_and_another_decorator_are_not_skipped():
    pool, other, calls = Pool(workers=1), Pool(), []
    other.limit(echo)
    call = pool.limit(echo)

    @functools.wraps(call)
    async def counted(value):
        calls.append(value)
        return await call(value)

    assert await other.map(call, [1]) + await pool.map(counted, [2]) == [1, 2]
    assert (calls, other.stats().submitted, pool.stats().submitted) == ([2], 1, 3)


async def test_a_recursive_function_finishes_on_one_worker():
    pool = Pool(workers=1, queue_size=1)

    @pool.limit
    async def fibonacci(n):
        return n if n < 2 else sum(await asyncio.gather(fibonacci(n - 1), fibonacci(n - 2)))

    assert await fibonacci(10) == 55


@pytest.mark.one_real_loop
async def test_it_goes_over_threads_and_processes_which_may_snooze(tmp_path):
    before = shared.stats()
    in_a_thread = shared.limit(in_thread(snooze_once.__wrapped__.__wrapped__))
    assert await in_a_thread(tmp_path / "thread") == os.getpid()
    assert await snooze_once(tmp_path / "process") != os.getpid()
    assert shared.stats().snoozed - before.snoozed == 2


@pytest.mark.real_time
@pytest.mark.parametrize("leaves_work", [True, False, True])
async def test_a_pool_at_module_level_serves_one_loop_after_another(leaves_work):
    assert await asyncio.gather(*map(shout, ["ab", "ac", "b"])) == ["AB", "AC", "B"]
    assert_at_rest(shared)

    async def hold():
        async with shared.slot():
            await forever()

    if leaves_work:
        left = [asyncio.create_task(each) for each in (hold(), hold(), hold(), shout("x"))]
        await asyncio.wait(left, timeout=0.01)
        assert (shared.stats().running, shared.stats().queued) == (2, 2)


HANDLER = """
from __future__ import annotations
import asyncio, httpx
from typing import Annotated
from fastapi import Depends, FastAPI, HTTPException, Request
from pydantic import BaseModel
from asyncpool import Pool, current_job

app, api = FastAPI(), Pool(key_limit=1)
running = []

class Order(BaseModel):
    count: int

async def turn():
    async with api.slot(name="turn") as job:
        yield job.name

@app.post("/{tenant}")
@api.limit(key=lambda tenant, **_: tenant)
async def order(
    tenant: str, body: Order, request: Request, slot: Annotated[str, Depends(turn)],
    timeout: int = 5,
) -> list[object]:
    if not body.count:
        raise HTTPException(418)
    running.append(tenant)
    await asyncio.sleep(0.01)
    answer = [current_job().key, body.count, timeout, request.method, slot, len(running)]
    running.pop()
    return answer

async def main():
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        def post(count):
            return client.post("http://127.0.0.1/a?timeout=7", json={"count": count})
        for answer in await asyncio.gather(*map(post, [1, 2, 0, "x"])):
            print(answer.json() if answer.is_success else answer.status_code)
    print([each["name"] for each in app.openapi()["paths"]["/{tenant}"]["post"]["parameters"]])

asyncio.run(main())
"""


def test_fastapi_sees_a_handler_through_it():
    command = [sys.executable, "-c", HANDLER]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.stderr == ""
    assert result.stdout.splitlines() == [
        *(str(["a", count, 7, "POST", "turn", 1]) for count in (1, 2)),
        "418",
        "422",
        "['tenant', 'timeout']",
    ]


async def rows():
    yield 1


def lines():
    yield 1


@pytest.mark.parametrize(
    ("fn", "options", "complaint"),
    [
        (rows, {}, r"generator rows.*slot\(\):` around the loop"),
        (lines, {}, "generator lines"),
        (asynccontextmanager(rows), {}, "generator rows"),
        (len, {}, "@asyncpool.in_thread under it"),
        (staticmethod(echo), {}, "@staticmethod above"),
        (classmethod(echo), {}, "@classmethod above"),
        (5, {}, "its settings as keywords"),
        (echo, {"timout": 1}, "use 'timeout'"),
        (echo, {"timeout": lambda: 1}, "timeout must be a number"),
        (echo, {"key": echo}, "key must be a plain function"),
        (echo, {"unique": True}, "unique is the id"),
        (echo, {"lane": "b"}, "no lane 'b'"),
    ],
)
def test_bad_input_raises_at_the_decorator(fn, options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        Pool().limit(fn, **options)


async def test_a_bad_function_of_the_arguments_raises_at_the_call():
    pool = Pool()
    with pytest.raises(TypeError, match=r"key= is called with the same arguments as echo\(\)"):
        await pool.limit(echo, key=lambda: 1)("a")
    with pytest.raises(TypeError, match="priority must be a number"):
        await pool.limit(echo, priority=str)("a")
    assert pool.stats().submitted == 0
