"""The tables, which all apps in a database share. Times are Unix times.

A released migration is never edited: a change is a new one at the end.
"""

from typing import Final

from asyncpool.distributed._store.sql.database import Database, Transaction
from asyncpool.distributed.errors import BrokerError

_VERSION_1: Final = """
CREATE TABLE asyncpool_jobs (
    seq {serial},
    id text NOT NULL,             -- its handle
    app text NOT NULL,
    lane text NOT NULL,
    task text NOT NULL,
    name text,                    -- the id that its submitter chose, to be shown
    parent text,                  -- the job whose task submitted it
    key text NOT NULL,            -- as JSON, or empty
    state text NOT NULL,          -- blocked, delayed, ready, running or ended
    priority float8 NOT NULL,     -- its own, unless it has a place on loan
    own_priority float8 NOT NULL,
    cost float8 NOT NULL,
    ready_at float8 NOT NULL,
    gives_up_at float8,           -- if it has not started by then
    claim bigint,                 -- random, and needed to let go of a running job
    lease_until float8,
    losses integer NOT NULL DEFAULT 0,          -- leases that ran out
    is_needed boolean NOT NULL DEFAULT false,   -- some link waits for it
    has_links boolean NOT NULL DEFAULT false,   -- it has an `after`
    outcome text,                 -- a cancelled job has one while it still runs
    ended_at float8,
    keep_until float8,            -- none while it is on the list of failed jobs
    progress {bytes},
    message {bytes},              -- dropped once the job cannot run again
    result {bytes},
    {identity} (id, app)
) {vacuumed};
CREATE INDEX asyncpool_ready ON asyncpool_jobs (app, lane, key, priority DESC, ready_at, seq)
    WHERE state = 'ready';
CREATE INDEX asyncpool_running ON asyncpool_jobs (app, lane, key) WHERE state = 'running';
CREATE INDEX asyncpool_delayed ON asyncpool_jobs (app, lane, ready_at) WHERE state = 'delayed';
CREATE INDEX asyncpool_blocked ON asyncpool_jobs (app, lane) WHERE state = 'blocked';
CREATE INDEX asyncpool_children ON asyncpool_jobs (parent)
    WHERE parent IS NOT NULL AND outcome IS NULL;
CREATE INDEX asyncpool_kept ON asyncpool_jobs (app, keep_until) WHERE keep_until IS NOT NULL;
CREATE INDEX asyncpool_failed ON asyncpool_jobs (app, lane, ended_at, id)
    WHERE state = 'ended' AND keep_until IS NULL;

-- A key that has ready jobs or an unrested rate. The empty key has the lane's own rate.
CREATE TABLE asyncpool_keys (
    key text NOT NULL,
    app text NOT NULL,
    lane text NOT NULL,
    priority float8,              -- of its next job, if that could start
    turn float8 NOT NULL,
    wakes_at float8,              -- when its rate opens, or is rested
    pace text NOT NULL,
    PRIMARY KEY (key, app, lane)
) {vacuumed};
CREATE INDEX asyncpool_in_line ON asyncpool_keys (app, lane, priority DESC, turn)
    WHERE priority IS NOT NULL;
CREATE INDEX asyncpool_asleep ON asyncpool_keys (app, lane, wakes_at) WHERE wakes_at IS NOT NULL;

-- A key whose jobs have changed. On PostgreSQL it may be here many times, so no writer waits.
CREATE TABLE asyncpool_stirs (
    seq {serial_key},
    app text NOT NULL,
    lane text NOT NULL,
    key text NOT NULL
) {vacuumed};
CREATE {unique} INDEX asyncpool_stirred ON asyncpool_stirs (app, lane, key);

-- A job, and one that must succeed before it. That one is kept while the first may still run.
CREATE TABLE asyncpool_links (
    id text NOT NULL,             -- the two handles that follow
    job text NOT NULL,
    needs text NOT NULL,
    app text NOT NULL,
    is_stirred boolean NOT NULL,  -- a worker has yet to look at what it needs
    is_met boolean NOT NULL DEFAULT false,
    PRIMARY KEY (id, app)
) {vacuumed};
CREATE INDEX asyncpool_needing ON asyncpool_links (job, is_met);
CREATE INDEX asyncpool_needed ON asyncpool_links (needs);
CREATE INDEX asyncpool_unseen ON asyncpool_links (app) WHERE is_stirred;

CREATE TABLE asyncpool_ticks (
    app text NOT NULL,
    schedule text NOT NULL,
    tick float8 NOT NULL,
    PRIMARY KEY (app, schedule)
);
{news};
CREATE TABLE asyncpool_schema (version integer PRIMARY KEY);
INSERT INTO asyncpool_schema VALUES (0)
"""
_VERSION_2: Final = """
CREATE TABLE asyncpool_pauses (
    app text NOT NULL,
    lane text NOT NULL,
    PRIMARY KEY (app, lane)
);
CREATE TABLE asyncpool_workers (
    app text NOT NULL,
    id text NOT NULL,             -- random
    presence {bytes} NOT NULL,
    alive_until float8 NOT NULL,
    PRIMARY KEY (app, id)
)
"""
MIGRATIONS: Final = [_VERSION_1, _VERSION_2]

_WORDS: Final = {
    "sqlite": {
        "serial": "integer PRIMARY KEY",
        "serial_key": "integer PRIMARY KEY",
        "bytes": "blob",
        "identity": "UNIQUE",
        "unique": "UNIQUE",
        "vacuumed": "",
        "news": "CREATE TABLE asyncpool_news (seq integer PRIMARY KEY, app text, words text)",
    },
    "postgres": {
        "serial": "bigint GENERATED ALWAYS AS IDENTITY",
        # Logical replication refuses a DELETE from a table that has no primary key.
        "serial_key": "bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
        "bytes": "bytea",
        "identity": "PRIMARY KEY",
        "unique": "",
        # Dead rows pile up at the head of a queue, however many results the table holds.
        "vacuumed": "WITH (autovacuum_vacuum_scale_factor = 0.01)",
        "news": "",
    },
}
_HAS_TABLES: Final = {
    "sqlite": "SELECT 1 FROM sqlite_master WHERE name = 'asyncpool_schema'",
    "postgres": "SELECT 1 FROM pg_tables"
    " WHERE schemaname = current_schema() AND tablename = 'asyncpool_schema'",
}


async def ensure(database: Database) -> None:
    """It reads first, so that a user who may not create tables can use those that exist."""
    version = await database.read(_version)
    if version < len(MIGRATIONS):
        version = await database.write(_migrate)
    if version > len(MIGRATIONS):
        raise BrokerError(
            f"the tables in {database.name} have schema version {version}, which is newer than "
            f"this asyncpool knows ({len(MIGRATIONS)}): upgrade asyncpool"
        )


async def _version(tx: Transaction) -> int:
    if not await tx.rows(_HAS_TABLES[tx.dialect]):
        return 0
    return int((await tx.rows("SELECT version FROM asyncpool_schema"))[0][0])


async def _migrate(tx: Transaction) -> int:
    await tx.lock("schema")
    version = await _version(tx)
    for migration in MIGRATIONS[version:]:
        for statement in filter(str.strip, migration.format(**_WORDS[tx.dialect]).split(";")):
            await tx.rows(statement)
        await tx.rows("UPDATE asyncpool_schema SET version = :new", new=(version := version + 1))
    return version
