from tests.helpers import python


def test_the_api_type_checks_as_users_write_it(tmp_path):
    result = python(
        "-W", "default", "-m", "mypy", "--strict", "--cache-dir", tmp_path, "tests/typing_sample.py"
    )
    assert result.stdout.startswith("Success"), result.stdout
