"""For Django's own test runner, on PostgreSQL."""

import os
import time
from contextlib import contextmanager
from pathlib import Path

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


@contextmanager
def worker():
    with backend.app.connect_sync(backend.url, workers=3) as jobs:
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
        signals = [
            x for x in Path(os.environ["SIGNALS"]).read_text().splitlines() if result.id in x
        ]
        self.assertEqual([x.count("task_finished") for x in signals], [0, 0, 0, 1])

    def test_a_timeout_is_announced_and_a_cancelled_task_has_failed(self):
        slow = tasks.count_users.using(queue_name="brief").enqueue(500)
        cancelled = tasks.count_users.enqueue(500)
        with worker() as jobs:
            jobs.job(cancelled.id).cancel()
            with self.assertRaises(RemoteError):
                jobs.job(slow.id).result(30)
            announced = f'"{slow.id}", "task_finished", "FAILED"'
            wait_for(lambda: announced in Path(os.environ["SIGNALS"]).read_text())
        for result, kind in (slow, asyncpool.JobTimeout), (cancelled, asyncpool.JobCancelled):
            result.refresh()
            self.assertEqual((result.status, result.errors[0].exception_class), ("FAILED", kind))

    def test_a_task_that_cannot_be_imported_waits_for_newer_code(self):
        result = tasks.echo.enqueue()
        renamed = "convert_to(replace(convert_from(message, 'utf8'), 'echo', 'gone'), 'utf8')"
        ask(f"UPDATE asyncpool_jobs SET message = {renamed} RETURNING 1")
        with worker() as jobs:
            wait_for(lambda: jobs.job(result.id).status().error)
            self.assertIn("cannot import task", str(jobs.job(result.id).status().error))
            self.assertTrue(jobs.job(result.id).cancel())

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
