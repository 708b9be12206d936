"""Stores that the released code wrote, in format 1, and the two versions side by side."""

import asyncio
import json
import os

import pytest

from asyncpool.distributed import RemoteError
from tests.distributed.conftest import (
    DELAYED,
    LANE,
    ROOMY,
    api,
    command,
    emptied,
    eventually,
    stored,
    until,
)
from tests.distributed.mail import inflate, notes, roomy
from tests.helpers import python
from tests.rig.released import released_code

pytestmark = pytest.mark.one_real_loop


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return {"PYTHONPATH": str(released_code(tmp_path_factory.mktemp("released")))}


async def as_released(released, url, expression):
    """Evaluate this with the released code, inside `app.connect`."""
    source = f"""
import asyncio, json, sys
sys.path.append(".")
from tests.distributed.mail import *
async def main():
    async with roomy.connect({url!r}) as cluster:
        print(json.dumps({expression}, default=lambda job: job.id))
asyncio.run(main())
"""
    result = await asyncio.to_thread(python, "-P", "-c", source, env=os.environ | released)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


async def stop(worker):
    worker.terminate()
    await asyncio.to_thread(worker.wait)


async def test_everything_in_it_opens(server, client, released, start_worker, path, tmp_path):
    failing, retried = str(tmp_path / "failing"), str(tmp_path / "retried")
    old = await start_worker(server.url, app=ROOMY, **released)
    done, failed, backing_off, parked = await as_released(
        released,
        server.url,
        f"""[
            await cluster.submit(inflate, {path!r}, 3),
            await cluster.submit(flaky, {failing!r}, 1, retry=None),
            await cluster.submit(flaky, {retried!r}, 9, retry=Retry(2, backoff=3, jitter=False)),
            await cluster.submit(work, {path!r}, "parked", 0, delay=4),
        ]""",
    )
    await until(lambda: notes(retried))
    await stop(old)
    ready, unseen = await as_released(
        released,
        server.url,
        f"[await cluster.submit(work, {path!r}, str(s), 0, delay=s) for s in (0, 3)]",
    )
    assert (await api(client, f"STREAM.INFO.{LANE}"))["config"]["max_msgs"] == 100_000

    async with roomy.connect(server.url) as cluster:
        assert (await api(client, f"STREAM.INFO.{LANE}"))["config"]["max_msgs"] == -1
        assert await cluster.job(done) == "xxx"
        with pytest.raises(RemoteError, match="ConnectionError: 1"):
            await cluster.job(failed)
        new = await start_worker(server.url, app=ROOMY)
        assert [await cluster.job(x) for x in (ready, unseen, parked)] == [new.pid] * 3
        with pytest.raises(RemoteError, match="ConnectionError: 2"):  # its first attempt counted
            await cluster.job(backing_off)
        await command("failed", server.url, "--retry", failed, app=ROOMY)
        assert await cluster.job(failed) == 2
    assert sorted(label for label, _, _ in notes(path)) == ["", "0", "3", "parked"]
    for stream in (LANE, DELAYED, "KV_asyncpool_mail_progress"):
        await emptied(client, stream)


async def test_moving_delayed_jobs_survives_kills(server, client, js, released, start_worker):
    old = await start_worker(server.url, app=ROOMY, **released)
    submits = "cluster.submit(inflate, '', 1, delay=3600) for _ in range(2000)"
    ids = await as_released(released, server.url, f"await asyncio.gather(*({submits}))")

    async def all_are_parked():
        return (await api(client, f"CONSUMER.INFO.{LANE}.workers"))["num_pending"] == 0

    await eventually(all_are_parked)
    await stop(old)
    first = await start_worker(server.url, app=ROOMY)
    while not await stored(client, DELAYED):
        await asyncio.sleep(0.002)
    first.kill()
    assert await stored(client, LANE) > 0
    await asyncio.gather(*(start_worker(server.url, app=ROOMY) for _ in range(2)))
    await emptied(client, LANE)
    subjects = (await api(client, f"STREAM.INFO.{DELAYED}", subjects_filter=">"))["state"][
        "subjects"
    ]
    assert subjects == {f"asyncpool.mail.delayed.default.{job_id}": 1 for job_id in ids}


async def test_a_released_client_works_with_a_new_worker(server, client, released, start_worker):
    await start_worker(server.url, app=ROOMY)
    runs = f"cluster.run(inflate, {os.devnull!r}, n, delay=s) for n, s in [(1, 0), (999, 0.1)]"
    results = await as_released(released, server.url, f"await asyncio.gather(*({runs}))")
    assert results == ["x", "x" * 999]


async def test_a_new_client_works_with_a_released_worker(server, released, start_worker):
    await start_worker(server.url, app=ROOMY, **released)
    async with roomy.connect(server.url) as cluster:
        assert await cluster.run(inflate, os.devnull, 999) == "x" * 999


async def test_a_released_worker_fails_what_it_cannot_fully_understand(
    server, released, start_worker, path
):
    await start_worker(server.url, app=ROOMY, **released)
    async with roomy.connect(server.url) as cluster:
        for job in [
            await cluster.options().submit(inflate, path, 1, padding="by keyword"),
            await cluster.submit(inflate, path, 1, expires=500),
            await cluster.submit(inflate, path, 1, deadline=500),
        ]:
            with pytest.raises(RemoteError, match="MalformedMessage"):
                await job
        assert not notes(path)
        assert await cluster.run(inflate, path, 1, id="any text") == "x"
