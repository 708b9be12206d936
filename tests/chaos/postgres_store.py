"""All that the harness knows of PostgreSQL: its server, its faults, and what it still holds."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import partial

from tests.chaos import load
from tests.chaos.store import SQL_BACKLOG, Store
from tests.rig.pgbouncer import PgBouncer
from tests.rig.postgres import Postgres
from tests.rig.proxy import Proxy

NEVER = 2**31 - 1  # changed rows, before autovacuum analyses a table


class PostgresStore(Store):
    def __init__(self, folder, options):
        super().__init__()
        folder.mkdir(parents=True)
        self._folder = folder
        self._latency = options.latency
        self._outages = {}
        self.faults = {"cut connections": self._cut}

    async def __aenter__(self):
        async with AsyncExitStack() as stack:
            self._server = server = Postgres(autovacuum_analyze_threshold=NEVER)
            self._remove_on_exit(stack, server, "postgres.log")
            self.description = f"PostgreSQL {server.version}, {self._latency:g} ms away"
            port = self._open_front(stack)
            # Starting and stopping block, and would stall the proxy.
            self._thread = stack.enter_context(ThreadPoolExecutor(1))
            proxy = await stack.enter_async_context(Proxy(port, latency=self._latency / 1000))
            self._cleanup = stack.pop_all()
        self._proxy = proxy
        self.url = server.url.replace(f":{server.port}/", f":{proxy.port}/")
        self._add_outage("kill server", partial(self._without, server.kill, server.start), 0, 6)
        self._add_outage("stop server", partial(self._without, server.stop, server.start), 0, 6)
        self._add_outage("freeze server", partial(self._without, server.freeze, server.thaw), 2, 12)
        self._add_outage("stall connections", partial(self._stall, False), 1, 8)
        self._add_outage("stall replies", partial(self._stall, True), 1, 8)
        return self

    async def __aexit__(self, *_):
        await self._cleanup.aclose()

    async def spoil_statistics(self):
        await self._in_thread(self._server.sql, "ANALYZE")

    async def long_outage(self, random, announce):
        kind, seconds = random.choice(list(self._outages)), random.uniform(*load.LONG_OUTAGE)
        announce(f"{kind} for {seconds:.1f} s")
        await self._outages[kind](seconds)

    async def backlog(self):
        rows = (await self._in_thread(self._server.sql, SQL_BACKLOG)).splitlines()
        return {place: int(count) for place, count in (row.split("|") for row in rows)}

    async def audit(self):
        # Clients try again, so a deadlock costs a second and loses nothing.
        if deadlocks := self._server.log().count("deadlock detected"):
            print(f"note: the server broke {deadlocks} deadlock(s); --keep saves its log")

    def _open_front(self, stack):
        """The port that the proxy leads to."""
        return self._server.port

    def _remove_on_exit(self, stack, server, log_name):
        stack.callback(server.remove)
        stack.callback(lambda: (self._folder / log_name).write_text(server.log()))

    def _add_outage(self, kind, outage, shortest, longest):
        async def fault(random, announce):
            seconds = random.uniform(shortest, longest)
            announce(f"for {seconds:.1f} s")
            await outage(seconds)

        self._outages[kind], self.faults[kind] = outage, fault

    async def _without(self, take_away, bring_back, seconds):
        await self._in_thread(take_away)
        await asyncio.sleep(seconds)
        await self._in_thread(bring_back)

    async def _stall(self, only_replies, seconds):
        self._proxy.stall(only_replies=only_replies)
        await asyncio.sleep(seconds)
        self._proxy.flow()

    async def _cut(self, random, announce):
        announce("all")
        self._proxy.cut()

    async def _in_thread(self, function, *arguments):
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))


class PgBouncerStore(PostgresStore):
    def _open_front(self, stack):
        # By default it would stay away from a restarted server for up to 15 s more.
        pooler = PgBouncer(self._server, server_login_retry=1)
        self._remove_on_exit(stack, pooler, "pgbouncer.log")
        self._add_outage("kill pooler", partial(self._without, pooler.kill, pooler.start), 0, 6)
        self.description += ", through PgBouncer"
        return pooler.port

    async def _without(self, take_away, bring_back, seconds):
        await super()._without(take_away, bring_back, seconds)
        await asyncio.sleep(2)  # for which the pooler may refuse a process that starts
