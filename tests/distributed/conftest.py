"""Real servers on loopback, and real worker processes."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import time

import pytest

from tests.distributed.mail import app
from tests.helpers import ROOT, free_port, python

APP = "tests.distributed.mail:app"
NATS_SERVER = shutil.which("nats-server", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")


async def until(condition):
    async with asyncio.timeout(60):
        while not (value := condition()):
            await asyncio.sleep(0.02)
    return value


class Server:
    def __init__(self, store, *arguments):
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self._command = [NATS_SERVER, "-a", "127.0.0.1", "-p", str(self.port), *arguments]
        self._command += ["-js", "-sd", str(store)] if store else []
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stderr=subprocess.DEVNULL)
        while self.process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.01)
        raise RuntimeError("nats-server did not start")

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def start_server():
    if NATS_SERVER is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "distributed tests need nats-server: apt-get install nats-server"
        )
    servers = []

    def start(*arguments):
        servers.append(Server(*arguments))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


@pytest.fixture
def server(start_server, tmp_path):
    return start_server(tmp_path / "store")


@pytest.fixture
async def cluster(server):
    async with app.connect(server.url) as cluster:
        yield cluster


@pytest.fixture
def start_worker(start_server, tmp_path):
    workers = []

    async def start(url, *arguments, app=APP):
        log = tmp_path / f"worker{len(workers)}.log"
        command = [sys.executable, "-m", "asyncpool", "worker", app, "--url", url, *arguments]
        with log.open("w") as stderr:
            worker = subprocess.Popen(command, cwd=ROOT, stderr=stderr)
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
