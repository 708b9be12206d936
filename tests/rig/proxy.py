"""A loopback TCP proxy that can break or stall the connections through it."""

import asyncio
from contextlib import suppress


class Proxy:
    """`async with Proxy(server.port) as proxy`, then connect to `proxy.url`."""

    def __init__(self, target_port):
        self._target_port = target_port
        self._requests_flow = asyncio.Event()
        self._replies_flow = asyncio.Event()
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
        self._replies_flow.clear()
        if not only_replies:
            self._requests_flow.clear()

    def flow(self):
        """Release what was held, in order."""
        self._requests_flow.set()
        self._replies_flow.set()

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
        try:
            async with asyncio.TaskGroup() as directions:
                directions.create_task(_copy(from_client, to_server, self._requests_flow))
                directions.create_task(_copy(from_server, to_client, self._replies_flow))
        finally:
            to_server.transport.abort()


async def _copy(reader, writer, flowing):
    with suppress(OSError):
        while data := await reader.read(65_536):
            await flowing.wait()
            writer.write(data)
            await writer.drain()
    await flowing.wait()  # a stall hides a hang-up too
    writer.close()
