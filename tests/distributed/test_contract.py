"""What holds both with a server and in embedded mode."""

import asyncio
import itertools
import time
from functools import partial

import pytest

from asyncpool import Lane, QueueFull, Retry
from asyncpool.distributed import App, JobNotFound, RemoteError
from tests.distributed.mail import Receipt, app, flaky, forward, misbehave, notes, send, work
from tests.helpers import echo

pytestmark = pytest.mark.one_real_loop


@pytest.fixture(params=["embedded", "nats"])
async def cluster(request):
    url = None
    if request.param == "nats":
        url = request.getfixturevalue("server").url
        await request.getfixturevalue("start_worker")(url)
    async with app.connect(url) as cluster:
        yield cluster


async def test_arguments_and_results_are_decoded_to_the_hints(cluster):
    job = await cluster.submit(send, "ü@example.com", 2, lane="a.b *>ü")
    assert await job == await cluster.job(job.id) == Receipt("ü@example.com", 2)
    assert job.id in repr(job)
    assert await cluster.run(forward, Receipt("a", 9), Receipt("b", 9)) == [
        Receipt(x, 1) for x in "AB"
    ]
    assert len((await cluster.run(send, "x" * 1_000_000)).to) == 1_000_000
    with pytest.raises(JobNotFound):
        await cluster.job("0" * 32)


async def test_failures_arrive_as_text_and_block_nothing(cluster, caplog):
    caplog.set_level("CRITICAL", "asyncpool")  # pytest-xdist cannot report a lone surrogate
    with pytest.raises(RemoteError, match="ValueError: no such\nuser") as caught:
        await cluster.run(misbehave, "raise")
    assert caught.value.type == "ValueError"
    assert "in misbehave" in caught.value.traceback
    for how, kind in [
        ("huge", "ResultTooLarge"),
        ("object", "BadResult"),
        ("wrong", "BadResult"),
        ("shout", "ValueError"),
        ("cancel", "Cancelled"),
    ]:
        with pytest.raises(RemoteError, match=kind):
            await cluster.run(misbehave, how)
    assert await cluster.run(send, "a") == Receipt("a", 1)


async def test_timeouts_retries_and_delays(cluster, tmp_path):
    slow, recovers, gives_up, once, late = (str(tmp_path / name) for name in "abcde")
    submitted = time.time()
    results = await asyncio.gather(
        cluster.run(work, slow, "", 60, timeout=0.1, retry=Retry(2)),
        cluster.run(flaky, recovers, 2),
        cluster.run(flaky, gives_up, 9),
        cluster.run(flaky, once, 9, retry=None),
        cluster.run(work, late, "", 0, delay=1),
        return_exceptions=True,
    )
    assert (results[0].type, len(notes(slow)), results[1]) == ("JobTimeout", 2, 3)
    assert [str(error) for error in results[2:4]] == ["ConnectionError: 3", "ConnectionError: 1"]
    assert [label for label, _, _ in notes(recovers)] == ["flaky 1", "flaky 2", "flaky 3"]
    gaps = [b[2] - a[2] for a, b in itertools.pairwise(notes(recovers))]
    assert gaps[0] > 0.29 and gaps[1] > 0.59
    assert notes(late)[0][2] > submitted + 0.99


async def test_a_full_lane_waits_or_rejects(cluster, tmp_path):
    path = str(tmp_path / "notes")
    await asyncio.gather(*(cluster.run(work, path, str(n), 0.02, lane="small") for n in range(8)))
    assert sorted(label for label, _, _ in notes(path)) == list("01234567")
    with pytest.raises(QueueFull, match="strict"):
        for _ in range(10):
            await cluster.submit(work, path, "", 0.3, lane="strict")


async def test_delayed_jobs_take_no_place(cluster):
    later = [await cluster.submit(send, "later", lane="strict", delay=1) for _ in range(10)]
    assert await cluster.run(send, "now", lane="strict") == Receipt("now", 1)
    assert await asyncio.gather(*later) == [Receipt("later", 1)] * 10


async def test_what_cannot_work_is_refused_at_submit(cluster):
    for args, options, kind, text in [
        ((send, "a"), {"priority": 1}, TypeError, "priority cannot hold.*lane"),
        ((send, "a"), {"key": 1}, TypeError, "key cannot be used"),
        ((send, "a"), {"timout": 1}, TypeError, "use 'timeout'"),
        ((send, "a"), {"retry": Retry(on=KeyError)}, TypeError, "@app.task"),
        ((send, "a"), {"lane": "x"}, ValueError, "no lane 'x'"),
        ((send, "a"), {"delay": -1}, ValueError, "delay"),
        ((send, object()), {}, TypeError, "cannot encode"),
        ((send, 5), {}, TypeError, "argument 1 of 'send'.*str"),
        ((send,), {}, TypeError, "needs 1"),
        ((send, "a", 1, 1), {}, TypeError, "takes 2"),
        ((send, "x" * 1_048_000), {}, ValueError, "limit is 1,044,480"),
        ((partial(send, "a"),), {}, TypeError, "partial"),
        ((echo,), {}, ValueError, "@app.task"),
    ]:
        with pytest.raises(kind, match=text):
            await cluster.submit(*args, **options)
    with pytest.raises(ValueError, match="hex digits"):
        cluster.job(">")
    assert await cluster.run(send, "a") == Receipt("a", 1)


async def needs_a_keyword(*, x): ...


async def unknown_hint(x: "Missing"): ...  # noqa: F821


def app_with(*tasks):
    new = App("x")
    for task in tasks:
        new.task(task)
    return new


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: App(""), "1 to 100"),
        (lambda: App("x", lanes={"a": Lane(key_limit=1)}), "'a': key_limit cannot hold"),
        (lambda: App("x", overflow="drop_lowest"), "drop_lowest"),
        (lambda: App("x", result_ttl=0.1), "result_ttl"),
        (lambda: App("x").task(priority=1), "priority"),
        (lambda: App("x").task(lane="y"), "no lane 'y'"),
        (lambda: app_with(len), "in_thread"),
        (lambda: app_with(echo, echo), "two tasks"),
        (lambda: app_with(needs_a_keyword), "x needs a default"),
        (lambda: app_with(unknown_hint), "Missing"),
    ],
)
async def test_bad_apps(make, text):
    with pytest.raises((TypeError, ValueError), match=text):
        async with make().connect():
            pass
