-- Schema 3. Times are Unix times, and the records in bytea columns are JSON.

CREATE TABLE asyncpool_jobs (
    seq bigint GENERATED ALWAYS AS IDENTITY,
    id text COLLATE "C" NOT NULL,       -- its handle
    app text COLLATE "C" NOT NULL,
    lane text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,      -- as JSON, or empty
    task text NOT NULL,
    name text,                          -- the id that its submitter chose, to be shown
    parent text COLLATE "C",            -- the job whose task submitted it
    state text NOT NULL,                -- blocked, delayed, ready or running
    priority float8 NOT NULL,
    cost float8 NOT NULL,
    submitted_at float8 NOT NULL,
    queued_at float8 NOT NULL,          -- its place in line, which a retry keeps
    ready_at float8 NOT NULL,           -- from when it counts as waiting for a worker
    due_at float8,                      -- when a delayed job is offered
    gives_up_at float8,                 -- if it has not started by then
    started_at float8,                  -- of its first attempt, once that is over
    worker text COLLATE "C",            -- these three are set while it is running
    claim bigint NOT NULL DEFAULT 0,
    claimed_at float8,
    crashes integer NOT NULL DEFAULT 0,
    watched bigint,                     -- set if some dependency names it
    message bytea NOT NULL,
    progress bytea,
    attempts bytea,                     -- the latest of those that are over
    CONSTRAINT asyncpool_jobs_by_id PRIMARY KEY (id, app)
) WITH (autovacuum_vacuum_scale_factor = 0.01);
CREATE INDEX asyncpool_jobs_ready ON asyncpool_jobs (app, lane, key, (-priority), queued_at, seq)
    WHERE state = 'ready';
CREATE INDEX asyncpool_jobs_delayed ON asyncpool_jobs (app, lane, due_at) WHERE state = 'delayed';
CREATE INDEX asyncpool_jobs_blocked ON asyncpool_jobs (app, lane, seq) WHERE state = 'blocked';
CREATE INDEX asyncpool_jobs_running ON asyncpool_jobs (worker, claim) WHERE worker IS NOT NULL;
CREATE INDEX asyncpool_jobs_children ON asyncpool_jobs (parent) WHERE parent IS NOT NULL;

CREATE TABLE asyncpool_history (
    id text COLLATE "C" NOT NULL,
    app text COLLATE "C" NOT NULL,
    lane text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    task text NOT NULL,
    name text,
    parent text COLLATE "C",
    outcome text NOT NULL,              -- succeeded, failed, cancelled or expired
    priority float8 NOT NULL,
    cost float8 NOT NULL,
    submitted_at float8 NOT NULL,
    started_at float8,
    ended_at float8 NOT NULL,
    keep_until float8,                  -- none while it is on the list of failed jobs
    worker text,                        -- these two are of the attempt that ended it, if any
    claimed_at float8,
    message bytea,
    progress bytea,
    attempts bytea,                     -- those before that one
    result bytea NOT NULL,
    PRIMARY KEY (id, app)
);
CREATE INDEX asyncpool_history_kept ON asyncpool_history (app, keep_until)
    WHERE keep_until IS NOT NULL;
CREATE INDEX asyncpool_history_failed ON asyncpool_history (app, lane, ended_at, id)
    WHERE keep_until IS NULL;

-- A key that has ready jobs, running jobs or a rate that is not rested. The empty key is the lane.
CREATE TABLE asyncpool_keys (
    key text COLLATE "C" NOT NULL,
    app text COLLATE "C" NOT NULL,
    lane text COLLATE "C" NOT NULL,
    version bigint NOT NULL,
    turn bigint NOT NULL,               -- among equal priorities, the lowest goes first
    priority float8,                    -- of its next job, if that could start
    wakes_at float8,                    -- when its rate opens, or is rested
    written_at float8 NOT NULL,
    rules text COLLATE "C",             -- the settings under which it has no job to start
    rates text,
    -- These two hold while it is not dirty, and save reading past its dead jobs and slots.
    queued_at float8,                   -- of its next job
    running integer,                    -- its slots, if they were all counted and none is lent
    -- A key has one row, as keys are added only under the lock of their lane's. With `turn` in
    -- the index, that row is found before the dead versions that an open snapshot keeps.
    CONSTRAINT asyncpool_keys_by_key PRIMARY KEY (key, app, lane, turn)
) WITH (autovacuum_vacuum_scale_factor = 0.01);
CREATE UNIQUE INDEX asyncpool_keys_of_lanes ON asyncpool_keys (app, lane) WHERE key = '';
CREATE INDEX asyncpool_keys_in_line ON asyncpool_keys (app, lane, (-priority), turn)
    WHERE priority IS NOT NULL;
CREATE INDEX asyncpool_keys_asleep ON asyncpool_keys (app, lane, wakes_at)
    WHERE wakes_at IS NOT NULL;
CREATE INDEX asyncpool_keys_held_up ON asyncpool_keys (app, lane, rules, written_at)
    WHERE rules IS NOT NULL;

-- A key whose jobs have changed. It may be here many times, so that no writer waits for another.
CREATE TABLE asyncpool_dirty_keys (
    seq bigint GENERATED ALWAYS AS IDENTITY,
    app text COLLATE "C" NOT NULL,
    lane text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    PRIMARY KEY (app, lane, seq)
) WITH (autovacuum_vacuum_scale_factor = 0.01);

-- A place under `key_limit`. It outlasts its job while a cancelled task or a thread runs on.
CREATE TABLE asyncpool_key_slots (
    id text COLLATE "C" PRIMARY KEY,    -- the worker, the claim and the job, with a space between
    app text COLLATE "C" NOT NULL,
    lane text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    lent_to text COLLATE "C"            -- a job that this one awaits
) WITH (autovacuum_vacuum_scale_factor = 0.01);
CREATE INDEX asyncpool_key_slots_by_key ON asyncpool_key_slots (key, app, lane);

-- A job, and one that must succeed before it. That one is kept while the first may still run.
CREATE TABLE asyncpool_dependencies (
    seq bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    app text COLLATE "C" NOT NULL,
    job text COLLATE "C" NOT NULL,
    needs text COLLATE "C" NOT NULL,
    state text NOT NULL                 -- awaited, broken, dirty or met
) WITH (autovacuum_vacuum_scale_factor = 0.01);
CREATE INDEX asyncpool_dependencies_of ON asyncpool_dependencies (job, state);
CREATE INDEX asyncpool_dependencies_on ON asyncpool_dependencies (needs, state);
CREATE INDEX asyncpool_dependencies_due ON asyncpool_dependencies (app, seq)
    WHERE state IN ('dirty', 'broken');

-- A watched job that has ended, until its dependencies have been looked at.
CREATE TABLE asyncpool_endings (
    seq bigint GENERATED ALWAYS AS IDENTITY,
    app text COLLATE "C" NOT NULL,
    job text COLLATE "C" NOT NULL,
    PRIMARY KEY (app, seq)
) WITH (autovacuum_vacuum_scale_factor = 0.01);

-- A worker process, and the lease on all of its jobs.
CREATE TABLE asyncpool_workers (
    app text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    presence bytea NOT NULL,
    lease float8 NOT NULL,
    renewed_at float8 NOT NULL,
    silence float8 NOT NULL DEFAULT 0,  -- seconds for which others have seen it overdue
    checked_at float8,
    lost_at float8,
    CONSTRAINT asyncpool_workers_by_id PRIMARY KEY (app, id)
);

-- Until when somebody awaits a result, so that finishing must notify.
CREATE TABLE asyncpool_waiters (app text PRIMARY KEY, until float8 NOT NULL);

CREATE TABLE IF NOT EXISTS asyncpool_pauses (
    app text NOT NULL,
    lane text NOT NULL,
    PRIMARY KEY (app, lane)
);
CREATE TABLE IF NOT EXISTS asyncpool_ticks (
    app text NOT NULL,
    schedule text NOT NULL,
    tick float8 NOT NULL,
    PRIMARY KEY (app, schedule)
);

-- Code that knows schema `oldest_code` or a later one may use these tables.
CREATE TABLE asyncpool_schema (version integer PRIMARY KEY, oldest_code integer NOT NULL);
INSERT INTO asyncpool_schema VALUES (3, 3);
