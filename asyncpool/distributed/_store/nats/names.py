"""The streams and subjects of storage format 4."""

from hashlib import blake2s
from typing import Final, Literal, NamedTuple

from asyncpool.distributed.format import HANDLE, name_in, token

HEADROOM: Final = 4096  # bytes of a server's max_payload that are kept for headers
Topic = Literal["lease", "running", "census", "cancel", "pause", "resume", "hold", "release", "*"]


class Stream(NamedTuple):
    """A stream that keeps each message under a job's handle."""

    name: str
    prefix: str

    def subject(self, handle: str) -> str:
        return f"{self.prefix}.{handle}"


class LaneStreams(NamedTuple):
    jobs: Stream
    delayed: Stream
    failed: Stream


class Names:
    def __init__(self, app: str) -> None:
        self._app = token(app)
        self.results = self._bucket("results")
        self.reserve = Stream(self.results.name, self.results.subject("reserve"))
        self.progress = self._bucket("progress")
        self.done = f"asyncpool.{self._app}.done"
        self.replies = f"asyncpool.{self._app}.replies"
        self.sweepers = f"asyncpool.{self._app}.sweepers"
        self.any_lane = f"asyncpool.{self._app}.jobs.*.*"

    def lane(self, lane: str) -> LaneStreams:
        app, lane = self._app, token(lane)
        return LaneStreams._make(
            Stream(f"asyncpool_{app}_{kind}_{lane}", f"asyncpool.{app}.{kind}.{lane}")
            for kind in LaneStreams._fields
        )

    def lane_of(self, jobs_stream: str) -> str:
        return name_in(jobs_stream.rpartition("_")[2])

    def to_workers(self, topic: Topic) -> str:
        return f"asyncpool.{self._app}.workers.{topic}"

    def _bucket(self, kind: str) -> Stream:
        return Stream(f"KV_asyncpool_{self._app}_{kind}", f"$KV.asyncpool_{self._app}_{kind}")


def handle_in(subject: str) -> str:
    """A message that is not ours gets a handle too, since it needs a record."""
    handle = subject.rpartition(".")[2]
    if HANDLE.fullmatch(handle):
        return handle
    return blake2s(subject.encode(), digest_size=16).hexdigest()
