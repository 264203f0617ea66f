"""The kinds of repository that `git init` and `git clone` can be told to make.

`FOUNDRY_TEST_REPOSITORY=KIND pytest ...` runs any test in that kind.
"""

import os
from pathlib import Path

import pytest

KINDS = ("plain", "sha256", "reftable", "reftable-sha256", "shared")


def use_current_git(monkeypatch):
    if not (folder := os.environ.get("FOUNDRY_TEST_CURRENT_GIT")):
        pytest.skip("needs a current Git: set FOUNDRY_TEST_CURRENT_GIT, see .ci/install-tools")
    monkeypatch.setenv("PATH", folder, prepend=os.pathsep)


def use(kind, monkeypatch):
    """From now on, every new repository is of that kind."""
    assert kind in KINDS
    settings = ""
    if "sha256" in kind:
        monkeypatch.setenv("GIT_DEFAULT_HASH", "sha256")
    if "reftable" in kind:
        use_current_git(monkeypatch)
        # What Git 3.0 is to make the default.
        settings = "[init]\ndefaultRefFormat = reftable\n[safe]\nbareRepository = explicit\n"
    if kind == "shared":
        settings = "[core]\nsharedRepository = group\n"
    with Path(os.environ["HOME"], ".gitconfig").open("a") as file:
        file.write(settings)
