"""Messages are tuples of plain values, sent in batches. Users' objects are pickled apart, into
bytes, so that one which fails to load fails nothing else.
"""

import pickle
import struct
from typing import Any, Final, TypeAlias

Message: TypeAlias = tuple[Any, ...]

# To a child, with what follows each:
SET_UP: Final = 0  # the lifespan, or None
LOGGERS: Final = 1  # the parent's logging settings
PLAIN: Final = 2  # a call's id, its name, its function and its arguments
ASYNC: Final = 3  # the same
CANCEL: Final = 4  # a call's id
PING: Final = 5
STOP: Final = 6

# From a child:
VALUE: Final = 7  # a call's id and its result
ERROR: Final = 8  # a call's id and its error
CANCELLED: Final = 9  # a call's id and None
HELLO: Final = 10  # what its main module defines
READY: Final = 11
FAILED_TO_START: Final = 12  # the lifespan's error
LIFESPAN_ENDED: Final = 13  # the same, once it was entered
IMPORTING: Final = 14  # whether it now loads a function for the first time
RECORD: Final = 15  # the id of the call that made it or None, and a log record
PONG: Final = 16
ENDINGS: Final = (VALUE, ERROR, CANCELLED)

MOST_IN_A_BATCH: Final = 64  # so that one side works on a batch while the other makes the next
LARGE: Final = 1 << 20  # bytes

_LENGTH: Final = struct.Struct("!Q")


def frame(batch: list[Message]) -> list[bytes]:
    """The pieces to write. A large batch is not copied to put its length in front."""
    body = pickle.dumps(batch, pickle.HIGHEST_PROTOCOL)
    head = _LENGTH.pack(len(body))
    return [head + body] if len(body) < LARGE else [head, body]


class Reader:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        """The messages that `data` completes."""
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            messages += pickle.loads(memoryview(buffer)[_LENGTH.size : end])
            del buffer[:end]
        return messages
