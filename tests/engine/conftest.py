import pytest

from tests.engine.support import Driver


@pytest.fixture
def driver(project):
    return Driver(project)


@pytest.fixture
def world(tmp_path, monkeypatch):
    """A folder outside the repository, which commands know as $WORLD."""
    path = tmp_path / "world"
    path.mkdir()
    monkeypatch.setenv("WORLD", str(path))
    return path
