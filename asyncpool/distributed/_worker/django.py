"""Treats each attempt as Django treats a request, wherever Django is set up.

Its connections belong to threads, so each is closed in the thread that used it.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

from asyncpool._base.durable import AROUND_BLOCKING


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


def close_idle_connections() -> None:
    """As a worker stops. Its threads linger, and a test runner could not drop its database."""
    for kept in list(_all_kept):  # in a thread, as Django refuses that on an event loop
        (thread := threading.Thread(target=kept.close_if_idle)).start()
        thread.join()


def _with_fresh_connections(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (kept := getattr(_per_thread, "kept", None)) is None:
        kept = _per_thread.kept = _Kept()
    with kept.in_use:
        kept.close_old()
        try:
            return fn(*args, **kwargs)
        finally:
            kept.close_old()


class _Kept:
    """One thread's connections, which CONN_MAX_AGE keeps open until that thread ends."""

    def __init__(self) -> None:
        self.in_use = threading.Lock()
        self._connections: list[Any] = []
        self._pid = os.getpid()
        _all_kept.add(self)

    def close_old(self) -> None:
        if is_set_up():  # it is not, in a process whose function does not use Django
            from django import db

            db.reset_queries()
            db.close_old_connections()
            self._connections = db.connections.all(initialized_only=True)

    def close_if_idle(self) -> None:
        if self._pid == os.getpid() and self.in_use.acquire(blocking=False):
            for connection in self._connections:
                connection.inc_thread_sharing()
                with suppress(Exception):  # it is broken
                    connection.close()
                connection.dec_thread_sharing()
            self.in_use.release()

    __del__ = close_if_idle


_per_thread = threading.local()
_all_kept: WeakSet[_Kept] = WeakSet()
