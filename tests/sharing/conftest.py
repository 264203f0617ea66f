import os

import pytest

from foundry_git.git import transport
from tests.sharing.support import Network, World


@pytest.fixture
def world(tmp_path, monkeypatch):
    made = World(tmp_path / "world")
    monkeypatch.setenv("EFFECTS", str(made.effects_file))
    monkeypatch.setenv("XDG_CACHE_HOME", str(made.path / "cache"))
    monkeypatch.setattr(transport, "PAUSES_S", (0,) * len(transport.PAUSES_S))
    return made


@pytest.fixture
def network(tmp_path, monkeypatch):
    made = Network(tmp_path / "network")
    monkeypatch.setenv("PATH", f"{made.path}{os.pathsep}{os.environ['PATH']}")
    return made
