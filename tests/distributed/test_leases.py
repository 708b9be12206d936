"""A job runs again only if its worker is lost, and then those that killed it are soon found."""

import asyncio
import json
import time
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from asyncpool import JobState, Lane, Rate
from asyncpool.distributed import App, RemoteError
from tests.distributed.conftest import eventually, sql, until
from tests.distributed.mail import app as mail
from tests.distributed.mail import flaky, misbehave, note, notes, work
from tests.distributed.test_control import Shop
from tests.rig.proxy import Proxy

pytestmark = pytest.mark.one_real_loop

LENDING = "tests.distributed.test_leases:lending"
lending = App("lending", lanes={"default": Lane(key_limit=1)})


@lending.task
async def child(path: str) -> None:
    note(path, "(")
    await asyncio.sleep(1)
    note(path, ")")


@lending.task
async def parent(path: str) -> None:
    await lending.current_job().cluster.run(child, path, key="k")


@pytest.fixture
def proxied(shared_postgres, postgres_url):
    @asynccontextmanager
    async def proxied(**settings):
        async with Proxy(shared_postgres.port, **settings) as proxy:
            yield proxy, postgres_url.replace(f":{shared_postgres.port}/", f":{proxy.port}/")

    return proxied


async def test_an_outage_longer_than_the_lease_reruns_nothing(proxied):
    shop = Shop()
    async with (
        proxied() as (proxy, url),
        shop.app.connect(url, workers=3, lease=1) as cluster,
        shop.app.connect(url, workers=3, lease=1),
    ):
        jobs = [await cluster.submit(shop.hold, number) for number in range(6)]
        await until(lambda: len(shop.started) == 6)
        proxy.stall()
        await asyncio.sleep(2.5)
        proxy.cut()
        proxy.flow()
        await asyncio.sleep(2)
        shop.go.set()
        await asyncio.gather(*jobs)
    assert sorted(shop.started) == list(range(6))


@pytest.mark.parametrize("step", [3600, -3600])
async def test_a_step_of_the_clock_repeats_and_stalls_nothing(sqlite_url, monkeypatch, step):
    lanes = {"default": Lane(), "paced": Lane(rate=Rate(2), key_rate=Rate(1))}
    shop, real = Shop(lanes=lanes), time.time
    async with (
        shop.app.connect(sqlite_url, workers=4, lease=2) as cluster,
        shop.app.connect(sqlite_url, workers=4, lease=2),
    ):
        jobs = [await cluster.submit(shop.hold, number) for number in range(6)]
        paced = [await cluster.submit(shop.mark, "paced", lane="paced", key=1) for _ in range(3)]
        await until(lambda: len(shop.started) == 7)
        monkeypatch.setattr(time, "time", lambda: real() + step)
        await asyncio.gather(*paced, asyncio.sleep(2.5))
        shop.go.set()
        await asyncio.gather(*jobs)
    assert len(shop.started) == 9


async def test_a_dead_worker_is_found_though_the_clock_stepped_back(sqlite_url, start_worker, path):
    dead = await start_worker(sqlite_url, "--lease=1")
    async with mail.connect(sqlite_url) as cluster:
        job = await cluster.submit(work, path, "", 1)
        await until(lambda: notes(path))
        dead.kill()
        await sql(sqlite_url, "UPDATE asyncpool_workers SET renewed_at = renewed_at + 3600")
        other = await start_worker(sqlite_url)
        assert await job == other.pid
    ((attempts, worker),) = await sql(sqlite_url, "SELECT attempts, worker FROM asyncpool_history")
    ((lost_on, outcome),) = [(each["worker"], each["outcome"]) for each in json.loads(attempts)]
    assert (outcome, f":{dead.pid}:" in lost_on, f":{other.pid}:" in worker) == ("lost", True, True)


async def test_a_worker_keeps_thousands_of_jobs_on_a_short_lease(postgres_url):
    app, starts, go = App("held"), Counter(), asyncio.Event()

    @app.task
    async def hold(number):
        starts[number] += 1
        await go.wait()

    async with app.connect(postgres_url, workers=12_000, lease=4) as cluster:
        await asyncio.gather(*(cluster.submit(hold, number) for number in range(12_000)))
        await until(lambda: len(starts) == 12_000)
        async with app.connect(postgres_url, workers=1, lease=4):
            await asyncio.sleep(5)
        go.set()
    assert starts.total() == 12_000


async def test_a_claim_whose_reply_is_lost_is_handed_back_uncounted(proxied, postgres_url):
    async def is_claimed():
        return (await job.status()).state is JobState.RUNNING

    shop = Shop(lanes={"default": Lane(key_limit=1)})
    async with proxied() as (proxy, url), shop.app.connect(postgres_url) as cluster:
        async with shop.app.connect(url, workers=1, lease=500):
            while True:  # until the request that the stall catches is a claim
                job = await cluster.submit(shop.mark, "once", delay=0.3)
                await asyncio.sleep(0.2)
                proxy.stall(only_replies=True)
                await asyncio.sleep(0.5)
                was_claimed = await is_claimed() and not shop.started
                proxy.cut()
                proxy.flow()
                await job
                if was_claimed:
                    break
                shop.started.clear()
    assert shop.started == ["once"]
    assert {*await sql(postgres_url, "SELECT attempts FROM asyncpool_history")} == {(None,)}


async def test_a_worker_that_was_lost_stops_its_jobs_and_works_again(shared_sql_url):
    shop = Shop()
    async with shop.app.connect(shared_sql_url, workers=1, lease=1) as cluster:
        job = await cluster.submit(shop.hold, "twice")
        await until(lambda: shop.started)
        await sql(shared_sql_url, "UPDATE asyncpool_workers SET lost_at = renewed_at")
        await until(lambda: len(shop.started) == 2)
        assert shop.stopped == ["twice"]
        shop.go.set()
        await job


async def test_a_lent_place_comes_back_after_a_crash(shared_sql_url, start_worker, path):
    first = await start_worker(shared_sql_url, "--lease=1", app=LENDING)
    async with lending.connect(shared_sql_url) as cluster:
        job = await cluster.submit(parent, path, key="k")
        await until(lambda: notes(path))
        first.kill()
        second = await start_worker(shared_sql_url, app=LENDING)
        await job

        async def is_empty():
            return not await sql(shared_sql_url, "SELECT 1 FROM asyncpool_jobs")

        await eventually(is_empty)
    assert "".join(mark for mark, pid, _ in notes(path) if pid == second.pid) == "()()"


async def test_suspects_are_split_in_halves(sqlite_url, start_worker, path):
    async with mail.connect(sqlite_url) as cluster:
        innocent = [await cluster.submit(work, path, str(number), 0.3) for number in range(15)]
        poison = await cluster.submit(misbehave, "kill")
        await sql(sqlite_url, "UPDATE asyncpool_jobs SET crashes = 3")  # all together, so far
        await start_worker(sqlite_url, "--lease=1", "--max-jobs=9999", "--lanes=default")
        await asyncio.gather(*innocent)
        with pytest.raises(RemoteError, match="WorkerLost"):
            await poison
    starts = sorted(at for _, _, at in notes(path))
    assert starts[7] - starts[0] < 0.3 <= starts[8] - starts[0]


async def test_a_grace_that_is_given_covers_exceptions(shared_url, path):
    with pytest.raises(KeyError):
        async with mail.connect(shared_url, workers=2, grace=1.5) as cluster:
            short, long = [await cluster.submit(work, path, "", seconds) for seconds in (0.3, 500)]
            await until(lambda: len(notes(path)) == 2)
            raise KeyError
    async with mail.connect(shared_url) as cluster:
        states = [(await cluster.job(job.id).status()).state for job in (short, long)]
    assert states == [JobState.SUCCEEDED, JobState.QUEUED]


@pytest.mark.parametrize("option", [{"grace": -1}, {"lease": 0.5}, {"lease": "1"}])
async def test_a_bad_grace_or_lease_is_refused(option):
    with pytest.raises((TypeError, ValueError), match=min(option)):
        async with mail.connect(**option):
            pass


async def test_a_suspect_that_ran_alone_and_did_not_crash_is_retried(sqlite_url, path):
    async with mail.connect(sqlite_url) as cluster:
        job = await cluster.submit(flaky, path, 1)
        await sql(sqlite_url, "UPDATE asyncpool_jobs SET crashes = 9")
    async with mail.connect(sqlite_url, workers=1) as cluster:
        assert await cluster.job(job.id) == 2


async def test_a_worker_in_memory_stays_alive(memory_url):
    shop = Shop()
    async with shop.app.connect(memory_url, lease=1) as cluster:
        job = await cluster.submit(shop.hold, "")
        await asyncio.sleep(1.2)
        assert (await job.status()).state is JobState.RUNNING
        shop.go.set()
