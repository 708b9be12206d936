"""What the deliveries of one worker process share."""

from collections import Counter
from dataclasses import dataclass, field

from asyncpool.distributed._client.cluster import Cluster
from asyncpool.distributed._client.place import Overdraft, Place
from asyncpool.distributed._store.interface import Store
from asyncpool.distributed._worker.runner import Runner
from asyncpool.distributed.tasks import TaskRegistry


@dataclass(slots=True)
class Desk:
    app: TaskRegistry
    store: Store
    cluster: Cluster
    runner: Runner
    tally: Counter[tuple[str, str]]  # by lane, and by outcome or "retried"
    suspects: set[Place] = field(default_factory=set)
    overdraft: Overdraft = field(default_factory=Overdraft)
    is_stopping: bool = False  # so no more tasks start
