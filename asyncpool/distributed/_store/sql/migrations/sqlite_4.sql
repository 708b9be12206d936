-- Schema 4. The columns mean what they do in postgres_4.sql. Writers take turns here, so `seq`
-- is the order of commits, and `key_order` is 1 until the job has been claimed.

ALTER TABLE asyncpool_jobs ADD COLUMN key_order integer;
CREATE INDEX asyncpool_jobs_in_order ON asyncpool_jobs (app, lane, key, key_order)
    WHERE key_order IS NOT NULL;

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
