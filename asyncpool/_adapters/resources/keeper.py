"""One resource, which a task of its own opens, holds and closes."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from asyncpool._base.alarm import Alarm
from asyncpool._base.detached import detach
from asyncpool._base.log import EXITS
from asyncpool._base.names import name_of
from asyncpool._base.settings import ErrorFilter


@dataclass(frozen=True)
class Settings:
    open: Callable[[], AbstractAsyncContextManager[Any]]
    size: int
    max_uses: int | None
    max_idle: float | None
    discard_on: ErrorFilter
    startup: float | None
    cleanup: float | None


class Keeper:
    """No borrower's cancellation reaches its task, so it is closed once, where it was opened."""

    value: Any

    def __init__(
        self,
        settings: Settings,
        context: Context,
        on_open: Callable[["Keeper"], None],
        on_end: Callable[["Keeper", Exception | None], None],
    ) -> None:
        self.has_opened = False
        self.uses = 0
        self.idle_alarm = Alarm()
        self._settings = settings
        self._on_open = on_open
        self._retired = asyncio.Event()
        self._task = asyncio.create_task(self._keep(), name="asyncpool resource", context=context)
        self._task.add_done_callback(lambda _: on_end(self, self._error()), context=context)
        detach(self._task)  # a loop that ends must first let the borrowers clean up

    @property
    def is_usable(self) -> bool:
        return not self._retired.is_set()

    def retire(self) -> None:
        if self.is_usable and not self.has_opened:
            self._task.cancel()
        self._retired.set()
        self.idle_alarm.unset()

    def cut_short(self) -> None:
        self._retired.set()
        self._task.cancel()

    async def _keep(self) -> None:
        await asyncio.sleep(0)  # under an eager task factory, until this object is complete
        settings = self._settings
        try:
            async with asyncio.timeout(settings.startup) as limit, self._manager() as self.value:
                if limit.expired():
                    raise TimeoutError  # it swallowed the cancellation
                limit.reschedule(None)
                self.has_opened = True
                try:
                    if self.is_usable:
                        self._on_open(self)
                    await self._retired.wait()
                finally:
                    self._retired.set()  # it may be the resource itself that ends this
                    if settings.cleanup is not None:
                        limit.reschedule(asyncio.get_running_loop().time() + settings.cleanup)
        except TimeoutError as error:
            if not limit.expired():
                raise
            step, setting = ("closing", "cleanup") if self.has_opened else ("opening", "startup")
            took = f"took over {setting}={getattr(settings, setting):g} s"
            raise TimeoutError(f"{step} {name_of(settings.open)}() {took}") from error

    def _manager(self) -> AbstractAsyncContextManager[Any]:
        manager: object = self._settings.open()
        if isinstance(manager, AbstractAsyncContextManager):
            return manager
        if asyncio.iscoroutine(manager):
            manager.close()
        raise TypeError(
            f"{name_of(self._settings.open)}() returned {type(manager).__name__}, not an async "
            "context manager: use contextlib.asynccontextmanager"
        )

    def _error(self) -> Exception | None:
        error = None if self._task.cancelled() else self._task.exception()
        if isinstance(error, Exception):
            return error
        if self.has_opened or not self.is_usable or isinstance(error, EXITS):
            return None
        return RuntimeError(f"{name_of(self._settings.open)}() was cancelled as it opened")
