"""Creates an app's streams and consumers, and changes them only where that is safe."""

import asyncio
from collections.abc import Collection
from contextlib import aclosing
from math import inf
from typing import Final

import msgspec

from asyncpool._base.log import log
from asyncpool.distributed._store.interface import StoreSettings
from asyncpool.distributed._store.nats.api import (
    Config,
    ConsumerInfo,
    JetStream,
    Refused,
    StreamInfo,
)
from asyncpool.distributed._store.nats.connection import Connection
from asyncpool.distributed._store.nats.names import LaneStreams, Names, Stream
from asyncpool.distributed._store.nats.rollcall import RollCall
from asyncpool.distributed._store.retries import PATIENCE
from asyncpool.distributed.errors import BrokerError

NANOSECONDS: Final = 10**9
NAME_IN_USE: Final = 10058
MAX_BYTES_REQUIRED: Final = 10113
# 2.9 drops acknowledged messages from a replica when nodes freeze or restart, even plain ones.
# And until this version each replica judged repeated ids by itself, and so could disagree.
REPLICATES_SAFELY_FROM: Final = (2, 10, 14)

# Even with discard=new, limits delete jobs. Replicas disagree on whether a stream is full, and
# then on which message an ack removes. And max_bytes admits a message without counting its
# overhead, then makes up for it by dropping the oldest.
_NO_LIMITS: Final = {"max_msgs": -1, "max_bytes": -1, "max_msg_size": -1}
_QUEUE: Final = {"retention": "workqueue", "discard": "new", "max_msgs_per_subject": -1}
_RECORDS: Final = {"retention": "limits", "max_msgs_per_subject": 1}
_BUCKET: Final = {**_RECORDS, "discard": "new", "allow_rollup_hdrs": True}

# A server says that a stream is gone before it removes its folder, and with that a new one's files.
DELETING_TAKES: Final = 1.0

CONSUMER: Final = "workers"
# Fixed, since the server counts each delay from it: a change would move every job's time.
DELAYED_LEASE: Final = 5.0
# Past the first, a job would stay in its stream for ever. Jobs that wait would use up the second.
_NO_CONSUMER_LIMITS: Final = {"max_deliver": -1, "max_ack_pending": -1}


class Layout:
    def __init__(
        self, app: StoreSettings, names: Names, connection: Connection, js: JetStream
    ) -> None:
        self.lanes = {lane: names.lane(lane) for lane in app.lanes}
        self.seen: dict[Stream, Config] = {}  # each stream's settings, when last checked
        self._app = app
        self._names = names
        self._connection = connection
        self._js = js
        self._wanted: dict[Stream, Config] = {}
        for lane in self.lanes.values():
            self._wanted |= {lane.failed: _RECORDS, lane.jobs: _QUEUE, lane.delayed: _QUEUE}
        self._wanted[names.results] = {**_BUCKET, **_expiry(app.result_ttl)}
        self._wanted[names.progress] = _BUCKET

    async def ensure(self) -> None:
        """Make what is missing, and apply the app's settings."""
        await self._refuse_unsafe_replicas()
        for stream in self._wanted:
            info = await self.check(stream)
            if info.config["num_replicas"] != self._app.replicas:
                log.warning("stream has other replicas than the app asks for", stream=stream.name)
            if stream == self._names.results:
                await self._apply_result_ttl(info)

    async def every_lane(self) -> dict[str, LaneStreams]:
        """The app's lanes, and then those that were in it once."""
        streams: list[str] = []
        while True:
            query = {"subject": self._names.any_lane, "offset": len(streams)}
            page = msgspec.json.decode(await self._js.call("STREAM.NAMES", query))
            streams += page["streams"] or ()
            if not page["streams"] or len(streams) >= page["total"]:
                break
        others = sorted(map(self._names.lane_of, streams))
        return self.lanes | {lane: self._names.lane(lane) for lane in others}

    async def repair(self) -> None:
        """Make what is missing. Settings stay, as a newer deploy may have changed them."""
        checks = map(self.check, self._wanted)
        for outcome in await asyncio.gather(*checks, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    async def check(self, stream: Stream, patience: float = PATIENCE) -> StreamInfo:
        """The stream's state, once it exists and has no limit that could cost a job."""
        try:
            while (info := await self._js.stream(stream, patience)) is None:
                if (info := await self._create(stream)) is not None:
                    break
            await self._make_safe(stream, info)
        except Refused as error:
            cause = str(error)
            if error.code == MAX_BYTES_REQUIRED:
                cause += " (max_bytes_required), and that limit can delete jobs"
            raise BrokerError(f"cannot set up {stream.name} on NATS: {cause}") from None
        self.seen[stream] = info.config
        return info

    async def update(self, stream: Stream, info: StreamInfo, changes: Config) -> None:
        info.config |= changes
        await self._js.call(f"STREAM.UPDATE.{stream.name}", info.config)

    async def _refuse_unsafe_replicas(self) -> None:
        if (version := self._connection.server_version) >= REPLICATES_SAFELY_FROM:
            return
        existing = await self._js.stream(self._names.results)
        if self._app.replicas > 1 or (existing and existing.config["num_replicas"] > 1):
            raise BrokerError(
                f"NATS {'.'.join(map(str, version))} can lose jobs from replicated streams: "
                "upgrade the servers to 2.10.27 or newer"
            )

    async def _create(self, stream: Stream) -> StreamInfo | None:
        if stream in self.seen:
            await asyncio.sleep(DELETING_TAKES)
        config = {
            "name": stream.name,
            "subjects": [stream.subject(">" if stream.name.startswith("KV_") else "*")],
            "storage": "file",
            "num_replicas": self._app.replicas,
            **_NO_LIMITS,
            **self._wanted.get(stream, _QUEUE),
        }
        try:
            created = await self._js.call(f"STREAM.CREATE.{stream.name}", config)
        except Refused as error:
            # If two processes make it at once, the loser may be told that its subjects overlap.
            if error.code != NAME_IN_USE and await self._js.stream(stream) is None:
                raise
            return None  # another process was quicker
        if stream in self.seen:
            log.error("a stream had vanished, and was made again empty", stream=stream.name)
        return msgspec.json.decode(created, type=StreamInfo)

    async def _make_safe(self, stream: Stream, info: StreamInfo) -> None:
        wanted, config = self._wanted.get(stream, _QUEUE), info.config
        if wanted is _QUEUE and (
            config["retention"] != "workqueue" or config["discard"] != "new" or config["max_age"]
        ):
            raise BrokerError(
                f"stream {stream.name} could lose jobs: it needs work-queue retention, "
                "discard=new and no max_age"
            )
        limits = [name for name, value in (_NO_LIMITS | wanted).items() if value == -1]
        if found := {name: config[name] for name in limits if config.get(name, -1) > 0}:
            await self.update(stream, info, dict.fromkeys(found, -1))
            log.warning("removed limits that can lose jobs", stream=stream.name, **found)

    async def _apply_result_ttl(self, info: StreamInfo) -> None:
        ttl, current = self._app.result_ttl, info.config["max_age"] / NANOSECONDS or inf
        if ttl < current - 0.001 and await self._has_results():
            log.warning("kept the longer result_ttl, as results are stored under it")
        elif abs(current - ttl) > 0.001:
            await self.update(self._names.results, info, _expiry(ttl))

    async def _has_results(self) -> bool:
        async with aclosing(self._js.walk(self._names.results, patience=PATIENCE)) as messages:
            async for message in messages:
                if not message.subject.startswith(self._names.reserve.prefix):
                    return True
        return False


def _expiry(ttl: float) -> Config:
    return {"max_age": int(ttl * NANOSECONDS), "duplicate_window": int(min(ttl, 120) * NANOSECONDS)}


class Consumers:
    """The one consumer of each stream of jobs, whose `ack_wait` is the lease."""

    def __init__(self, js: JetStream, names: Names, roll_call: RollCall, lease: float) -> None:
        self._js = js
        self._names = names
        self._roll_call = roll_call
        self._lease = lease

    def objects(self, proposal: str, lanes: Collection[str]) -> bool:
        """When a new worker proposes a lease that our heartbeats are too slow for."""
        lease, _, lane = proposal.partition(" ")
        return lane in lanes and float(lease) < self._lease

    async def ensure(self, lane: str) -> None:
        """Also shortens the lane's lease to ours, if no job or worker counts on the longer one."""
        await self.repair(lane)
        stream = self._names.lane(lane).jobs
        info = await self._js.consumer(stream, CONSUMER)
        if info is None or _lease_of(info) < self._lease + 0.001:
            return
        subject, proposal = self._names.to_workers("lease"), f"{self._lease} {lane}"
        if info.num_ack_pending or await self._roll_call.anyone(subject, proposal):
            log.warning("kept the longer lease, which is in use", lane=lane, lease=_lease_of(info))
        else:
            await self._put(stream, info, self._lease)

    async def repair(self, lane: str) -> None:
        streams = self._names.lane(lane)
        for stream, lease in ((streams.jobs, self._lease), (streams.delayed, DELAYED_LEASE)):
            info = await self._js.consumer(stream, CONSUMER)
            if (
                info is None
                or _lease_of(info) < lease - 0.001
                or any(info.config.get(limit, -1) > 0 for limit in _NO_CONSUMER_LIMITS)
            ):
                await self._put(stream, info, max(lease, _lease_of(info)) if info else lease)

    async def _put(self, stream: Stream, current: ConsumerInfo | None, lease: float) -> None:
        config = {"durable_name": CONSUMER, "deliver_policy": "all", "ack_policy": "explicit"}
        changes = {**_NO_CONSUMER_LIMITS, "ack_wait": int(lease * NANOSECONDS)}
        body = {
            "stream_name": stream.name,
            "config": (current.config if current else config) | changes,
        }
        try:
            await self._js.call(f"CONSUMER.DURABLE.CREATE.{stream.name}.{CONSUMER}", body)
        except Refused as error:
            raise BrokerError(f"cannot set up the consumer of {stream.name}: {error}") from None


def _lease_of(info: ConsumerInfo) -> float:
    return float(info.config.get("ack_wait", 0)) / NANOSECONDS
