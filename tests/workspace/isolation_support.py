"""What the tests of private and sandboxed workspaces share."""

import pytest

from foundry_git.base.errors import SandboxUnavailable
from foundry_git.git.repo import Repo
from foundry_git.workspace import sandbox
from foundry_git.workspace.pool import Slot, workspaces_dir


def _why_no_sandbox():
    try:
        sandbox.program()
    except SandboxUnavailable as error:
        return error.message
    return ""


NO_SANDBOX = _why_no_sandbox()
needs_sandbox = pytest.mark.skipif(bool(NO_SANDBOX), reason=NO_SANDBOX)
both_levels = pytest.mark.parametrize(
    "isolation", ["private", pytest.param("sandbox", marks=[needs_sandbox, pytest.mark.slow])]
)
linked_and_private = pytest.mark.parametrize("isolation", ["none", "private"])


def pool_of(project):
    return workspaces_dir(Repo(project.path))


def pooled(project, slot="work-1"):
    """The workspace in that slot."""
    return Slot(pool_of(project) / slot).path


def own_things(project):
    """What of the user's a step must leave alone."""
    refs = project.git("for-each-ref", "refs/heads", "refs/tags", "refs/remotes", "refs/stash")
    hooks = sorted(path.name for path in (project.path / ".git/hooks").glob("*"))
    return refs, hooks, project.git("config", "--local", "-l"), project.git("status", "-s")
