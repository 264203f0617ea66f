"""Driving runs in this process, for the tests in which the process is not the point."""

import shlex
from contextlib import closing

import pytest

from foundry_git import Store
from foundry_git.base.errors import FoundryError
from foundry_git.base.reporter import Reporter
from foundry_git.git.repo import Repo
from foundry_git.lineage.gate import ask_gate
from foundry_git.runs.local_data import log_path, saved_dir
from foundry_git.runs.runs import Runs
from foundry_git.scheduler import resume
from foundry_git.steering import decide, intervene
from foundry_git.steering.intervene import rebase as rebase_operation
from foundry_git.steering.intervene import resolve_effect
from foundry_git.workspace.pool import slots_in, workspaces_dir
from tests.helpers import step

LAND = step("land", "land")
REVIEW = step("review", "checkpoint")


def work(run="echo more >> app.txt", name="work", **keys):
    return step(name, "work", run=run, **keys)


def check(run="true", name="test", **keys):
    return step(name, "test", run=run, **keys)


def effect(run, name="release", **keys):
    return step(name, "effect", run=run, **keys)


def agent(run="echo mine >> app.txt", **keys):
    """A work step that counts its calls in $WORLD/calls, and keeps its last input there."""
    return work(f'echo x >> "$WORLD/calls"; cat > "$WORLD/stdin"; {run}', **keys)


def quoted(path):
    return shlex.quote(str(path))


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def statuses(run):
    return {one.name: (one.status, one.attempts) for one in run.steps}


class Listener(Reporter):
    def __init__(self):
        self.warnings = []

    def warning(self, text):
        self.warnings.append(text)


def refusal(code, call, *args, **options):
    with pytest.raises(FoundryError) as raised:
        call(*args, **options)
    assert raised.value.code == code, raised.value.message
    return raised.value


class Driver:
    """One run of a project. Every call opens the store afresh, as a command would."""

    def __init__(self, project, run_id="r", cwd=None):
        self.project, self.id, self.cwd = project, run_id, cwd or project.path
        self.heard = Listener()

    def seal(self, story="Do it", **options):
        with Store.open(self.cwd) as store:
            return store.seal(story, run_id=self.id, **options)

    def resume(self, **how):
        with self.runs() as runs:
            resume.resume(runs, self.id, resume.Drive(**how), self.heard)
        return self.status()

    def run(self, *steps, **keys):
        """Commit a profile of `steps`, if any are given; then seal and drive."""
        if steps:
            self.project.profile(*steps, **keys)
        self.seal()
        return self.resume()

    def resume_with_a_late_rebase(self, **how):
        """Do the work on the old base first. A run that has done none would start from the tip."""
        refusal("REF_CONFLICT", self.resume, **how)
        return self.resume(rebase=True, **how)

    refused = staticmethod(refusal)

    def stops(self, code, *steps, **keys):
        return self.refused(code, self.run, *steps, **keys)

    def status(self):
        with Store.open(self.cwd) as store:
            return store.get_run(self.id)

    def events(self, kind=None):
        with Store.open(self.cwd) as store:
            return [event for event in store.events(self.id) if kind in (None, event["type"])]

    def approve(self, request=None):
        request = request or self.status().request.digest
        with self.runs() as runs:
            decide.approve(runs, self.id, request, sign=False, remote=None)

    def reject(self, message):
        with self.runs() as runs:
            decide.reject(runs, self.id, self.status().request.digest, message, remote=None)

    def resolve(self, key, *, done):
        with self.runs() as runs:
            resolve_effect(runs, self.id, key, "" if done else None, token=None, remote=None)

    def rebase(self):
        with self.runs() as runs:
            rebase_operation(runs, self.id, remote=None, reporter=self.heard)
        return self.status()

    def cancel(self):
        with self.runs() as runs:
            intervene.cancel(runs, self.id, remote=None)

    def gate(self, digest=None):
        with self.runs() as runs:
            ask_gate(runs, self.id, digest, remote=None)

    def call(self, method, *args, **keys):
        """A method of `Store`, on this run."""
        with Store.open(self.cwd) as store:
            return getattr(store, method)(self.id, *args, **keys)

    def verdict(self, revision="main"):
        with Store.open(self.cwd) as store:
            return store.verify(revision).commits[0].verdict

    def warnings(self):
        """What review warns of, by code."""
        with Store.open(self.cwd) as store:
            return {one.code: list(one.items) for one in store.review(self.id).warnings}

    def runs(self):
        return closing(Runs(Repo(self.cwd)))

    def log(self, name, attempt=1):
        return log_path(Repo(self.cwd).home, self.id, name, attempt).read_bytes()

    def show(self, path):
        return self.project.git("show", f"{self.status().candidate}:{path}")

    def changes(self):
        """The paths that the candidate changes."""
        run = self.status()
        listed = self.project.git("diff-tree", "-r", "-z", "--name-only", run.base, run.candidate)
        return listed.split("\0")[:-1]

    @property
    def workspaces(self):
        """The folder of all the repository's workspaces."""
        return workspaces_dir(Repo(self.cwd))

    def workspace(self, role):
        """The first workspace of that role ("work", "test" or "check") that this run used last."""
        slots = (slot for slot in slots_in(self.workspaces) if slot.last_run() == self.id)
        return next(slot.path for slot in slots if slot.path.name.startswith(role))

    def linked_workspaces(self):
        return [slot.path for slot in slots_in(self.workspaces) if slot.is_linked]

    def saved(self, name="work-1"):
        """Where the files of that attempt are saved."""
        return saved_dir(Repo(self.cwd).home, self.id) / name

    def edited(self):
        """The folders that hold edits made by hand."""
        return sorted(saved_dir(Repo(self.cwd).home, self.id, "edited").glob("*"))
