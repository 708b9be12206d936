-- Schema 4 only adds to the tables of schema 3.

-- Under `key_order`, the job's place among its key's. It is 0 once the job has been claimed.
ALTER TABLE asyncpool_jobs ADD COLUMN key_order bigint;
CREATE INDEX asyncpool_jobs_in_order ON asyncpool_jobs (app, lane, key, key_order, seq)
    WHERE key_order IS NOT NULL;

-- The value of `unique` as JSON, and whether the job is held or pending: see `duplicates.py`.
ALTER TABLE asyncpool_jobs ADD COLUMN unique_key text COLLATE "C", ADD COLUMN unique_state text;
CREATE UNIQUE INDEX asyncpool_jobs_unique ON asyncpool_jobs (unique_key, app, unique_state)
    WHERE unique_key IS NOT NULL;

-- A job's batch, by its token, and its place in that batch's input.
ALTER TABLE asyncpool_jobs ADD COLUMN batch text COLLATE "C", ADD COLUMN position bigint;
ALTER TABLE asyncpool_history ADD COLUMN batch text COLLATE "C", ADD COLUMN position bigint;
CREATE INDEX asyncpool_jobs_of_batch ON asyncpool_jobs (batch, position) WHERE batch IS NOT NULL;
CREATE INDEX asyncpool_history_of_batch ON asyncpool_history (batch, ended_at, id)
    WHERE batch IS NOT NULL;

CREATE TABLE asyncpool_batches (
    token text COLLATE "C" PRIMARY KEY,
    app text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,       -- its handle
    name text NOT NULL,
    state text NOT NULL,                -- see `batches.py`
    touched_at float8 NOT NULL,
    then_id text,                       -- these four are the job that follows it
    then_lane text,
    then_task text,
    then_message bytea,
    UNIQUE (id, app)
);
CREATE INDEX asyncpool_batches_by_state ON asyncpool_batches (app, state, touched_at);

-- It gains an argument.
DROP FUNCTION IF EXISTS asyncpool_submit_v1(text, json, json);

-- A schedule that was made at run time.
CREATE TABLE asyncpool_schedules (
    app text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    timing bytea NOT NULL,
    job bytea NOT NULL,                 -- what each tick submits
    next_tick float8 NOT NULL,
    last_tick float8,                   -- that became a job
    due_at float8 NOT NULL,             -- the next tick, or later while a worker has taken it
    claim bigint,                       -- of that worker
    PRIMARY KEY (id, app)
) WITH (autovacuum_vacuum_scale_factor = 0.01);
CREATE INDEX asyncpool_schedules_due ON asyncpool_schedules (app, due_at);

-- What one key has in place of its lane's settings. The empty key holds the lane's timed pause.
CREATE TABLE asyncpool_key_settings (
    app text COLLATE "C" NOT NULL,
    lane text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    paused_until float8,
    key_limit bigint,
    rates text,                         -- JSON
    PRIMARY KEY (app, lane, key)
);
CREATE INDEX asyncpool_key_settings_paused ON asyncpool_key_settings (app, paused_until)
    WHERE paused_until IS NOT NULL;

-- A job's steps, waits and messages, which stay for as long as it or its history does.
CREATE TABLE asyncpool_steps (
    job text COLLATE "C" NOT NULL,
    app text COLLATE "C" NOT NULL,
    kind text COLLATE "C" NOT NULL,     -- step, sleep, wait (for a message) or message
    name text COLLATE "C" NOT NULL,     -- as JSON in ASCII, which any encoding can hold
    stored_at float8 NOT NULL,
    due_at float8,                      -- when a sleep or a wait is over
    token text COLLATE "C",             -- of the send. A message with none has timed out.
    is_new boolean NOT NULL DEFAULT false,  -- see `messages.py`
    value bytea,
    PRIMARY KEY (job, app, kind, name)
);
CREATE INDEX asyncpool_steps_new ON asyncpool_steps (app, token) WHERE is_new;

-- A job joins its key as it commits. Until then `key_order` is its place in its batch, from 1 to
-- 1023. This adds the time, which is the same for a whole batch and never behind the key's last.
CREATE FUNCTION asyncpool_join_key_v1() RETURNS trigger LANGUAGE plpgsql
SET search_path FROM CURRENT SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
AS $$
DECLARE
    v_time bigint := 1e6 * date_part('epoch', statement_timestamp());
    v_last bigint := (
        SELECT key_order / 1024 + (submitted_at <> NEW.submitted_at)::integer FROM asyncpool_jobs
        WHERE app = NEW.app AND lane = NEW.lane AND key = NEW.key AND key_order >= 1024
        ORDER BY key_order DESC LIMIT 1);
BEGIN
    UPDATE asyncpool_jobs SET key_order = 1024 * greatest(v_time, v_last) + NEW.key_order
    WHERE id = NEW.id AND app = NEW.app;
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER asyncpool_join_key AFTER INSERT ON asyncpool_jobs
DEFERRABLE INITIALLY DEFERRED FOR EACH ROW WHEN (NEW.key_order IS NOT NULL)
EXECUTE FUNCTION asyncpool_join_key_v1();

UPDATE asyncpool_schema SET version = 4, oldest_code = 4;

