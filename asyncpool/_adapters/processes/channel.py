"""The parent's end of the socket to a child. It never blocks, so the pair cannot deadlock."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

from asyncpool._adapters.processes import wire
from asyncpool._adapters.processes.wire import MOST_IN_A_BATCH, Message


class Channel(asyncio.Protocol):
    """It keeps the child's end open too, to learn what a dead child had not yet read."""

    _transport: asyncio.Transport

    def __init__(self, receive: Callable[[list[Message]], None]) -> None:
        self._ours, self.theirs = socket.socketpair()
        self.written = 0  # bytes, and so where the next batch will start
        self._receive = receive
        self._loop = asyncio.get_running_loop()
        self._reader = wire.Reader()
        self._batch: list[Message] = []
        self._is_open = False
        self._lost: asyncio.Future[None] = self._loop.create_future()

    async def open(self) -> None:
        await self._loop.connect_accepted_socket(lambda: self, self._ours)

    def send(self, message: Message) -> None:
        """With the others of this loop step."""
        if not self._batch:
            self._loop.call_soon(self.flush)
        self._batch.append(message)
        if len(self._batch) >= MOST_IN_A_BATCH:
            self.flush()

    def send_now(self, message: Message) -> None:
        self._batch.append(message)
        self.flush()

    def flush(self) -> None:
        batch, self._batch = self._batch, []
        if batch and self._is_open:
            for piece in wire.frame(batch):
                self.written += len(piece)
                self._transport.write(piece)

    async def drain(self) -> int:
        """Receive a dead child's last messages. Returns how many of our bytes it had read."""
        self._is_open = False
        read = self.written - self._transport.get_write_buffer_size()
        self.theirs.setblocking(False)
        with suppress(OSError):
            while unread := self.theirs.recv(wire.LARGE):
                read -= len(unread)
        with suppress(OSError):  # unlike closing, this works while the child's forks live on
            self.theirs.shutdown(socket.SHUT_WR)
        await self._lost
        return read

    def close(self) -> None:
        self._ours.close()
        self.theirs.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]
        self._is_open = True

    def data_received(self, data: bytes) -> None:
        self._receive(self._reader.feed(data))

    def eof_received(self) -> None:
        self._transport.abort()

    def connection_lost(self, _: Exception | None) -> None:
        self._is_open = False
        self._lost.set_result(None)
