"""A child's log records go to the parent's handlers, at the parent's levels."""

import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import QueueHandler
from types import SimpleNamespace
from typing import Any, Final, NamedTuple

from asyncpool._adapters.processes.pickling import dumps, or_text
from asyncpool._base.cpython import log_levels_have_changed


class LogSettings(NamedTuple):
    """What a child must know of the parent's loggers."""

    levels: dict[str, int]
    handled: frozenset[str]  # the loggers that have handlers
    filtered: frozenset[str]
    disabled_up_to: int


_UNKNOWN: Final = LogSettings({}, frozenset(), frozenset(), 0)
_latest = _UNKNOWN


def current_settings() -> LogSettings:
    """The parent's settings, which are the same object until a level changes."""
    global _latest
    root: Any = logging.root
    if log_levels_have_changed():
        known = [root, *root.manager.loggerDict.copy().values()]
        loggers = [each for each in known if isinstance(each, logging.Logger)]
        _latest = LogSettings(
            {each.name: each.level for each in loggers if each.level or each is root},
            frozenset(each.name for each in loggers if _has_handlers(each) and each is not root),
            frozenset(each.name for each in loggers if each.filters),
            root.manager.disable,
        )
    return _latest


def handle(data: bytes) -> None:
    record = logging.makeLogRecord(pickle.loads(data))
    logging.getLogger(record.name).handle(record)


def _has_handlers(logger: logging.Logger) -> bool:
    return not all(isinstance(handler, logging.NullHandler) for handler in logger.handlers)


class LogForwarder(QueueHandler):
    """Sends a child's records to the parent.

    It replaces the handlers that importing the program set up again, or lines would double.
    """

    def __init__(self, send: Callable[[bytes], object]) -> None:
        queue: Any = SimpleNamespace(put_nowait=send)
        super().__init__(queue)
        self._settings = _UNKNOWN
        self._modules_seen = 0
        logging.root.handlers = [self]
        if hasattr(os, "register_at_fork"):  # a fork must not write to this process's pipe
            os.register_at_fork(after_in_child=lambda: logging.root.removeHandler(self))

    def follow(self, settings: LogSettings) -> None:
        for name in {*self._settings.levels, *settings.levels}:
            logging.getLogger(name).setLevel(settings.levels.get(name, logging.NOTSET))
        logging.disable(settings.disabled_up_to)
        self._settings, self._modules_seen = settings, 0

    @contextmanager
    def importing(self) -> Iterator[None]:
        """Undo what an import adds to the root logger. The parent has imported the same modules."""
        before = logging.root.handlers.copy()
        try:
            yield
        finally:
            logging.root.handlers = before

    def replace_imported_handlers(self) -> None:
        if len(sys.modules) != self._modules_seen:
            self._modules_seen = len(sys.modules)
            for logger in map(logging.getLogger, self._settings.handled):
                logger.handlers, logger.propagate = [], True
            for logger in map(logging.getLogger, self._settings.filtered):
                logger.filters = []

    def prepare(self, record: logging.LogRecord) -> bytes:
        fields = vars(super().prepare(record))
        if isinstance(record.msg, dict):  # structlog's formatter is still to render it
            fields["msg"] = event = {name: or_text(each) for name, each in record.msg.items()}
            if event.pop("exc_info", None) and record.exc_info:
                event["exception"] = logging.Formatter().formatException(record.exc_info)
        return dumps(
            {name: each if _is_plain(each) else or_text(each) for name, each in fields.items()}
        )


def _is_plain(value: object) -> bool:
    return value is None or type(value) in (str, int, float)
