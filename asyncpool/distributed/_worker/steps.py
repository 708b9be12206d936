"""The steps and waits of one run of a job: replaying them, storing them, and parking the job."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import inf
from typing import Any, Final, NamedTuple, NoReturn, Protocol

from asyncpool._base.cpython import is_awaiting_any
from asyncpool._base.durable import STEP
from asyncpool._base.functions import is_a_call_of
from asyncpool._base.log import log
from asyncpool._base.timers import Timer
from asyncpool._base.waiting import Notifier, wake
from asyncpool._storage.codec import Codec, hides_a_secret
from asyncpool.distributed import format
from asyncpool.distributed._store.interface import ClaimedJob, StepKind, StepLog, StepRecord, Store
from asyncpool.distributed.errors import BrokerError, PermanentFailure, UndecodableJob
from asyncpool.distributed.tasks import encode_returned, within

# Between two steps of one branch, nested gathers and task groups take turns of the loop.
QUIET_FOR: Final = 0.005
QUIET_TURNS: Final = 50
# A task that has left a wait behind, as after a race, would be cut off at one place on every run.
OTHER_WORK_GETS: Final = 10.0
LOOK_EVERY: Final = 0.05
STRAGGLERS_GET: Final = 30.0  # seconds, for steps that outlast their task
LAST_WRITES_GET: Final = 2.0
ASK_AGAIN_AFTER: Final = 1.0  # about a message that an open transaction has sent


class Parking(NamedTuple):
    """Why a run was ended before its task was done."""

    until: float
    waiting: format.Waiting
    unfit: UndecodableJob | None  # a stored value, which other code may understand


class Run(Protocol):
    id: str
    job: ClaimedJob
    running_in: asyncio.Task[Any] | None
    is_interrupted: bool

    @property
    def now(self) -> float: ...

    def park(self, parking: Parking) -> None: ...

    def call_off(self) -> None: ...


class _Wait(NamedTuple):
    until: float
    message: str | None = None
    is_sleep: bool = False


class Steps:
    def __init__(self, run: Run, store: Store, skips_sleeps: bool) -> None:
        self.timed_out: tuple[str, ...] = ()  # the messages for want of which the task raised
        self._run, self._job, self._store = run, run.job, store
        self._skips_sleeps = skips_sleeps
        self._loop = asyncio.get_running_loop()
        self._log: StepLog
        self._loading: asyncio.Task[None] | None = None
        self._records: dict[tuple[StepKind, str], StepRecord] = {}
        self._used: set[str] = set()  # in this run
        self._known: set[str] = set()  # in any
        self._running: dict[str, asyncio.Task[Any]] = {}  # steps, and the tasks that they are in
        self._step_ended = Notifier()
        self._cut_off: list[tuple[str, Codec, asyncio.Future[Any]]] = []  # steps that are threads
        self._writes: set[asyncio.Task[bool]] = set()
        self._busy = 0
        self._waits: dict[asyncio.Future[None], _Wait] = {}
        self._listening: asyncio.Task[None] | None = None
        self._countdown: asyncio.Handle | None = None
        self._quiet_since = 0.0
        self._raised: str | None = None  # the first step that did
        self._failure: PermanentFailure | None = None
        self._unfit: UndecodableJob | None = None
        self._timeouts: dict[BaseException, str] = {}
        self._is_over = False

    async def step(self, name: str, codec: Codec, call: Callable[[], Awaitable[object]]) -> Any:
        await self._begin("run.step", name)
        if (record := self._records.get(("step", name))) is not None:
            return await self._decode(record, codec)
        self._running[name] = _current_task()

        def on_cut_off(fn: object, thread: asyncio.Future[Any]) -> None:
            if is_a_call_of(fn, call):
                self._cut_off.append((name, codec, thread))

        token = STEP.set(on_cut_off)
        try:
            with self.busy():
                record, value = self._encode(name, codec, await call())
                await self._save(record)
        except BaseException as error:
            self._raised = self._raised or name
            if isinstance(error, PermanentFailure):
                self._failure = error
            raise
        finally:
            STEP.reset(token)
            del self._running[name]
            self._step_ended.notify()
        return value

    async def sleep(self, name: str, seconds: float) -> None:
        await self._begin("run.sleep", name)
        is_skipped = self._skips_sleeps and ("sleep", name) not in self._records
        until = await self._end_of("sleep", name, 0 if is_skipped else seconds)
        if is_skipped:  # the job is still handed back, so that a test shows what runs again
            await self._wait(_Wait(until, is_sleep=True), min(seconds, 1))
        elif (left := until - self._run.now) > 0:
            await self._wait(_Wait(until, is_sleep=True), left)

    async def receive(self, name: str, codec: Codec, timeout: float | None) -> Any:
        await self._begin("run.receive", name)
        if ("message", name) not in self._records:
            with self.busy():
                self._note(await self._log.messages(self._job, [name]))
        if ("message", name) not in self._records:
            until = inf if timeout is None else await self._end_of("wait", name, timeout)
        while (record := self._records.get(("message", name))) is None:
            if (left := until - self._run.now) > 0:
                await self._wait(_Wait(until, name), left)
            if ("message", name) not in self._records:
                with self.busy():
                    self._note(await self._log.time_out(self._job, name))
                until = self._run.now + ASK_AGAIN_AFTER
        if record.size is not None:
            return await self._decode(record, codec)
        raise self._timeout_of(name)

    def _timeout_of(self, name: str) -> TimeoutError:
        self._timeouts[error := TimeoutError(f"message {name!r} did not come in time")] = name
        return error

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Around work for which the job is not parked."""
        self._busy += 1
        self._consider_parking()
        try:
            yield
        finally:
            self._busy -= 1
            self._consider_parking()

    async def finish(self, error: BaseException | None) -> None:
        """As the task ends. A `gather` leaves steps running, whose work should not be lost."""
        self._is_over = True
        self.timed_out = tuple(filter(None, map(self._timeouts.get, _causes_of(error))))
        self._timeouts.clear()
        self._consider_parking()
        for wait in self._waits:
            wait.cancel()
        try:
            if self._running and not self._run.is_interrupted:
                # If the job's own timeout ends this wait, the task's outcome stands.
                with suppress(TimeoutError, asyncio.CancelledError):
                    await asyncio.wait_for(self._steps_end(), STRAGGLERS_GET)
            for task in self._running.values():
                if not task.cancelling():
                    task.cancel()
            await self._steps_end()
            await self.flush()
            if self._failure is not None:  # which a task group would have wrapped, and so retried
                raise self._failure
        finally:
            self._failure = None  # a cycle
            for helper in filter(None, (self._loading, self._listening, *self._writes)):
                helper.cancel()

    async def flush(self) -> None:
        """Store the steps that returned although they were cancelled, as a thread's may."""
        returned = [each for each in self._cut_off if each[2].done()]
        self._cut_off = [each for each in self._cut_off if not each[2].done()]
        for name, codec, thread in returned:
            if not (thread.cancelled() or thread.exception()):
                with suppress(PermanentFailure):  # which the next run will raise
                    self._write(self._encode(name, codec, thread.result())[0])
        if self._writes:
            for late in (await asyncio.wait(self._writes, timeout=LAST_WRITES_GET))[1]:
                late.cancel()

    async def _steps_end(self) -> None:
        while self._running:
            await self._step_ended.wait()

    # What is stored

    async def _begin(self, call: str, name: str) -> None:
        self._log = self._store.step_log(call)
        await self._stop_if_over()
        if self._raised is not None:
            raise self._after_a_raise()
        if STEP.get() is not None:
            raise RuntimeError(f"{call} cannot be inside a step: call it from the task itself")
        if name in self._used:
            raise RuntimeError(
                f"the name {name!r} is used twice in this run: in a loop, put the item's id in it"
            )
        self._used.add(name)
        if self._loading is None:
            self._loading = asyncio.create_task(self._load())
        with self.busy():
            await asyncio.shield(self._loading)
        await self._stop_if_over()
        self._known.add(name)
        if len(self._known) > format.MAX_STEPS:
            why = f"a job may have {format.MAX_STEPS:,} steps and waits: submit another to go on"
            self._failure = PermanentFailure("TooManySteps", why)
            raise self._failure

    async def _load(self) -> None:
        self._note(await self._log.load(self._job))
        self._known = {name for kind, name in self._records if kind != "message"}

    def _note(self, records: list[StepRecord]) -> None:
        self._records |= {(record.kind, record.name): record for record in records}

    def _encode(self, name: str, codec: Codec, returned: object) -> tuple[StepRecord, Any]:
        data, value = encode_returned(codec, returned, f"step {name!r}")
        if hides_a_secret(returned, data):
            raise PermanentFailure("BadResult", f"step {name!r} returned a secret")
        within(self._store.size_limit, data, f"step {name!r} returned ")
        return StepRecord("step", name, data), value

    async def _save(self, record: StepRecord) -> None:
        """The work is done, so the write outlasts a cancellation."""
        if not await asyncio.shield(self._write(record)):
            await self._lost()

    def _write(self, record: StepRecord) -> asyncio.Task[bool]:
        self._writes.add(writing := asyncio.create_task(self._log.save(self._job, record)))
        writing.add_done_callback(self._writes.discard)
        return writing

    async def _end_of(self, kind: StepKind, name: str, seconds: float) -> float:
        """A wait counts from the first run that came to it."""
        if (record := self._records.get((kind, name))) is None:
            due_at = self._run.now + min(seconds, format.LONGEST_WAIT)
            with self.busy():
                await self._save(record := StepRecord(kind, name, due_at=due_at))
        return record.due_at or 0

    async def _decode(self, record: StepRecord, codec: Codec) -> Any:
        if (data := record.value) is None:
            with self.busy():
                data = await self._log.value_of(self._job, record) or await self._lost()
        try:
            return codec.decode(data)
        except Exception as error:  # a validator may raise anything
            why = f"{record.kind} {record.name!r} does not fit its hint: {error}"
            self._unfit = UndecodableJob("MalformedMessage", why)
        await self._wait(_Wait(inf), inf)  # so the task cannot catch it

    # Waiting

    async def _wait(self, wait: _Wait, seconds: float) -> None:
        await self._stop_if_over()
        self._waits[over := self._loop.create_future()] = wait
        if wait.message is not None and self._listening is None:
            self._listening = asyncio.create_task(self._listen())
        (timer := Timer()).set(None if seconds == inf else seconds, partial(wake, over))
        self._consider_parking()
        try:
            if ("message", wait.message) not in self._records:
                await over
        finally:
            timer.cancel()
            del self._waits[over]
            self._consider_parking()

    async def _listen(self) -> None:
        """For as long as a step keeps the job here."""
        try:
            while True:
                await self._log.next_look(self._job)
                if not (names := [x.message for x in self._waits.values() if x.message]):
                    return
                self._note(await self._log.messages(self._job, names))
                for over, wait in self._waits.items():
                    if ("message", wait.message) in self._records:
                        wake(over)
        except BrokerError:  # the connection is closed, which ends the worker
            return
        finally:
            self._listening = None

    def _consider_parking(self) -> None:
        if self._countdown is not None:
            self._countdown.cancel()
        self._countdown = None
        if self._waits and not (self._busy or self._is_over):
            self._quiet_since = self._loop.time()
            self._countdown = self._loop.call_later(QUIET_FOR, self._count_down, QUIET_TURNS)

    def _count_down(self, turns: int) -> None:
        if turns:
            self._countdown = self._loop.call_soon(self._count_down, turns - 1)
        elif self._raised is not None:  # which the next run would know nothing of
            for over in [over for over in self._waits if not over.done()]:
                over.set_exception(self._after_a_raise())
        elif self._run.is_interrupted:
            return
        elif is_awaiting_any(self._run.running_in, self._waits):
            self._park()
        elif self._loop.time() < self._quiet_since + OTHER_WORK_GETS:
            self._countdown = self._loop.call_later(LOOK_EVERY, self._count_down, QUIET_TURNS)
        else:
            log.warning("cutting off a task for a wait that it does not await", job_id=self._run.id)
            self._park()

    def _park(self) -> None:
        waits = self._waits.values()
        messages = tuple(wait.message for wait in waits if wait.message)
        waiting = format.Waiting(messages, any(wait.is_sleep for wait in waits))
        self._run.park(Parking(min(wait.until for wait in waits), waiting, self._unfit))

    # Refusing to go on

    def _after_a_raise(self) -> RuntimeError:
        return RuntimeError(
            f"step {self._raised!r} raised or was cancelled, so it will run again and might then "
            "take another branch: catch the error inside the step, and return a value"
        )

    async def _stop_if_over(self) -> None:
        """So that a `finally` block takes no step at each wait."""
        if self._is_over or self._run.is_interrupted:
            await _cancelled()

    async def _lost(self) -> NoReturn:
        self._run.call_off()
        await _cancelled()


async def _cancelled() -> NoReturn:
    await asyncio.sleep(0)  # which takes the cancellation, if one is on its way
    raise asyncio.CancelledError


def _current_task() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task is not None
    return task


def _causes_of(error: BaseException | None, depth: int = 20) -> Iterator[BaseException]:
    if error is not None and depth:
        yield error
        for inner in (
            error.exceptions if isinstance(error, BaseExceptionGroup) else [error.__cause__]
        ):
            yield from _causes_of(inner, depth - 1)
