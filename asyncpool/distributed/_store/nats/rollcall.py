"""Asks the app's other processes a question, which only those with something to say answer."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from itertools import count
from typing import Final

from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from asyncpool.distributed._store.nats.connection import Connection
from asyncpool.distributed.waiting import wait_at_most

TIME_TO_ANSWER: Final = 1.0
TIME_FOR_THE_IDLE: Final = 0.25  # where nothing says how many should answer
Reply = Callable[[str, str], bytes | bool]  # to a subject and a question. False is no answer.


class RollCall:
    def __init__(self, connection: Connection, replies: str) -> None:
        self._connection = connection
        # Under the app's own subjects, as a user may not publish to another's inbox.
        self._replies = f"{replies}.{uuid.uuid4().hex}"
        self._numbers = count()
        self._open: dict[str, Callable[[Msg], None]] = {}  # by the subject of the answer

    async def anyone(self, subject: str, question: str) -> bool:
        return bool(await self.ask(subject, question, bool))

    async def tell(self, subject: str, news: str) -> None:
        await self._connection.send(subject, news.encode())

    async def ask(
        self,
        subject: str,
        question: str,
        suffice: Callable[[list[bytes]], bool],
        at_least: float = 0,
        at_most: float = TIME_TO_ANSWER,
    ) -> list[bytes]:
        """The answers, once they suffice and `at_least` seconds have passed, or the time is up."""
        answers: list[bytes] = []
        enough, noop = asyncio.Event(), asyncio.Event()

        def hear(message: Msg) -> None:
            if message.headers:  # a status: the server says that nobody listens
                noop.set()
            else:
                answers.append(message.data)
            if message.headers or suffice(answers):
                enough.set()

        if (number := next(self._numbers)) == 0:
            await self._connection.subscribe(f"{self._replies}.*", self._hear)
        self._open[reply := f"{self._replies}.{number}"] = hear
        try:
            await self._connection.send(subject, question.encode(), reply)
            if at_least:
                await wait_at_most(noop, at_least)
            if not (at_least and suffice(answers)):
                await wait_at_most(enough, at_most - at_least)
        finally:
            del self._open[reply]
        return answers

    async def _hear(self, message: Msg) -> None:
        if hear := self._open.get(message.subject):
            hear(message)

    async def answer(self, subject: str, reply: Reply) -> Subscription:
        """From now on."""

        async def consider(question: Msg) -> None:
            answer = reply(question.subject, question.data.decode())
            if question.reply and answer is not False:
                await self._connection.send(question.reply, b"" if answer is True else answer)

        return await self._connection.subscribe(subject, consider)

    @asynccontextmanager
    async def answering(self, subject: str, reply: Reply) -> AsyncIterator[None]:
        subscription = await self.answer(subject, reply)
        try:
            yield
        finally:
            await self._connection.unsubscribe(subscription)
