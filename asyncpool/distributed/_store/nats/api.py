"""JetStream's requests.

nats-py's own wrappers drop the settings that they do not know, so that an update would undo an
operator's, and they cannot bound or repeat a request.
"""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, Awaitable
from contextlib import AbstractAsyncContextManager, nullcontext
from datetime import datetime
from functools import partial
from math import inf
from typing import Any, Final, TypeVar

import msgspec
import nats.errors

from asyncpool.distributed._store.nats.connection import Connection
from asyncpool.distributed._store.nats.names import Stream
from asyncpool.distributed._store.retries import PATIENCE, TransientError
from asyncpool.distributed.errors import BrokerError

T = TypeVar("T")
Config = dict[str, Any]

# The server's error codes.
NOT_ENABLED: Final = frozenset({10039, 10076})
ACCOUNT_FULL: Final = 10002
SERVER_FULL: Final = 10023
NOT_FOUND: Final = frozenset({10014, 10037, 10043, 10059})  # a consumer, a message, a stream
# Besides every 429 and 503: no peers yet, no leader, offline, or the same id still in flight.
PASSING: Final = frozenset({10005, 10009, 10118, 10119, 10158, 10194, 10195})

BULKY: Final = 16 * 1024
BULKY_BYTES_AT_ONCE: Final = 16 * 1024 * 1024  # a server hangs up on a client that is 64 MB behind


class Refused(BrokerError):
    def __init__(self, description: str, code: int = 0) -> None:
        super().__init__(description)
        self.code = code


class StoreFull(Refused):
    def __str__(self) -> str:
        return f"the storage of NATS is full: {super().__str__()}"


class Stored(msgspec.Struct):
    subject: str
    seq: int
    data: bytes = b""
    hdrs: bytes = b""
    time: str = ""

    @property
    def stored_at(self) -> float:
        return datetime.fromisoformat(self.time).timestamp()

    @property
    def headers(self) -> dict[str, str]:
        return dict(re.findall(r"\n([\w-]+): *([^\r]*)", self.hdrs.decode(errors="replace")))


class StreamState(msgspec.Struct):
    messages: int
    first_seq: int
    last_seq: int


class StreamInfo(msgspec.Struct):
    config: Config
    state: StreamState


class Position(msgspec.Struct):
    stream_seq: int


class ConsumerInfo(msgspec.Struct):
    config: Config
    delivered: Position
    ack_floor: Position
    num_ack_pending: int
    num_pending: int


class _Error(msgspec.Struct):
    code: int
    err_code: int = 0
    description: str = ""


class _Reply(msgspec.Struct):
    error: _Error | None = None
    seq: int = 0  # of a message that was published
    message: Stored | None = None


_decode_reply: Final = msgspec.json.Decoder(_Reply).decode


class JetStream:
    def __init__(self, connection: Connection, domain: str | None) -> None:
        self.prefix = "$JS.API" if domain is None else f"$JS.{domain}.API"
        self._domain = domain
        self._connection = connection
        self._bulky = asyncio.Semaphore(max(1, BULKY_BYTES_AT_ONCE // connection.max_payload))

    async def check_enabled(self) -> None:
        async def attempt() -> None:
            try:
                await self._request(f"{self.prefix}.INFO", b"")
            except TransientError as error:
                cause = error.__cause__
                if not isinstance(cause, nats.errors.NoRespondersError) and not (
                    isinstance(cause, Refused) and cause.code in NOT_ENABLED
                ):
                    raise
                raise BrokerError(
                    f"no JetStream answers in the domain {self._domain!r}"
                    if self._domain
                    else "this NATS server or account has no JetStream: start it with -js or, "
                    'behind a leaf node, pass nats_options={"domain": ...}'
                ) from None

        await self._connection.with_retries(attempt)

    async def call(
        self, verb: str, body: Config | None = None, patience: float = PATIENCE
    ) -> bytes:
        data = b"" if body is None else json.dumps(body).encode()
        request = partial(self._request, f"{self.prefix}.{verb}", data)
        return (await self._connection.with_retries(request, patience))[1]

    async def stream(self, stream: Stream, patience: float = PATIENCE) -> StreamInfo | None:
        return await self._describe(f"STREAM.INFO.{stream.name}", StreamInfo, patience)

    async def consumer(self, stream: Stream, name: str) -> ConsumerInfo | None:
        return await self._describe(f"CONSUMER.INFO.{stream.name}.{name}", ConsumerInfo)

    async def publish_once(
        self, subject: str, data: bytes, headers: dict[str, str] | None = None
    ) -> int:
        """One try, for `Connection.with_retries`. Returns the message's sequence number."""
        if self._domain and subject.startswith("$KV."):  # these do not cross a leaf node
            subject = f"{self.prefix}.{subject}"
        async with self._turn_for(len(data)):
            return (await self._request(subject, data, headers))[0].seq

    async def publish(
        self, subject: str, data: bytes, headers: dict[str, str] | None = None
    ) -> int:
        return await self._connection.with_retries(
            partial(self.publish_once, subject, data, headers), inf
        )

    async def last(
        self, stream: Stream, handle: str, size: float = inf, patience: float = inf
    ) -> Stored | None:
        """`size` is the most bytes that the message is expected to have."""
        return await self._get(stream, {"last_by_subj": stream.subject(handle)}, size, patience)

    async def at(self, stream: Stream, seq: int, size: float = inf) -> Stored | None:
        return await self._get(stream, {"seq": seq}, size)

    async def walk(
        self, stream: Stream, after: int = 0, patience: float = inf
    ) -> AsyncGenerator[Stored, None]:
        query = {"seq": after + 1, "next_by_subj": ">"}
        while found := await self._get(stream, query, inf, patience):
            query["seq"] = found.seq + 1
            yield found

    async def delete(self, stream: Stream, seq: int) -> None:
        which = {"seq": seq, "no_erase": True}
        try:
            await _if_found(self.call(f"STREAM.MSG.DELETE.{stream.name}", which))
        except Refused:
            if await self.at(stream, seq) is not None:  # the code for "already gone" varies
                raise

    async def _describe(self, verb: str, kind: type[T], patience: float = PATIENCE) -> T | None:
        """Of something that is being deleted, a server may send neither a config nor an error."""
        data = await _if_found(self.call(verb, patience=patience))
        return msgspec.json.decode(data, type=kind) if data and b'"config"' in data else None

    def _turn_for(self, size: float) -> AbstractAsyncContextManager[None]:
        return self._bulky if size > BULKY else nullcontext()

    async def _get(
        self, stream: Stream, query: Config, size: float, patience: float = inf
    ) -> Stored | None:
        # Not a direct get, which a replica that lags behind may answer.
        subject, body = f"{self.prefix}.STREAM.MSG.GET.{stream.name}", json.dumps(query).encode()

        async def attempt() -> Stored | None:
            async with self._turn_for(size):
                return (await self._request(subject, body))[0].message

        return await _if_found(self._connection.with_retries(attempt, patience))

    async def _request(
        self, subject: str, data: bytes, headers: dict[str, str] | None = None
    ) -> tuple[_Reply, bytes]:
        answer = (await self._connection.request(subject, data, headers)).data
        reply = _decode_reply(answer)
        if (error := reply.error) is None:
            return reply, answer
        if error.err_code in (ACCOUNT_FULL, SERVER_FULL):
            raise StoreFull(error.description, error.err_code)
        refusal = Refused(error.description, error.err_code)
        if error.code in (429, 503) or error.err_code in PASSING:
            raise TransientError(error.description) from refusal
        raise refusal


async def _if_found(request: Awaitable[T]) -> T | None:
    try:
        return await request
    except Refused as error:
        if error.code in NOT_FOUND:
            return None
        raise
