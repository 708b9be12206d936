"""One call of a function in a process, as the parent sees it."""

import pickle
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial
from itertools import count
from types import FunctionType
from typing import Any, Final

from asyncpool._adapters.processes import errors, pickling
from asyncpool._adapters.processes.pickling import ChildsMain, Reduction
from asyncpool._adapters.processes.transport import ASYNC, CANCELLED, ERROR, PLAIN, VALUE, Message
from asyncpool._base.durable import AROUND_BLOCKING
from asyncpool._base.errors import PoolClosed
from asyncpool._base.functions import noop
from asyncpool._base.waiting import Notifier
from asyncpool._core.lowlevel import borrower, rates_of, usage_of

FAILED_HERE: Final = -1  # an ending that no child sends, with an exception

_NO_CONTEXT: Final = Context()
_ids: Final = count()


class RemoteFunction:
    """A function that `in_process` has wrapped."""

    __slots__ = ("fn", "name", "is_async", "keys", "_pickled")

    def __init__(self, fn: Callable[..., object], name: str, is_async: bool) -> None:
        self.fn = fn
        self.name = name
        self.is_async = is_async
        self.keys: tuple[pickling.Key, ...] = ()
        self._pickled: bytes | None = None  # kept if it is only a name, which holds no state

    def pickled(self, main: ChildsMain) -> bytes:
        if self._pickled is not None:
            return self._pickled
        try:
            data = pickling.by_name(self.fn, main)
        except Exception:
            if (key := pickling.key_for(self.fn, self.keys, main)) is None:
                return pickling.dumps(self.fn, main)
            self._pickled = pickle.dumps(Reduction(pickling.find_shadowed, key))
            return self._pickled
        if type(self.fn) is FunctionType:
            self._pickled = data
        return data


class RemoteCall:
    """One call of a function in a child process.

    It is pickled only once it has a process, so that calls which wait hold no copies.
    """

    __slots__ = (
        "id",
        "target",
        "job",
        "rates",
        "context",
        "ended",
        "ending",
        "sent_at",
        "was_returned",
        "is_cancelled",
        "on_cancel",
        "_arguments",
        "_usage",
        "_is_running",
    )

    def __init__(
        self, target: RemoteFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.id = next(_ids)
        self.target = target
        self.context = copy_context()  # in which it is pickled, and its log records are handled
        self.ended = Notifier()
        self.ending: tuple[int, Any] | None = None  # a kind of message, and what it carried
        self.sent_at = 0  # in its channel's bytes
        self.was_returned = False  # by a process that died before it had read the call
        self.is_cancelled = False
        self.on_cancel: Callable[[RemoteCall], None] = noop
        self._arguments = args, kwargs
        self._is_running = False
        self.job = job = borrower()
        self._usage, self.rates = usage_of(job), rates_of(job)
        if self._usage is not None:
            self._usage.count(waiting=1, running=0)

    def request(self, main: ChildsMain) -> Message:
        target = self.target
        try:
            fn = target.pickled(main)
        except Exception as error:
            raise pickling.cannot("pickle", f"the function {target.name}", error) from error
        try:
            arguments = pickling.dumps(self._arguments, main)
        except Exception as error:
            raise pickling.cannot("pickle", self._culprit(main), error) from error
        if (around := AROUND_BLOCKING.get()) is not None and not target.is_async:
            fn = pickle.dumps(Reduction(partial, around, Reduction(pickle.loads, fn)))
        return ASYNC if target.is_async else PLAIN, self.id, target.name, fn, arguments

    def count_as(self, is_running: bool) -> None:
        """Tell its job's timeout clock whether it runs or waits."""
        if self._usage is not None and is_running != self._is_running:
            change = 1 if is_running else -1
            self._usage.count(waiting=-change, running=change)
        self._is_running = is_running

    def cancel(self, _: BaseException) -> None:
        self.is_cancelled = True
        if self.ending is None:
            self.on_cancel(self)

    def end(self, kind: int, payload: object) -> None:
        self.ending = kind, payload
        if self._usage is not None:
            self._usage.count(*((0, -1) if self._is_running else (-1, 0)))
        self.job = self._usage = None  # an error's traceback holds this call
        self.context = _NO_CONTEXT
        self.ended.notify()

    def has_ended(self) -> bool:
        return self.ending is not None

    def was_cut_short(self) -> bool:
        return self.ending is None or self.ending[0] in (CANCELLED, FAILED_HERE)

    def outcome(self) -> tuple[Any, Exception | None]:
        """Its value and its error. It can be asked once, as an error's traceback refers to it."""
        assert self.ending is not None
        (kind, payload), self.ending, name = self.ending, (CANCELLED, None), self.target.name
        if kind == CANCELLED:
            return None, PoolClosed(f"{name}() was cancelled, as its Processes were closed")
        if kind != VALUE:
            return None, errors.unpack(payload, name) if kind == ERROR else payload
        try:
            return pickle.loads(payload), None
        except Exception as error:
            return None, pickling.cannot("unpickle", f"the result of {name}()", error)

    def _culprit(self, main: ChildsMain) -> str:
        args, kwargs = self._arguments
        for which, value in (*enumerate(args, 1), *kwargs.items()):
            try:
                pickling.dumps(value, main)
            except Exception:
                return f"argument {which!r} of {self.target.name}(), of type {type(value).__name__}"
        return f"the arguments of {self.target.name}()"
