"""A child's end of the socket. Writing blocks, so a child cannot outrun its parent."""

import asyncio
import socket
import threading
from time import monotonic
from typing import Final

from asyncpool._adapters.processes import wire
from asyncpool._adapters.processes.wire import MOST_IN_A_BATCH, Message
from asyncpool._base.lifeline import die

CHUNK: Final = 1 << 16  # bytes; `malloc` serves this much without a system call
LONGEST_HOLD: Final = 0.002  # seconds for which a reply waits for others to go with it
FOR_EVER: Final = 2_000_000  # seconds; the most that a socket takes


class Pipe:
    """Any thread may send."""

    def __init__(self, end: socket.socket, loop: asyncio.AbstractEventLoop, pause: float) -> None:
        end.set_inheritable(False)
        # One socket in three modes. A timeout lets Python block on what the loop needs unblocked.
        self._for_loop, self._for_reading, self._for_writing = end, end.dup(), end.dup()
        self._for_loop.setblocking(False)
        self._for_reading.settimeout(pause)
        self._for_writing.settimeout(FOR_EVER)
        self._loop = loop
        self._reader = wire.Reader()
        self._batch: list[Message] = []
        self._held_since = 0.0
        self._lock = threading.RLock()
        self._is_writing = False

    async def receive(self) -> list[Message]:
        return self._messages(await self._loop.sock_recv(self._for_loop, CHUNK))

    def receive_blocking(self) -> list[Message] | None:
        """None if nothing came for `pause` seconds."""
        try:
            return self._messages(self._for_reading.recv(CHUNK))
        except TimeoutError:
            return None

    def send(self, message: Message) -> None:
        """From the loop, with the others of this step."""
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
                    for piece in wire.frame(batch):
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
