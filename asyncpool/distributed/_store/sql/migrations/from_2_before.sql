-- From here on, every write by the code of schema 2 fails: it finds none of the columns it names.
ALTER TABLE asyncpool_jobs RENAME TO asyncpool_old_jobs;
ALTER TABLE asyncpool_keys RENAME TO asyncpool_old_keys;
DROP TABLE asyncpool_stirs;

CREATE TABLE asyncpool_check (alive integer CONSTRAINT stop_the_old_workers_first CHECK (alive = 0));
INSERT INTO asyncpool_check SELECT count(*) FROM asyncpool_workers WHERE alive_until > :now;
DROP TABLE asyncpool_check;

DROP TABLE asyncpool_workers;
DROP TABLE asyncpool_schema;
