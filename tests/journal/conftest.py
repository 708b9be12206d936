import pytest

from tests.journal.jobs import calls


@pytest.fixture
def path(tmp_path):
    calls.clear()
    return tmp_path / "run.db"
