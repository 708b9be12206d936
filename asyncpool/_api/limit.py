"""The wrapper that `limit` makes."""

import weakref
from collections.abc import Callable
from functools import partial, wraps
from types import FunctionType
from typing import Any

from asyncpool._api.options import result_or_leave
from asyncpool._base.functions import check_async, name_of
from asyncpool._core.factory import JobFactory
from asyncpool._core.limited import MARK, Limited
from asyncpool._core.pool import PoolCore


def limited(
    core: PoolCore, factory: JobFactory, options: dict[str, Any], fn: Callable[..., object]
) -> Callable[..., Any]:
    check_async("limit", fn, "write `async with pool.slot():` around the loop that reads it")
    limit, submit, make = Limited(core, fn, options), core.admission.submit, factory.make_with

    @wraps(fn, updated=("__dict__",) if isinstance(fn, FunctionType) else ())
    async def call(*args: Any, **kwargs: Any) -> Any:
        bound = partial(fn, **kwargs) if kwargs else fn
        return await result_or_leave(
            submit(make(bound, args, limit.options(args, kwargs, {})), "obey", None)
        )

    call.__qualname__ = name_of(fn)
    setattr(call, MARK, (weakref.ref(call), limit))
    core.has_limited = True
    return call
