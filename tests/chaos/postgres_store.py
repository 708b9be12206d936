"""All that the harness knows of PostgreSQL: its server, its faults, and what it still holds."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import partial

from tests.chaos.store import SQL_BACKLOG, Store
from tests.rig.postgres import Postgres
from tests.rig.proxy import Proxy


class PostgresStore(Store):
    def __init__(self, folder):
        super().__init__()
        folder.mkdir(parents=True)
        self._log = folder / "postgres.log"
        self.faults = {
            "kill server": partial(self._restart, Postgres.kill),
            "stop server": partial(self._restart, Postgres.stop),
            "freeze server": self._freeze,
            "cut connections": self._cut,
            "stall connections": partial(self._stall, False),
            "stall replies": partial(self._stall, True),
        }

    async def __aenter__(self):
        async with AsyncExitStack() as stack:
            self._server = server = Postgres()
            stack.callback(server.remove)
            stack.callback(lambda: self._log.write_text(server.log()))
            # Starting and stopping block, and would stall the proxy.
            self._thread = stack.enter_context(ThreadPoolExecutor(1))
            self._proxy = await stack.enter_async_context(Proxy(server.port))
            self._cleanup = stack.pop_all()
        self.url = server.url.replace(f":{server.port}/", f":{self._proxy.port}/")
        self.description = f"PostgreSQL {server.version}"
        return self

    async def __aexit__(self, *_):
        await self._cleanup.aclose()

    async def backlog(self):
        rows = (await self._in_thread(self._server.sql, SQL_BACKLOG)).splitlines()
        return {place: int(count) for place, count in (row.split("|") for row in rows)}

    async def audit(self):
        # Clients try again, so a deadlock costs a second and loses nothing.
        if deadlocks := self._server.log().count("deadlock detected"):
            print(f"note: the server broke {deadlocks} deadlock(s); --keep saves its log")

    async def _restart(self, end, random, announce):
        seconds = random.uniform(0, 4)
        announce(f"for {seconds:.1f} s")
        await self._in_thread(end, self._server)
        await asyncio.sleep(seconds)
        await self._in_thread(self._server.start)

    async def _freeze(self, random, announce):
        seconds = random.uniform(2, 12)
        announce(f"for {seconds:.1f} s")
        self._server.freeze()
        await asyncio.sleep(seconds)
        self._server.thaw()

    async def _cut(self, random, announce):
        announce("all")
        self._proxy.cut()

    async def _stall(self, only_replies, random, announce):
        seconds = random.uniform(1, 8)
        announce(f"for {seconds:.1f} s")
        self._proxy.stall(only_replies=only_replies)
        await asyncio.sleep(seconds)
        self._proxy.flow()

    async def _in_thread(self, function, *arguments):
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))
