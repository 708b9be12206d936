"""A server or an account that has no space left."""

import asyncio
import os
import signal
from contextlib import suppress

import nats
import pytest

from asyncpool import JobCancelled
from asyncpool.distributed import App, BrokerError, RemoteError
from tests.distributed.conftest import LANE, ROOMY, command, stored, until
from tests.distributed.mail import flaky, inflate, notes, roomy

pytestmark = pytest.mark.one_real_loop

RESULTS = "KV_asyncpool_mail_results"
ACCOUNT = """
accounts { A { jetstream { max_file: 1MB }, users: [{user: a, password: a}] } }
no_auth_user: a
"""


@pytest.fixture(
    params=[{"jetstream": "max_file_store: 1MB"}, {"config": ACCOUNT}], ids=["server", "account"]
)
def server(request, start_server):
    return start_server(**request.param)


async def fill(cluster, path, **options):
    jobs = []
    with pytest.raises(BrokerError, match="storage of NATS is full"):
        while True:
            jobs.append(await cluster.submit(inflate, path, 1, "x" * 10_000, **options))
    return jobs


async def fill_with_other_data(js):
    await js.add_stream(name="other", subjects=["other"])
    for size in (50_000, 1000, 10):
        with pytest.raises(Exception, match="resource"):
            while True:
                await js.publish("other", b"x" * size)


@pytest.mark.parametrize("delay", [0, 1])
async def test_the_backlog_drains_and_no_job_runs_twice(server, js, start_worker, path, delay):
    async with roomy.connect(server.url) as cluster:
        jobs = await fill(cluster, path, delay=delay)
        await fill_with_other_data(js)  # the last few bytes
        worker = await start_worker(server.url, "--workers=1", app=ROOMY)
        assert await asyncio.gather(*(cluster.job(job.id) for job in jobs)) == ["x"] * len(jobs)
        assert await cluster.run(inflate, os.devnull, 1) == "x"
    assert len(notes(path)) == len(jobs)
    assert "holding results" in worker.log.read_text()


async def test_a_full_store_can_be_purged(server, js, path):
    async with roomy.connect(server.url) as cluster:
        jobs = await fill(cluster, path)
        await fill_with_other_data(js)
        waiter = asyncio.ensure_future(jobs[0])
        await asyncio.sleep(0.1)
        assert await cluster.purge("default") == len(jobs)
        with pytest.raises(JobCancelled, match="purged"):
            await waiter
        assert (await cluster.stats()).lanes["default"].ready == 0


@pytest.mark.parametrize("server", [{"config": ACCOUNT}], indirect=True)
async def test_jobs_leave_the_last_of_an_account_to_results(server, start_worker, path):
    async with roomy.connect(server.url) as cluster:
        jobs = await fill(cluster, path)
        worker = await start_worker(server.url, "--workers=10", app=ROOMY)
        assert await asyncio.gather(*jobs) == ["x"] * len(jobs)
    assert 80 <= len(jobs) <= 90
    assert "holding results" not in worker.log.read_text()


@pytest.mark.parametrize("server", [{"config": ACCOUNT}], indirect=True)
async def test_far_over_its_limit_a_worker_waits_and_removes_no_job(
    server, client, js, start_worker, path
):
    """A cluster lets an account run well past its limit. Here the limit is lowered instead."""
    await js.add_stream(name="other", subjects=["other"])
    await js.publish("other", b"x" * 500_000)
    async with roomy.connect(server.url) as cluster:
        jobs = [await cluster.submit(inflate, path, 1, "x" * 100) for _ in range(300)]
        server.config_file.write_text(server.config_file.read_text().replace("1MB", "300KB"))
        server.process.send_signal(signal.SIGHUP)
        await until(lambda: "Reloaded server configuration" in server.log())
        worker = await start_worker(server.url, app=ROOMY)
        await until(lambda: "holding results" in worker.log.read_text() and len(notes(path)) == 300)
        await asyncio.sleep(1)
        assert await stored(client, LANE) == 300
        await js.delete_stream("other")
        assert await asyncio.gather(*jobs) == ["x"] * 300
    assert len(notes(path)) == 300


async def test_a_store_drains_beside_a_producer_that_keeps_it_full(
    start_server, start_worker, path
):
    server = start_server(jetstream="max_file_store: 1MB")
    async with roomy.connect(server.url) as cluster:
        jobs = await fill(cluster, path)
        await start_worker(server.url, "--workers=1", app=ROOMY)
        for _ in range(4):
            with suppress(BrokerError):
                for _ in range(200):
                    jobs.append(await cluster.submit(inflate, path, 1, "x" * 10_000))
        assert await asyncio.gather(*jobs) == ["x"] * len(jobs)


async def test_the_reserve_covers_a_large_job_that_passes_the_limit(start_server, start_worker):
    server = start_server(jetstream="max_file_store: 2MB")
    async with roomy.connect(server.url) as cluster:
        jobs = []
        with pytest.raises(BrokerError, match="storage of NATS is full"):
            while True:
                jobs.append(await cluster.submit(inflate, os.devnull, 1, "x" * 500_000))
        await start_worker(server.url, app=ROOMY)
        assert set(await asyncio.gather(*jobs)) == {"x"}


async def test_the_reserve_does_not_keep_a_longer_result_ttl(start_server):
    server = start_server()
    async with roomy.connect(server.url) as cluster:
        await cluster.submit(inflate, os.devnull, 1)
    async with App("mail", result_ttl=5).connect(server.url), await nats.connect(server.url) as nc:
        assert (await nc.jetstream().stream_info(RESULTS)).config.max_age == 5


async def test_outcomes_that_do_not_fit_wait_for_space(server, js, start_worker, path, tmp_path):
    retried, failing = str(tmp_path / "retried"), str(tmp_path / "failing")
    async with roomy.connect(server.url) as cluster:
        jobs = [await cluster.submit(inflate, path, 40_000) for _ in range(5)]
        jobs.append(await cluster.submit(flaky, retried, 1))
        failure = await cluster.submit(flaky, failing, 9, retry=None)
        await fill_with_other_data(js)
        await start_worker(server.url, "--workers=2", "--lease=1", app=ROOMY)
        await until(lambda: notes(failing))
        await asyncio.sleep(1.5)  # past the lease
        await js.delete_stream("other")
        assert await asyncio.gather(*jobs) == ["x" * 40_000] * 5 + [2]
        with pytest.raises(RemoteError, match="ConnectionError: 1"):
            await failure
    assert [len(notes(file)) for file in (path, retried, failing)] == [5, 2, 1]
    assert failure.id in (await command("failed", server.url, app=ROOMY)).stdout


@pytest.mark.parametrize(("ending", "lease"), [("terminate", 500), ("kill", 1)])
async def test_a_job_whose_result_did_not_fit_outlives_its_worker(
    server, client, js, start_worker, path, ending, lease
):
    async with roomy.connect(server.url) as cluster:
        job = await cluster.submit(inflate, path, 1, "x" * 10_000)
        await js.purge_stream(RESULTS)  # as if the reserve had been spent
        await fill_with_other_data(js)
        first = await start_worker(server.url, "--grace=0.2", f"--lease={lease}", app=ROOMY)
        await until(lambda: "holding results" in first.log.read_text())
        await asyncio.sleep(1)
        assert await stored(client, LANE) == 1
        getattr(first, ending)()
        assert await asyncio.to_thread(first.wait) == (0 if ending == "terminate" else -9)
        await js.delete_stream("other")
        await start_worker(server.url, f"--lease={lease}", app=ROOMY)
        assert await job == "x"
