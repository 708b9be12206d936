"""A worker's log lines, from `logging` and structlog alike, with the id of their job.

Whatever the app has set up is kept, unless the command asks for a format.
"""

import json
import logging
from copy import copy
from datetime import UTC, datetime
from typing import Any, Final

import structlog
from structlog.typing import EventDict

from asyncpool import add_job_fields
from asyncpool._base.carried import JOB_ID
from asyncpool._base.log import as_text
from asyncpool.distributed.command.loading import LOG_LINE

EVENT: Final = "_asyncpool_event"  # on a record that came from structlog
_STANDARD: Final = {*vars(logging.makeLogRecord({})), "message", "asctime", EVENT}


def set_up(form: str | None, level: str | None) -> None:
    """After the app has been imported."""
    root, ours = logging.getLogger(), logging.getLogger("asyncpool")
    if not root.handlers:
        logging.basicConfig(
            format=LOG_LINE, level=logging.INFO if root.level == logging.WARNING else None
        )
    if level is not None:
        root.setLevel(level.upper())
    elif not ours.level:
        ours.setLevel(logging.INFO)
    others = [x for x in root.manager.loggerDict.values() if isinstance(x, logging.Logger)]
    for handler in {handler for logger in (root, *others) for handler in logger.handlers}:
        handler.addFilter(_add_job_id)
        if form is not None:
            handler.setFormatter(
                _Json() if form == "json" else _WithJobId(logging.Formatter(LOG_LINE))
            )
        elif type(plain := handler.formatter or logging.Formatter()) is logging.Formatter:
            handler.setFormatter(_WithJobId(plain))
    logging.captureWarnings(True)
    _set_up_structlog(is_rerouted=form is not None)


def _set_up_structlog(is_rerouted: bool) -> None:
    processors = list(structlog.get_config()["processors"])
    if not structlog.is_configured():
        processors, is_rerouted = [structlog.contextvars.merge_contextvars, _to_record], True
    if is_rerouted:  # the app's processors stay, but for the last, which renders
        processors[-1:] = [_to_record]
        structlog.configure(logger_factory=structlog.stdlib.LoggerFactory())
    structlog.configure(processors=[add_job_fields, *processors])


def _to_record(_logger: object, _level: str, event: EventDict) -> Any:
    error, fields = event.pop("exc_info", None), dict(event)
    text = as_text(str(event.get("event")), fields)
    return (text,), {"exc_info": error, "extra": {EVENT: fields}}


def _add_job_id(record: logging.LogRecord) -> bool:
    if (job_id := JOB_ID.get()) is not None:
        vars(record).setdefault("job_id", job_id)
    return True


class _WithJobId(logging.Formatter):
    def __init__(self, plain: logging.Formatter) -> None:
        super().__init__()
        self._plain = plain

    def format(self, record: logging.LogRecord) -> str:
        text = self._plain.format(record)
        if (job_id := getattr(record, "job_id", None)) is None:
            return text
        if (field := f"job_id={job_id!r}") in text or "job_id" in (self._plain._fmt or ""):  # noqa: SLF001
            return text
        record = copy(record)  # which other handlers get too
        record.msg, record.args = f"{record.getMessage()} {field}", None
        return self._plain.format(record)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "timestamp": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "event": record.getMessage(),
        }
        extras = {name: value for name, value in vars(record).items() if name not in _STANDARD}
        line |= dict(add_job_fields(None, "", extras)) | getattr(record, EVENT, {})
        if record.exc_info and record.exc_info[0] is not None:
            line["exception"] = self.formatException(record.exc_info)
        elif record.exc_text:
            line["exception"] = record.exc_text
        return json.dumps({name: _as_json(value) for name, value in line.items()})


def _as_json(value: object) -> object:
    try:
        return json.loads(json.dumps(value, default=str, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return repr(value)
