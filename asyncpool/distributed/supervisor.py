"""Keeps several worker processes running."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from asyncpool._base.log import log

SUPERVISOR_PID: Final = "ASYNCPOOL_SUPERVISOR"


class Supervisor:
    def __init__(self, arguments: list[str], processes: int) -> None:
        self._arguments = arguments
        self._processes = processes
        self._children: set[asyncio.subprocess.Process] = set()
        self._stopping = False

    def stop(self) -> None:
        self._stopping = True
        for child in self._children:
            with suppress(ProcessLookupError):
                child.send_signal(signal.SIGTERM)

    async def serve(self, url: str) -> None:
        # In the environment, so that credentials stay out of the children's command lines.
        environment = {**os.environ, "NATS_URL": url, SUPERVISOR_PID: str(os.getpid())}
        async with asyncio.TaskGroup() as group:
            for _ in range(self._processes):
                group.create_task(self._keep_one_running(environment))

    async def _keep_one_running(self, environment: dict[str, str]) -> None:
        while not self._stopping:
            # Its own session, or Ctrl-C would reach it twice: from the terminal and from us.
            child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "asyncpool", *self._arguments),
                env=environment,
                start_new_session=True,
            )
            self._children.add(child)
            if self._stopping:
                child.terminate()
            code = await child.wait()
            self._children.remove(child)
            if not self._stopping:
                log.error("worker process ended; starting another", pid=child.pid, code=code)
                await asyncio.sleep(1)


def stop_with_supervisor(stop: Callable[[], None]) -> None:
    """In a supervised process, call `stop` if the supervisor is killed."""
    if (supervisor := os.environ.pop(SUPERVISOR_PID, None)) is None:
        return

    def check() -> None:
        if os.getppid() == int(supervisor):
            asyncio.get_running_loop().call_later(1, check)
        else:
            stop()

    check()
