"""Asks the app's other processes a question, which only those who would say yes answer."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from itertools import count
from typing import Final

from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from asyncpool.distributed.jetstream.connection import Connection

TIME_TO_ANSWER: Final = 1.0


class RollCall:
    def __init__(self, connection: Connection, replies: str) -> None:
        self._connection = connection
        # Under the app's own subjects, as a user may not publish to another's inbox.
        self._replies = f"{replies}.{uuid.uuid4().hex}"
        self._numbers = count()
        self._open: dict[str, asyncio.Future[bool]] = {}  # by the subject of the answer

    async def anyone(self, subject: str, question: str) -> bool:
        if (number := next(self._numbers)) == 0:
            await self._connection.subscribe(f"{self._replies}.*", self._hear)
        reply = f"{self._replies}.{number}"
        answer = self._open[reply] = asyncio.get_running_loop().create_future()
        try:
            await self._connection.send(subject, question.encode(), reply)
            await asyncio.wait([answer], timeout=TIME_TO_ANSWER)
        finally:
            del self._open[reply]
        return answer.done() and answer.result()

    async def _hear(self, message: Msg) -> None:
        if (answer := self._open.get(message.subject)) and not answer.done():
            answer.set_result(not message.headers)  # a status: the server says that nobody listens

    async def answer(self, subject: str, says_yes: Callable[[str, str], bool]) -> Subscription:
        """From now on, put each question to `says_yes(subject, question)`."""

        async def consider(question: Msg) -> None:
            if question.reply and says_yes(question.subject, question.data.decode()):
                await self._connection.send(question.reply)

        return await self._connection.subscribe(subject, consider)

    @asynccontextmanager
    async def answering(
        self, subject: str, says_yes: Callable[[str, str], bool]
    ) -> AsyncIterator[None]:
        subscription = await self.answer(subject, says_yes)
        try:
            yield
        finally:
            await self._connection.unsubscribe(subscription)
