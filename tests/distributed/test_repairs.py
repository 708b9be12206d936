"""Streams and consumers that are limited, deleted or damaged, and servers that fall silent."""

import asyncio
import os
import shutil

import pytest

from tests.distributed.conftest import DELAYED, LANE, PLAIN, api, emptied, stored, until
from tests.distributed.mail import inflate, notes, plain, wait_for_file, work
from tests.rig.proxy import Proxy

pytestmark = pytest.mark.one_real_loop


@pytest.fixture
async def cluster(server):
    async with plain.connect(server.url) as cluster:
        yield cluster


async def make_consumer(client, stream, **settings):
    config = {"durable_name": "workers", "ack_policy": "explicit", **settings}
    await api(
        client, f"CONSUMER.DURABLE.CREATE.{stream}.workers", stream_name=stream, config=config
    )


async def restart(server, client):
    reconnects = client.stats["reconnects"]
    server.start()
    await until(lambda: client.stats["reconnects"] > reconnects)


def folder_of(server, stream):
    return server.store / "jetstream" / "$G" / "streams" / stream


async def test_fetches_adapt_to_a_consumers_limits(server, client, cluster, start_worker, path):
    limits = {"max_batch": 3, "max_bytes": 1000, "max_expires": 10**6}
    for stream in (LANE, DELAYED):
        await make_consumer(client, stream, max_deliver=1, max_ack_pending=1, **limits)
    jobs = [await cluster.submit(inflate, path, 1, "x" * 5000, delay=n % 2) for n in range(40)]
    worker = await start_worker(server.url, app=PLAIN)
    assert await asyncio.gather(*jobs) == ["x"] * 40
    assert "MaxRequestBatch of 3" in worker.log.read_text()
    config = (await api(client, f"CONSUMER.INFO.{LANE}.workers"))["config"]
    assert [config[name] for name in ("max_deliver", "max_ack_pending", "max_batch")] == [-1, -1, 3]


async def test_a_worker_says_why_it_cannot_fetch(server, client, cluster, start_worker):
    await make_consumer(client, LANE, deliver_subject="elsewhere")
    worker = await start_worker(server.url, app=PLAIN)
    assert await until(lambda: "push based" in worker.log.read_text())


async def test_what_is_deleted_is_made_again(server, client, cluster, start_worker, path):
    worker = await start_worker(server.url, app=PLAIN)
    await api(client, f"CONSUMER.DELETE.{LANE}.workers")
    assert await cluster.run(inflate, path, 1) == "x"
    await api(client, f"STREAM.DELETE.{DELAYED}")
    assert await cluster.run(inflate, path, 1, delay=0.1) == "x"
    await api(client, "STREAM.DELETE.KV_asyncpool_mail_results")
    await api(client, f"STREAM.DELETE.{LANE}")
    assert await cluster.run(inflate, path, 1) == "x"
    assert "made again" in worker.log.read_text()


async def test_an_old_job_does_not_ack_the_new_one_with_its_number(
    server, client, cluster, start_worker, path, release
):
    await start_worker(server.url, "--workers=2", "--grace=0", app=PLAIN)
    old = await cluster.submit(wait_for_file, path, str(release))
    await until(lambda: notes(path))
    await api(client, f"STREAM.DELETE.{LANE}")
    await asyncio.sleep(1)
    await cluster.submit(work, path, "new", 500)
    await until(lambda: len(notes(path)) == 2)
    release.touch()
    await old
    await asyncio.sleep(0.1)  # an ack has no answer
    assert await stored(client, LANE) == 1


async def test_jobs_that_a_consumer_has_passed_over_are_run_or_removed(
    server, client, cluster, start_worker, path, tmp_path
):
    """As after a kill: the consumer has their acks, and the stream has not removed them."""
    finished = await cluster.submit(work, path, "finished", 0)
    forgotten = await cluster.submit(work, path, "forgotten", 0)
    late = await cluster.submit(work, path, "late", 0, delay=0.1)
    server.stop()
    for stream in (LANE, DELAYED):
        shutil.copytree(folder_of(server, stream) / "msgs", tmp_path / stream)
    await restart(server, client)
    for stream in (LANE, DELAYED):
        await make_consumer(client, stream)
        consumer = await client.jetstream().pull_subscribe_bind("workers", stream)
        for message in await consumer.fetch(await stored(client, stream)):
            await message.ack_sync()
    result = b'{"v":1,"task":"work","value":1}'
    await client.request(f"$KV.asyncpool_mail_results.{finished.id}", result)
    await client.request(f"$KV.asyncpool_mail_progress.{finished.id}", b'{"v":1,"attempts":1}')
    server.stop()
    for stream in (LANE, DELAYED):
        shutil.rmtree(folder_of(server, stream) / "msgs")
        shutil.copytree(tmp_path / stream, folder_of(server, stream) / "msgs")
    await restart(server, client)
    if not await stored(client, LANE):
        pytest.skip("this server removes acknowledged messages as it starts")
    await start_worker(server.url, app=PLAIN)
    await asyncio.gather(forgotten, late)
    for stream in (LANE, DELAYED, "KV_asyncpool_mail_progress"):
        await emptied(client, stream)
    assert sorted(label for label, _, _ in notes(path)) == ["forgotten", "late"]


async def test_a_stream_that_lost_its_tail_still_delivers(server, cluster, start_worker, path):
    await start_worker(server.url, app=PLAIN)
    await asyncio.gather(*(cluster.run(inflate, os.devnull, 1) for _ in range(200)))
    server.stop()
    shutil.rmtree(folder_of(server, LANE) / "msgs")
    server.start()
    assert await cluster.run(inflate, path, 1) == "x"


async def test_a_silent_server_is_left_though_it_has_not_taken_our_bytes(server):
    async with Proxy(server.port) as dead, Proxy(server.port) as alive:
        async with plain.connect(f"{dead.url},{alive.url}", dont_randomize=True) as cluster:
            await cluster.submit(inflate, os.devnull, 1)
            dead.stall()
            large = (cluster.submit(inflate, os.devnull, 1, "x" * 10**6) for _ in range(40))
            assert len({job.id for job in await asyncio.gather(*large)}) == 40


async def test_leaving_the_block_does_not_wait_for_a_silent_server(server):
    async with Proxy(server.port) as proxy:
        async with plain.connect(proxy.url) as cluster:
            await cluster.submit(inflate, os.devnull, 1)
            proxy.stall()
            large = [cluster.submit(inflate, os.devnull, 1, "x" * 10**6) for _ in range(40)]
            submits = asyncio.gather(*large, return_exceptions=True)
            await asyncio.sleep(0.1)
        assert {str(error) for error in await submits} == {"the connection to NATS is closed"}


async def test_a_job_that_is_stored_twice_runs_once(
    server, client, js, cluster, start_worker, path
):
    job = await cluster.submit(work, path, "", 0.3)
    first = await js.get_msg(LANE, 1)
    await js.publish(first.subject, first.data)
    worker = await start_worker(server.url, app=PLAIN)
    assert await job == worker.pid
    await emptied(client, LANE)
    assert len(notes(path)) == 1
