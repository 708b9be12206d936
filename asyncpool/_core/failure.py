"""A job's exception, which is logged if nobody reads it."""

import atexit
from importlib import import_module
from weakref import WeakKeyDictionary

from asyncpool._base.log import logger


class Failure:
    """Only its job refers to it, so it is finalised when the job's handle is dropped."""

    __slots__ = ("error", "traceback", "_unread", "_fields", "__weakref__")

    def __init__(self, error: BaseException, **fields: object) -> None:
        import_module("structlog")  # now, because a finaliser can run in the middle of an import
        self.error = error
        self.traceback = error.__traceback__  # each raise would lengthen the error's own
        self._unread = True
        self._fields = fields

    def read(self) -> BaseException:
        self._unread = False
        return self.error

    def report(self) -> None:
        if self._unread:
            logger().error("job failed and nobody read it", **self._fields, exc_info=self.read())

    __del__ = report


class Failures:
    """The failures of one pool whose handles are still held."""

    def __init__(self) -> None:
        self._held: WeakKeyDictionary[Failure, None] = WeakKeyDictionary()
        _of_every_pool[self] = None

    def add(self, failure: Failure) -> None:
        self._held[failure] = None

    def report_unread(self) -> None:
        for failure in list(self._held):
            failure.report()


_of_every_pool: WeakKeyDictionary[Failures, None] = WeakKeyDictionary()


@atexit.register
def _report_for_unclosed_pools() -> None:
    """Logging no longer works by the time that the interpreter finalises objects."""
    for failures in list(_of_every_pool):
        failures.report_unread()
