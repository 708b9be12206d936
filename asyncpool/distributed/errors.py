"""The exceptions of distributed mode."""

from asyncpool import PoolError


class BrokerError(PoolError):
    """The NATS server could not be reached, or refused something."""


class JobNotFound(PoolError):
    """No such job: the id is wrong, or its result is older than `result_ttl`."""


class RemoteError(PoolError):
    """A job failed. Its exception crosses the wire as text, and is never rebuilt."""

    def __init__(self, type: str, message: str, traceback: str = "") -> None:
        super().__init__(type, message, traceback)
        self.type = type
        self.message = message
        self.traceback = traceback
        if traceback:
            self.add_note(f"In the worker:\n{traceback.rstrip()}")

    def __str__(self) -> str:
        return f"{self.type}: {self.message}"
