"""For Django's own test runner, on PostgreSQL."""

import json
import os
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from django.core.exceptions import ImproperlyConfigured
from django.db import connection
from django.test import SimpleTestCase, TestCase, TransactionTestCase, override_settings

import asyncpool
from asyncpool.distributed import RemoteError
from shop import tasks

backend = tasks.framework.default_task_backend


def wait_for(condition):
    give_up_at = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < give_up_at
        time.sleep(0.02)


def ask(sql):
    with connection.cursor() as cursor:
        return cursor.execute(sql).fetchone()[0]


def rename(old, new):
    renamed = f"convert_to(replace(convert_from(message, 'utf8'), '{old}', '{new}'), 'utf8')"
    ask(f"UPDATE asyncpool_jobs SET message = {renamed} RETURNING 1")


def finishes_of(result):
    signals = map(json.loads, Path(os.environ["SIGNALS"]).read_text().splitlines())
    return [each[2] for each in signals if each[:2] == [result.id, "task_finished"]]


@contextmanager
def worker():
    with backend.app.connect_sync(backend.url, workers=3) as jobs:
        jobs.stats()  # which connects
        yield jobs


class InATransaction(TestCase):
    def test_a_task_is_stored_in_the_test_database(self):
        result = tasks.echo.enqueue(1)
        self.assertEqual(tasks.echo.get_result(result.id).args, [1])
        self.assertEqual(ask("SELECT count(*) FROM asyncpool_jobs"), 1)

    test_and_is_rolled_back = test_a_task_is_stored_in_the_test_database


class WithAWorker(TransactionTestCase):
    def test_a_retry_shows_in_the_context_and_the_result(self):
        result = tasks.second_time_lucky.using(queue_name="retried").enqueue()
        with worker() as jobs:
            jobs.job(result.id).result(30)
        result.refresh()
        self.assertEqual((result.return_value, result.attempts), (["shop.tasks.Refusal"], 2))
        self.assertLess(result.started_at, result.last_attempted_at)
        self.assertEqual(finishes_of(result), ["SUCCESSFUL"])

    def test_a_timeout_is_announced_and_a_cancelled_task_has_failed(self):
        slow = tasks.count_users.using(queue_name="brief").enqueue(500)
        cancelled = tasks.count_users.enqueue(500)
        with worker() as jobs:
            jobs.job(cancelled.id).cancel()
            with self.assertRaises(RemoteError):
                jobs.job(slow.id).result(30)
            wait_for(lambda: finishes_of(slow) == ["FAILED"])
        for result, kind in (slow, asyncpool.JobTimeout), (cancelled, asyncpool.JobCancelled):
            result.refresh()
            self.assertEqual((result.status, result.errors[0].exception_class), ("FAILED", kind))

    def test_a_task_that_cannot_be_imported_waits_for_newer_code(self):
        result = tasks.echo.enqueue()
        rename("echo", "gone")
        with worker() as jobs:
            wait_for(lambda: jobs.job(result.id).status().error)
            self.assertIn("cannot import task", str(jobs.job(result.id).status().error))
            self.assertTrue(jobs.job(result.id).cancel())

    def test_a_task_that_has_moved_is_found_by_its_old_path(self):
        result = tasks.echo.enqueue()
        rename("echo", "formerly")
        with worker() as jobs:
            self.assertEqual(jobs.job(result.id).result(30), [[], {}])

    def test_no_success_is_announced_for_a_task_that_has_failed(self):
        late, large = (
            tasks.sleep.using(queue_name="brief").enqueue(0.5, 1),
            tasks.sleep.enqueue(0, 2**21),
        )
        with worker():
            wait_for(lambda: all(finishes_of(each) for each in (late, large)))
        self.assertEqual(finishes_of(late) + finishes_of(large), ["FAILED", "FAILED"])

    def test_a_connection_that_is_kept_ends_with_its_worker(self):
        self.enterContext(patch.dict(connection.settings_dict, CONN_MAX_AGE=600))
        with worker() as jobs:
            pids = {jobs.job(tasks.backend_pid.enqueue().id).result(30) for _ in range(2)}
            self.assertEqual(len(pids), 1)
        self.assertEqual([each.connection for each in tasks.used[-2:]], [None, None])

    def test_a_task_leaves_no_connection_open(self):
        with worker() as jobs:
            pid = jobs.job(tasks.backend_pid.enqueue().id).result(30)
            wait_for(lambda: ask(f"SELECT count(*) FROM pg_stat_activity WHERE pid = {pid}") == 0)


class Settings(SimpleTestCase):
    def test_mistakes_are_named(self):
        for params, text in ({"QUEUES": []}, "list the QUEUES"), ({"OPTIONS": {"x": 1}}, "'x'"):
            params["BACKEND"] = "asyncpool.django.Backend"
            with override_settings(TASKS={"default": params}):
                with self.assertRaisesRegex(ImproperlyConfigured, text):
                    tasks.echo.enqueue()

    def test_the_app_must_be_installed(self):
        with self.modify_settings(INSTALLED_APPS={"remove": "asyncpool.django"}):
            self.assertEqual([error.id for error in backend.check()], ["asyncpool.E001"])
