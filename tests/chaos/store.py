"""What a run needs from the store under test."""

from tests.chaos import load
from tests.chaos.rules import plan

# Once the workers are idle. The key '' is a lane's own row, which stays.
SQL_BACKLOG = f"""
SELECT * FROM (
    SELECT lane || ' ' || state, count(*) AS held FROM asyncpool_jobs GROUP BY 1
    UNION ALL SELECT lane || ' keys', count(*) FROM asyncpool_keys WHERE key <> '' GROUP BY 1
    UNION ALL SELECT 'key slots', count(*) FROM asyncpool_key_slots
    UNION ALL SELECT 'dirty keys', count(*) FROM asyncpool_dirty_keys
    UNION ALL SELECT 'dependencies', count(*) FROM asyncpool_dependencies
        WHERE job NOT IN (SELECT id FROM asyncpool_history WHERE outcome = 'failed')
    UNION ALL SELECT 'dead workers', count(*) - {load.WORKERS} FROM asyncpool_workers
        WHERE lost_at IS NULL
) AS places WHERE held > 0
"""


class Store:
    """An async context manager, which sets `url` and `description`."""

    rules = plan.ON_SQL
    clients_take_locks = True  # so a fault of a producer can hurt the others
    is_locked = None  # or a function that tells whether a client is in a write transaction

    def __init__(self):
        self.app_options = {}
        self.faults = {}  # see `schedule`
        self.problems = []

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        pass

    async def spoil_statistics(self):
        """Have the planner believe that the tables stay as empty as they are now."""

    async def long_outage(self, random, announce):
        """A fault that keeps every client out for `load.LONG_OUTAGE`."""
        raise NotImplementedError

    async def backlog(self):
        """How much each place holds that should be empty once every job has ended."""
        raise NotImplementedError

    async def audit(self):
        """Add to `problems` any damage that shows once every client has gone."""
