"""What `slot` returns. It is apart from `SlotHolder` since that is compiled, and this cannot be."""

from types import TracebackType

from asyncpool._core.job import Job
from asyncpool._core.slots import SlotHolder


class Slot:
    __slots__ = ("_holder",)

    def __init__(self, holder: SlotHolder) -> None:
        self._holder = holder

    async def __aenter__(self) -> Job[None]:
        holder = self._holder
        holder.make_job()
        try:
            job = holder.submit()
            if not isinstance(job, Job):
                job = await job
            if (turn := holder.begin_wait(job)) is not None:
                await turn
        except BaseException:
            holder.give_up()
            raise
        if not holder.enter():
            try:
                job.result()
            finally:
                del job  # it holds the error, whose traceback holds this frame
        return job

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if (interrupted := self._holder.leave(error)) is not None:
            try:
                raise interrupted from error
            finally:
                del interrupted
