-- Schema 4. The columns mean what they do in postgres_4.sql. Writers take turns here, so `seq`
-- is the order of commits, and `key_order` is 1 until the job has been claimed.

ALTER TABLE asyncpool_jobs ADD COLUMN key_order integer;
CREATE INDEX asyncpool_jobs_in_order ON asyncpool_jobs (app, lane, key, key_order)
    WHERE key_order IS NOT NULL;

ALTER TABLE asyncpool_jobs ADD COLUMN unique_key text;
ALTER TABLE asyncpool_jobs ADD COLUMN unique_state text;
CREATE UNIQUE INDEX asyncpool_jobs_unique ON asyncpool_jobs (unique_key, app, unique_state)
    WHERE unique_key IS NOT NULL;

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

UPDATE asyncpool_schema SET version = 4;
