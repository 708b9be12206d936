"""A child imports the main module anew, and so has only a part of what the parent's holds."""

import multiprocessing
import os
import runpy
import sys
from functools import reduce
from types import ModuleType
from typing import Any, Final, NamedTuple

MAIN_NAMES: Final = ("__main__", "__mp_main__")


class ChildsMain(NamedTuple):
    """What a child has of it: nothing from under the guard, and nothing of a notebook."""

    names: frozenset[str]
    shadowed: frozenset[object]  # the keys of `shadowed`
    is_deferred: bool  # then it is presumed to have everything

    def has(self, qualname: str) -> bool:
        return self.is_deferred or qualname.partition(".")[0] in self.names

    def has_shadowed(self, key: object) -> bool:
        return self.is_deferred or key in self.shadowed


class Deferred(NamedTuple):
    """A `__main__.py`. `multiprocessing` leaves those out, as few have a guard."""

    module: str
    folder: str


_deferred: list[Deferred] = []  # in a child, until something in it is needed


def left_out() -> Deferred | None:
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    if spec is None or spec.name.rpartition(".")[2] != "__main__":
        return None
    return Deferred(spec.name, os.path.dirname(spec.origin))


def defer(main: Deferred) -> None:
    _deferred.append(main)


def load() -> ModuleType:
    if _deferred:
        _import(_deferred[0])
        _deferred.clear()
    return sys.modules["__main__"]


def find(qualname: str) -> Any:
    return look_up(load(), qualname)


def look_up(module: object, qualname: str) -> Any:
    return reduce(getattr, qualname.split("."), module)


def _import(deferred: Deferred) -> None:
    this: Any = multiprocessing.current_process()
    this._inheriting = True  # noqa: SLF001  # without a guard it then fails, as a script does
    try:
        if deferred.module == "__main__":  # a folder or a zip file
            content = runpy.run_path(deferred.folder, run_name="__mp_main__")
        else:
            content = runpy.run_module(deferred.module, run_name="__mp_main__", alter_sys=True)
    except (Exception, SystemExit) as error:
        raise ImportError(
            f"importing {deferred.module} again raised {error!r}: "
            "move its work under if __name__ == '__main__'"
        ) from error
    finally:
        del this._inheriting  # noqa: SLF001
    main = ModuleType("__mp_main__")
    vars(main).update(content)
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
