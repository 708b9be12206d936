"""A worker process's dealings with NATS: its lanes, and the chores that keep them flowing."""

import asyncio
import time
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Final

import msgspec

from asyncpool.distributed import format
from asyncpool.distributed._store.interface import ClaimedJob, ClaimResult, Completion
from asyncpool.distributed._store.nats.claims import Claims
from asyncpool.distributed._store.nats.fetching import Fetcher, Inbox
from asyncpool.distributed._store.nats.inquiries import Answer
from asyncpool.distributed._store.nats.lanes import KEEP_SPARES_FOR, Delays, NatsLane, SharedRate
from asyncpool.distributed._store.nats.layout import DELAYED_LEASE, Consumers, Layout
from asyncpool.distributed._store.nats.names import Stream
from asyncpool.distributed._store.nats.pauses import Pauses
from asyncpool.distributed._store.nats.sweeper import Sweeper
from asyncpool.distributed._store.retries import keep_doing
from asyncpool.distributed.waiting import wait_at_most

EXCHANGE_WAITS: Final = 0.25  # at most, for jobs. Those that come later are announced.
CLOSE_WAITS: Final = 1.0
CHECK_LAYOUT_EVERY: Final = 10.0
SWEEP_EVERY: Final = 3.0
CHECK_PAUSES_EVERY: Final = 3.0  # in case the word of one was missed
CHECK_RESULTS_EVERY: Final = 60.0
SHORTEST_REST: Final = 1.0  # between checks that trouble asks for


class NatsSession:
    overlaps = False

    def __init__(
        self,
        worker: format.Presence,
        lanes: Mapping[str, SharedRate | None],
        lease: float,
        layout: Layout,
        consumers: Consumers,
        claims: Claims,
        sweeper: Sweeper,
        pauses: Pauses,
    ) -> None:
        self._connection = connection = claims.connection
        self._lease = lease
        self._layout = layout
        self._consumers = consumers
        self._claims = claims
        self._sweeper = sweeper
        self._worker = worker
        self._pauses = pauses
        self._pauses_heard = 0
        self._pauses_in_doubt = asyncio.Event()
        connection.on_reconnect.append(self._pauses_in_doubt.set)
        self._inbox = Inbox(connection)
        self._layout_in_doubt = asyncio.Event()
        connection.on_reconnect.append(self._layout_in_doubt.set)  # it may be back empty
        self._reconnected = asyncio.Event()
        connection.on_reconnect.append(self._reconnected.set)
        make_fetcher = partial(
            Fetcher, connection, claims.js.prefix, self._inbox, self._layout_in_doubt.set
        )
        self._lanes: dict[str, NatsLane] = {}
        self._delays = []
        for lane, rate in lanes.items():
            jobs, delayed, _ = layout.lanes[lane]
            source = NatsLane(lane, jobs, claims, make_fetcher, rate)
            self._lanes[lane] = source
            run_here = partial(source.offer, delayed, due=True)
            self._delays.append(
                Delays(lane, delayed, connection, claims.jobs, make_fetcher, run_here, source.holds)
            )

    @property
    def is_saving(self) -> bool:
        return bool(self._claims.outcomes) and not self._connection.client.is_closed

    async def open(self) -> None:
        await self._inbox.open()
        for lane in self._lanes:
            await self._consumers.ensure(lane)
        await self._read_pauses()

    async def exchange(
        self, completions: Sequence[Completion], wanted: Mapping[str, int]
    ) -> ClaimResult:
        self._connection.check_open()
        for completion in completions:
            completion.job.receipt.complete(completion)
        jobs: list[ClaimedJob] = []
        waits = dict.fromkeys(wanted, 0.0)
        if wanted and await self._claims.outcomes.catch_up(EXCHANGE_WAITS):
            begun = [self._lanes[lane].claim(count) for lane, count in wanted.items()]
            if tasks := list(filter(None, begun)):
                await asyncio.wait(tasks, timeout=EXCHANGE_WAITS)
            for lane, count in wanted.items():
                jobs += self._lanes[lane].hand_over(count)
                waits[lane] = self._lanes[lane].ask_again_in()
        return ClaimResult(jobs, time.time() - asyncio.get_running_loop().time(), waits)

    async def save_progress(self, job: ClaimedJob, progress: format.Progress) -> None:
        await job.receipt.save_progress(progress)

    async def lend_key(self, job: ClaimedJob, awaited: str) -> None:
        """This store has no keys."""

    def reply(self, subject: str, question: str) -> bytes | bool:
        """To what `Names.to_workers` asks."""
        claims = self._claims
        match topic := subject.rpartition(".")[2]:
            case "lease":
                return self._consumers.objects(question, self._lanes)
            case "running":
                return question in claims.held and claims.held[question].is_running
            case "census":
                return msgspec.json.encode(Answer(self._worker, dict(claims.count_running())))
            case "cancel":
                claims.revoke(question)
            case "pause" | "resume" if question in self._lanes:
                self._pauses_heard += 1
                self._lanes[question].is_paused = topic == "pause"
                return True
            case "hold" | "release":
                hold, _, lane = question.partition(" ")
                if (source := self._lanes.get(lane)) is not None:
                    source.holds.set(hold, is_held=topic == "hold")
                    return msgspec.json.encode(source.taken())
        return False

    def chores(self) -> list[Coroutine[Any, Any, None]]:
        served = [self._layout.lanes[lane] for lane in self._lanes]
        repeat = partial(keep_doing, rest=SHORTEST_REST, check_open=self._connection.check_open)
        return [
            self._keep_leases({streams.jobs for streams in served}, self._lease),
            self._keep_leases({streams.delayed for streams in served}, DELAYED_LEASE),
            repeat(self._release_spares, KEEP_SPARES_FOR / 2),
            repeat(self._repair, CHECK_LAYOUT_EVERY, self._layout_in_doubt),
            repeat(self._read_pauses, CHECK_PAUSES_EVERY, self._pauses_in_doubt),
            repeat(self._sweep, SWEEP_EVERY),
            repeat(self._claims.revoke_the_ended, CHECK_RESULTS_EVERY, self._reconnected),
            self._claims.outcomes.run(),
            *(delays.run() for delays in self._delays),
        ]

    async def close(self) -> None:
        """Hand back what is held. A fetch gets a moment to end, as its jobs would still come."""
        with suppress(TimeoutError):
            async with asyncio.timeout(CLOSE_WAITS):
                tasks = [lane.task for lane in self._lanes.values() if lane.task is not None]
                await asyncio.gather(*tasks, return_exceptions=True)
                for lane in self._lanes.values():
                    lane.release_spares(older_than=0)
                await self._claims.outcomes.finish_first_tries()
        await self._claims.outcomes.close()
        await self._claims.hand_back_all()

    async def _keep_leases(self, streams: set[Stream], lease: float) -> None:
        reconnected = asyncio.Event()
        self._connection.on_reconnect.append(reconnected.set)
        while True:
            await wait_at_most(reconnected, lease / 3)
            reconnected.clear()
            await self._claims.renew(streams)

    async def _read_pauses(self) -> None:
        for lane, source in self._lanes.items():
            heard = None
            while heard != self._pauses_heard:  # or what was read may be out of date already
                heard = self._pauses_heard
                is_paused = await self._pauses.is_paused(lane)
            source.is_paused = is_paused

    async def _release_spares(self) -> None:
        for source in self._lanes.values():
            source.release_spares()

    async def _repair(self) -> None:
        await self._layout.repair()
        for lane in self._lanes:
            await self._consumers.repair(lane)

    async def _sweep(self) -> None:
        for lane in self._lanes:
            jobs, delayed, _ = self._layout.lanes[lane]
            await self._sweeper.inspect(lane, jobs)
            await self._sweeper.inspect(lane, delayed)
        await self._sweeper.sweep_notes()
        for lane in self._lanes:  # last, as a full store refuses it
            await self._sweeper.migrate(lane)
