"""What a run needs from the store under test."""

from tests.chaos.rules import plan

# Once the workers are idle. Ended jobs stay, and so do the links of those that may be retried.
SQL_BACKLOG = """
SELECT lane || ' ' || state, count(*) FROM asyncpool_jobs WHERE state <> 'ended' GROUP BY 1
UNION ALL SELECT lane || ' keys', count(*) FROM asyncpool_keys WHERE key <> '' GROUP BY 1
UNION ALL SELECT lane || ' stirs', count(*) FROM asyncpool_stirs GROUP BY 1
UNION ALL SELECT 'stirred links', count(*) FROM asyncpool_links WHERE is_stirred GROUP BY 1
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

    async def backlog(self):
        """How much each place holds that should be empty once every job has ended."""
        raise NotImplementedError

    async def audit(self):
        """Add to `problems` any damage that shows once every client has gone."""
