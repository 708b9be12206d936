"""A worker process's session: it completes jobs and claims others, and does the store's chores.

One round trip both completes and claims. Where keys or rates decide, it reads the candidates
instead, and a second takes those that `FairPicker` chose.
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import ceil, inf
from typing import Any, Final

import msgspec

from asyncpool.distributed import format
from asyncpool.distributed._store.interface import (
    ClaimedJob,
    ClaimResult,
    Completion,
    SessionListener,
    StoreSettings,
)
from asyncpool.distributed._store.rates import LOOKAHEAD
from asyncpool.distributed._store.retries import NoAnswer, keep_doing
from asyncpool.distributed._store.sql import dependencies, history, jobs
from asyncpool.distributed._store.sql.batches import MOST_BYTES, Batches
from asyncpool.distributed._store.sql.database import (
    CANCELLED,
    DEPENDENCIES,
    MISSED,
    Database,
    Request,
    Rows,
    Step,
    step,
)
from asyncpool.distributed._store.sql.leases import Lease, slot_id
from asyncpool.distributed._store.sql.loans import Lender
from asyncpool.distributed._store.sql.picker import (
    ON_LOAN,
    USUAL_DEPTH,
    FairPicker,
    LaneRules,
    decode_candidates,
)
from asyncpool.distributed._store.sql.waiters import Reader, Waiters, progress_of
from asyncpool.distributed.errors import BrokerError

EXCHANGE_PATIENCE: Final = 1.0
MOST_BYTES_CLAIMED: Final = (
    16 * MOST_BYTES
)  # in one claim, going by the size of the last one's jobs
LONGEST_LOOKAHEAD: Final = 0.5
LONGEST_CLOSURE: Final = 1.0  # the job that a rate is closed to may be cancelled or overtaken
LONGEST_SHORTCUT: Final = 0.25  # seconds between scans from the top of a lane
SLOW_SCAN: Final = 0.003  # seconds to the first key, from which such a shortcut pays
SHORTEST_REST: Final = 0.005
LONGEST_REST: Final = 0.4  # between looks for cancellations, if no notification tells of them
AT_ONCE: Final = 1000  # keys that are looked at

_CLAIMED: Final = """
SELECT id, lane, key, priority, queued_at, seq, ready_at, crashes, progress, attempts,
    length(message), CASE WHEN length(message) <= :most THEN message END
FROM asyncpool_jobs WHERE worker = :worker AND claim = :claim
"""
_SAVE_PROGRESS: Final = """
UPDATE asyncpool_jobs SET progress = :progress WHERE id = :handle AND app = :app AND claim = :claim
"""
_ADD_LANE: Final = """
INSERT INTO asyncpool_keys (key, app, lane, version, turn, written_at)
VALUES ('', :app, :lane, 0, 0, 0) ON CONFLICT DO NOTHING
"""
# Keys that are held up by other settings than ours, or since before the clock stepped back.
_STALE_KEYS: Final = ";".join(
    f"""SELECT key FROM asyncpool_keys WHERE app = :app AND lane = :lane AND {which}
    ORDER BY rules, written_at LIMIT {AT_ONCE}"""
    for which in ("rules < :rules", "rules > :rules", "rules = :rules AND written_at > :now + 1")
)
_MARK_DIRTY: Final = """
INSERT INTO asyncpool_dirty_keys (app, lane, key)
SELECT app, lane, key FROM asyncpool_keys WHERE key IN (:keys) AND app = :app AND lane = :lane
"""


class Receipt(msgspec.Struct):
    worker: str
    claim: int
    key: str
    attempts: bytes | None
    slot: str = ""  # if it has a key
    cost: float | None = None  # if it has spent rate
    lender: Lender | None = None


@dataclass(eq=False)
class _Lane:
    name: str
    rules: LaneRules
    has_keys: bool = False  # as of the last claim that found anything
    deep_keys: list[str] = field(default_factory=list)
    refunds: dict[str, list[float]] = field(default_factory=dict)
    position: tuple[float, float] = (0, 0)  # the priority and place of the last job claimed
    position_until: float = -inf  # on the loop's clock, like the other times
    first_mark: int = 0  # and the same for its dirty keys, and for those in line
    front: tuple[float, int] = (ON_LOAN, 0)
    front_until: float = -inf
    closed_until: float = -inf  # by its rate

    def refund(self, key: str, cost: float) -> None:
        """The empty key stands for the lane's own rates."""
        if self.rules.key_rates if key else self.rules.rates:
            self.refunds.setdefault(key, []).append(cost)

    def depth(self, count: int) -> int:
        share = ceil(count / max(len(self.deep_keys), 1))
        return max(min(share, self.rules.key_limit or share) + 1, USUAL_DEPTH)


class SqlSession:
    is_saving = False  # `exchange` returns only once its completions are stored

    def __init__(
        self,
        app: StoreSettings,
        database: Database,
        reader: Reader,
        waiters: Waiters,
        presence: format.Presence,
        lease: float,
        listener: SessionListener,
    ) -> None:
        self._ttl = app.result_ttl
        self._database = database
        self._reader = reader
        self._waiters = waiters
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._lease = Lease(database, presence, lease, listener.on_revoked)
        self._lanes = {name: _Lane(name, LaneRules.of(app.lanes[name])) for name in presence.lanes}
        self._by_word = dict(zip(jobs.work_in(self._lanes), self._lanes.values(), strict=True))
        self._reports: Batches[Step, None] = Batches(self._write_reports, 100)
        self._dependencies_due = asyncio.Event()
        self._cancels_heard = 0
        self._clock_offset = 0.0
        self._lookahead = LOOKAHEAD
        self._most = AT_ONCE

    @property
    def overlaps(self) -> bool:
        return self._database.is_near and not any(lane.has_keys for lane in self._lanes.values())

    async def open(self) -> None:
        await self._database.run(Request([step(_ADD_LANE, lane=lane) for lane in self._lanes]))
        await self._lease.register()
        self._database.listen(self._hear)

    async def close(self) -> None:
        await self._reports.close()
        await self._lease.close()

    async def exchange(
        self, completions: Sequence[Completion], wanted: Mapping[str, int]
    ) -> ClaimResult:
        counts = {lane: 0 for lane in self._lanes.values() if lane.refunds}
        counts |= {self._lanes[name]: min(count, self._most) for name, count in wanted.items()}
        cancels_heard = self._cancels_heard
        try:
            with self._lease.claiming() as claim:
                found, waits = await self._exchange(completions, counts, claim)
            return ClaimResult(found, self._clock_offset, waits)
        except NoAnswer as error:
            raise BrokerError(f"{self._database.name} is not ready: {error.reason}") from None
        finally:
            if cancels_heard != self._cancels_heard:  # which can overtake the claim of its job
                self._lease.in_doubt.set()

    async def _exchange(
        self,
        completions: Sequence[Completion],
        counts: Mapping[_Lane, int],
        claim: int,
    ) -> tuple[list[ClaimedJob], dict[str, float]]:
        database, worker, began = self._database, self._lease.worker, self._loop.time()
        ended, completing, words = self._completing(completions)
        picking = [lane for lane in counts if lane.has_keys or lane.rules.rates or lane.refunds]
        claims = [self._claiming(lane, count, worker, claim) for lane, count in counts.items()]
        most = MOST_BYTES // max(sum(counts.values()), 1)
        claimed = [step(_CLAIMED, worker=worker, claim=claim, most=most)] if counts else []
        reads = [*claimed, *(self._reading(lane, counts[lane]) for lane in picking)]
        request = Request([*completing, *claims], reads, words, is_repeatable=False)
        answers = iter(await database.run(request, EXCHANGE_PATIENCE))
        if completing:
            jobs.announce(database, ended, next(answers))
            self._forget(completions)
        outlooks = {lane: next(answers)[0] for lane in counts}
        rows = next(answers, [])
        candidates = {lane: next(answers)[0][0] for lane in picking}

        pickers: dict[_Lane, FairPicker] = {}
        takes: dict[_Lane, Step] = {}
        for lane, (now, is_open, has_keys, *_) in outlooks.items():
            self._clock_offset = now - self._loop.time()
            if is_open and lane in candidates and (has_keys or lane.rules.rates):
                pickers[lane], take = self._pick(
                    lane, counts[lane], candidates[lane], worker, claim
                )
                takes |= {lane: take} if take else {}
            else:
                lane.refunds = {}
        if takes:
            took_at = self._loop.time()
            request = Request([*takes.values()], claimed, is_repeatable=False)
            *written, rows = await database.run(request, EXCHANGE_PATIENCE)
            self._time_round_trip(self._loop.time() - took_at)
            for (lane, take), ((keys,),) in zip(takes.items(), written, strict=True):
                self._settle(lane, pickers[lane], take, {*msgspec.json.decode(keys)}, rows)

        found = await self._jobs_in(rows, pickers, worker, claim)
        return found, {
            lane.name: self._next_look(lane, count, outlooks[lane], rows, pickers.get(lane), began)
            for lane, count in counts.items()
        }

    # Completing

    def _completing(
        self, completions: Sequence[Completion]
    ) -> tuple[list[str], list[Step], list[str]]:
        """The jobs that end, the step that does it all, and the notifications for other workers."""
        database, held, in_json = self._database, self._lease.held, self._database.in_json
        ended: dict[str, jobs.Ending] = {}
        requeued: dict[str, jobs.Requeue] = {}
        slots, lanes = [], set()
        for completion in completions:
            job, outcome = completion.job, completion.outcome
            handle, receipt = job.handle, job.receipt
            if receipt.slot and not completion.keeps_key:
                slots.append(receipt.slot)
            if (handle, receipt.claim) not in held:
                continue
            if (
                other := ended.get(handle) or requeued.get(handle)
            ) and other.claim >= receipt.claim:
                continue
            if outcome == "put_off" or outcome == "released":
                requeued[handle] = self._requeue(completion)
                lanes.add(job.lane)
            else:
                assert completion.result is not None
                ended[handle] = jobs.Ending(
                    in_json(completion.result),
                    receipt.claim,
                    None if outcome == "succeeded" else outcome,
                    completion.started_at is None,
                    not completion.keeps_args,
                )
            if completion.started_at is None and receipt.cost is not None:
                for key in {"", receipt.key}:
                    self._lanes[job.lane].refund(key, receipt.cost)
                receipt.cost = None
        if not completions:
            return [], [], []
        completing = jobs.completing(database, self._ttl, ended, requeued, slots)
        return list(ended), [completing], jobs.work_in(lanes)

    def _requeue(self, completion: Completion) -> jobs.Requeue:
        receipt, progress, in_json = (
            completion.job.receipt,
            completion.progress,
            self._database.in_json,
        )
        is_put_off, began = completion.outcome == "put_off", completion.started_at
        requeue = jobs.Requeue(receipt.claim, completion.wait or None, is_put_off, began)
        if progress is not None:
            requeue.progress = in_json(msgspec.json.encode(progress))
        if began is not None:
            now = self._loop.time() + self._clock_offset
            attempt = history.Attempt(receipt.worker, began, now, "released")
            if is_put_off and progress is not None:
                attempt.outcome, attempt.error = "failed", progress.error
            requeue.attempts = in_json(history.with_attempt(receipt.attempts, attempt))
        self._lanes[completion.job.lane].position_until = -inf
        return requeue

    def _forget(self, completions: Sequence[Completion]) -> None:
        held, slots = self._lease.held, self._lease.slots
        for completion in completions:
            handle, receipt = completion.job.handle, completion.job.receipt
            held.pop((handle, receipt.claim), None)
            if receipt.slot and not completion.keeps_key:
                slots.discard(receipt.slot)

    # Claiming

    def _claiming(self, lane: _Lane, count: int, worker: str, claim: int) -> Step:
        is_placed = self._loop.time() < lane.position_until
        priority, queued_at = lane.position if is_placed else (None, None)
        return step(
            self._database.claim,
            lane=lane.name,
            worker=worker,
            claim=claim,
            count=0 if lane.rules.rates else count,
            lookahead=self._lookahead,
            priority=priority,
            queued_at=queued_at,
        )

    def _reading(self, lane: _Lane, count: int) -> Step:
        is_placed = self._loop.time() < lane.front_until
        return step(
            self._database.candidates,
            lane=lane.name,
            count=count,
            lookahead=self._lookahead,
            most_slots=1 if lane.rules.key_limit is None else None,
            deep_keys=jobs.as_json(dict.fromkeys(lane.deep_keys)),
            depth=lane.depth(count),
            mark=lane.first_mark if is_placed else None,
            priority=lane.front[0],
            turn=lane.front[1],
        )

    def _pick(
        self, lane: _Lane, count: int, candidates: str, worker: str, claim: int
    ) -> tuple[FairPicker, Step | None]:
        now, effort, reads = decode_candidates(candidates)
        picker = FairPicker(lane.rules, now, self._lookahead, lane.refunds)
        depths = dict.fromkeys(lane.deep_keys, lane.depth(count)) | {"": count + 1}
        for read in reads:
            picker.add(read, depths.get(read.key, USUAL_DEPTH))
        picker.pick(count)
        writes = picker.writes()
        marks = [mark for read in reads for mark in read.marks or ()]
        lane.first_mark = min(marks, default=lane.first_mark)
        lane.front = picker.front or lane.front
        if effort > SLOW_SCAN:
            lane.front_until = self._loop.time() + min(10 * effort, LONGEST_SHORTCUT)
        picker.next_at = min(
            picker.next_at,
            lane.front_until + self._clock_offset if self._loop.time() < lane.front_until else inf,
        )
        if len(reads) > count + 1 or len(marks) >= AT_ONCE:
            picker.next_at = -inf  # more keys may stand behind those that were read
        took_many = [key for key, write in writes.items() if len(write.jobs or ()) > 1]
        lane.deep_keys = list({*picker.ran_out, *took_many} - {""})
        lane.refunds = {key: costs for key, costs in lane.refunds.items() if key in writes}
        if not writes:
            return picker, None
        return picker, step(
            self._database.take,
            lane=lane.name,
            worker=worker,
            claim=claim,
            keys=jobs.as_json(writes),
            keyless=jobs.as_json([job for job, pick in picker.picks.items() if not pick.key]),
            lane_version=writes[""].version if lane.rules.rates and "" in writes else None,
            read_at=now,
            count=len(writes),
        )

    def _settle(
        self, lane: _Lane, picker: FairPicker, take: Step, written: set[str], rows: Rows
    ) -> None:
        """Refund what was booked for jobs that another worker, or a cancellation, got first."""
        lane.refunds = {key: costs for key, costs in lane.refunds.items() if key not in written}
        missed = picker.picks.keys() - {row[0] for row in rows}
        for key, _, cost in map(picker.picks.__getitem__, missed):
            for each in {"", key} & written if cost is not None else ():
                lane.refund(each, cost or 0)
        if missed or len(written) < take.parameters["count"]:
            picker.next_at = picker.lane_opens_at = -inf

    def _time_round_trip(self, seconds: float) -> None:
        """Starts must be booked as far ahead as the next booking is off, which is two round trips."""
        wanted = min(max(4 * seconds, LOOKAHEAD), LONGEST_LOOKAHEAD)
        self._lookahead = min(wanted, 1.25 * self._lookahead)

    async def _jobs_in(
        self, rows: Rows, pickers: Mapping[_Lane, FairPicker], worker: str, claim: int
    ) -> list[ClaimedJob]:
        if not rows:
            return []
        self._most = max(MOST_BYTES_CLAIMED * len(rows) // sum([row[10] for row in rows]), 1)
        large = {row[0]: self._reader.large.add(row[0], row[10]) for row in rows if row[11] is None}
        if large:
            await asyncio.gather(*large.values())
        rows.sort(key=lambda row: (-row[3], row[4], row[5]))
        found, lanes = {}, self._lanes
        for (
            handle,
            lane,
            key,
            priority,
            _,
            _,
            ready_at,
            crashes,
            note,
            attempts,
            _,
            message,
        ) in rows:
            if message is None:
                stored = large[handle].result()
                message = b"" if stored is None or stored.has_ended else stored.record
            progress = progress_of(note, crashes > 0) if note or crashes else format.NO_PROGRESS
            receipt = Receipt(worker, claim, key, attempts)
            job = ClaimedJob(handle, lane, message, progress, ready_at, receipt, priority, crashes)
            if key:
                job.holds_key = lanes[lane].rules.key_limit is not None
                receipt.slot = slot_id(worker, claim, handle)
                self._lease.slots.add(receipt.slot)
            found[handle] = self._lease.held[handle, claim] = job
        for lane, picker in pickers.items():
            is_paced = lane.rules.rates or lane.rules.key_rates
            for handle, pick in picker.picks.items():
                if handle in found:
                    found[handle] = job = found.pop(handle)
                    if is_paced:
                        job.starts_at, job.receipt.cost = pick.starts_at, pick.cost
        return list(found.values())

    def _next_look(
        self,
        lane: _Lane,
        count: int,
        outlook: Any,
        rows: Rows,
        picker: FairPicker | None,
        began: float,
    ) -> float:
        """Seconds until the lane is worth asking again. It also notes what the claim has shown."""
        _, is_open, has_keys, due_at, wakes_at, effort = outlook
        longest = self._database.poll_every
        if not is_open:
            return longest
        own = [row for row in rows if row[1] == lane.name]
        if has_keys or own:
            lane.has_keys = bool(has_keys)
        next_at = min(due_at or inf, (wakes_at or inf) - self._lookahead / 2)
        if picker is not None:
            lane.closed_until = picker.lane_opens_at - self._lookahead / 2 - self._clock_offset
            if picker.lane_opens_at > -inf:
                wait = lane.closed_until - self._loop.time()
                return max(min(wait, longest, LONGEST_CLOSURE), 0)
            next_at = min(next_at, picker.next_at - self._lookahead / 2)
        elif has_keys or len(own) == count:
            next_at = -inf
        if picker is None and not has_keys:
            if began < lane.position_until:  # some jobs may have come in ahead of that position
                next_at = min(next_at, lane.position_until + self._clock_offset)
            elif own:
                lane.position_until = began + min(10 * (effort or 0), LONGEST_SHORTCUT)
            if own:
                lane.position = own[-1][3], own[-1][4]
        return max(min(next_at - self._clock_offset - self._loop.time(), longest), 0)

    # While jobs run

    async def save_progress(self, job: ClaimedJob, progress: format.Progress) -> None:
        note = msgspec.json.encode(progress)
        saving = step(_SAVE_PROGRESS, handle=job.handle, claim=job.receipt.claim, progress=note)
        await self._reports.add(saving, len(note))

    async def _write_reports(self, steps: list[Step]) -> None:
        latest = {each.parameters["handle"]: each for each in steps}
        await self._database.run(Request([latest[handle] for handle in sorted(latest)]))

    async def lend_key(self, job: ClaimedJob, awaited: str) -> None:
        receipt: Receipt = job.receipt
        receipt.lender = receipt.lender or Lender(
            self._database,
            self._waiters,
            slot=receipt.slot,
            lane=job.lane,
            key=receipt.key,
        )
        await receipt.lender.lend_for(awaited)

    # Chores

    async def maintain(self) -> None:
        database, lease = self._database, self._lease
        every = max(database.poll_every, 1)
        repeat = partial(keep_doing, rest=SHORTEST_REST, check_open=database.check_open)
        resolve = partial(dependencies.resolve, database, self._ttl)
        chores = [
            repeat(lease.renew, lease.renew_every * every),
            repeat(
                self._reconcile,
                lambda: lease.renew_every * every if database.is_notified else LONGEST_REST,
                lease.in_doubt,
            ),
            repeat(lease.rescue, min(lease.renew_every, 1) * every),
            repeat(resolve, lambda: max(database.poll_every, 0.1), self._dependencies_due),
            repeat(self._wake_stale_keys, 2 * every),
            repeat(partial(history.prune, database, self._ttl), every),
        ]
        tasks = list(map(asyncio.create_task, chores))
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _reconcile(self) -> None:
        """It rests afterwards, as there may be many jobs to list and many cancellations."""
        began = self._loop.time()
        await self._lease.reconcile()
        await asyncio.sleep(min(10 * (self._loop.time() - began), LONGEST_REST))

    async def _wake_stale_keys(self) -> None:
        lanes = list(self._lanes.values())
        reads = [step(_STALE_KEYS, lane=lane.name, rules=lane.rules.of_keys) for lane in lanes]
        for lane, rows in zip(lanes, await self._database.run(Request(reads=reads)), strict=True):
            if rows:
                marking = step(_MARK_DIRTY, lane=lane.name, keys=[key for (key,) in rows])
                await self._database.run(Request([marking], notify=jobs.work_in([lane.name])))

    def _hear(self, words: Sequence[str]) -> None:
        is_all = MISSED in words
        for word in self._by_word if is_all else self._by_word.keys() & words:
            if (lane := self._by_word[word]).closed_until <= self._loop.time():
                self._listener.on_work(lane.name)
        if is_all or CANCELLED in words:
            self._cancels_heard += 1
            self._lease.in_doubt.set()
        if is_all or DEPENDENCIES in words:
            self._dependencies_due.set()
