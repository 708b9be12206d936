"""Starts the threads of a synchronous client, which must be real ones under gevent too."""

import sys
import threading
from collections.abc import Callable


def start_thread(run: Callable[[], None], name: str) -> Callable[[], object]:
    """Returns a function that waits for its end.

    gevent would make it a greenlet, and every other greenlet would then see its event loop.
    """
    monkey = sys.modules.get("gevent.monkey")
    if monkey is None or not monkey.is_module_patched("threading"):
        (thread := threading.Thread(target=run, name=name, daemon=True)).start()
        return thread.join
    ended = threading.Event()

    def run_and_say_so() -> None:
        try:
            run()
        finally:
            ended.set()

    monkey.get_original("_thread", "start_new_thread")(run_and_say_so, ())
    return ended.wait
