"""Whether the `keep` paths that a private workspace holds may serve the next command.

Whatever ran there may have changed them. So each checkout records who is about to run, and a
fingerprint by which the next checkout can tell whether they did.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

import msgspec
from blake3 import blake3

from foundry_git.git.worktree import Worktree
from foundry_git.model.errors import FoundryError
from foundry_git.model.ids import Oid, digest_of
from foundry_git.model.kinds.checkpoint import change_checkpoints
from foundry_git.model.stack import is_on_its_target
from foundry_git.model.state import State
from foundry_git.model.step import CommandStep
from foundry_git.store.runs import Runs
from foundry_git.system import files

_RECORD = "kept.json"


class _User(msgspec.Struct, frozen=True):
    run: str
    tree: str


class _Record(msgspec.Struct, frozen=True):
    #: Of `setup` and its files. None: the paths serve one run only.
    recipe: str | None
    user: _User
    #: As `user` found them, and who had changed them last by then.
    fingerprint: str
    changed_by: _User | None
    #: Of the step's variables, and the paths; once `setup` has left nothing but these.
    set_up: str | None = None


class KeptPaths:
    """For one step of one run, on one commit."""

    def __init__(self, runs: Runs, state: State, step: CommandStep, commit: Oid) -> None:
        self._runs, self._state, self._step, self._commit = runs, state, step, commit
        self._user = _User(state.head.id, runs.repo.objects.commit(commit).tree)
        plan = state.plan
        together = [s for s in plan.steps_of(CommandStep) if s.changes_candidate]
        #: Whether `admit` left any there.
        self.are_present = False
        self._has_secrets = any(s.secrets for s in (together if step.changes_candidate else [step]))

    @property
    def role(self) -> str:
        """Workspaces of different roles never change places."""
        return "secret-" * self._has_secrets + ("work" if self._step.changes_candidate else "test")

    def worth(self, admin: Path) -> int:
        """A guess, for choosing among workspaces: 2 if its paths will serve, 1 if they may.

        -1 if this test would remove paths that can serve later ones, once their run has landed.
        """
        record = _read(admin)
        if not (record and self._may_pass(record)):
            return 0
        if self._is_trusted(record.user):
            return 2
        if record.changed_by and self._is_trusted(record.changed_by):
            return 1
        if self._step.changes_candidate or record.user.run == self._user.run:
            return 0
        return -1 if (other := self._other(record.user)) and not other.head.outcome else 0

    def admit(self, worktree: Worktree) -> bool:
        """Remove them from a clean checkout unless they may serve. True if `setup` is done."""
        paths, record = worktree.kept, _read(worktree.admin)
        fingerprint = _fingerprint(worktree.path, paths)
        changed_by = set_up = None
        if record and paths and self._may_pass(record):
            changed_by = record.changed_by if fingerprint == record.fingerprint else record.user
        if record and changed_by and self._is_trusted(changed_by):
            is_same = record.recipe and record.recipe == self._recipe
            set_up = record.set_up if is_same and record.set_up == self._digest(paths) else None
        elif not (changed_by and self._step.changes_candidate):  # what work does is tested anyway
            for path in paths:
                _remove(worktree, path)
            fingerprint, changed_by = "", None
        self.are_present = changed_by is not None
        _write(worktree, _Record(self._recipe, self._user, fingerprint, changed_by, set_up))
        return set_up is not None and not self._state.plan.teardown

    @contextmanager
    def setting_up(self, worktree: Worktree, included: list[str]) -> Iterator[None]:
        """If `setup` succeeds in here, and all that it left is kept, it need not run again."""
        top, patterns = worktree.path, [f"--exclude=/{path}" for path in self._state.plan.keep]
        unlisted = [".git/config", ".git/hooks", ".git/info", *worktree.gitlinks()]
        before = _fingerprint(top, unlisted)
        yield
        if [*top.parent.iterdir()] != [top] or _fingerprint(top, unlisted) != before:
            return
        others = partial(worktree.git.fields, "ls-files", "-z", "--others", *patterns)
        paths = worktree.untracked_paths(*patterns)
        ours = {f"{above}/" for path in paths + included for above in Path(path).parents}
        lost = {*others(), *others("--directory")} - ours - set(included)
        if (record := _read(worktree.admin)) and not lost:
            _write(worktree, msgspec.structs.replace(record, set_up=self._digest(paths)))

    def _may_pass(self, record: _Record) -> bool:
        if record.user.run == self._user.run:
            return True
        return not self._has_secrets and record.recipe is not None and record.recipe == self._recipe

    def _is_trusted(self, user: _User) -> bool:
        """It is this very candidate, or one that a person approved, or one that landed."""
        is_work, state = self._step.changes_candidate, self._state
        if user.run == self._user.run:
            return is_work or user == self._user or user.tree in _approved_trees(state)
        if (other := self._other(user)) and is_on_its_target(other):
            return is_work or user.tree in (other.head.tree, *_approved_trees(other))
        return False

    def _other(self, user: _User) -> State | None:
        with suppress(FoundryError):  # a run that cannot be read must not stop this one
            return self._runs.find(user.run)
        return None

    @cached_property
    def _recipe(self) -> str | None:
        plan = self._state.plan
        if not (plan.setup_files and plan.keep):
            return None
        repo = self._runs.repo
        query = ("-r", "-z", repo.empty_tree, self._commit, "--", *plan.setup_files)
        listed = repo.git.output("diff-tree", *query)
        rest = msgspec.json.encode([plan.setup, plan.keep, plan.isolation])
        return digest_of(listed + rest) if listed else None

    def _digest(self, paths: list[str]) -> str:
        given = self._step.env | self._state.plan.variables_for(self._step)
        return digest_of(os.fsencode(repr((sorted(given.items()), paths))))


def _approved_trees(state: State) -> list[Oid]:
    steps = (state.head.steps[step.name] for step in change_checkpoints(state.plan, before=None))
    return [one.request.tree for done in steps if (one := done.approval or done.earlier_approval)]


def _remove(worktree: Worktree, path: str) -> None:
    """What cannot be removed goes beside the workspace, since no test may see it."""
    if left := files.discard(worktree.path / path):
        left.rename(files.unused(worktree.beside("").with_name(left.name)))


def _fingerprint(top: Path, paths: list[str]) -> str:
    """No program can set a ctime back, and every write moves that of a file or of its folder."""
    hasher, waiting = blake3(), [str(top / path) for path in paths]
    while waiting:
        try:
            found = os.lstat(path := waiting.pop())
            if stat.S_ISDIR(found.st_mode):
                waiting += sorted(entry.path for entry in os.scandir(path))
        except FileNotFoundError:
            continue
        except OSError:
            return os.urandom(16).hex()
        hasher.update(b"%d %d %d\n" % (found.st_ino, found.st_ctime_ns, found.st_size))
    return hasher.hexdigest()


def _read(admin: Path) -> _Record | None:
    with suppress(OSError, msgspec.MsgspecError):
        return msgspec.json.decode((admin / _RECORD).read_bytes(), type=_Record)
    return None


def _write(worktree: Worktree, record: _Record) -> None:
    files.write_atomically(worktree.admin / _RECORD, msgspec.json.encode(record))
    files.sync(worktree.admin)  # an older record would blame the wrong run
