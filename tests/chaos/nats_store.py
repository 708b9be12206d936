"""All that the harness knows of NATS: its servers, their faults, and what they still hold."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from functools import partial

import nats.errors
from nats.aio.client import Client

from tests.chaos.load import APP_NAME, LONG_OUTAGE
from tests.chaos.rules import plan
from tests.chaos.store import Store
from tests.chaos.waiting import within
from tests.rig.proxy import Proxy
from tests.rig.servers import Server, three_nodes

PREFIX = f"asyncpool_{APP_NAME}_"
MEANT_TO_STAY = f"KV_{PREFIX}results", f"{PREFIX}failed_"
CELLS = "$KV.*.*.*"  # KIND.HASH


class NoAnswer(Exception):
    pass


class NatsStore(Store):
    rules = plan.ON_EVERY_STORE
    clients_take_locks = False

    def __init__(self, folder, options):
        super().__init__()
        nodes = options.nodes
        self._folder, self._nodes, self._binary = folder, nodes, options.server
        self.app_options = {"replicas": nodes}
        outages = {"kill": self._kill, "stop": self._stop, "freeze": self._freeze}
        self.faults = {
            **{f"{verb} server": partial(self._hit_any, hit) for verb, hit in outages.items()},
            "cut connections": self._cut,
            "stall connections": partial(self._stall, False),
            "stall replies": partial(self._stall, True),
        }
        if nodes > 1:
            self.faults |= {
                "kill leader": partial(self._hit_leader, self._kill),
                "freeze leader": partial(self._hit_leader, self._freeze),
                "stream leader steps down": partial(self._step_down, "STREAM"),
                "consumer leader steps down": partial(self._step_down, "CONSUMER"),
            }

    async def __aenter__(self):
        async with AsyncExitStack() as stack:
            if self._nodes == 1:
                self._servers = [Server(self._folder, name="n0", binary=self._binary)]
            else:
                self._servers = three_nodes(self._folder, binary=self._binary)
            # Starting and stopping block, and would stall the proxies. On the way out, kill
            # first to release the thread, and again for a server that it was about to start.
            stack.callback(self._kill_all)
            self._thread = stack.enter_context(ThreadPoolExecutor(1))
            stack.callback(self._kill_all)
            self._proxies = {
                server.name: await stack.enter_async_context(Proxy(server.port))
                for server in self._servers
            }
            # A cluster has formed once it can place a stream on every node.
            await self._ask("STREAM.CREATE.probe", name="probe", num_replicas=self._nodes)
            self._cleanup = stack.pop_all()
        self.url = ",".join(proxy.url for proxy in self._proxies.values())
        version = ".".join(map(str, self._servers[0].version))
        self.description = f"nats-server {version}, {self._nodes} node(s)"
        return self

    async def __aexit__(self, *_):
        await self._cleanup.aclose()

    async def long_outage(self, random, announce):
        await self._stall_nodes(list(self._proxies), random.uniform(*LONG_OUTAGE), False, announce)

    async def backlog(self):
        await self._revive_crashed()
        try:
            return {
                stream: count
                for stream in await self._names("STREAM")
                if not stream.startswith(MEANT_TO_STAY)
                and (count := await self._count_messages(stream))
            }
        except NoAnswer as error:
            return {"unknown": str(error)}

    async def _count_messages(self, stream):
        """Rates, and the time of the last worker's start, are meant to stay."""
        state = (await self._ask(f"STREAM.INFO.{stream}", subjects_filter=CELLS))["state"]
        cells = state.get("subjects", {})
        return state["messages"] - sum(
            n for x, n in cells.items() if ".rate." in x or ".tick." in x
        )

    async def _hit_any(self, hit, random, announce):
        await hit(random.choice(self._servers), random, announce)
        await self._settle()

    async def _hit_leader(self, hit, random, announce):
        kind = random.choice(["STREAM", "CONSUMER"])
        with suppress(NoAnswer):  # then this fault is skipped, and not counted
            name = random.choice(await self._names(kind))
            leader = (await self._ask(f"{kind}.INFO.{name}")).get("cluster", {}).get("leader")
            for server in self._servers:
                if server.name == leader:
                    await hit(server, random, lambda text: announce(f"{text}, which leads {name}"))
        await self._settle()

    async def _step_down(self, kind, random, announce):
        with suppress(NoAnswer):
            name = random.choice(await self._names(kind))
            await self._ask(f"{kind}.LEADER.STEPDOWN.{name}")
            announce(name)

    async def _kill(self, server, random, announce):
        await self._restart(server, server.kill, random, announce)

    async def _stop(self, server, random, announce):
        await self._restart(server, server.stop, random, announce)

    async def _restart(self, server, end, random, announce):
        await self._revive_crashed()
        seconds = random.uniform(0, 4)
        announce(f"{server.name} for {seconds:.1f} s")
        await self._in_thread(end)
        await asyncio.sleep(seconds)
        await self._in_thread(server.start)

    async def _freeze(self, server, random, announce):
        seconds = random.uniform(2, 12)
        announce(f"{server.name} for {seconds:.1f} s")
        server.freeze()
        await asyncio.sleep(seconds)
        server.thaw()

    async def _cut(self, random, announce):
        names = self._some_nodes(random)
        announce(f"to {', '.join(names)}")
        for name in names:
            self._proxies[name].cut()

    async def _stall(self, only_replies, random, announce):
        names, seconds = self._some_nodes(random), random.uniform(1, 8)
        await self._stall_nodes(names, seconds, only_replies, announce)

    async def _stall_nodes(self, names, seconds, only_replies, announce):
        announce(f"of {', '.join(names)} for {seconds:.1f} s")
        for name in names:
            self._proxies[name].stall(only_replies=only_replies)
        await asyncio.sleep(seconds)
        for name in names:
            self._proxies[name].flow()

    def _some_nodes(self, random):
        return sorted(random.sample(list(self._proxies), random.randint(1, self._nodes)))

    async def _settle(self):
        """A node that has not caught up is still down, and the next fault would make it two."""
        await self._revive_crashed()
        if not await within(20, self._replicas_are_current, every=0.5):
            print("note: after 20 s, a stream or consumer still lacks a leader or a replica")

    async def _replicas_are_current(self):
        with suppress(NoAnswer):
            for kind in ("STREAM", "CONSUMER"):
                for name in await self._names(kind):
                    group = (await self._ask(f"{kind}.INFO.{name}")).get("cluster", {})
                    current = all(replica["current"] for replica in group.get("replicas", []))
                    if self._nodes > 1 and not (group.get("leader") and current):
                        return False
            return True
        return False

    async def _revive_crashed(self):
        for server in self._servers:
            if (code := server.process.poll()) is not None:
                self.problems.append(f"server {server.name} exited by itself with code {code}")
                await self._in_thread(server.start)

    async def _names(self, kind):
        """The app's streams, or its consumers as STREAM.CONSUMER."""
        listed = (await self._ask("STREAM.NAMES"))["streams"] or []
        names = [stream for stream in listed if PREFIX in stream]
        if kind == "CONSUMER":
            names = [
                f"{stream}.{consumer}"
                for stream in names
                for consumer in (await self._ask(f"CONSUMER.NAMES.{stream}"))["consumers"] or []
            ]
        if not names:
            raise NoAnswer(f"the app has no {kind.lower()}")
        return sorted(names)

    async def _ask(self, subject, **body):
        """A JetStream request, tried on each node in turn, past the proxies, for 30 seconds."""
        give_up_at = time.monotonic() + 30
        while time.monotonic() < give_up_at:
            for server in self._servers:
                try:
                    reply = await _request(server.url, f"$JS.API.{subject}", body)
                except (nats.errors.Error, OSError) as error:
                    reply = {"error": repr(error)}
                if "error" not in reply:
                    return reply
                await asyncio.sleep(0.2)
        raise NoAnswer(f"{subject}: {reply['error']}")

    async def _in_thread(self, function):
        await asyncio.wrap_future(self._thread.submit(function))

    def _kill_all(self):
        for server in self._servers:
            server.kill()


async def _request(url, subject, body):
    async def ignore(error):
        pass

    client = Client()
    try:
        async with asyncio.timeout(2):
            await client.connect(url, allow_reconnect=False, error_cb=ignore)
            reply = await client.request(subject, json.dumps(body).encode() if body else b"", 2)
        return json.loads(reply.data)
    finally:
        with suppress(nats.errors.Error, OSError):
            await client.close()
