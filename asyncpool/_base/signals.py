"""Keeps our signal handlers out of forked processes, which `terminate()` must still end."""

import os
import signal
import threading
from functools import partial
from typing import Final

STOP_SIGNALS: Final = (signal.SIGINT, signal.SIGTERM)

_forking = threading.local()


class OwnHandler(partial[None]):
    """A handler that a fork does not inherit."""


def _ours() -> list[signal.Signals]:
    return [number for number in STOP_SIGNALS if isinstance(signal.getsignal(number), OwnHandler)]


def _hold_back() -> None:
    """Block our signals, as one sent straight after a fork must find the default handler."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ours())


def _let_through() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    for number in _ours():
        signal.signal(number, signal.SIG_DFL)
    _let_through()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_back, after_in_parent=_let_through, after_in_child=_in_child)
