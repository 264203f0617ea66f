"""These tests stay off /dev/shm, where the others keep their files: Codex's sandbox hides /dev."""

import tempfile
from pathlib import Path

import pytest

from tests.conftest import isolate


@pytest.fixture
def tmp_path():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    with tempfile.TemporaryDirectory() as home:
        isolate(monkeypatch, Path(home))
        yield Path(home)
