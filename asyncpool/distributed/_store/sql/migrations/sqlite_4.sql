-- Schema 4. The columns mean what they do in postgres_4.sql. Writers take turns here, so `seq`
-- is the order of commits, and `key_order` is 1 until the job has been claimed.

ALTER TABLE asyncpool_jobs ADD COLUMN key_order integer;
CREATE INDEX asyncpool_jobs_in_order ON asyncpool_jobs (app, lane, key, key_order)
    WHERE key_order IS NOT NULL;

ALTER TABLE asyncpool_jobs ADD COLUMN unique_key text;
ALTER TABLE asyncpool_jobs ADD COLUMN unique_state text;
CREATE UNIQUE INDEX asyncpool_jobs_unique ON asyncpool_jobs (unique_key, app, unique_state)
    WHERE unique_key IS NOT NULL;

ALTER TABLE asyncpool_jobs ADD COLUMN batch text;
ALTER TABLE asyncpool_jobs ADD COLUMN position integer;
ALTER TABLE asyncpool_history ADD COLUMN batch text;
ALTER TABLE asyncpool_history ADD COLUMN position integer;
CREATE INDEX asyncpool_jobs_of_batch ON asyncpool_jobs (batch, position) WHERE batch IS NOT NULL;
CREATE INDEX asyncpool_history_of_batch ON asyncpool_history (batch, ended_at, id, outcome)
    WHERE batch IS NOT NULL;

CREATE TABLE asyncpool_batches (
    token text PRIMARY KEY,
    app text NOT NULL,
    id text NOT NULL,
    name text NOT NULL,
    state text NOT NULL,
    touched_at real NOT NULL,
    then_id text,
    then_lane text,
    then_task text,
    then_message blob,
    UNIQUE (id, app)
);
CREATE INDEX asyncpool_batches_by_state ON asyncpool_batches (app, state, touched_at);

CREATE TABLE asyncpool_schedules (
    app text NOT NULL,
    id text NOT NULL,
    timing blob NOT NULL,
    job blob NOT NULL,
    next_tick real NOT NULL,
    last_tick real,
    due_at real NOT NULL,
    claim integer,
    PRIMARY KEY (id, app)
);
CREATE INDEX asyncpool_schedules_due ON asyncpool_schedules (app, due_at);

CREATE TABLE asyncpool_key_settings (
    app text NOT NULL,
    lane text NOT NULL,
    key text NOT NULL,
    paused_until real,
    key_limit integer,
    rates text,
    PRIMARY KEY (app, lane, key)
) WITHOUT ROWID;
CREATE INDEX asyncpool_key_settings_paused ON asyncpool_key_settings (app, paused_until)
    WHERE paused_until IS NOT NULL;

CREATE TABLE asyncpool_steps (
    job text NOT NULL,
    app text NOT NULL,
    kind text NOT NULL,
    name text NOT NULL,
    stored_at real NOT NULL,
    due_at real,
    token text,
    is_new integer NOT NULL DEFAULT 0,
    value blob,
    PRIMARY KEY (job, app, kind, name)
);
CREATE INDEX asyncpool_steps_new ON asyncpool_steps (app, token) WHERE is_new;

UPDATE asyncpool_schema SET version = 4, oldest_code = 4;
