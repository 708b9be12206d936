"""The exceptions of durable jobs."""

from asyncpool import JobExpired, PoolError
from asyncpool._base.durable import NotRetried


class BrokerError(PoolError):
    """The store could not be reached, or refused something."""


class Disconnected(BrokerError):
    """The connection is closed, and will not come back by itself."""


class JobNotFound(PoolError):
    """No such job: the id is wrong, or its result is older than `result_ttl`."""


class RemoteError(PoolError):
    """A job failed. Its exception arrives as text, and is never rebuilt."""

    def __init__(self, type: str, message: str, traceback: str = "") -> None:
        super().__init__(type, message, traceback)
        self.type = type
        self.message = message
        self.traceback = traceback
        if traceback:
            self.add_note(f"In the worker:\n{traceback.rstrip()}")

    def __str__(self) -> str:
        return f"{self.type}: {self.message}"


class DependencyFailed(RemoteError):
    """The job never ran, as one of those in its `after` did not succeed."""


class RemoteJobExpired(RemoteError, JobExpired):
    """It is caught as a pool's expiry is, and as any other failure of a durable job."""


class PermanentFailure(RemoteError, NotRetried):
    """A failure that is the worker's finding, not the task's, and that no retry would change."""


class UndecodableJob(PermanentFailure):
    """The same, except that a worker with other code may be able to run the job."""
