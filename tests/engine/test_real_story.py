"""A real bug in a real project: itsdangerous 2.1.0, judged by the tests of 2.1.1."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.engine.support import LAND, REVIEW, check, effect, lines, work
from tests.helpers import Project, step

FIXED_FILE = "src/itsdangerous/timed.py"
FAILING_TEST = "test_malformed_future_timestamp"
# It stands in for an agent, and finds the fix only once it has been shown the failure.
STAND_IN = f"""
if grep -q "FAILED.*{FAILING_TEST}"; then cp "$WORLD/fix.py" {FIXED_FILE}
else echo "A timestamp far in the future is a bad signature." >> CHANGES.rst; fi
"""


def pip(*args, tools):
    command = [sys.executable, "-m", "pip", *args, "--no-deps", "--retries=0", "--timeout=20"]
    env = {**os.environ, "PYTHONPATH": str(tools)}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if "No matching distribution" in done.stderr or "No module named pip" in done.stderr:
        pytest.skip(f"cannot fetch {args[-1]}: this machine is offline, or has no pip")
    assert done.returncode == 0, done.stderr


def fetch_source(version, folder, tools):
    as_source = "--no-binary=itsdangerous", "--no-build-isolation"
    pip("download", *as_source, "-d", folder, f"itsdangerous=={version}", tools=tools)
    with tarfile.open(folder / f"itsdangerous-{version}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder / f"itsdangerous-{version}"


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """Fetched before HOME is isolated, since the user's pip settings may be there."""
    folder = tmp_path_factory.mktemp("releases")
    tools = folder / "tools"
    pip("install", "--no-compile", "--target", tools, "setuptools==80.9.0", tools=tools)
    return fetch_source("2.1.0", folder, tools), fetch_source("2.1.1", folder, tools), tools


def users_state(project):
    return {
        "status": project.git("--no-optional-locks", "status", "--porcelain", "--ignored"),
        "staged": project.git("diff", "--cached"),
        "unstaged": project.git("diff-files", "-p"),
        "stash": project.git("stash", "list", "--format=%H %gs"),
        "config": (project.path / ".git/config").read_text(),
    }


@pytest.mark.slow
def test_a_real_bug_is_repaired_approved_landed_published_and_released(releases, world, tmp_path):
    old, new, tools = releases
    project = Project(shutil.copytree(old, tmp_path / "itsdangerous"))
    shutil.copytree(new / "tests", project.path / "tests", dirs_exist_ok=True)
    shutil.copy(new / FIXED_FILE, world / "fix.py")
    project.git("init", "-q")
    project.git("add", ".", ":!src/itsdangerous.egg-info")
    project.git("commit", "-qm", "2.1.0, with the tests of 2.1.1")
    wheel = "itsdangerous-2.1.0-py3-none-any.whl"
    alone = {"PYTHONPATH": "src", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"}
    base = project.profile(
        work(STAND_IN),
        check("python -m pytest -q -W ignore::DeprecationWarning", env=alone, repair="work"),
        check(
            'python -m build --wheel --no-isolation -o "$GIT_FOUNDRY_OUT"',
            "build",
            env={"PYTHONPATH": str(tools)},
        ),
        REVIEW,
        LAND,
        step("publish", "publish", artifact="wheel", **{"from": f"build/{wheel}"}),
        effect('echo "$GIT_FOUNDRY_COMMIT $(ls "$GIT_FOUNDRY_IN/build")" >> "$WORLD/released"'),
    )
    project.write({"README.rst": "stashed"})
    project.git("stash", "-q")
    project.write({"LICENSE.rst": "staged", "README.rst": "unstaged", "notes.txt": "untracked"})
    project.git("add", "LICENSE.rst")
    before, index = users_state(project), (project.path / ".git/index").read_bytes()

    waiting = project.json("run", "Reject far-future timestamps", "--id", "fix", status=3)

    assert (waiting["status"], waiting["request"]["step"]) == ("waiting", "review")
    assert [one["attempts"] for one in waiting["steps"]] == [2, 2, 1, 1, 0, 0, 0]
    logs = project.foundry("logs", "fix", "--step", "test").stdout
    assert "297 passed" in logs
    assert (
        b"1 failed, 296 passed" in (project.path / ".git/foundry/logs/fix/test.1.log").read_bytes()
    )
    assert (project.path / ".git/index").read_bytes() == index
    assert (users_state(project), project.git("rev-parse", "main")) == (before, base)
    assert project.json("resume", "fix", status=3)["request"] == waiting["request"]

    project.json("approve", "fix", "--request", waiting["request"]["digest"])
    done = project.json("resume", "fix")
    project.json("resume", "fix")

    assert done["status"] == "succeeded"
    assert project.git("rev-parse", "HEAD", "HEAD~").split() == [waiting["candidate"], base]
    assert project.git("diff", "--name-only", base, "HEAD").split() == ["CHANGES.rst", FIXED_FILE]
    assert (project.path / FIXED_FILE).read_bytes() == (new / FIXED_FILE).read_bytes()
    assert users_state(project) == before
    assert lines(world / "released") == [f"{done['candidate']} {wheel}"]
    [revision] = project.json("artifact", "history", "wheel")
    assert (revision["run"], revision["predecessor"]) == ("fix", None)
    project.foundry("artifact", "get", "wheel", "-o", world / wheel)
    with zipfile.ZipFile(world / wheel) as built:
        assert built.read("itsdangerous/timed.py") == (new / FIXED_FILE).read_bytes()
    project.git("fsck", "--strict")
    assert len(project.git("worktree", "list").splitlines()) == 1
