"""Keeps views up to date on stderr. Import this only where rich is known to be installed."""

from collections.abc import Callable
from typing import ClassVar, Final

from rich.console import Console, Group, RenderableType
from rich.live import Live

from asyncpool._base.log import guarded
from asyncpool._base.timers import Timer

PRINT_EVERY: Final = 10.0  # when stderr is a file or a pipe


class View:
    """One thing to show on stderr.

    Redrawn in place on a terminal, and printed now and then anywhere else.

    `render` is told which of the two it is.
    """

    # Views that are open together, such as the stages of a pipeline, share one region.
    _live: ClassVar[Live | None] = None
    _shown: ClassVar[dict["View", RenderableType]] = {}

    def __init__(self, render: Callable[[bool], RenderableType], every: float) -> None:
        self._render = render
        self._timer = Timer()
        self._console = Console(stderr=True) if View._live is None else View._live.console
        self._on_terminal = self._console.is_interactive
        self._every = every if self._on_terminal else max(every, PRINT_EVERY)
        if not self._on_terminal:
            self._console.width = 200  # a log has no edge to cut lines at

    def open(self) -> None:
        if self._on_terminal:
            guarded("display", self._draw)
        self._timer.set(self._every, self._tick)

    def close(self) -> None:
        """Leave the view's last state in the scrollback."""
        self._timer.cancel()
        View._shown.pop(self, None)
        if self._on_terminal:
            guarded("display", self._refresh)
        guarded("display", self._print)

    def _tick(self) -> None:
        guarded("display", self._draw if self._on_terminal else self._print)
        self._timer.set(self._every, self._tick)

    def _print(self) -> None:
        console = self._console if View._live is None else View._live.console
        console.print(self._render(self._on_terminal))

    def _draw(self) -> None:
        View._shown[self] = self._render(True)
        self._refresh()

    def _refresh(self) -> None:
        live = View._live
        if live is None:
            # Results that go to a file or a pipe must not be redirected to stderr.
            redirect = Console().is_terminal
            live = View._live = Live(
                console=self._console, auto_refresh=False, transient=True, redirect_stdout=redirect
            )
            live.start()
        live.update(Group(*View._shown.values()), refresh=True)
        if not View._shown:
            View._live = None
            live.stop()
