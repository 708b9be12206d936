import os
import sys

from tests.helpers import python


def test_the_api_type_checks_as_users_write_it(tmp_path):
    result = python(
        "-W", "default", "-m", "mypy", "--strict", "--cache-dir", tmp_path, "tests/typing_sample.py"
    )
    assert result.stdout.startswith("Success"), result.stdout


def test_pyright_agrees():
    arguments = "--pythonpath", sys.executable, "tests/typing_sample.py"
    environment = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # or it asks for updates
    result = python("-W", "ignore", "-m", "pyright", *arguments, env=environment)
    assert result.stdout.startswith("0 errors, 0 warnings"), result.stdout + result.stderr
