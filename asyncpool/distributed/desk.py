"""What the deliveries of one worker process share."""

from collections import Counter
from dataclasses import dataclass, field

from asyncpool.distributed.catalog import Catalog
from asyncpool.distributed.cluster import Cluster
from asyncpool.distributed.place import Overdraft, Place
from asyncpool.distributed.runner import Runner
from asyncpool.distributed.store import Store


@dataclass(slots=True)
class Desk:
    app: Catalog
    store: Store
    cluster: Cluster
    runner: Runner
    tally: Counter[tuple[str, str]]  # by lane, and by outcome or "retried"
    suspects: set[Place] = field(default_factory=set)
    overdraft: Overdraft = field(default_factory=Overdraft)
    is_stopping: bool = False  # so no more tasks start
