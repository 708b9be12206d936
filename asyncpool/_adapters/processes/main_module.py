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


class LeftOut(NamedTuple):
    """A `__main__.py`, which `multiprocessing` does not import because many have no guard."""

    module: str
    path: str


def left_out() -> LeftOut | None:
    """The main module, if it is one of those and does have a guard."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    if spec is None or spec.name.rpartition(".")[2] != "__main__":
        return None
    if spec.loader is None:  # a script, under cProfile
        return LeftOut(spec.name, spec.origin)
    code = spec.loader.get_code(spec.name) if hasattr(spec.loader, "get_code") else None
    has_guard = code is not None and "__main__" in code.co_consts
    return LeftOut(spec.name, os.path.dirname(spec.origin)) if has_guard else None


def import_again(main: LeftOut) -> None:
    this: Any = multiprocessing.current_process()
    this._inheriting = True  # noqa: SLF001  # so that it cannot start processes without end
    if main.module == "__main__":  # a folder or a zip file
        content = runpy.run_path(main.path, run_name="__mp_main__")
    else:
        content = runpy.run_module(main.module, run_name="__mp_main__", alter_sys=True)
    del this._inheriting  # noqa: SLF001
    module = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__mp_main__")
    vars(module).update(content)


def find(qualname: str, module: str = "__main__") -> Any:
    return reduce(getattr, qualname.split("."), sys.modules[module])
