"""A loopback TCP proxy that can slow, break or stall the connections through it."""

import asyncio
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress


class Proxy:
    """`async with Proxy(server.port) as proxy`, then connect to `proxy.port` or `proxy.url`.

    `latency` is the seconds that it adds to a round trip, and `bytes_per_second` holds each way for
    all connections together. Both may be changed as it runs. `round_trips` counts the bursts of
    requests that open a connection or follow a reply.
    """

    def __init__(self, target_port, *, latency=0, bytes_per_second=None):
        self.latency = latency
        self.bytes_per_second = bytes_per_second
        self.round_trips = 0
        self._target_port = target_port
        self._requests, self._replies = _Direction(), _Direction()
        self._connections = set()  # a task for each
        self.flow()

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.port = self._listener.sockets[0].getsockname()[1]
        self.url = f"nats://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        self.cut()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def cut(self):
        """Abort every connection, and lose what it held. New ones are still accepted."""
        for connection in self._connections:
            connection.cancel()

    def stall(self, *, only_replies=False):
        """Hold bytes back, on new connections too, and tell neither end."""
        self._replies.flowing.clear()
        if not only_replies:
            self._requests.flowing.clear()

    def flow(self):
        """Release what was held, in order."""
        self._requests.flowing.set()
        self._replies.flowing.set()

    def _accept(self, reader, writer):
        def forget(connection):
            self._connections.discard(connection)
            writer.transport.abort()

        connection = asyncio.create_task(self._relay(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(forget)
        if not self._listener.is_serving():
            connection.cancel()

    async def _relay(self, from_client, to_client):
        try:
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self._target_port)
        except OSError:
            return
        is_clients_turn = True

        def on_request():
            nonlocal is_clients_turn
            self.round_trips += is_clients_turn
            is_clients_turn = False

        def on_reply():
            nonlocal is_clients_turn
            is_clients_turn = True

        try:
            async with asyncio.TaskGroup() as copying:
                for reader, writer, direction, on_data in (
                    (from_client, to_server, self._requests, on_request),
                    (from_server, to_client, self._replies, on_reply),
                ):
                    in_flight = asyncio.Queue(64)  # bounded, so that a stall reaches the sender
                    copying.create_task(self._receive(reader, in_flight, on_data))
                    copying.create_task(self._deliver(in_flight, writer, direction))
        finally:
            to_server.transport.abort()

    async def _receive(self, reader, in_flight, on_data):
        # On a slow link the pieces are small, so that bytes keep arriving.
        with suppress(OSError):
            while data := await reader.read(4096 if self.bytes_per_second else 65_536):
                on_data()
                await in_flight.put((time.monotonic() + self.latency / 2, data))
        await in_flight.put((time.monotonic() + self.latency / 2, b""))

    async def _deliver(self, in_flight, writer, direction):
        while True:
            due, data = await in_flight.get()
            if self.bytes_per_second:
                due = direction.book(due, len(data) / self.bytes_per_second)
            if (early := due - time.monotonic()) > 0:
                await asyncio.sleep(early)
            await direction.flowing.wait()  # a stall hides a hang-up too
            if not data:
                return writer.close()
            if not writer.is_closing():
                writer.write(data)
                with suppress(OSError):
                    await writer.drain()


class _Direction:
    """One way through the proxy, which all its connections share."""

    def __init__(self):
        self.flowing = asyncio.Event()
        self._free_at = 0

    def book(self, earliest, seconds):
        """Take the link for so long, and return when that ends."""
        self._free_at = max(self._free_at, earliest) + seconds
        return self._free_at


@contextmanager
def proxy_in_thread(target_port, **settings):
    """A `Proxy` on a loop of its own, for a caller that blocks. Use only its attributes."""
    started, finished = Future(), Future()

    async def serve():
        async with Proxy(target_port, **settings) as proxy:
            started.set_result(proxy)
            await asyncio.wrap_future(finished)

    with ThreadPoolExecutor(1) as thread:
        serving = thread.submit(asyncio.run, serve())
        try:
            wait([started, serving], return_when=FIRST_COMPLETED)
            yield started.result() if started.done() else serving.result()
        finally:
            finished.set_result(None)
