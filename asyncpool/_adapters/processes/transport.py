"""The socket between a parent and its child, and the messages on it.

Messages are tuples of plain values, sent in batches. Users' objects are pickled apart, into bytes,
so that one which fails to load fails nothing else.
"""

from __future__ import annotations

import asyncio
import pickle
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any, Final, TypeAlias

from asyncpool._base.spawn import die

Message: TypeAlias = tuple[Any, ...]

# To a child, with what follows each:
SET_UP: Final = 0  # the lifespan, or None
LOGGERS: Final = 1  # the parent's logging settings
PLAIN: Final = 2  # a call's id, its name, its function and its arguments
ASYNC: Final = 3  # the same
CANCEL: Final = 4  # a call's id
PING: Final = 5
STOP: Final = 6

# From a child:
VALUE: Final = 7  # a call's id and its result
ERROR: Final = 8  # a call's id and its error
CANCELLED: Final = 9  # a call's id and None
HELLO: Final = 10  # what its main module defines
READY: Final = 11
FAILED_TO_START: Final = 12  # the lifespan's error
LIFESPAN_ENDED: Final = 13  # the same, once it was entered
IMPORTING: Final = 14  # whether it now loads a function for the first time
RECORD: Final = 15  # the id of the call that made it or None, and a log record
PONG: Final = 16
ENDINGS: Final = (VALUE, ERROR, CANCELLED)

MOST_IN_A_BATCH: Final = 64  # so that one side works on a batch while the other makes the next
LARGE: Final = 1 << 20  # bytes

_LENGTH: Final = struct.Struct("!Q")


def frame(batch: list[Message]) -> list[bytes]:
    """The pieces to write. A large batch is not copied to put its length in front."""
    body = pickle.dumps(batch, pickle.HIGHEST_PROTOCOL)
    head = _LENGTH.pack(len(body))
    return [head + body] if len(body) < LARGE else [head, body]


class FrameReader:
    """Turns a stream of bytes back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        """The messages that `data` completes."""
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            messages += pickle.loads(memoryview(buffer)[_LENGTH.size : end])
            del buffer[:end]
        return messages


class ParentTransport(asyncio.Protocol):
    """The parent's end. It never blocks, so the pair cannot deadlock.

    It keeps the child's end open too, to learn what a dead child had not yet read.
    """

    _transport: asyncio.Transport

    def __init__(self, receive: Callable[[list[Message]], None]) -> None:
        self._ours, self.theirs = socket.socketpair()
        self.written = 0  # bytes, and so where the next batch will start
        self._receive = receive
        self._loop = asyncio.get_running_loop()
        self._reader = FrameReader()
        self._batch: list[Message] = []
        self._is_open = False
        self._lost: asyncio.Future[None] = self._loop.create_future()

    async def open(self) -> None:
        await self._loop.connect_accepted_socket(lambda: self, self._ours)

    def send(self, message: Message) -> None:
        """Send a message with the others of this loop step."""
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
            for piece in frame(batch):
                self.written += len(piece)
                self._transport.write(piece)

    async def drain(self) -> int:
        """Receive a dead child's last messages. Returns how many of our bytes it had read."""
        self._is_open = False
        read = self.written - self._transport.get_write_buffer_size()
        self.theirs.setblocking(False)
        with suppress(OSError):
            while unread := self.theirs.recv(LARGE):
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


CHUNK: Final = 1 << 16  # bytes; `malloc` serves this much without a system call
LONGEST_HOLD: Final = 0.002  # seconds for which a reply waits for others to go with it
FOR_EVER: Final = 2_000_000  # seconds; the most that a socket takes


class ChildTransport:
    """The child's end, for any thread. Writing blocks, so a child cannot outrun its parent."""

    def __init__(self, end: socket.socket, loop: asyncio.AbstractEventLoop, pause: float) -> None:
        end.set_inheritable(False)
        # One socket in three modes. A timeout lets Python block on what the loop needs unblocked.
        self._for_loop, self._for_reading, self._for_writing = end, end.dup(), end.dup()
        self._for_loop.setblocking(False)
        self._for_reading.settimeout(pause)
        self._for_writing.settimeout(FOR_EVER)
        self._loop = loop
        self._reader = FrameReader()
        self._batch: list[Message] = []
        self._held_since = 0.0
        self._lock = threading.RLock()
        self._is_writing = False

    async def receive(self) -> list[Message]:
        return self._messages(await self._loop.sock_recv(self._for_loop, CHUNK))

    def receive_blocking(self) -> list[Message] | None:
        """Wait for messages outside the loop. None if nothing came for `pause` seconds."""
        try:
            return self._messages(self._for_reading.recv(CHUNK))
        except TimeoutError:
            return None

    def send(self, message: Message) -> None:
        """Send a message from the loop, with the others of this step."""
        with self._lock:
            batch = self._batch
            batch.append(message)
            if len(batch) == 1:
                self._held_since = monotonic()
                self._loop.call_soon(self.flush)
            elif len(batch) >= MOST_IN_A_BATCH or monotonic() > self._held_since + LONGEST_HOLD:
                self.flush()

    def send_now(self, message: Message) -> None:
        with self._lock:
            self._batch.append(message)
            self.flush()

    def flush(self) -> None:
        with self._lock:
            if self._is_writing:
                return  # a finaliser or a signal handler has logged, and the loop below sends that
            self._is_writing = True
            try:
                while self._batch:
                    batch, self._batch = self._batch, []
                    for piece in frame(batch):
                        self._for_writing.sendall(piece)
            except BaseException:
                die()  # nothing that followed half a message could be read
            self._is_writing = False

    def close(self) -> None:
        for end in self._for_loop, self._for_reading, self._for_writing:
            end.close()

    def _messages(self, data: bytes) -> list[Message]:
        if not data:
            die()
        return self._reader.feed(data)
