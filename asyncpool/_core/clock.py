"""The loop that a pool belongs to, and its time."""

from __future__ import annotations

import asyncio
import threading
import time
from typing import TYPE_CHECKING, Final

from asyncpool._base.cpython import running_loop

if TYPE_CHECKING:
    from asyncpool._core.pool import PoolCore

# Every method of it raises.
_NO_LOOP: Final = asyncio.AbstractEventLoop()  # type: ignore[abstract]


class Clock:
    """Binds a pool to one loop at a time, and reads that loop's clock."""

    def __init__(self, core: PoolCore) -> None:
        self._core = core
        self.loop: asyncio.AbstractEventLoop = _NO_LOOP  # until `bind`
        self.thread = threading.current_thread()  # that runs the loop
        self.bound_at = 0.0
        self.latest = 0.0  # reading
        self._is_leaving = False
        self._offset = 0.0  # from `time.monotonic`

    def bind(self) -> asyncio.AbstractEventLoop:
        """Bind the pool to the running loop, or check that it is bound to it."""
        loop = running_loop()
        if loop is self.loop:
            return self.loop
        if self._is_bound():
            raise RuntimeError(
                "this pool belongs to another thread or event loop: make a pool for each loop, "
                "or call it through pool.executor(), which starts a loop if the pool has none"
            )
        if loop is None:
            raise RuntimeError("this needs a running event loop: call it from async code")
        self.bound_at = loop.time()
        self._offset = self.bound_at - time.monotonic()
        self.loop, self.thread = loop, threading.current_thread()
        return loop

    def now(self) -> float:
        now = self.loop.time()
        if now != self.latest:  # jobs within one tick of uvloop's clock share one float
            self.latest = now
        return self.latest

    def check_if_bound(self) -> None:
        """Refuse another thread or loop, but allow a call before the pool has one."""
        if self._is_bound():
            self.bind()

    def now_if_bound(self) -> float:
        self.check_if_bound()
        return self.now() if self.has_loop() else self.latest

    def now_from_any_thread(self) -> float:
        if running_loop() is self.loop:
            return self.loop.time()
        return max(time.monotonic() + self._offset, self.latest)

    def bound_loop(self) -> asyncio.AbstractEventLoop | None:
        return self.loop if self._is_bound() else None

    def has_loop(self) -> bool:
        return self.loop is not _NO_LOOP

    def _is_bound(self) -> bool:
        """Whether it has a loop, once it has let go of one that closed, as between two tests."""
        if self.has_loop() and self.loop.is_closed() and not self._is_leaving:
            self._is_leaving = True  # a hook may call the pool meanwhile
            try:
                self._core.shutdown.after_loop_closed()
            finally:
                self.loop, self._is_leaving = _NO_LOOP, False
        return self.has_loop()
