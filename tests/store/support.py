"""A real store for tests, and real processes beside it."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

import pytest

from foundry_git import Store
from foundry_git.base.files import identify
from foundry_git.git.repo import Repo
from foundry_git.runs.runs import Runs
from foundry_git.sharing.session import Session
from foundry_git.store.journal import local_journal
from tests.helpers import TIMEOUT_S

RUN = "job"
JOURNAL = f"refs/foundry/runs/{RUN}"

PRELUDE = """
import json, os, sys
from foundry_git import Done, FoundryError, NotDone, Store
def say(value): os.write(1, json.dumps(value).encode() + b"\\n")
def hear(): return json.loads(sys.stdin.readline() or os._exit(0))
"""


class Child:
    """A Python process that talks in JSON lines, with `say` and `hear`."""

    def __init__(self, cwd, code, env=None, **options):
        self.process = subprocess.Popen(
            [sys.executable, "-c", PRELUDE + textwrap.dedent(code)],
            cwd=cwd,
            env={**os.environ, **(env or {})},
            text=True,
            **{"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, **options},
        )

    def tell(self, value=None):
        print(json.dumps(value), file=self.process.stdin, flush=True)

    def hear(self):
        line = self.process.stdout.readline()
        assert line, f"the child ended with {self.process.wait()}"
        return json.loads(line)

    def wait(self):
        return self.process.wait(TIMEOUT_S)

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def wake(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        with suppress(BrokenPipeError), self.process:
            self.process.kill()


@pytest.fixture
def spawn(project):
    children = []

    def start(code, **options):
        children.append(Child(project.path, code, **options))
        return children[-1]

    yield start
    for child in children:
        child.kill()


@pytest.fixture
def runs(project):
    """The project's runs, of which `RUN` exists."""
    runs = Runs(Repo(project.path))
    Store(runs).create_run("A job", run_id=RUN)
    yield runs
    runs.close()


@pytest.fixture
def store(runs):
    return Store(runs)


#: For a child: it tries to create each ref that it hears, and says its own value if it won.
CREATES_EACH_REF = """
    from foundry_git.git.refs import RefMoved
    repo = Store.open()._repo
    mine = repo.objects.write_blob(str(os.getpid()).encode())
    while ref := hear():
        try:
            say(repo.refs.move(ref, expected=None, new=mine) or mine)
        except RefMoved:
            say(None)
"""


def race(children, value=None):
    """Let waiting children go together, and return what each says."""
    for child in children:
        child.tell(value)
    return [child.hear() for child in children]


def acquire(runs, *, takeover=False, locked=False, **options):
    state = runs.verified(RUN)
    return Session(runs, state, None).acquire(takeover=takeover, locked=locked, **options)


def refused(code, match=None):
    from foundry_git.base.errors import error_types

    return pytest.raises(error_types()[code], match=match)


def ledger_lines(runs):
    return list(runs.ledger.lines(RUN))


def journal_lines(runs):
    return list(local_journal(runs.repo, RUN).lines())


def lose_ledger(runs):
    runs.close()
    for path in runs.repo.home.glob("ledger.sqlite3*"):
        path.unlink()


def restore_ledger(runs, backup):
    lose_ledger(runs)
    runs.ledger_path.write_bytes(backup.read_bytes())


def as_original(top):
    """Make each store under `top`, which a test has copied, pass for the one that it copied."""
    for path in top.glob("**/foundry/witnesses/*"):
        with path.open("r+b") as file:
            position = file.read(96)
            file.truncate(0)
            file.seek(0)
            file.write(position + json.dumps(identify(file.fileno())).encode())


def stored_files(project):
    """Every byte under .git, but for SQLite's scratch files."""
    paths = (path for path in (project.path / ".git").rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in paths if not path.name.endswith(("-shm", "-wal"))}
