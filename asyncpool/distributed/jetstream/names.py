"""The streams and subjects of storage format 2."""

from hashlib import blake2s
from typing import Literal, NamedTuple

from asyncpool.distributed.wire import JOB_ID, token


class Stream(NamedTuple):
    """A stream that keeps each message under a job's id."""

    name: str
    prefix: str

    def subject(self, job_id: str) -> str:
        return f"{self.prefix}.{job_id}"


class LaneStreams(NamedTuple):
    jobs: Stream
    delayed: Stream
    failed: Stream


class Names:
    def __init__(self, app: str) -> None:
        self._app = token(app)
        self.results = self._bucket("results")
        self.progress = self._bucket("progress")
        self.done = f"asyncpool.{self._app}.done"
        self.replies = f"asyncpool.{self._app}.replies"
        self.unstored = f"asyncpool.{self._app}.unstored"
        self.all_leases = f"asyncpool.{self._app}.leases.*"

    def lane(self, lane: str) -> LaneStreams:
        app, lane = self._app, token(lane)
        return LaneStreams._make(
            Stream(f"asyncpool_{app}_{kind}_{lane}", f"asyncpool.{app}.{kind}.{lane}")
            for kind in LaneStreams._fields
        )

    def roll_call(self, topic: Literal["leases", "sweepers"], lane: str) -> str:
        return f"asyncpool.{self._app}.{topic}.{token(lane)}"

    def _bucket(self, kind: str) -> Stream:
        return Stream(f"KV_asyncpool_{self._app}_{kind}", f"$KV.asyncpool_{self._app}_{kind}")


def job_id_in(subject: str) -> str:
    """A message that is not ours gets an id too, since it needs a record."""
    job_id = subject.rpartition(".")[2]
    if JOB_ID.fullmatch(job_id):
        return job_id
    return blake2s(subject.encode(), digest_size=16).hexdigest()
