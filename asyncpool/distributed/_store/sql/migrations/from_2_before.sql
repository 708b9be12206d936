-- From here on, every write by the code of schema 2 fails: it finds none of the columns it names.
ALTER TABLE asyncpool_jobs RENAME TO asyncpool_old_jobs;
ALTER TABLE asyncpool_keys RENAME TO asyncpool_old_keys;
DROP TABLE asyncpool_stirs;
DROP TABLE asyncpool_workers;
DROP TABLE asyncpool_schema;
