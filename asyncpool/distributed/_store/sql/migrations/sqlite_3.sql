-- Schema 3. The columns mean what they do in postgres_3.sql.

CREATE TABLE asyncpool_jobs (
    seq integer PRIMARY KEY AUTOINCREMENT,
    id text NOT NULL,
    app text NOT NULL,
    lane text NOT NULL,
    key text NOT NULL,
    task text NOT NULL,
    name text,
    parent text,
    state text NOT NULL,
    priority real NOT NULL,
    cost real NOT NULL,
    submitted_at real NOT NULL,
    queued_at real NOT NULL,
    ready_at real NOT NULL,
    due_at real,
    gives_up_at real,
    started_at real,
    worker text,
    claim integer NOT NULL DEFAULT 0,
    claimed_at real,
    crashes integer NOT NULL DEFAULT 0,
    watched integer,
    message blob NOT NULL,
    progress blob,
    attempts blob
);
CREATE UNIQUE INDEX asyncpool_jobs_by_id ON asyncpool_jobs (id, app);
CREATE INDEX asyncpool_jobs_ready ON asyncpool_jobs (app, lane, key, priority DESC, queued_at)
    WHERE state = 'ready';
CREATE INDEX asyncpool_jobs_delayed ON asyncpool_jobs (app, lane, due_at) WHERE state = 'delayed';
CREATE INDEX asyncpool_jobs_blocked ON asyncpool_jobs (app, lane) WHERE state = 'blocked';
CREATE INDEX asyncpool_jobs_running ON asyncpool_jobs (worker, claim) WHERE worker IS NOT NULL;
CREATE INDEX asyncpool_jobs_children ON asyncpool_jobs (parent) WHERE parent IS NOT NULL;

CREATE TABLE asyncpool_history (
    id text NOT NULL,
    app text NOT NULL,
    lane text NOT NULL,
    key text NOT NULL,
    task text NOT NULL,
    name text,
    parent text,
    outcome text NOT NULL,
    priority real NOT NULL,
    cost real NOT NULL,
    submitted_at real NOT NULL,
    started_at real,
    ended_at real NOT NULL,
    keep_until real,
    worker text,
    claimed_at real,
    message blob,
    progress blob,
    attempts blob,
    result blob NOT NULL
);
CREATE UNIQUE INDEX asyncpool_history_by_id ON asyncpool_history (id, app);
CREATE INDEX asyncpool_history_kept ON asyncpool_history (app, keep_until)
    WHERE keep_until IS NOT NULL;
CREATE INDEX asyncpool_history_failed ON asyncpool_history (app, lane, ended_at, id)
    WHERE keep_until IS NULL;

CREATE TABLE asyncpool_keys (
    key text NOT NULL,
    app text NOT NULL,
    lane text NOT NULL,
    version integer NOT NULL,
    turn integer NOT NULL,
    priority real,
    wakes_at real,
    written_at real NOT NULL,
    rules text,
    rates text,
    PRIMARY KEY (key, app, lane)
) WITHOUT ROWID;
CREATE INDEX asyncpool_keys_in_line ON asyncpool_keys (app, lane, priority DESC, turn)
    WHERE priority IS NOT NULL;
CREATE INDEX asyncpool_keys_asleep ON asyncpool_keys (app, lane, wakes_at)
    WHERE wakes_at IS NOT NULL;
CREATE INDEX asyncpool_keys_held_up ON asyncpool_keys (app, lane, rules, written_at)
    WHERE rules IS NOT NULL;

CREATE TABLE asyncpool_dirty_keys (
    seq integer PRIMARY KEY AUTOINCREMENT,
    app text NOT NULL,
    lane text NOT NULL,
    key text NOT NULL
);
CREATE INDEX asyncpool_dirty_keys_by_lane ON asyncpool_dirty_keys (app, lane);

CREATE TABLE asyncpool_key_slots (
    id text PRIMARY KEY,
    app text NOT NULL,
    lane text NOT NULL,
    key text NOT NULL,
    lent_to text
) WITHOUT ROWID;
CREATE INDEX asyncpool_key_slots_by_key ON asyncpool_key_slots (key, app, lane);

CREATE TABLE asyncpool_dependencies (
    seq integer PRIMARY KEY AUTOINCREMENT,
    app text NOT NULL,
    job text NOT NULL,
    needs text NOT NULL,
    state text NOT NULL
);
CREATE INDEX asyncpool_dependencies_of ON asyncpool_dependencies (job, state);
CREATE INDEX asyncpool_dependencies_on ON asyncpool_dependencies (needs, state);
CREATE INDEX asyncpool_dependencies_due ON asyncpool_dependencies (app, seq)
    WHERE state IN ('dirty', 'broken');

CREATE TABLE asyncpool_endings (
    seq integer PRIMARY KEY AUTOINCREMENT,
    app text NOT NULL,
    job text NOT NULL
);
CREATE INDEX asyncpool_endings_by_app ON asyncpool_endings (app);

CREATE TABLE asyncpool_workers (
    app text NOT NULL,
    id text NOT NULL,
    presence blob NOT NULL,
    lease real NOT NULL,
    renewed_at real NOT NULL,
    silence real NOT NULL DEFAULT 0,
    checked_at real,
    lost_at real,
    PRIMARY KEY (app, id)
);

CREATE TABLE asyncpool_waiters (app text PRIMARY KEY, until real NOT NULL);

CREATE TABLE IF NOT EXISTS asyncpool_pauses (
    app text NOT NULL,
    lane text NOT NULL,
    PRIMARY KEY (app, lane)
);
CREATE TABLE IF NOT EXISTS asyncpool_ticks (
    app text NOT NULL,
    schedule text NOT NULL,
    tick real NOT NULL,
    PRIMARY KEY (app, schedule)
);

CREATE TABLE asyncpool_schema (version integer PRIMARY KEY, oldest_code integer NOT NULL);
INSERT INTO asyncpool_schema VALUES (3, 3);

-- The last few hundred notifications, which other processes poll.
CREATE TABLE asyncpool_notifications (seq integer PRIMARY KEY, app text, words text);
CREATE TRIGGER asyncpool_notifications_trim AFTER INSERT ON asyncpool_notifications
WHEN new.seq % 32 = 0 BEGIN
    DELETE FROM asyncpool_notifications WHERE seq <= new.seq - 256;
END;
