from tests.helpers import python


def test_the_api_type_checks_as_users_write_it():
    result = python("-W", "default", "-m", "mypy", "--strict", "tests/typing_sample.py")
    assert result.stdout.startswith("Success"), result.stdout
