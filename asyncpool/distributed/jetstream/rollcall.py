"""Asks the app's other processes a question, which only those who would say yes answer."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Final

from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from asyncpool.distributed.jetstream.connection import Connection
from asyncpool.distributed.waiting import wait_at_most

TIME_TO_ANSWER: Final = 1.0


class RollCall:
    def __init__(self, connection: Connection, replies: str) -> None:
        self._connection = connection
        self._replies = replies  # the app's own, as a user may not publish to another's inbox

    async def anyone(self, subject: str, question: str) -> bool:
        answered, yes = asyncio.Event(), False

        async def hear(answer: Msg) -> None:
            nonlocal yes
            yes |= not answer.headers  # a status is the server's word that nobody listens
            answered.set()

        reply = f"{self._replies}.{uuid.uuid4().hex}"
        subscription = await self._connection.subscribe(reply, hear)
        try:
            await self._connection.send(subject, question.encode(), reply)
            await wait_at_most(answered, TIME_TO_ANSWER)
        finally:
            await self._connection.unsubscribe(subscription)
        return yes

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
