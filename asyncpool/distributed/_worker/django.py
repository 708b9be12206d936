"""Treats each attempt as Django treats a request, wherever Django is set up.

Its connections belong to threads, so each is closed in the thread that used it.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
    from django.db import close_old_connections, reset_queries

    reset_queries()
    close_old_connections()
    try:
        return fn(*args, **kwargs)
    finally:
        close_old_connections()
