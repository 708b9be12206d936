"""Many results awaited at once."""

import asyncio
import os

import pytest

from tests.distributed.conftest import ROOMY, until
from tests.distributed.mail import inflate, roomy
from tests.helpers import logged

pytestmark = pytest.mark.one_real_loop


@pytest.mark.parametrize("stored_first", [True, False])
async def test_large_results_do_not_overrun_a_client(server, start_worker, caplog, stored_first):
    async def size(job):
        return len(await job)

    async with roomy.connect(server.url) as cluster:
        jobs = [await cluster.submit(inflate, os.devnull, 900_000) for _ in range(150)]
        early = [asyncio.create_task(size(job)) for job in jobs[-1 if stored_first else 0 :]]
        worker = await start_worker(server.url, app=ROOMY)
        assert set(await asyncio.gather(*early)) == {900_000}
        if stored_first:
            assert set(await asyncio.gather(*map(size, jobs))) == {900_000}
    assert "Slow Consumer" not in server.log()
    assert "NATS" not in worker.log.read_text()
    assert not logged(caplog)


async def test_a_cancelled_wait_leaves_others_for_the_same_job(server, start_worker):
    async with roomy.connect(server.url) as cluster:
        job = await cluster.submit(inflate, os.devnull, 3)
        first, second = asyncio.ensure_future(job), asyncio.ensure_future(cluster.job(job.id))
        await asyncio.sleep(0.05)
        first.cancel()
        await start_worker(server.url, app=ROOMY)
        assert await second == "xxx"


async def test_a_client_that_waits_for_nothing_keeps_no_readers(server, start_worker):
    await start_worker(server.url, app=ROOMY)
    at_start = asyncio.all_tasks()
    async with roomy.connect(server.url) as cluster:
        idle = asyncio.all_tasks()
        for _ in range(2):
            assert await cluster.run(inflate, os.devnull, 1) == "x"
            await until(lambda: asyncio.all_tasks() <= idle)
        await cluster.run(inflate, os.devnull, 1)
    await asyncio.sleep(0)
    assert asyncio.all_tasks() == at_start
