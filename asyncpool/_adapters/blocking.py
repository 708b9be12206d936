"""What threads and processes share."""

from collections.abc import Callable
from typing import TypeVar

from asyncpool._base.log import EXITS
from asyncpool._core.lowlevel import is_the_whole_job

T = TypeVar("T")


def check_function(adapter: str, fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"{adapter}() takes a function: write submit({adapter}(fn), arg)")


def without_stop_iteration(work: Callable[[], T]) -> T:
    try:
        return work()
    except StopIteration as error:  # a future cannot carry it
        raise RuntimeError("the function raised StopIteration") from error


def outweighs_cancellation(error: BaseException | None, caller: object) -> bool:
    """Whether what a cancelled call came to anyway is its outcome.

    A value is, unless more of the job would follow. So is an error, except an exit: a second one
    would cut every clean-up short.
    """
    return is_the_whole_job(caller) if error is None else not isinstance(error, EXITS)
