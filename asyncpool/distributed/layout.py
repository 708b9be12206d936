"""Creates an app's streams, buckets and consumers, and changes them only where that is safe."""

from __future__ import annotations

from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any, Final

from nats.aio.msg import Msg
from nats.errors import NoRespondersError
from nats.js import api
from nats.js.errors import APIError, NotFoundError, ServiceUnavailableError
from nats.js.kv import KeyValue

from asyncpool.distributed.errors import BrokerError
from asyncpool.distributed.link import Link
from asyncpool.distributed.wire import Names
from asyncpool.log import logger

if TYPE_CHECKING:
    from asyncpool.distributed.app import App

CONSUMER: Final = "workers"


class Layout:
    results: KeyValue
    progress: KeyValue

    def __init__(self, app: App, link: Link) -> None:
        self._app = app
        self._link = link
        self._js = link.js
        self._names = Names(app.name)

    async def ensure(self) -> None:
        app, names = self._app, self._names
        try:
            await self.check_jetstream()
            for lane, settings in app.lanes.items():
                size = settings.queue_size if isinstance(settings.queue_size, int) else -1
                await self._link.ask(partial(self._ensure_lane, lane, size))
            self.results = await self._link.ask(
                partial(self._bucket, names.results, app.result_ttl)
            )
            self.progress = await self._link.ask(partial(self._bucket, names.progress, 0))
        except APIError as error:
            raise BrokerError(f"cannot set up {app.name!r} on NATS: {error.description}") from error

    async def ensure_consumer(self, lane: str, lease: float) -> None:
        stream = self._names.stream("jobs", lane)
        info = await self.consumer(lane)
        if info is not None:
            current = info.config.ack_wait or 0
            if abs(current - lease) < 0.001:
                return
            if lease < current and (info.num_ack_pending or await self._is_defended(lane, lease)):
                logger().warning("kept the longer lease, which is in use", lane=lane, lease=current)
                return
        config = api.ConsumerConfig(
            durable_name=CONSUMER,
            ack_policy=api.AckPolicy.EXPLICIT,
            ack_wait=lease,
            max_deliver=-1,  # a message past this would stay in the stream for ever
            max_ack_pending=-1,  # delayed jobs would count against this
        )
        await self._link.ask(partial(self._js.add_consumer, stream, config))

    async def defend_lease(self, lane: str, lease: float) -> None:
        """Object when a new worker proposes a lease that our heartbeats are too slow for."""

        async def consider(proposal: Msg) -> None:
            if float(proposal.data) < lease:
                await proposal.respond(b"")

        await self._link.client.subscribe(self._names.leases(lane), cb=consider)

    async def _is_defended(self, lane: str, lease: float) -> bool:
        try:
            await self._link.client.request(self._names.leases(lane), str(lease).encode(), 1)
        except (NoRespondersError, TimeoutError):
            return False
        return True

    async def consumer(self, lane: str) -> api.ConsumerInfo | None:
        request = partial(self._js.consumer_info, self._names.stream("jobs", lane), CONSUMER)
        try:
            info: api.ConsumerInfo = await self._link.ask(request)
        except NotFoundError:
            return None
        return info

    async def check_jetstream(self) -> None:
        await self._link.ask(self._account_info)

    async def _account_info(self) -> None:
        try:
            await self._js.account_info()
        except ServiceUnavailableError as error:
            if error.err_code in (None, 10039, 10076):
                raise BrokerError("this NATS server has no JetStream: start it with -js") from None
            raise

    async def _ensure_lane(self, lane: str, size: int) -> None:
        names = self._names
        await self._stream(
            names.stream("failed", lane), names.subject("failed", lane), max_msgs_per_subject=1
        )
        # max_bytes and max_age stay unset, and discard is NEW: anything else deletes jobs.
        info = await self._stream(
            names.stream("jobs", lane),
            names.subject("jobs", lane),
            retention=api.RetentionPolicy.WORK_QUEUE,
            discard=api.DiscardPolicy.NEW,
            max_msgs=size,
        )
        config = info.config
        if config.retention != "workqueue" or config.discard != "new" or config.max_age:
            raise BrokerError(
                f"stream {config.name} could lose jobs: it needs work-queue retention, "
                "discard=new and no max_age"
            )
        current = config.max_msgs or -1
        if current == size:
            return
        if info.state.messages and size != -1 and not 0 < current < size:
            # The server would delete the oldest jobs to fit.
            logger().warning("kept the larger queue_size until the lane is empty", lane=lane)
        else:
            await self._js.update_stream(config.evolve(max_msgs=size))

    async def _stream(self, name: str, subject: str, **settings: Any) -> api.StreamInfo:
        try:
            info = await self._js.stream_info(name)
        except NotFoundError:
            replicas = self._app.replicas
            return await self._js.add_stream(
                name=name, subjects=[subject], num_replicas=replicas, **settings
            )
        if info.config.num_replicas != self._app.replicas:
            logger().warning("stream has other replicas than the app asks for", stream=name)
        return info

    async def _bucket(self, name: str, ttl: float) -> KeyValue:
        try:
            info = await self._js.stream_info(f"KV_{name}")
        except NotFoundError:
            # Not `direct`, which lets a replica that lags behind answer a read.
            return await self._js.create_key_value(
                bucket=name, ttl=ttl or None, replicas=self._app.replicas, direct=False
            )
        current = info.config.max_age or 0
        if ttl and ttl < (current or inf) - 0.001 and info.state.messages:
            logger().warning("kept the longer result_ttl, as results are stored under it")
        elif abs(current - ttl) > 0.001:
            window = min(ttl or 120, 120)
            await self._js.update_stream(info.config.evolve(max_age=ttl, duplicate_window=window))
        return await self._js.key_value(name)
