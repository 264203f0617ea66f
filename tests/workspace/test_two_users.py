"""Two members of a group take turns at the runs of one shared repository."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests import repository_kinds
from tests.engine.support import LAND, REVIEW, check, work
from tests.helpers import TIMEOUT_S, Project

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.geteuid() != 0 or not shutil.which("setpriv"), reason="only root can act as two users"
    ),
]
GROUP = 61000
# Python may be where only root can read. Writing is checked as usual.
READS_ALL = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]


@pytest.fixture
def commons():
    """A folder that every user can reach, unlike pytest's."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder).resolve()


class Member:
    def __init__(self, uid, project, isolated):
        self.project, self.home = project, project.path.with_name(f"home-{uid}")
        self.home.mkdir()
        settings = (isolated / ".gitconfig").read_text() + "[safe]\ndirectory = *\n"
        (self.home / ".gitconfig").write_text(settings)
        os.chown(self.home, uid, uid)
        self._as = ["setpriv", f"--reuid={uid}", f"--regid={uid}", f"--groups={GROUP}", *READS_ALL]
        if subprocess.run([*self._as, "true"]).returncode:
            pytest.skip("setpriv cannot change the user here")

    def run(self, *words, umask=0o077):
        done = subprocess.run(
            [*self._as, *words],
            cwd=self.project.path,
            env=os.environ | {"HOME": str(self.home), "XDG_CACHE_HOME": f"{self.home}/.cache"},
            umask=umask,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
        )
        assert "warning" not in done.stderr and "Traceback" not in done.stderr, done.stderr
        return done.stdout

    def foundry(self, *args, **options):
        return json.loads(self.run("git-foundry", *args, "--json", **options))


@pytest.mark.parametrize(("kind", "isolation"), [("plain", "private"), ("reftable", "none")])
def test_one_lands_what_the_other_began(commons, monkeypatch, isolated, kind, isolation):
    repository_kinds.use(kind, monkeypatch)
    project = Project.create(commons / "project")
    project.commit({"own/file": "1\n"})
    project.profile(work("echo 2 > own/file"), REVIEW, check(), LAND, isolation=isolation)
    project.git("init", "-q", "--shared=group")
    opens = f"chgrp -R {GROUP} .; chmod -R g+w .; find . -type d -exec chmod g+s {{}} +"
    subprocess.run(f"{opens}; chmod g-w own", shell=True, cwd=project.path, check=True)
    first, second = (Member(uid, project, isolated) for uid in (61001, 61002))

    request = first.foundry("run", "Do it", "--id", "r")["request"]["digest"]
    made = [*project.path.glob(".git/worktrees/**/*"), *project.path.glob(".git/foundry/*/")]
    for path in made:
        wanted = 0o070 if path.is_dir() else 0o040
        assert path.stat().st_mode & wanted == wanted, path
    second.foundry("approve", "r", "--request", request)
    assert "where you may not write" in second.foundry("resume", "r")["error"]["message"]
    assert project.git("show", "main:own/file") == "1"

    (project.path / "own").chmod(0o2775)
    assert second.foundry("resume", "r", umask=0o022)["status"] == "succeeded"
    for member in (second, first):
        assert member.foundry("prune")["kept"] == []
        assert not list(member.home.glob(".cache/git-foundry/*"))
    assert len(project.git("worktree", "list").splitlines()) == 1
