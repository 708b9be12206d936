"""`after`, on SQLite and PostgreSQL."""

import asyncio
import random
from contextlib import AsyncExitStack

import pytest

from asyncpool import JobState
from asyncpool.distributed import App, DependencyFailed, JobNotFound
from tests.distributed.conftest import command, counts, eventually, status, until
from tests.distributed.mail import app as mail
from tests.distributed.mail import flaky, send
from tests.distributed.test_control import Shop

pytestmark = pytest.mark.one_real_loop


async def test_a_job_starts_when_all_have_succeeded(sql_url):
    shop = Shop(queue_size=2, overflow="reject")
    async with shop.app.connect(sql_url, workers=5) as cluster:
        await (done := await cluster.submit(shop.mark, "done"))
        slow = await cluster.submit(shop.hold, "slow", id="slow")
        jobs = [await cluster.submit(shop.mark, n, after=[done, "slow", slow]) for n in range(5)]
        late = await cluster.submit(shop.mark, "late", after=[done], delay=0.3, key="k")
        await until(lambda: "slow" in shop.started)
        assert await cluster.run(shop.mark, "none", after=[]) == "none"
        assert (await jobs[0].status()).state is JobState.QUEUED
        assert not set(shop.started) & set(range(5))
        shop.go.set()
        assert await asyncio.gather(*jobs, late) == [0, 1, 2, 3, 4, "late"]
        with pytest.raises(JobNotFound, match="1 of the jobs in after"):
            await cluster.submit(shop.mark, "lost", after=[done, "typo"])


async def test_a_job_fails_if_one_does_not_succeed_and_so_do_those_after_it(sql_url):
    shop = Shop()
    async with shop.app.connect(sql_url, workers=5) as cluster:
        slow = await cluster.submit(shop.hold, "slow")
        causes = {
            "failed": await cluster.submit(shop.fail, "bad", id="bad"),
            "was cancelled": await cluster.submit(shop.mark, "", delay=500),
            "expired": await cluster.submit(shop.mark, "", delay=500, deadline=0.05),
        }
        children = [await cluster.submit(shop.mark, "", after=[slow, x]) for x in causes.values()]
        grandchild = await cluster.submit(shop.mark, "", after=children[:1])
        await causes["was cancelled"].cancel()
        for child, (words, cause) in zip(children, causes.items(), strict=True):
            with pytest.raises(DependencyFailed, match=f"job '{cause.id}', which {words}"):
                await child
        with pytest.raises(DependencyFailed):
            await grandchild
        assert (await grandchild.status()).state is JobState.FAILED
        shop.go.set()
        await slow
    assert sorted(shop.started) == ["bad", "slow"]


async def test_a_retried_job_waits_for_its_dependencies_again(shared_sql_url, path):
    async with mail.connect(shared_sql_url, workers=2) as cluster:
        parent = await cluster.submit(flaky, path, 1, retry=None)
        child = await cluster.submit(send, "a", after=[parent])
        await asyncio.gather(child, return_exceptions=True)
    await command("failed", shared_sql_url, "--retry", child.id, parent.id)
    assert await status(shared_sql_url) == counts(ready=1, delayed=1)
    async with mail.connect(shared_sql_url, workers=2) as cluster:
        assert (await cluster.job(child.id)).to == "a"


@pytest.mark.parametrize("seed", range(2))
async def test_a_graph_that_grows_while_it_runs_keeps_its_order(shared_sql_url, seed):
    app, rng, done = App("graph"), random.Random(seed), set()

    @app.task
    async def node(name, needs):
        assert done >= set(needs)
        await asyncio.sleep(0.001)
        done.add(name)

    async def grow(cluster, prefix):
        names = []
        for number in range(40):
            needs = rng.sample(names[-4:], min(len(names), 2))
            names.append(f"{prefix}{number}")
            job = await cluster.submit(node, names[-1], needs, id=names[-1], after=needs)
        await asyncio.gather(job, *map(cluster.job, names))

    async with AsyncExitStack() as stack:
        clusters = [
            await stack.enter_async_context(app.connect(shared_sql_url, workers=4)) for _ in "abc"
        ]
        await asyncio.gather(*map(grow, clusters, "abc"))
    assert len(done) == 120


async def test_a_result_is_kept_while_a_job_that_needs_it_may_run(sql_url):
    shop = Shop(result_ttl=1)

    @shop.app.task
    async def total():
        return await shop.app.current_job().cluster.job("early")

    async def is_gone():
        return isinstance(*await asyncio.gather(early, return_exceptions=True), JobNotFound)

    async with shop.app.connect(sql_url, workers=5) as cluster:
        early = await cluster.submit(shop.mark, "its value", id="early")
        late = await cluster.submit(shop.mark, "", delay=2.2)
        assert await cluster.run(total, after=[early, late]) == "its value"
        await eventually(is_gone)


async def test_a_discarded_job_lets_go_of_its_dependencies_at_once(memory_url):
    shop = Shop()
    async with asyncio.timeout(30), shop.app.connect(memory_url) as cluster:
        job = await cluster.submit(shop.fail, "", after=[await cluster.submit(shop.mark, "")])
        await asyncio.gather(job, return_exceptions=True)
        assert await job.discard()
