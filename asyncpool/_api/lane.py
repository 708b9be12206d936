"""One lane of a pool, as users see it."""

from collections.abc import Callable

from asyncpool._api.feed import FeedMaker
from asyncpool._api.scope import ScopeMaker
from asyncpool._api.submitter import Submitter
from asyncpool._base.settings import UNSET, Adaptive, Unset
from asyncpool._base.stats import LaneStats, PoolStats
from asyncpool._core.admission import Admission
from asyncpool._core.limits import Limits
from asyncpool._core.maker import JobMaker
from asyncpool._scheduling.lane import LaneState


class PoolLane(Submitter):
    """One lane of a pool, from `pool.lanes[name]`."""

    def __init__(
        self,
        lane: LaneState,
        maker: JobMaker,
        admission: Admission,
        limits: Limits,
        new_scope: ScopeMaker,
        new_feed: FeedMaker,
        snapshot: Callable[[], PoolStats],
    ) -> None:
        super().__init__(lane, maker, admission, limits, new_scope, new_feed)
        self._state = lane
        self._resize = limits.resize_lane
        self._snapshot = snapshot

    @property
    def name(self) -> str:
        """Its name in `pool.lanes`, which jobs give as `lane=`."""
        return self._state.name

    def stats(self) -> LaneStats:
        """A frozen snapshot of this lane. Any thread may call this."""
        return self._snapshot().lanes[self.name]

    def resize(
        self,
        *,
        limit: int | Adaptive | Unset | None = UNSET,
        reserved: int | Unset = UNSET,
        weight: float | Unset = UNSET,
        queue_size: int | Unset | None = UNSET,
    ) -> None:
        """Change the settings that are given. No job is interrupted or dropped."""
        given = {"limit": limit, "reserved": reserved, "weight": weight, "queue_size": queue_size}
        self._resize(self._state, {name: new for name, new in given.items() if new is not UNSET})
