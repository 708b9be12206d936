"""The context manager around a child's calls."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from contextvars import Context

from asyncpool._adapters.processes.execution import run_to_end
from asyncpool._base.detached import detach


class Lifespan:
    """An async one is entered and left in one task, as cancel scopes and task groups need.

    `on_error` gets what it raises once it has been entered, which may be long before `leave`.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        context: Context,
        on_error: Callable[[BaseException], None],
    ) -> None:
        self._loop = loop
        self._context = context
        self._on_error = on_error
        self._manager: AbstractContextManager[object] | None = None
        self._holder: asyncio.Task[None] | None = None
        self._entered: asyncio.Future[BaseException | None] = loop.create_future()
        self._over = asyncio.Event()

    def enter(self, manager: object) -> None:
        if isinstance(manager, AbstractAsyncContextManager):
            self._holder = self._loop.create_task(self._hold(manager), context=self._context)
            detach(self._holder)
            if (error := run_to_end(self._entered)) is not None:
                raise error
        elif isinstance(manager, AbstractContextManager):
            self._context.run(manager.__enter__)
            self._manager = manager
        else:
            if asyncio.iscoroutine(manager):
                manager.close()
            raise TypeError(
                f"lifespan() returned {type(manager).__name__}, not a context manager: "
                "use contextlib.contextmanager or asynccontextmanager"
            )

    def leave(self) -> None:
        self._over.set()
        try:
            if self._holder is not None:
                run_to_end(self._holder)
            elif self._manager is not None:
                self._context.run(self._manager.__exit__, None, None, None)
        except BaseException as error:
            self._on_error(error)

    async def _hold(self, manager: AbstractAsyncContextManager[object]) -> None:
        try:
            async with manager:
                self._entered.set_result(None)
                await self._over.wait()
        except BaseException as error:
            (self._on_error if self._entered.done() else self._entered.set_result)(error)
