"""At least once on NATS, under real kills of its server."""

import asyncio
import shutil

import nats
import pytest

from asyncpool import JobCancelled
from tests.distributed.conftest import change_stream, until
from tests.distributed.mail import app, notes, send, wait_for_file, work

pytestmark = pytest.mark.one_real_loop


async def test_jobs_and_waiters_survive_a_killed_server(
    server, cluster, start_worker, path, release
):
    await start_worker(server.url, "--workers=5", "--lease=2")
    jobs = [await cluster.submit(wait_for_file, path, str(release)) for _ in range(30)]
    waiting = asyncio.gather(*jobs)
    await until(lambda: len(notes(path)) == 5)
    server.kill()
    release.touch()
    late = asyncio.create_task(cluster.run(send, "while it was down"))
    await asyncio.sleep(0.5)
    server.start()
    assert len(await waiting) == 30
    assert (await late).to == "while it was down"


async def test_a_worker_renews_its_leases_as_it_reconnects(server, start_worker, cluster, path):
    await start_worker(server.url, "--lease=500")  # no ordinary heartbeat will be due
    await cluster.submit(work, path, "", 500)
    await until(lambda: notes(path))
    server.kill()
    server.start()
    async with await nats.connect(server.url) as client:
        acks = await client.subscribe("$JS.ACK.>")
        assert (await acks.next_msg(timeout=30)).data == b"+WPI"


async def test_a_worker_outlives_a_server_that_lost_its_store(server, start_worker):
    await start_worker(server.url)
    server.kill()
    shutil.rmtree(server.store)
    server.start()
    async with app.connect(server.url) as cluster:
        assert (await cluster.run(send, "a")).to == "a"


async def test_a_worker_exits_once_its_connection_is_closed_for_good(server, start_worker):
    worker = await start_worker(server.url, app="tests.distributed.mail:impatient")
    server.kill()
    assert await asyncio.to_thread(worker.wait) == 1
    assert "connection to NATS is closed" in worker.log.read_text()


async def test_half_of_the_suspects_run_and_the_rest_hold_up_nothing(
    server, cluster, start_worker, path
):
    first = await start_worker(server.url, "--grace=0")
    jobs = [await cluster.submit(work, path, "", 500) for _ in range(20)]
    await until(lambda: len(notes(path)) == 20)
    first.terminate()
    await asyncio.to_thread(first.wait)
    async with await nats.connect(server.url) as client:
        progress = await client.jetstream().key_value("asyncpool_mail_progress")
        for job in jobs:
            await progress.put(job.id, b'{"v":1,"strikes":2}')
    await start_worker(server.url, "--workers=20", "--lanes=default")
    assert (await cluster.run(send, "a")).to == "a"
    await until(lambda: len(notes(path)) >= 30)
    await asyncio.sleep(1)  # the rest are offered again meanwhile
    assert len(notes(path)) == 30


async def test_a_job_that_is_cancelled_as_it_is_claimed_does_not_start(
    server, client, cluster, start_worker, path
):
    async def cancel_and_answer(note):
        assert await cluster.job(note.subject.rpartition(".")[2]).cancel()
        await asyncio.sleep(0.1)
        await note.respond(b'{"seq":0}')

    await start_worker(server.url)
    # A job with a time limit is noted before it starts. This stands in for a slow bucket.
    await change_stream(client, "KV_asyncpool_mail_progress", subjects=["elsewhere"])
    await client.subscribe("$KV.asyncpool_mail_progress.*", cb=cancel_and_answer)
    await client.flush()
    with pytest.raises(JobCancelled):
        await cluster.run(work, path, "", 500, expires=500)
    await asyncio.sleep(0.5)
    assert (await cluster.run(send, "a")).to == "a"
    assert not notes(path)


async def test_a_result_arrives_though_its_announcement_was_missed(server, cluster):
    job = await cluster.submit(send, "a")
    waiting = asyncio.ensure_future(job)
    await asyncio.sleep(0.1)
    async with await nats.connect(server.url) as client:
        results = await client.jetstream().key_value("asyncpool_mail_results")
        await results.create(job.id, b'{"v":1,"task":"send","value":{"to":"b","copies":1}}')
    assert (await waiting).to == "b"


async def test_hand_backs_are_no_crashes(server, cluster, start_worker, path, release):
    job = await cluster.submit(wait_for_file, path, str(release))
    for round_number in range(1, 7):
        worker = await start_worker(server.url, "--grace=0")
        await until(lambda n=round_number: len(notes(path)) == n)
        worker.terminate()
        await asyncio.to_thread(worker.wait)
    release.touch()
    assert (await start_worker(server.url)).pid == await job
