"""Moves one lane's delayed jobs into it as they fall due.

They have a stream of their own. A worker sees each once as it arrives, and hands it back for the
rest of its delay, so the timers are the server's and outlive every worker.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Final

from nats.aio.msg import Msg

from asyncpool.distributed import format
from asyncpool.distributed._store.nats.connection import Connection
from asyncpool.distributed._store.nats.fetching import MAX_BATCH, MakeFetcher, hand_back
from asyncpool.distributed._store.nats.holds import Holds
from asyncpool.distributed._store.nats.jobs import Jobs
from asyncpool.distributed._store.nats.names import Stream, handle_in
from asyncpool.distributed._store.retries import RETRY_EVERY
from asyncpool.distributed.errors import BrokerError

LONG_POLL: Final = 1.0


class Delays:
    def __init__(
        self,
        lane: str,
        stream: Stream,
        connection: Connection,
        jobs: Jobs,
        make_fetcher: MakeFetcher,
        run_here: Callable[[Msg], Awaitable[None]],
        holds: Holds,
    ) -> None:
        self._lane = lane
        self._stream = stream
        self._connection = connection
        self._jobs = jobs
        self._run_here = run_here
        self._holds = holds
        self._arrived: list[Msg] = []
        self._fetcher = make_fetcher(stream, self._on_message)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            began = loop.time()
            may_be_more = await self._fetcher.fetch(MAX_BATCH, LONG_POLL)
            arrived, self._arrived = self._arrived, []
            due = []
            for message in arrived:
                if (wait := format.seconds_until_due(message.data)) > 0:
                    await hand_back(self._connection, message.reply, wait)
                elif self._holds:
                    await hand_back(self._connection, message.reply, LONG_POLL)
                else:
                    due.append(message)
            promoted = await asyncio.gather(*map(self._promote, due))
            if not (arrived or may_be_more) or not all(promoted):
                await asyncio.sleep(began + RETRY_EVERY - loop.time())

    async def _on_message(self, message: Msg) -> None:
        self._arrived.append(message)

    async def _promote(self, message: Msg) -> bool:
        handle, seq = handle_in(message.subject), message.metadata.sequence.stream
        try:
            await self._jobs.copy(self._lane, handle, message.data, self._stream, seq)
        except BrokerError:  # a store that is full of delayed jobs must drain too
            await self._run_here(message)
            return False
        await self._connection.send(message.reply)
        return True
