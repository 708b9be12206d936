"""The gaps in nats-py, filled. No other module touches its private parts."""

import asyncio
from collections import UserString
from pathlib import Path
from typing import Any

import nats.errors
from nats.aio.client import Client


class NatsClient(Client):
    def abort(self) -> None:
        """Closing a socket waits for its unsent bytes, which a dead server never takes."""
        if writer := getattr(self._transport, "_io_writer", None):
            writer.transport.abort()

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        # An account's own limit comes in a second INFO, after the handshake.
        self._max_payload = info.get("max_payload", self._max_payload)
        await super()._process_info(info, initial_connection)

    def _notify_connection_lost(self) -> None:
        super()._notify_connection_lost()
        for answer in self._resp_map.values():  # or each would sit out its timeout
            if not answer.done():
                answer.set_exception(nats.errors.Error("the connection was lost"))
                answer.exception()  # its request may have been cancelled


class CredentialsFile(UserString):
    """Read at each connect. nats-py's own reading trips on CRLF, and never ends without a JWT."""

    def __init__(self, path: str | Path) -> None:
        self._path = Path(path)

    @property
    def data(self) -> str:  # type: ignore[override]
        text = self._path.read_text(errors="replace")
        if "BEGIN NATS USER JWT" not in text or "BEGIN USER NKEY SEED" not in text:
            raise nats.errors.Error(f"{self._path} needs both a user JWT and an nkey seed")
        return text


class Cancellable:
    """nats-py swallows a cancellation that finds it flushing, as Python 3.11's wait_for can."""

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task, self._cancels = task, task.cancelling()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._task.cancelling() > self._cancels and kind is not asyncio.CancelledError:
            raise asyncio.CancelledError
