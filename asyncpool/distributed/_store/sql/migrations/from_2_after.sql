-- No worker of schema 2 is alive, so a job that was running has lost its own.
INSERT INTO asyncpool_jobs (id, app, lane, key, task, name, parent, state, priority, cost,
    submitted_at, queued_at, ready_at, due_at, gives_up_at, crashes, watched, message, progress)
SELECT id, app, lane, key, task, name, parent,
    CASE WHEN state = 'running' THEN 'ready' ELSE state END, own_priority, cost,
    CASE WHEN ready_at < :now THEN ready_at ELSE :now END, ready_at, ready_at,
    CASE WHEN state IN ('blocked', 'delayed') THEN ready_at END, gives_up_at,
    losses + CASE WHEN state = 'running' THEN 1 ELSE 0 END, CASE WHEN has_links THEN 0 END,
    message, progress
FROM asyncpool_old_jobs WHERE outcome IS NULL ORDER BY seq;

-- A job that was cancelled as it ran had no `keep_until` yet, and gets the default of a day.
INSERT INTO asyncpool_history (id, app, lane, key, task, name, parent, outcome, priority, cost,
    submitted_at, ended_at, keep_until, message, progress, result)
SELECT id, app, lane, key, task, name, parent, outcome, own_priority, cost,
    CASE WHEN ready_at < ended_at THEN ready_at ELSE ended_at END, ended_at,
    coalesce(keep_until, CASE WHEN outcome <> 'failed' THEN :now + 86400 END),
    message, progress, result
FROM asyncpool_old_jobs WHERE outcome IS NOT NULL;

INSERT INTO asyncpool_keys (key, app, lane, version, turn, written_at, rates)
SELECT key, app, lane, 0, CAST(turn * 1000000 AS bigint), :now, pace FROM asyncpool_old_keys;

INSERT INTO asyncpool_dirty_keys (app, lane, key)
SELECT app, lane, key FROM asyncpool_old_keys WHERE key <> ''
UNION SELECT app, lane, key FROM asyncpool_old_jobs
WHERE key <> '' AND state IN ('ready', 'running');

INSERT INTO asyncpool_dependencies (app, job, needs, state)
SELECT app, job, needs, CASE WHEN is_met THEN 'met' ELSE 'dirty' END FROM asyncpool_links;

INSERT INTO asyncpool_endings (app, job)
SELECT app, id FROM asyncpool_old_jobs WHERE has_links AND outcome IS NOT NULL;

DROP TABLE asyncpool_old_jobs;
DROP TABLE asyncpool_old_keys;
DROP TABLE asyncpool_links;
DROP TABLE IF EXISTS asyncpool_news;
