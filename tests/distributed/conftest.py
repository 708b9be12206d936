"""Real servers on loopback, and real worker processes."""

import asyncio
import json
import os
import subprocess
import sys

import nats
import pytest

from tests.distributed.mail import app
from tests.helpers import ROOT, python
from tests.rig.servers import NATS_SERVER, Server, three_nodes

APP, PLAIN, REPLICATED, ROOMY = (
    f"tests.distributed.mail:{name}" for name in ("app", "plain", "replicated", "roomy")
)
LANE, DELAYED = "asyncpool_mail_jobs_default", "asyncpool_mail_delayed_default"


async def until(condition):
    async with asyncio.timeout(60):
        while not (value := condition()):
            await asyncio.sleep(0.02)
    return value


async def eventually(check):
    """`until`, for an async check."""
    async with asyncio.timeout(60):
        while not (value := await check()):
            await asyncio.sleep(0.05)
    return value


@pytest.fixture
def servers():
    if NATS_SERVER is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "distributed tests need nats-server: apt-get install nats-server"
        )
    started = []
    yield started
    for server in started:
        server.kill()


@pytest.fixture
def start_server(servers, tmp_path):
    def start(*arguments, **options):
        servers.append(Server(tmp_path / f"server{len(servers)}", *arguments, **options))
        return servers[-1]

    return start


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def nodes(servers, tmp_path):
    """They have only just started, so whoever connects meets a cluster that is still forming."""
    servers += three_nodes(tmp_path)
    return servers


@pytest.fixture
async def client(server):
    async with await nats.connect(server.url, reconnect_time_wait=0.1) as client:
        yield client


@pytest.fixture
def js(client):
    return client.jetstream()


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "notes")


@pytest.fixture
def release(tmp_path):
    return tmp_path / "release"


@pytest.fixture
async def cluster(server):
    async with app.connect(server.url) as cluster:
        yield cluster


@pytest.fixture
def start_worker(servers, tmp_path):
    workers = []

    async def start(url, *arguments, app=APP, **environment):
        log = tmp_path / f"worker{len(workers)}.log"
        command = [sys.executable, "-P", "-m", "asyncpool", "worker", app, "--url", url, *arguments]
        with log.open("w") as stderr:
            worker = subprocess.Popen(
                command, cwd=ROOT, stderr=stderr, env=os.environ | environment
            )
        worker.log = log
        workers.append(worker)
        await until(lambda: "worker ready" in log.read_text() or worker.poll() is not None)
        return worker

    yield start
    for worker in workers:
        for _ in range(2):  # the second signal skips the grace
            worker.terminate()
            try:
                worker.wait(0.3)
            except subprocess.TimeoutExpired:
                pass
        try:
            worker.wait(5)
        finally:
            worker.kill()
        print(worker.log.read_text()[-5000:])


async def command(name, url, *arguments, app=APP):
    environment = {**os.environ, "NATS_URL": url}
    return await asyncio.to_thread(
        python, "-m", "asyncpool", name, app, *arguments, env=environment
    )


async def status(url, lane="default", **options):
    return json.loads((await command("status", url, "--json", **options)).stdout)[lane]


async def api(client, verb, **body):
    """A JetStream request in the server's own terms, as an operator's tool makes it."""
    reply = await client.request(f"$JS.API.{verb}", json.dumps(body).encode() if body else b"", 10)
    answer = json.loads(reply.data)
    assert "error" not in answer
    return answer


async def stored(client, stream):
    return (await api(client, f"STREAM.INFO.{stream}"))["state"]["messages"]


async def emptied(client, stream):
    async def is_empty():
        return await stored(client, stream) == 0

    return await eventually(is_empty)


async def change_stream(client, stream, **changes):
    config = (await api(client, f"STREAM.INFO.{stream}"))["config"]
    await api(client, f"STREAM.UPDATE.{stream}", **config | changes)
