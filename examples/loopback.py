"""A tiny HTTP server that keeps the examples offline."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

# (path, body) -> (status, headers, body)
Handler = Callable[[str, bytes], Awaitable[tuple[int, dict[str, str], str]]]


@asynccontextmanager
async def serve(handler: Handler) -> AsyncIterator[str]:
    """Serve on a free loopback port, and give its URL."""
    connections = set()

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            start, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            sent = dict(line.lower().split(": ", 1) for line in lines)
            body = await reader.readexactly(int(sent.get("content-length", 0)))
            status, headers, text = await handler(start.split()[1], body)
            head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            writer.write(f"HTTP/1.1 {status} -\r\nConnection: close\r\n{head}\r\n{text}".encode())

    def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connections.add(task := asyncio.create_task(answer(reader, writer)))
        task.add_done_callback(lambda _: (connections.remove(task), writer.close()))

    async with await asyncio.start_server(connected, "127.0.0.1", 0) as server:
        try:
            yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            for task in connections:
                task.cancel()
