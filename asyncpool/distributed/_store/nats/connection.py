"""The connection to NATS, and requests that ride out its interruptions."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Any, Final

import nats.errors
import nkeys
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from asyncpool._base.log import log
from asyncpool.distributed._store.nats.client import Cancellable, CredentialsFile, NatsClient
from asyncpool.distributed._store.nats.names import HEADROOM
from asyncpool.distributed._store.retries import RETRY_EVERY, Retrier, TransientError
from asyncpool.distributed.errors import BrokerError, Disconnected

REQUEST_TIMEOUT: Final = 5.0
LONGEST_SILENCE: Final = 5.0  # then the server counts as dead
SMALLEST_PAYLOAD: Final = 2 * HEADROOM
# What nats-py raises when the connection is down. RuntimeError is uvloop's, for a lost socket.
_DOWN: Final = (nats.errors.Error, OSError, RuntimeError)


class Connection:
    def __init__(self) -> None:
        self.client = NatsClient()
        self.on_reconnect: list[Callable[[], None]] = []
        self.reconnected_at = -inf
        self.with_retries = Retrier("NATS").with_retries
        self.server_version: tuple[int, ...] = ()
        self.max_payload = 0
        self._last_error: Exception | None = None
        self._denial = ""  # the last thing that this user's permissions did not allow
        self._watchdog: asyncio.Task[None] | None = None  # set while this is open

    async def open(self, url: str, options: Mapping[str, Any], lease: float) -> None:
        servers = [server.strip() for server in url.split(",")]

        async def reconnected() -> None:
            log.info("reconnected to NATS")
            self._greet()
            self.reconnected_at = asyncio.get_running_loop().time()
            for callback in self.on_reconnect:
                callback()
            await _call(options.get("reconnected_cb"))

        async def failed(error: Exception) -> None:
            self._note_error(error, quietly="error_cb" in options)
            await _call(options.get("error_cb"), error)

        settings = {"reconnect_time_wait": RETRY_EVERY, **options}
        settings |= {"reconnected_cb": reconnected, "error_cb": failed, "max_reconnect_attempts": 1}
        # With a buffer, a publish can wait for ever on a dead socket. We bound what is in flight.
        settings["pending_size"] = 0
        if isinstance(credentials := settings.get("user_credentials"), str | Path):
            settings["user_credentials"] = CredentialsFile(credentials)
        try:
            # nats-py fills in a missing scheme or port only for a lone string.
            await self.client.connect(servers if len(servers) > 1 else servers[0], **settings)
            await self.client.flush()  # for the account's max_payload
        except (nats.errors.Error, OSError, ValueError, nkeys.NkeysError) as error:
            cause = self._last_error or error
            # Credentials end at an @. The cause is not chained, as a URL parser may quote them.
            where = url.rpartition("@")[2]
            is_input = isinstance(cause, ValueError | nkeys.NkeysError)
            reason = "not a valid URL, or not a valid key" if is_input else _text(cause)
            raise BrokerError(f"cannot connect to NATS at {where!r}: {reason}") from None
        # A first connection should fail quickly; a lost one is worth waiting for.
        self.client.options["max_reconnect_attempts"] = options.get("max_reconnect_attempts", -1)
        self._greet()
        self._watchdog = asyncio.create_task(self._watch(min(lease / 2, LONGEST_SILENCE)))
        if self.max_payload < SMALLEST_PAYLOAD:
            raise BrokerError(
                f"NATS has a max_payload of {self.max_payload:,} bytes: "
                f"raise it to at least {SMALLEST_PAYLOAD:,}"
            )

    async def close(self) -> None:
        if (watchdog := self._watchdog) is not None:
            self._watchdog = None
            watchdog.cancel()
            await asyncio.wait([watchdog])
        if not await self._answers_ping(2):
            self.client.abort()
        with suppress(*_DOWN):
            await self.client.close()

    @property
    def size_limit(self) -> int:
        """Checked before publishing, since the server hangs up on anything larger."""
        return self.max_payload - HEADROOM

    def check_open(self) -> None:
        if self.client.is_closed:
            cause = self._watchdog and self.client.last_error
            raise Disconnected(f"the connection to NATS is closed{f': {cause}' if cause else ''}")

    async def request(self, subject: str, data: bytes, headers: dict[str, str] | None) -> Msg:
        """One try. Raises `TransientError`, caused by nats-py's error, if there is no answer."""
        self.check_open()
        if not self.client.is_connected:
            raise TransientError("no connection")
        try:
            with Cancellable():
                return await self.client.request(subject, data, REQUEST_TIMEOUT, headers=headers)
        except nats.errors.MaxPayloadError:
            raise BrokerError(f"{len(data):,} bytes are over the max_payload of NATS") from None
        except _DOWN as error:
            self.check_open()
            inbox = self.client.new_inbox().rpartition(".")[0]
            if any(name.lower() in self._denial for name in (f'"{subject}"', f'"{inbox}.')):
                raise BrokerError(f"this user may not do that: {self._denial}") from None
            raise TransientError(_text(error)) from error

    async def send(self, subject: str, data: bytes = b"", reply: str = "") -> None:
        """Publish if the connection is up. Whoever needs the message copes without it."""
        if self.client.is_connected:
            try:
                with Cancellable():
                    await self.client.publish(subject, data, reply)
            except _DOWN:
                pass

    async def subscribe(self, subject: str, on: Callable[[Msg], Awaitable[None]]) -> Subscription:
        self.check_open()
        with Cancellable():
            return await self.client.subscribe(subject, cb=on, pending_bytes_limit=-1)

    async def unsubscribe(self, subscription: Subscription, after: int = 0) -> None:
        with suppress(*_DOWN), Cancellable():
            await subscription.unsubscribe(after)

    def _greet(self) -> None:
        version = self.client.connected_server_version
        self.server_version = (version.major, version.minor, version.patch)
        self.max_payload = self.client.max_payload
        self._last_error = None

    async def _watch(self, silence: float) -> None:
        """Leave a server that has gone quiet. nats-py's own pings would take minutes.

        Any message counts as a sign of life, as a pong can be stuck behind large ones. Time is
        counted in steps, so that a stall of our own loop is not blamed on the server.
        """
        client, step = self.client, silence / 5
        while True:
            heard = dict(client.stats)
            await asyncio.sleep(step)
            if self._has_news(heard):
                continue
            ping = asyncio.create_task(self._answers_ping(10 * silence))
            try:
                for _ in range(3):
                    await asyncio.wait([ping], timeout=step)
                    if ping.done() or self._has_news(heard):
                        break
                else:
                    log.warning("NATS has stopped answering; reconnecting")
                    await client.force_reconnect()
                    client.abort()
            finally:
                ping.cancel()

    def _has_news(self, since: Mapping[str, int]) -> bool:
        stats = self.client.stats
        changed = any(stats[count] != since[count] for count in ("in_msgs", "reconnects"))
        return changed or not self.client.is_connected

    async def _answers_ping(self, seconds: float) -> bool:
        with suppress(*_DOWN):
            if self.client.is_connected:
                async with asyncio.timeout(seconds):
                    with Cancellable():
                        await self.client.flush()
                return True
        return False

    def _note_error(self, error: Exception, quietly: bool) -> None:
        is_open, last = self._watchdog is not None, self._last_error
        if "permissions violation" in str(error):
            self._denial = str(error)
        if is_open and not quietly and type(error) is not type(last):  # once, not once a try
            log.warning("trouble with NATS", error=_text(error))
        if is_open or not isinstance(last, nats.errors.Error):
            self._last_error = error  # a refusal says more than the reset that follows it


async def _call(callback: Callable[..., Awaitable[None]] | None, *args: object) -> None:
    if callback is not None:
        await callback(*args)


def _text(error: Exception) -> str:
    return str(error) or type(error).__name__
