"""Events go through the application's structlog configuration, or to the `asyncpool` logger."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def logger() -> Any:
    # Imported late: structlog loads rich whenever that is installed.
    import structlog

    if structlog.is_configured():
        return structlog.get_logger("asyncpool")
    return structlog.wrap_logger(
        logging.getLogger("asyncpool"),
        processors=[_to_standard_logging],
        wrapper_class=structlog.stdlib.BoundLogger,
    )


def _to_standard_logging(_logger: Any, _level: str, event: Any) -> Any:
    exc_info, message = event.pop("exc_info", None), event.pop("event")
    # repr keeps a user's newlines and escape codes from posing as log lines.
    fields = "".join(f" {name}={value!r}" for name, value in event.items())
    return (message + fields,), {"exc_info": exc_info}


def report_hook_failure(role: str, error: BaseException) -> None:
    """Log it, unless it is meant to end the program."""
    if isinstance(error, KeyboardInterrupt | SystemExit):
        raise error
    logger().error("hook failed", hook=role, exc_info=error)


def guarded(role: str, hook: Callable[..., T], *args: object) -> T | None:
    """Call user code that must not harm the pool. If it raises, log that and return None."""
    try:
        return hook(*args)
    except BaseException as error:
        report_hook_failure(role, error)
        return None
