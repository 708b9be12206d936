"""The command, connecting, settings that change, and format 1."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import time
import traceback

import nats
import pytest

from asyncpool import JobState, Lane, Retry
from asyncpool.distributed import App, BrokerError, RemoteError
from tests.distributed.conftest import APP, command, counts, eventually, status, stored, until
from tests.distributed.mail import Receipt, app, flaky, misbehave, notes, send, work
from tests.helpers import ROOT, free_port, python

pytestmark = pytest.mark.one_real_loop


@pytest.fixture
async def shared_cluster(shared_url):
    async with app.connect(shared_url) as cluster:
        yield cluster


def sample(name):
    return (ROOT / "tests" / "fixtures" / "format1" / f"{name}.json").read_bytes()


async def test_failed_jobs_are_listed_retried_and_discarded(
    shared_url, shared_cluster, start_worker, tmp_path
):
    await start_worker(shared_url)
    jobs = [
        await shared_cluster.submit(flaky, str(tmp_path / "notes"), 4),
        await shared_cluster.submit(misbehave, "raise", lane="premium"),
    ]
    await asyncio.gather(*jobs, return_exceptions=True)
    listed = (await command("failed", shared_url)).stdout.splitlines()
    assert [line.split()[0] for line in listed] == [job.id for job in jobs]
    assert listed[1].endswith(r"premium  misbehave  ValueError: no such\nuser \x1b[31m")
    table = (await command("status", shared_url)).stdout.splitlines()
    assert [line.split()[:5] for line in table[1:3]] == [
        [x, "0", "0", "0", "1"] for x in ("default", "premium")
    ]

    await command("failed", shared_url, "--retry", jobs[0].id)
    assert await shared_cluster.job(jobs[0].id) == 5  # with a fresh set of attempts
    await command("failed", shared_url, "--discard", jobs[1].id, "--yes")
    assert (await command("failed", shared_url)).stdout == ""
    again = await command("failed", shared_url, "--retry", jobs[1].id)
    assert (again.returncode, "not on the list" in again.stderr) == (1, True)


async def test_many_failed_jobs_are_retried_at_once_without_their_time_limits(shared_url, tmp_path):
    ids = ["order 1", "örder\n2", "order 3"]
    async with app.connect(shared_url, workers=3) as cluster:
        await cluster.run(send, "a")  # so that the worker's start takes none of a deadline
        for number, job_id in enumerate(ids):
            options = cluster.options(id=job_id, retry=None, deadline=2)
            with pytest.raises(RemoteError):
                await options.run(flaky, str(tmp_path / str(number)), failures=1)
        listing, _ = await asyncio.gather(command("failed", shared_url), asyncio.sleep(2))
        assert "örder\\n2  " in listing.stdout
        done = await command("failed", shared_url, "--retry", ids[0], "--retry", "none", *ids[1:])
        assert (done.returncode, done.stderr[-7:]) == (1, ": none\n")
        assert [await cluster.job(job_id) for job_id in ids] == [2, 2, 2]


async def test_counts_are_true_with_a_worker_and_without(shared_url, path, tmp_path):
    with pytest.raises(KeyError):
        async with app.connect(shared_url, workers=5) as cluster:
            await cluster.submit(work, path, "", 500)
            for _ in range(5):
                await cluster.submit(send, "a", delay=500)
            retried = await cluster.submit(
                flaky, str(tmp_path / "x"), 9, retry=Retry(2, backoff=500)
            )
            await eventually(lambda: has_error(retried))
            assert await status(shared_url) == counts(running=1, delayed=6)
            raise KeyError
    assert await status(shared_url) == counts(ready=1, delayed=6)


async def has_error(job):
    return (await job.status()).error


async def test_the_jobs_of_a_renamed_lane_are_shown_and_found(shared_url):
    before = App("mail", lanes={"old-näme": Lane(), "empty": Lane()})
    before.task(lane="old-näme")(misbehave)
    async with before.connect(shared_url, workers=1) as cluster:
        await asyncio.gather(cluster.run(misbehave, "raise", id="bad"), return_exceptions=True)
    async with before.connect(shared_url) as cluster:
        jobs = [await cluster.submit(misbehave, "raise") for _ in range(3)]
    async with app.connect(shared_url) as cluster:
        assert (await cluster.job(jobs[0].id).status()).state is JobState.QUEUED
        assert await cluster.job(jobs[1].id).cancel()
    table = (await command("status", shared_url)).stdout.splitlines()
    assert re.fullmatch(r"old-näme +2 +0 +0 +1 +\S+s +no +\(no longer in the app\)", table[-3])
    assert (len(table), table[-1]) == (4 + len(app.lanes), "No worker is alive.")
    assert (await command("failed", shared_url, "--retry", "bad")).stdout == "queued bad again\n"


def test_the_command_reads_the_old_variable_last(sqlite_url):
    python("-m", "asyncpool", "migrate", "--url", sqlite_url)
    for variables in (
        {"ASYNCPOOL_URL": sqlite_url, "NATS_URL": "redis://"},
        {"ASYNCPOOL_URL": "", "NATS_URL": sqlite_url},
    ):
        assert (
            "premium" in python("-m", "asyncpool", "status", APP, env=os.environ | variables).stdout
        )


async def test_a_retry_into_a_full_lane_keeps_the_failure(shared_url, shared_cluster, start_worker):
    await start_worker(shared_url, "--grace=0")
    job = await shared_cluster.submit(misbehave, "raise", lane="small")
    await asyncio.gather(job, return_exceptions=True)
    for _ in range(2):
        await shared_cluster.submit(work, os.devnull, "", 500, lane="small")
    assert "is full" in (await command("failed", shared_url, "--retry", job.id)).stderr
    with pytest.raises(RemoteError):
        await shared_cluster.job(job.id)
    assert (await status(shared_url, "small"))["failed"] == 1


async def test_bad_messages_are_recorded_and_block_nothing(server, cluster, start_worker, js):
    bad = {
        b"": "MalformedMessage",
        b"\xff not json": "MalformedMessage",
        b'{"v":3,"task":"send","args":["a"]}': "MalformedMessage",
        b'{"v":1,"task":"send","args":[5]}': "MalformedMessage",
        b'{"v":1,"task":"send","args":["a"],"timeout":-1}': "MalformedMessage",
        b'{"v":1,"task":"os.system","args":["true"]}': "UnknownTask",
    }
    for number, data in enumerate(bad):
        await js.publish(f"asyncpool.mail.jobs.default.{number:032x}", data)
    await js.publish("asyncpool.mail.jobs.default.no$id", b"{}")
    await start_worker(server.url, "--workers=1", UNKNOWN_AFTER="0")
    assert await cluster.run(send, "a") == Receipt("a", 1)
    for number, kind in enumerate(bad.values()):
        with pytest.raises(RemoteError, match=kind):
            await cluster.job(f"{number:032x}")
    assert await status(server.url) == counts(failed=7)


async def test_format_1_opens(server, client, cluster, start_worker, js, tmp_path):
    queued, done, failed, retried = (digit * 32 for digit in "abcd")
    await js.publish(f"asyncpool.mail.jobs.default.{queued}", sample("message"))
    await js.publish(f"$KV.asyncpool_mail_results.{done}", sample("result"))
    await js.publish(f"$KV.asyncpool_mail_results.{failed}", sample("failure"))
    header = {"Asyncpool-Failure": sample("summary").decode()}
    await js.publish(f"asyncpool.mail.failed.default.{failed}", sample("message"), headers=header)
    path = str(tmp_path / "notes")
    message = {"v": 1, "task": "flaky", "args": [path, 9]}
    await js.publish(f"$KV.asyncpool_mail_progress.{retried}", sample("progress"))
    await start_worker(server.url)
    message["not_before"] = time.time() + 1  # so that it comes back, and its progress is read
    await js.publish(f"asyncpool.mail.jobs.default.{retried}", json.dumps(message).encode())

    assert await cluster.job(queued) == await cluster.job(done) == Receipt("a@example.com", 2)
    with pytest.raises(RemoteError, match="ValueError: no such user"):
        await cluster.job(failed)
    assert f"{failed}  2023-11-14T22:13:20Z" in (await command("failed", server.url)).stdout
    with pytest.raises(RemoteError):
        await cluster.job(retried)
    assert len(notes(path)) == 1  # the last of three attempts
    assert await stored(client, "KV_asyncpool_mail_progress") == 0


async def test_records_are_written_as_in_format_1(server, cluster, start_worker, js):
    job = await cluster.submit(send, "a@example.com", 2, timeout=30, retry=Retry(5), delay=0.01)
    stored = await js.get_last_msg(
        "asyncpool_mail_delayed_default", f"asyncpool.mail.delayed.default.{job.id}"
    )
    expected = json.loads(sample("message")) | {"v": 2}  # which only adds optional fields
    assert json.loads(stored.data) | {"not_before": 1700000000.5} == expected
    await start_worker(server.url)
    await job
    assert (await (await js.key_value("asyncpool_mail_results")).get(job.id)).value == sample(
        "result"
    )


async def test_a_shorter_result_ttl_deletes_no_result(server, cluster, js):
    await js.publish(f"$KV.asyncpool_mail_results.{'a' * 32}", sample("result"))
    async with App("mail", result_ttl=1).connect(server.url):
        assert (await js.stream_info("KV_asyncpool_mail_results")).config.max_age == 86_400


async def test_the_lease_is_shortened_only_when_no_worker_counts_on_it(server, start_worker, js):
    async def lease():
        return (await js.consumer_info("asyncpool_mail_jobs_default", "workers")).config.ack_wait

    workers = [await start_worker(server.url, f"--lease={n}", "--lanes=default") for n in (30, 2)]
    assert await lease() == 30
    workers[0].terminate()
    await asyncio.to_thread(workers[0].wait)
    await start_worker(server.url, "--lease=2", "--lanes=default")
    assert await lease() == 2


async def test_a_worker_that_is_stuck_starting_can_be_stopped(server, tmp_path):
    arguments = [sys.executable, "-m", "asyncpool", "worker", APP, "--url", server.url]
    environment = {**os.environ, "HANG_AT_START": str(tmp_path / "notes")}
    with subprocess.Popen(arguments, cwd=ROOT, env=environment) as worker:
        await until(lambda: notes(tmp_path / "notes"))
        worker.terminate()
    assert worker.returncode == 0


async def test_a_stream_that_could_lose_jobs_is_refused(server, js):
    await js.add_stream(name="asyncpool_x_jobs_default", subjects=["asyncpool.x.jobs.default.*"])
    with pytest.raises(BrokerError, match="could lose jobs"):
        async with App("x").connect(server.url):
            pass


async def test_replicas_are_refused_on_a_server_that_loses_them(nodes):
    if nodes[0].version >= (2, 10, 14):
        pytest.skip("this nats-server replicates safely")
    url = nodes[0].url
    async with App("single").connect(url), await nats.connect(url) as client:
        await client.jetstream().create_key_value(bucket="asyncpool_old_results", replicas=3)
    for refused in (App("new", replicas=3), App("old")):
        with pytest.raises(BrokerError, match=r"can lose jobs.*2\.10\.27 or newer"):
            async with refused.connect(url):
                pass


async def test_connection_errors_are_clear_and_show_no_credentials(
    start_server, start_worker, caplog
):
    secret = "hunter" + "2"
    guarded = start_server("--user", "ann", "--pass", secret)
    good = guarded.url.replace("//", f"//ann:{secret}@")
    for url, text in [
        (f"nats://ann:{secret}@127.0.0.1:{free_port()}", "cannot connect to NATS at '127"),
        (f"nats://ann:{secret}\\'\"@127.0.0.1:{free_port()}", "cannot connect"),
        (good.replace("ann", "bob"), "Authorization"),
        (f"nats://ann:{secret}/x@127.0.0.1:1", "cannot connect"),
        (start_server(jetstream=None).url, "-js"),
    ]:
        with pytest.raises(BrokerError, match=text) as caught:
            async with app.connect(url):
                pass
        assert secret not in "".join(traceback.format_exception(caught.value)) + caplog.text
    worker = await start_worker(good)
    async with app.connect(guarded.url, user="ann", password=secret) as cluster:
        assert await cluster.run(send, "a") == Receipt("a", 1)
    assert secret not in worker.log.read_text()


@pytest.mark.parametrize(
    ("arguments", "target", "text"),
    [
        (["worker"], "mail", "module:name"),
        (["worker"], "missing:app", "no module 'missing'"),
        (["status"], "json:loads", "no App named"),
        (["worker", "--lanes", "x"], APP, "no lane 'x'"),
        (["worker", "--workers=0"], APP, "at least 1"),
        (["worker", "--processes=2"], APP, "cannot connect"),
        (["failed", "--retry", ""], APP, "1 to 200"),
        (["pause", "default", "--url=sqlite:///mistyped.db"], APP, "there is no store at"),
        (["failed", "--retry"], APP, "or pass --all"),
        (["failed", "--all", "--discard", "x"], APP, "give ids, or else"),
        (["worker", "--metrics-host=::1"], APP, "needs --metrics-port"),
        (["status", "--url=redis://x"], APP, "no store for redis://"),
        (["worker", "--url=memory://"], APP, "no other process"),
        (["worker", "--url=sqlite:///no/such/place.db"], APP, "four slashes"),
        (["status", "--url="], APP, "ASYNCPOOL_URL"),
    ],
)
async def test_mistakes_in_a_command_get_one_clear_line(arguments, target, text):
    url = "" if "--url=" in arguments else f"nats://127.0.0.1:{free_port()}"
    result = await command(arguments[0], url, *arguments[1:], app=target)
    assert result.returncode in (1, 2)
    assert text in result.stderr
    assert "Traceback" not in result.stderr


def test_status_watches_until_ctrl_c(server):
    arguments = [sys.executable, "-m", "asyncpool", "status", APP, "--url", server.url]
    with subprocess.Popen(
        [*arguments, "--watch", "--json"], cwd=ROOT, stdout=subprocess.PIPE
    ) as watch:
        lines = [json.loads(watch.stdout.readline()) for _ in range(2)]
        watch.send_signal(signal.SIGINT)
    assert lines[0] == lines[1]
    assert lines[0]["lanes"]["default"] == counts() | {"oldest_wait": 0, "paused": False}
    assert watch.returncode == 130


async def test_the_example_runs_on_a_server(server, start_worker):
    await start_worker(server.url, app="examples.distributed:app")
    environment = {**os.environ, "ASYNCPOOL_URL": server.url}
    result = await asyncio.to_thread(python, "examples/distributed.py", env=environment)
    assert "500 newsletters sent" in result.stdout
    assert (await status(server.url, "bulk", app="examples.distributed:app"))["failed"] == 1
