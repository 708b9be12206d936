"""The one consumer of each stream of jobs, whose `ack_wait` is the lease."""

from collections.abc import Collection
from typing import Final

from asyncpool._base.log import log
from asyncpool.distributed._store.nats.api import ConsumerInfo, JetStream, Refused
from asyncpool.distributed._store.nats.layout import NANOSECONDS
from asyncpool.distributed._store.nats.names import Names, Stream
from asyncpool.distributed._store.nats.rollcall import RollCall
from asyncpool.distributed.errors import BrokerError

CONSUMER: Final = "workers"
# Fixed, since the server counts each delay from it: a change would move every job's time.
DELAYED_LEASE: Final = 5.0
# Past the first, a job would stay in its stream for ever. Jobs that wait would use up the second.
_NO_LIMITS: Final = {"max_deliver": -1, "max_ack_pending": -1}


class Consumers:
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
                or any(info.config.get(limit, -1) > 0 for limit in _NO_LIMITS)
            ):
                await self._put(stream, info, max(lease, _lease_of(info)) if info else lease)

    async def _put(self, stream: Stream, current: ConsumerInfo | None, lease: float) -> None:
        config = {"durable_name": CONSUMER, "deliver_policy": "all", "ack_policy": "explicit"}
        changes = {**_NO_LIMITS, "ack_wait": int(lease * NANOSECONDS)}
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
