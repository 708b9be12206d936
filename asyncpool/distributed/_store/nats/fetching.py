"""Pull requests. nats-py's own cannot return at once with what there is, nor take a late answer.

On a cluster, a message is sent once its delivery is replicated, so the status that ends a request
can overtake it. A status therefore only says how many messages will not come.
"""

import asyncio
import json
import re
import time
from collections.abc import Awaitable, Callable
from typing import Final

from nats.aio.msg import Msg

from asyncpool._base.log import log
from asyncpool.distributed._store.nats.api import Config
from asyncpool.distributed._store.nats.connection import Connection
from asyncpool.distributed._store.nats.layout import CONSUMER, NANOSECONDS
from asyncpool.distributed._store.nats.names import Stream
from asyncpool.distributed.waiting import wait_at_most

MAX_BATCH: Final = 256
MAX_BYTES: Final = 8 * 1024 * 1024  # a server hangs up on a client that is 64 MB behind
TIME_TO_ANSWER: Final = 1.0
LONGEST_NAK: Final = 365 * 86_400.0  # the server counts it in 64-bit nanoseconds
# Each delayed nak puts off the server's look at all its timers by 10 ms, so a steady flow of them
# would hold back every job. All workers leave a gap, at the same moments by the clock.
GAP_EVERY: Final = 0.5
GAP: Final = 0.04


class Inbox:
    """The one subscription on which all of a worker's fetches are answered."""

    def __init__(self, connection: Connection) -> None:
        self.subject = connection.client.new_inbox()
        self.fetchers: dict[str, Fetcher] = {}  # by the prefix of their streams' subjects
        self._connection = connection

    async def open(self) -> None:
        await self._connection.subscribe(f"{self.subject}.>", self._route)

    async def _route(self, message: Msg) -> None:
        prefix, _, last = message.subject.rpartition(".")
        if message.reply:  # a job, which comes under its own subject
            await self.fetchers[prefix].on_message(message)
        else:
            self.fetchers[prefix[len(self.subject) + 1 :]].on_status(int(last), message)


class Fetcher:
    """One stream's requests, one at a time. `receive` gets every message, late ones too."""

    def __init__(
        self,
        connection: Connection,
        api_prefix: str,
        inbox: Inbox,
        suspect_layout: Callable[[], None],
        stream: Stream,
        receive: Callable[[Msg], Awaitable[None]],
    ) -> None:
        self._connection = connection
        self._subject = f"{api_prefix}.CONSUMER.MSG.NEXT.{stream.name}.{CONSUMER}"
        self._reply = f"{inbox.subject}.{stream.prefix}"
        self._stream = stream
        self._receive = receive
        self._suspect_layout = suspect_layout
        self._max_batch = MAX_BATCH
        self._may_limit_bytes = self._may_wait = True
        self._number = self._asked = self._owed = 0
        self._may_be_more = False
        self._answered = asyncio.Event()
        self._complaint = ""
        inbox.fetchers[stream.prefix] = self

    async def fetch(self, count: int, wait: float = 0) -> bool:
        """Ask for what there is, or what comes within `wait`. True if there may be more."""
        self._connection.check_open()
        self._number += 1
        self._asked = self._owed = min(count, self._max_batch)
        self._may_be_more = True
        self._answered.clear()
        request: Config = {"batch": self._asked, "no_wait": True}
        if self._may_limit_bytes:
            request["max_bytes"] = max(MAX_BYTES, 2 * self._connection.max_payload)
        if wait and self._may_wait:
            request["expires"] = int(wait * NANOSECONDS)
        reply = f"{self._reply}.{self._number}"
        await self._connection.send(self._subject, json.dumps(request).encode(), reply)
        if not await wait_at_most(self._answered, wait + TIME_TO_ANSWER):
            self._suspect_layout()  # some servers say nothing for a consumer that is gone
            return False
        return self._may_be_more

    async def on_message(self, message: Msg) -> None:
        self._complaint = ""
        await self._receive(message)
        self._settle(1)

    def on_status(self, number: int, status: Msg) -> None:
        headers = status.headers or {}
        code, text = headers.get("Status", ""), headers.get("Description", "")
        if number == self._number and code != "100":
            self._may_be_more = self._act_on(code, text)
            self._settle(int(headers.get("Nats-Pending-Messages", self._asked)))

    def _settle(self, count: int) -> None:
        self._owed -= count
        if self._owed <= 0:
            self._answered.set()

    def _act_on(self, code: str, text: str) -> bool:
        """True if it is worth asking again at once."""
        if code in ("404", "408"):
            return False
        if text in ("Batch Completed", "Message Size Exceeds MaxBytes", "Leadership Change"):
            return True
        if limit := re.fullmatch(r"Exceeded MaxRequestBatch of (\d+)", text):
            self._max_batch = int(limit[1])
        elif text.startswith("Exceeded MaxRequestMaxBytes"):
            # Within that limit, a larger job would never come. So bound the bytes by the count.
            self._may_limit_bytes = False
            self._max_batch = min(self._max_batch, MAX_BYTES // self._connection.max_payload or 1)
        elif text.startswith("Exceeded MaxRequestExpires"):
            self._may_wait = False
        else:
            self._suspect_layout()
            self._complain("cannot fetch jobs", "no consumer" if code == "503" else text)
            return False
        self._complain("fetching within the consumer's limit", text)
        return True

    def _complain(self, event: str, status: str) -> None:
        if status != self._complaint:
            self._complaint = status
            log.warning(event, stream=self._stream.name, status=status)


MakeFetcher = Callable[[Stream, Callable[[Msg], Awaitable[None]]], Fetcher]


async def hand_back(connection: Connection, ack_subject: str, wait: float) -> None:
    """Have a message delivered again after `wait`. If this is lost, its lease runs out instead."""
    if wait <= 0:
        return await connection.send(ack_subject, b"-NAK")
    if (rest_of_gap := GAP - time.time() % GAP_EVERY) > 0:
        await asyncio.sleep(rest_of_gap)
    nanoseconds = min(wait - max(0, rest_of_gap), LONGEST_NAK) * NANOSECONDS
    await connection.send(ack_subject, b'-NAK {"delay":%d}' % max(1, nanoseconds))
