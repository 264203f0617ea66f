"""A command that changes a run's course can be killed at any write, and given again."""

import shutil
import subprocess

import pytest

from foundry_git import Store
from tests.engine.support import LAND, Driver, work
from tests.helpers import FULL, Project
from tests.store.support import as_original

pytestmark = pytest.mark.slow

ASKS = 'echo x >> app.txt; test -s "$GIT_FOUNDRY_FEEDBACK" || echo Why? > "$GIT_FOUNDRY_QUESTION"'
#: By command: what comes before it, and the files that the finished run must have changed.
COMMANDS = {
    "reply r -m Yes": ("", ["app.txt"]),
    "checkout r ../edit": ("", ["app.txt"]),
    "amend r --from ../edit -m Title": (
        "git foundry checkout r ../edit; touch ../edit/new",
        ["app.txt", "new"],
    ),
    "fork r --id f --replace --waiting-ok --runner none": ("", ["app.txt"]),
    "seal --from topic --id f": (
        "git switch -c topic; touch new; git add new; git commit -m New; git switch main",
        ["new"],
    ),
}


@pytest.mark.parametrize("shared", [False, True], ids=["local", "shared"])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_kill_at_any_write_loses_nothing(tmp_path, command, shared):
    before, changes = COMMANDS[command]
    top, saved = tmp_path / "top", tmp_path / "saved"
    project = Project.create(top / "project")
    project.profile(work(ASKS), LAND)
    remote = "origin" if shared and project.add_origin() else None
    Driver(project).seal(remote=remote)
    Driver(project).resume()
    subprocess.run(before, shell=True, cwd=project.path, check=True, capture_output=True)
    shutil.copytree(top, saved, symlinks=True)
    words = [*command.split(), *(["--remote", remote] if remote else [])]
    listed = project.foundry(*words, env={"GIT_FOUNDRY_FAILPOINT": "*:0:list"}).stderr
    stride = 1 if FULL else 7

    for point in range(1 + shared, listed.count("failpoint ") + 1, stride):
        shutil.rmtree(top)
        shutil.copytree(saved, top, symlinks=True)
        as_original(top)
        project.foundry(*words, env={"GIT_FOUNDRY_FAILPOINT": f"*:{point}:kill"}, status=-9)
        project.foundry(*words)
        run = Driver(project, "f" if "--id" in words else "r")
        if run.resume().question:
            run.call("reply", message="Yes")
        assert (run.resume().status, run.changes()) == ("succeeded", changes), point
        assert run.verdict(run.status().candidate) == "verified"
        with Store.open(project.path) as store:
            assert store.fsck().problems == []
        assert "checkout" not in words or (top / "edit/app.txt").read_text() == "one\nx\n"
