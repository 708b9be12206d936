"""A job's exception, which is logged if nobody reads it."""

from importlib import import_module

from asyncpool._base.log import log


class Reader:
    """A block, such as a group, that will come to its jobs' failures while it is open."""

    def __init__(self) -> None:
        self.is_reading = True


class Failure:
    """Only its job refers to it, so it is finalised when the job's handle is dropped."""

    __slots__ = ("error", "traceback", "is_unread", "reader", "_fields", "__weakref__")

    def __init__(self, error: BaseException, **fields: object) -> None:
        import_module("structlog")  # now, because a finaliser can run in the middle of an import
        self.error = error
        self.traceback = error.__traceback__  # each raise would lengthen the error's own
        self._fields = fields
        self.reader: Reader | None = None
        self.is_unread = True

    def read(self) -> BaseException:
        self.is_unread = False
        return self.error

    def report(self) -> None:
        if getattr(self, "is_unread", False):  # not set, if a signal cut `__init__` short
            log.error("job failed and nobody read it", **self._fields, exc_info=self.read())

    __del__ = report
