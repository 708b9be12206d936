"""The bound that clients hold, and the limits that no stream may keep."""

import asyncio
import os
from contextlib import AsyncExitStack

import nats
import pytest

from asyncpool import QueueFull
from asyncpool.distributed import App
from tests.distributed.conftest import (
    DELAYED,
    LANE,
    PLAIN,
    ROOMY,
    api,
    change_stream,
    emptied,
    eventually,
    stored,
    until,
)
from tests.distributed.mail import notes, plain, roomy, work
from tests.helpers import echo, logged
from tests.rig.proxy import Proxy

pytestmark = pytest.mark.one_real_loop


def echo_app(**settings):
    app = App("mail", **settings)
    app.task(echo)
    return app


async def accepted(cluster, count):
    submits = (cluster.submit(echo) for _ in range(count))
    outcomes = await asyncio.gather(*submits, return_exceptions=True)
    assert {type(x).__name__ for x in outcomes} <= {"RemoteJob", "QueueFull"}
    return sum(not isinstance(outcome, QueueFull) for outcome in outcomes)


@pytest.mark.parametrize("size", [1, 7, 500])
async def test_one_producer_holds_the_size_exactly(server, client, size):
    async with echo_app(queue_size=size, overflow="reject").connect(server.url) as cluster:
        assert await accepted(cluster, 600) == size == await stored(client, LANE)
        await api(client, f"STREAM.MSG.DELETE.{LANE}", seq=1)
        assert await accepted(cluster, 5) == 1


async def test_each_of_several_producers_overshoots_by_a_tenth_at_most(server, client):
    app = echo_app(queue_size=200, overflow="reject")
    async with AsyncExitStack() as stack:
        clusters = [await stack.enter_async_context(app.connect(server.url)) for _ in range(4)]
        for cluster in clusters:  # each last saw a lane that was nearly empty
            await cluster.submit(echo)
        counts = [await accepted(cluster, 300) for cluster in clusters]
    assert counts[0] == 196
    assert max(counts[1:]) <= 20
    assert await stored(client, LANE) == 4 + sum(counts)


async def test_a_submit_costs_no_second_request(server, client):
    async with echo_app().connect(server.url) as cluster:
        before = (await api(client, "INFO"))["api"]["total"]
        for _ in range(500):
            await cluster.submit(echo)
    assert 1 < (await api(client, "INFO"))["api"]["total"] - before < 50


async def test_waiting_submits_keep_their_order_and_can_be_cancelled(server, start_worker, path):
    async with plain.connect(server.url) as cluster:
        submits = [asyncio.create_task(cluster.submit(work, path, str(n), 0)) for n in range(60)]
        await asyncio.gather(*submits[:50])
        for submit in submits[50:55]:
            submit.cancel()
        await start_worker(server.url, "--workers=1", app=PLAIN)
        await asyncio.gather(*await asyncio.gather(*submits[55:]))
    assert [int(label) for label, _, _ in notes(path)] == [*range(50), *range(55, 60)]


async def test_a_smaller_size_applies_at_once_and_deletes_no_job(server, client):
    async with echo_app(queue_size=9).connect(server.url) as cluster:
        assert await accepted(cluster, 9) == 9
    async with echo_app(queue_size=2, overflow="reject").connect(server.url) as cluster:
        assert await accepted(cluster, 1) == 0
    assert await stored(client, LANE) == 9


async def test_limits_are_removed_and_other_settings_kept(server, client, caplog):
    limits = {"max_msgs": 5, "max_bytes": 10**6, "max_msg_size": 500}
    async with roomy.connect(server.url):
        await change_stream(client, LANE, description="ours", **limits)
    async with roomy.connect(server.url):
        config = (await api(client, f"STREAM.INFO.{LANE}"))["config"]
    assert [config[name] for name in (*limits, "description")] == [-1, -1, -1, "ours"]
    assert len(logged(caplog, "removed limits")) == 1


async def test_a_flood_of_submits_is_all_stored(start_server):
    server = start_server()
    if server.version >= (2, 11):  # these refuse what they cannot take in at once
        server = start_server(jetstream="max_buffered_msgs: 20")
    async with echo_app().connect(server.url) as cluster:
        assert await accepted(cluster, 3000) == 3000
    async with await nats.connect(server.url) as client:
        assert await stored(client, LANE) == 3000


async def test_a_submit_whose_answer_is_lost_is_stored_once(server, client):
    async with Proxy(server.port) as proxy, echo_app().connect(proxy.url) as cluster:
        await cluster.submit(echo)
        proxy.stall(only_replies=True)
        submit = asyncio.create_task(cluster.submit(echo))

        async def has_arrived():
            return await stored(client, LANE) == 2

        await eventually(has_arrived)
        proxy.cut()
        proxy.flow()
        await submit
    assert await stored(client, LANE) == 2


async def test_a_full_lane_and_a_killed_server_lose_nothing(server, client, start_worker, path):
    await start_worker(server.url, "--lease=2", "--workers=10", app=PLAIN)
    async with plain.connect(server.url) as cluster:
        jobs = [await cluster.submit(work, path, f"later{n}", 0, delay=4) for n in range(20)]

        async def produce():
            while len(jobs) < 300:
                jobs.append(await cluster.submit(work, path, str(len(jobs)), 0.05))

        producer = asyncio.create_task(produce())
        await until(lambda: len(notes(path)) > 150)
        server.kill()
        server.start()
        await producer
        await asyncio.gather(*jobs)
    assert len({label for label, _, _ in notes(path)}) == 300
    assert await emptied(client, LANE) and await emptied(client, DELAYED)


async def test_delayed_jobs_are_not_in_the_way_of_a_ready_one(server, client, start_worker):
    async with roomy.connect(server.url) as cluster:
        later = (cluster.submit(work, os.devnull, "", 0, delay=3600) for _ in range(2000))
        await asyncio.gather(*later)
        await start_worker(server.url, app=ROOMY)
        await cluster.run(work, os.devnull, "", 0)
    lane = await api(client, f"CONSUMER.INFO.{LANE}.workers")
    assert (lane["delivered"]["consumer_seq"], await stored(client, DELAYED)) == (1, 2000)


async def test_a_long_outage_fails_all_who_sat_through_it(server, caplog):
    async with echo_app(queue_size=50).connect(server.url) as cluster:
        await cluster.submit(echo)
        server.kill()
        early = asyncio.gather(*(cluster.submit(echo) for _ in range(20)), return_exceptions=True)
        await asyncio.sleep(20)
        late = asyncio.create_task(cluster.submit(echo))
        assert {str(error) for error in await early} == {
            "NATS was not ready for 30 s: no connection"
        }
        server.start()
        await late
    assert logged(caplog, "waiting for NATS")
