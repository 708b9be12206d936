"""Treats each attempt as Django treats a request, wherever Django is set up.

Its connections belong to threads, so each is closed in the thread that used it.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from asyncpool._base.carried import AROUND_BLOCKING


def is_set_up() -> bool:
    registry = getattr(sys.modules.get("django.apps"), "apps", None)
    return registry is not None and bool(registry.ready)


@contextmanager
def like_a_request(_: object) -> Iterator[None]:
    """The async ORM gets a thread for this attempt alone, as under ASGI."""
    from asgiref.sync import SyncToAsync, ThreadSensitiveContext
    from django.db import connections

    # What `async with` does, but for its wait: a cancelled task's query may run on.
    SyncToAsync.thread_sensitive_context.set(context := ThreadSensitiveContext())
    AROUND_BLOCKING.set(_with_fresh_connections)
    try:
        yield
    finally:
        if (thread := SyncToAsync.context_to_thread_executor.pop(context, None)) is not None:
            thread.submit(connections.close_all)
            thread.shutdown(wait=False)


def _with_fresh_connections(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _close_old_connections()
    try:
        return fn(*args, **kwargs)
    finally:
        _close_old_connections()


def _close_old_connections() -> None:
    if not is_set_up():  # in a process whose function does not use Django
        return
    from django.db import close_old_connections, connections, reset_queries

    reset_queries()
    close_old_connections()
    vars(_per_thread).setdefault("kept", _Kept()).connections = connections.all(True)


class _Kept:
    """What CONN_MAX_AGE keeps open, which is closed when its thread has idled and ends."""

    connections: Sequence[Any] = ()

    def __del__(self) -> None:
        for connection in self.connections:
            with suppress(Exception):  # in a fork, Django refuses to close another thread's
                connection.close()


_per_thread = threading.local()
