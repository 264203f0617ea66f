"""Whether the `keep` paths that a workspace holds may serve the next command.

They serve only the recipe that made them, since few installers remove what is no longer asked for.
And whatever ran there may have changed them. So each checkout records who is about to run, and a
fingerprint by which the next checkout can tell whether they did. What `setup` made serves a test
only as `setup` left it, since a fresh clone would lack what any other command had added.
"""

import os
import posixpath
import re
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec

from foundry_git.base import files, limits
from foundry_git.base.errors import FoundryError, LimitExceeded
from foundry_git.base.ids import Digest, Oid, digest_of, short
from foundry_git.git.changes import changes_between
from foundry_git.plan.kinds.checkpoint import change_checkpoints
from foundry_git.plan.plan import CommandStep, Plan
from foundry_git.plan.queue import is_on_its_target
from foundry_git.plan.state import State
from foundry_git.runs.runs import Runs
from foundry_git.workspace.pool import MOST_POOLED
from foundry_git.workspace.saved_work import has_cache_name, is_cache
from foundry_git.workspace.worktree import Worktree

_RECORD = "kept.json"


class _User(msgspec.Struct, frozen=True):
    run: str
    tree: str


class _Install(msgspec.Struct, frozen=True):
    """The kept paths that `setup` made, as it left them. Any others are a build tool's cache."""

    paths: list[str]
    fingerprint: str


class _Record(msgspec.Struct, frozen=True):
    recipe: str
    variant: str
    user: _User
    #: As `user` found them, and who had changed them last by then.
    fingerprint: str
    changed_by: _User | None
    #: None until `setup` has succeeded for a step that is not work.
    install: _Install | None = None


def variant_of(plan: Plan, step: CommandStep) -> str:
    """Return a suffix for the name of the step's workspace, if its variables call for its own.

    Steps with different variables would otherwise keep removing each other's kept paths.
    """

    def variant(one: CommandStep) -> str:
        return f"-{short(_digest(one.env, one.own_values()))[:6]}"

    if not plan.keep:
        return ""
    alike = (s for s in plan.steps_of(CommandStep) if s.changes_candidate == step.changes_candidate)
    return variant(step) if 1 < len({*map(variant, alike)}) <= MOST_POOLED else ""


class KeptPaths:
    """Decides which kept paths may serve one step of one run, on one commit."""

    def __init__(self, runs: Runs, state: State, step: CommandStep, commit: Oid) -> None:
        self._runs, self._state, self._step, self._commit = runs, state, step, commit
        self._user = _User(state.head.id, runs.repo.objects.commit(commit).tree)
        plan = state.plan
        self._variant = variant_of(plan, step)
        together = [s for s in plan.steps_of(CommandStep) if s.changes_candidate]
        #: Whether `admit` left any there.
        self.are_present = False
        self._has_secrets = any(s.secrets for s in (together if step.changes_candidate else [step]))
        kind = "work" if step.changes_candidate else "test"
        #: Workspaces of different roles never change places.
        self.role = f"secret-{kind}" if self._has_secrets else kind

    def worth(self, admin: Path) -> int:
        """Rate a workspace for this step: 2 if its paths will serve, 1 if they may.

        -1 if this step would remove paths that can serve another variant, or that can serve later
        tests once their run has landed.
        """
        record = _read(admin)
        if record and self._variant and record.variant not in ("", self._variant):
            return -1
        if not (record and self._may_pass(record)):
            return 0
        if self._is_trusted(record.user):
            return 2
        if record.changed_by and self._is_trusted(record.changed_by):
            return 1
        if self._step.changes_candidate or record.user.run == self._user.run:
            return 0
        return -1 if (other := self._other(record.user)) and not other.head.outcome else 0

    def admit(self, worktree: Worktree) -> None:
        """Remove the kept paths from a clean checkout, unless they may serve."""
        record, paths = _read(worktree.admin), worktree.kept
        fingerprint = files.fingerprint(worktree.path / path for path in paths)
        changed_by = install = None
        if record and paths and self._may_pass(record):
            changed_by = record.changed_by if fingerprint == record.fingerprint else record.user
            install = record.install
        if not (changed_by and self._may_serve(worktree, changed_by, install)):
            for path in paths:
                if left := files.discard(worktree.path / path):  # no test may see what is left
                    left.rename(files.unused(worktree.beside("").with_name(left.name)))
            fingerprint, changed_by, install = "", None, None
        self.are_present = changed_by is not None
        record = _Record(self._recipe, self._variant, self._user, fingerprint, changed_by, install)
        _write(worktree, record)

    def _may_serve(self, worktree: Worktree, changed_by: _User, install: _Install | None) -> bool:
        if self._step.changes_candidate:  # what work does is tested anyway
            return True
        if not self._is_trusted(changed_by):
            return False
        if install is None:
            return not self._state.plan.setup
        return install.fingerprint == _fingerprint_of_install(worktree.path, install.paths)

    def note_setup(self, worktree: Worktree) -> None:
        """Record the install. What `setup` did to kept paths is not the candidate's doing.

        npm and pip write to an install even when it is complete, so every repair would otherwise
        start cold. In a sandbox the candidate is not trusted that far: `setup` may run its code.
        """
        plan, top = self._state.plan, worktree.path
        if self._step.changes_candidate or not (plan.keep and (record := _read(worktree.admin))):
            return
        made = record.install.paths if record.install else [*worktree.matching(plan.keep)]
        install, fingerprint = (
            _Install(made, _fingerprint_of_install(top, made)),
            record.fingerprint,
        )
        if self.are_present and plan.isolation_of(self._step) != "sandbox":
            fingerprint = files.fingerprint(top / path for path in worktree.kept)
        _write(worktree, msgspec.structs.replace(record, fingerprint=fingerprint, install=install))

    def forget(self, worktree: Worktree) -> None:
        """Make the checkout, and its kept paths, serve no later step."""
        _write(worktree, _Record("", "", self._user, "", None))

    def has_recipe_of(self, worktree: Worktree) -> bool:
        """Tell whether the last checkout there was made for the same recipe."""
        record = _read(worktree.admin)
        return record is not None and record.recipe == self._recipe

    def _may_pass(self, record: _Record) -> bool:
        is_for_this_run = record.user.run == self._user.run or not self._has_secrets
        return is_for_this_run and record.recipe == self._recipe

    def _is_trusted(self, user: _User) -> bool:
        """Tell whether it is this very candidate, or one that was approved, or one that landed."""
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
    def _recipe(self) -> str:
        """Return a digest of all that decides what `setup` installs."""
        plan, step = self._state.plan, self._step
        if not (plan.setup or plan.keep):
            return ""
        given = step.env | plan.variables_for(step)
        read = self._setup_files() or self._user.tree
        return _digest(plan.setup, plan.keep, plan.isolation_of(step), given, read)

    def _setup_files(self) -> list[object] | None:
        """List the content of `setupFiles`, and of the requirements files that those include."""
        repo, pathspecs = self._runs.repo, self._state.plan.setup_files
        if not pathspecs:
            return None
        if not (rows := changes_between(repo.git, repo.empty_tree, self._commit, paths=pathspecs)):
            return None

        def read(path: str) -> str | None:
            data = repo.read_file(self._commit, path, limits.CONFIG_BYTES)
            return None if data is None else data.decode("utf-8-sig", errors="replace")

        try:
            lists = with_included((r.path for r in rows if r.path.endswith((".txt", ".in"))), read)
        except LimitExceeded:
            return None
        return [[(r.path, r.new_mode, r.new_oid) for r in rows], sorted(lists.items())]


def _digest(*values: object) -> Digest:
    ordered = [sorted(one.items()) if isinstance(one, dict) else one for one in values]
    return digest_of(ascii(ordered).encode())


def _approved_trees(state: State) -> list[Oid]:
    steps = (state.head.steps[step.name] for step in change_checkpoints(state.plan, before=None))
    return [one.request.tree for done in steps if (one := done.approval or done.earlier_approval)]


def _read(admin: Path) -> _Record | None:
    with suppress(OSError, msgspec.MsgspecError):
        return msgspec.json.decode((admin / _RECORD).read_bytes(), type=_Record)
    return None


def _write(worktree: Worktree, record: _Record) -> None:
    files.write_atomically(worktree.admin / _RECORD, msgspec.json.encode(record))
    files.sync(worktree.admin)  # an older record would blame the wrong run


def _fingerprint_of_install(top: Path, paths: Iterable[str]) -> str:
    """Return a value that changes with what is installed at `paths`, but not with caches there.

    It goes by mtimes, since pnpm and uv change a file's ctime when they link it elsewhere too.
    """
    rows, waiting = [], sorted(paths)
    while waiting:
        path = waiting.pop()
        try:
            entry = os.lstat(whole := f"{top}/{path}")
            if stat.S_ISDIR(entry.st_mode):
                names = sorted(os.listdir(whole))
                is_install = os.path.basename(path) == "node_modules" or "pyvenv.cfg" in names
                if is_install or not is_cache(top, path):
                    rows.append(path)
                    waiting += [f"{path}/{name}" for name in names]
            elif not has_cache_name(path):
                rows.append(f"{path} {entry.st_mode} {entry.st_size} {entry.st_mtime_ns}")
        except FileNotFoundError:
            continue
        except OSError:
            return os.urandom(16).hex()
    return digest_of(os.fsencode("\0".join(rows)))


_INCLUDE = re.compile(
    r"""^[ \t]*(?:-[rc][ \t]*|--(?:requirement|constraint)[ \t=]+)(?:"(.+?)"|'(.+?)'|(\S+))""",
    re.MULTILINE,
)


def with_included(names: Iterable[str], read: Callable[[str], str | None]) -> dict[str, str]:
    """Return the text of those files, and of all that they include with `-r` or `-c`, by path.

    `read` takes a path from the top of the project, and returns None if there is no such file.
    """
    found: dict[str, str | None] = {}
    waiting = list(names)
    while waiting:
        name = posixpath.normpath(waiting.pop())
        if name in found or name.split("/")[0] in ("", ".."):
            continue
        found[name] = text = read(name)
        for forms in _INCLUDE.findall(re.sub(r"\\\r?\n|\0", "", text or "")):
            waiting.append(posixpath.join(posixpath.dirname(name), "".join(forms)))
    return {name: text for name, text in found.items() if text is not None}
