"""The files of docs/django.md make a project that works."""

import os
import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT, python, script

SETTINGS = """
import os
SECRET_KEY, JOBS_URL = "test", os.environ["JOBS_URL"]
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "shop"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}}
"""


@pytest.fixture
def project(tmp_path):
    """Given the store's URL, it gives the options for a process of the project."""
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "__init__.py").touch()
    (tmp_path / "settings.py").write_text(SETTINGS)
    page = (ROOT / "docs" / "django.md").read_text()
    for name, source in re.findall(r"^```python\n# (\S+)\n(.*?)^```", page, re.M | re.S):
        (tmp_path / name).write_text(source)
    environment = os.environ | {"DJANGO_SETTINGS_MODULE": "settings"}
    return lambda url: {"cwd": tmp_path, "env": environment | {"JOBS_URL": url}}


def test_the_test_on_the_page_passes(project):
    result = python("-m", "django", "test", **project("memory://"))
    assert result.returncode == 0, result.stderr
    assert "Ran 1 test" in result.stderr


def test_a_worker_runs_what_the_view_submits(project):
    site = project(url := "sqlite:///jobs.db")
    command = sys.executable, "-m", "asyncpool", "worker", "shop.tasks:app", "--url", url
    with subprocess.Popen(command, **site) as worker:
        try:
            result = script(
                """
                import django
                from django.core.management import call_command
                from django.test import RequestFactory

                django.setup()
                call_command("migrate", verbosity=0)
                from shop.views import jobs, sign_up

                sign_up(RequestFactory().post("/", {"name": "ann"}))
                print(jobs.job("welcome-1").result(60))
                """,
                **site,
            )
        finally:
            worker.terminate()
    assert (result.stdout, worker.returncode) == ("welcome, ann\n", 0), result.stderr
