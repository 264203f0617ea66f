"""One whole story, the state before each of its commands, and what must hold after any fault."""

import os
import re
import shutil
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

from foundry_git.base.errors import EffectInDoubt
from foundry_git.base.reporter import Reporter
from foundry_git.git.repo import Repo
from foundry_git.plan.fold import FOLD
from foundry_git.repair import fsck
from foundry_git.runs.runs import Runs
from foundry_git.scheduler import resume
from foundry_git.steering import decide
from foundry_git.steering.intervene import resolve_effect
from foundry_git.store import leases
from foundry_git.store.database import Database
from foundry_git.store.journal import local_journal
from foundry_git.store.ledger import Ledger
from tests.helpers import Project, step
from tests.store.support import as_original

RUN = "story"
COMMANDS = ("run", "approve", "resume")
LANDED = {"app.txt": "one\nfirst\nsecond\n", "lib/new.txt": "new\n"}

# Everything appends, so that work which is reused or repeated shows.
_STEPS = (
    step(
        "implement",
        "work",
        run="echo first >> app.txt && mkdir -p lib && echo new >> lib/new.txt && rm old.txt "
        "&& echo second >> app.txt",
    ),
    step("test", "test", run='grep second app.txt && cp app.txt "$GIT_FOUNDRY_OUT/report"'),
    step("review", "checkpoint"),
    step("land", "land"),
    step("publish", "publish", artifact="report", **{"from": "test/report"}),
    step("release", "effect", run='echo release >> "$OUTSIDE"'),
    step(
        "announce",
        "effect",
        run='echo announce >> "$OUTSIDE"',
        probe='grep -q announce "$OUTSIDE" || exit 10',
    ),
)


class Story:
    """Everything that the story touches is under `root`, so a copy of that is a snapshot."""

    def __init__(self, folder, root=None):
        self.folder, self.root = Path(folder), Path(root or Path(folder, "live"))
        self.project, self.outside = Project(self.root / "project"), self.root / "outside"
        self.home = self.project.path / ".git" / "foundry"
        self.base = self.request = None

    @contextmanager
    def environment(self):
        foreign = ("GIT_", "XDG_", "GITHUB_")
        env = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        env |= {"HOME": str(self.root / "home"), "OUTSIDE": str(self.outside)}
        env["XDG_CACHE_HOME"] = str(self.root / "home" / ".cache")
        with mock.patch.dict(os.environ, env | {"GIT_CONFIG_NOSYSTEM": "1"}, clear=True):
            yield self

    def create(self):
        (self.root / "home").mkdir(parents=True)
        (self.root / "no-template").mkdir()
        (self.root / "home" / ".gitconfig").write_text(
            "[user]\nname = Test User\nemail = test@example.com\n[gc]\nauto = 0\n"
            f"[init]\ndefaultBranch = main\ntemplateDir = {self.root / 'no-template'}\n"
            "[maintenance]\nauto = false\n"
        )
        self.outside.touch()
        Project.create(self.project.path).commit({"old.txt": "old\n", "notes.txt": "notes\n"})
        self.base = self.project.profile(*_STEPS)
        self.project.write({"notes.txt": "an edit that is not committed\n"})

    def rehearse(self, perform):
        """Go through the story, saving the state before each command and after the last."""
        self.create()
        found = {}
        for command in COMMANDS:
            self.save(command)
            found[command] = perform(command)
        self.check()
        self.save("done")
        return found

    def arguments(self, command):
        if command == "approve":
            self.request = self.request or self.head().request.digest
            return ("approve", RUN, "--request", self.request)
        return ("run", "Tell the story", "--id", RUN) if command == "run" else ("resume", RUN)

    def perform(self, command, failpoint=None, **options):
        env = {"GIT_FOUNDRY_FAILPOINT": failpoint} if failpoint else {}
        status = None if failpoint else 3 if command == "run" else 0
        return self.project.foundry(*self.arguments(command), env=env, status=status, **options)

    def points(self, command):
        """Perform the command, and return each failpoint that it passed as (name, number)."""
        done = self.perform(command, "*:0:list")
        assert done.returncode in (0, 3) or "EFFECT_IN_DOUBT" in done.stderr, done.stderr
        names = re.findall(r"^failpoint (\S+) passed$", done.stderr, re.MULTILINE)
        return [(name, names[:at].count(name) + 1) for at, name in enumerate(names)]

    def kill(self, command, name, number):
        done = self.perform(command, f"{name}:{number}:kill")
        assert f"failpoint {name} fired" in done.stderr and done.returncode == -9, done.stderr
        self.wait_for_commands()

    def wait_for_commands(self):
        assert leases.commands_ended(Repo(self.project.path), RUN)

    def save(self, name):
        _copy(self.root, self.folder / f"before-{name}")

    def restore(self, name):
        _copy(self.folder / f"before-{name}", self.root)
        return self

    def runs(self):
        return closing(Runs(Repo(self.project.path)))

    def head(self):
        with self.runs() as runs:
            state = runs.find(RUN)
            return state and state.head

    def recorded(self):
        """The events in the ledger, read without mending anything."""
        if not (self.home / "ledger.sqlite3").exists():
            return []
        with closing(Database(self.home / "ledger.sqlite3", read_only=True)) as database:
            is_made = database.value("SELECT count(*) FROM sqlite_schema")
            return list(Ledger(database, FOLD).lines(RUN)) if is_made else []

    def fsck(self):
        return fsck.fsck(Repo(self.project.path), Reporter())

    def resume(self):
        with self.runs() as runs:
            return resume.resume(runs, RUN, resume.Drive(), Reporter()).head

    def finish(self):
        """Do what a user would: resume, approve, and settle a doubt by looking outside."""
        if not self.recorded() and not self.head():
            self.perform("run")
        for _ in range(3):
            try:
                head = self.resume()
            except EffectInDoubt as doubt:
                # The other effects have probes, so they must settle themselves.
                for flag in ("--done", "--retry"):
                    assert f"git foundry resolve {RUN} release {flag}" in doubt.hint, doubt.message
                result = "done" if "release" in self.outside.read_text() else None
                with self.runs() as runs:
                    resolve_effect(runs, RUN, "release", result, token=None, remote=None)
                continue
            if head.outcome == "succeeded":
                return
            with self.runs() as runs:
                decide.approve(runs, RUN, head.request.digest, sign=False, remote=None)
        raise AssertionError("the run is stuck")

    def check_crashed(self, acknowledged):
        """What holds even before any recovery. Returns the events that are on record."""
        recorded = self.recorded()
        assert recorded[: len(acknowledged)] == acknowledged
        assert self.fsck().problems == []
        assert self.project.git("show", "main:app.txt") + "\n" in ("one\n", LANDED["app.txt"])
        return recorded

    def check(self, acknowledged=()):
        """What holds once the run has been finished, whatever happened on the way."""
        git, recorded = self.project.git, self.recorded()
        assert recorded[: len(acknowledged)] == list(acknowledged)
        assert list(local_journal(Repo(self.project.path), RUN).lines()) == recorded
        assert self.outside.read_text() == "release\nannounce\n"
        head = self.head()
        assert head.outcome == "succeeded"
        assert git("rev-parse", "main", "main^@").split() == [head.candidate, self.base]
        assert git("status", "--porcelain", "--untracked-files=all") == "M notes.txt"
        assert {name: (self.project.path / name).read_text() for name in LANDED} == LANDED
        assert (self.project.path / "notes.txt").read_text() == "an edit that is not committed\n"
        assert not (self.project.path / "old.txt").exists()
        for lock in ("index.lock", "refs/heads/main.lock"):
            assert not (self.project.path / ".git" / lock).exists()
        report = self.fsck()
        assert (report.problems, report.revisions) == ([], 1)
        git("fsck", "--strict", "--no-dangling")


def _copy(source, destination):
    shutil.rmtree(destination, ignore_errors=True)
    subprocess.run(["cp", "-Rp", source, destination], check=True)
    as_original(destination)
    # A snapshot stands for the state after a crash, and a copy of a lock file proves no death.
    if source.stat().st_dev == destination.stat().st_dev:
        for lock in source.glob("project/.git/foundry/locks/*"):
            copy = destination / lock.relative_to(source)
            copy.unlink()
            copy.hardlink_to(lock)
