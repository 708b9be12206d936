"""The API as users write it. Both checkers report any `type: ignore` that is not needed."""

# pyright: reportUnnecessaryTypeIgnoreComment=true

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, assert_type

import asyncpool
from asyncpool import Job, Lane, Pool, Processes, Rate, ResourcePool, Retry, in_process, in_thread
from asyncpool.distributed import App, RemoteJob, RunningJob

app = App("typed")


async def fetch(url: str, *, verify: bool = True) -> bytes:
    return url.encode()


@asynccontextmanager
async def open_session() -> AsyncIterator[int]:
    yield 1


def digest(data: bytes, rounds: int) -> str:
    return data.hex() * rounds


@app.task(timeout=5)
async def send(to: str) -> int:
    return len(to)


api = Pool(breaker=asyncpool.Breaker(give_up=None), key_order=True)


@api.limit(key=lambda url, **_: url, timeout=5)
async def call(url: str, *, model: str) -> bytes:
    return b""


@asyncpool.coalesce(size=8)
@api.limit
async def embed(texts: list[str]) -> list[float]:
    return []


class Client:
    @api.lanes["default"].limit(priority=1)
    async def get(self, path: str) -> int:
        return 1

    @api.limit
    async def ping(self) -> None: ...

    @asyncpool.coalesce(wait=1)
    async def load(self, ids: list[int]) -> list[str | Exception]:
        return []


async def decorated(client: Client) -> None:
    assert_type(await call("u", model="m"), bytes)
    assert_type(await asyncio.create_task(client.get("/")), int)
    assert_type(await api.map(client.get, ["/"]), list[int])
    assert_type(await embed("text"), float)
    assert_type(await client.load(1), str)
    async with api.slot(priority=5) as job:
        assert_type(job, Job[None])
    api.resize(key="host", limit=2, rate=Rate(1, per=5))

    await call("u")  # type: ignore[call-arg]
    await call(1, model="m")  # type: ignore[arg-type]
    await client.get(1)  # type: ignore[arg-type]
    await client.ping(1)  # type: ignore[call-arg]
    await embed(["text"])  # type: ignore[arg-type]
    await client.load("1")  # type: ignore[arg-type]
    api.limit(digest)  # type: ignore[type-var]
    api.slot(retry=None)  # type: ignore[call-arg]


async def main(urls: AsyncIterator[str]) -> int:
    lanes = {"a": Lane(rate=[Rate(1), Rate(9, per=60)])}
    async with Pool(10, lanes=lanes, retry=Retry(on=(OSError, KeyError))) as pool:
        job = await pool.submit(fetch, "u", priority=1, timeout=None)
        assert_type(job, Job[bytes])
        assert_type(await job, bytes)
        assert_type(await job.as_future(), bytes)
        assert_type(pool.lanes["a"].submit_nowait(fetch, "u").result(), bytes)
        assert_type(await pool.run(partial(fetch, verify=False), "u"), bytes)
        assert_type(await pool.run(in_thread(digest), b"", 1), str)
        assert_type(await pool.run(in_process(digest), b"", 1), str)
        assert_type(await pool.first(fetch, urls, stagger=0.1, deadline=5), bytes)
        assert_type(await anext(asyncpool.batched(urls, 5, timeout=1)), list[str])
        job.cost = 2
        assert_type((job.stack(), pool.dump()), tuple[str, str])
        pool.add_observer(lambda report: assert_type(report.retry_in, float | None))
        pool.add_observer(lambda report: assert_type(report.job, Job[Any]))
        async with ResourcePool(open_session, size=2) as sessions, sessions.acquire() as session:
            assert_type(session, int)
        with pool.executor() as executor:
            assert_type(executor.options(key=1).submit(fetch, "u", verify=False), Future[bytes])
            assert_type(next(executor.map(fetch, ["u"])), bytes)
        async with Processes(2) as cores:
            assert_type(await pool.run(in_process(fetch, cores), "u"), bytes)
        async with pool.map(fetch, ["u"], key=len) as pages:
            assert_type(await anext(pages), bytes)
        async with pool.as_completed(fetch, urls) as jobs, asyncpool.monitor.live(pool):
            assert_type(await anext(jobs), Job[bytes])
        async with pool.group() as group:
            assert_type(await group.submit(fetch, "u"), Job[bytes])
            assert_type(await group.options(key=1).run(fetch, "u", verify=False), bytes)
        assert_type(await pool.options(timeout=1).submit(fetch, url="u"), Job[bytes])
        assert_type(await pool.map(fetch, urls), list[bytes])
        journal = asyncpool.Journal("run.db", id=str.lower, name="pages")
        assert_type(await pool.map(fetch, urls, journal=journal, total=2), list[bytes])
        outcomes = await pool.map(fetch, urls, journal="run.db", return_exceptions=True)
        assert_type(outcomes, list[bytes | BaseException])
        assert_type(await pool.for_each(fetch, urls, max_failures=0.1), list[Job[bytes]])
        assert_type(pool.stats().lanes["a"].wait.p99, float)

        await pool.submit(fetch, 1)  # type: ignore[arg-type]
        await pool.submit(fetch)  # type: ignore[arg-type]
        await pool.submit(digest, b"", 1)  # type: ignore[arg-type]
        await pool.submit(fetch, "u", priorty=1)  # type: ignore[call-arg]
        await pool.map(fetch, [1])  # type: ignore[arg-type]
        await pool.options().run(fetch, "u", verify="no")  # type: ignore[arg-type]
        pool.options(priorty=1)  # type: ignore[call-arg]

    async with app.connect() as cluster:
        assert_type(await cluster.submit(send, "a"), RemoteJob[int])
        remote = await cluster.options(id="a", priority=1, after=["b"]).submit(send, to="a")
        assert_type(await remote, int)
        batch = await cluster.submit_many(send, ["a"], id="b", key=lambda to: to, then=send)
        assert_type(await batch, list[int])
        async for ended in batch:
            assert_type(ended, RemoteJob[int])
        await cluster.schedule("s", send, "a", every=60, overlap=False)
        await cluster.schedule("s", send, 1, every=60)  # type: ignore[arg-type]
        assert_type((await remote.status()).state, asyncpool.JobState)
        await cluster.submit(send, "a", preemptible=True)  # type: ignore[call-arg]
        await cluster.options().run(send, to=1)  # type: ignore[arg-type]
        assert_type(await remote.send("approval", {"ok": True}), bool)
        return await cluster.run(send, "a")


async def steps(run: RunningJob) -> None:
    assert_type(await run.step("a", fetch, "u", verify=False), bytes)
    assert_type(await run.step("b", in_thread(digest), b"", 1), str)
    assert_type(await run.step("c", in_process(digest), b"", 1), str)
    assert_type(await run.receive("d", list[int], timeout=1), list[int])
    assert_type(await run.receive("e", int | None), Any)
    await run.step("f", fetch, 1)  # type: ignore[arg-type]
    await run.step("g", digest, b"", 1)  # type: ignore[arg-type]


assert_type(asyncpool.run(send("a")), int)
