"""Moving a branch so that its checkouts follow, as with `git merge --ff-only`.

The checkout's `index.lock` is held from before the ref moves until the index matches it, so nobody
can commit the reversal that lies between. The lock file says which move it is for. That lets any
later landing tell it from Git's own, and finish the job after a crash.
"""

import glob
import os
import re
import shlex
import shutil
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from foundry_git.base import failpoints, files, locks
from foundry_git.base.errors import CheckoutDirty, FoundryError, Hint, StoreIo
from foundry_git.base.ids import Oid
from foundry_git.git.changes import PathChange, changes_between, index_changes, stage
from foundry_git.git.command import Git, failure, nul_list, said
from foundry_git.git.objects import GITLINK
from foundry_git.git.repo import Repo
from foundry_git.workspace import index
from foundry_git.workspace.git_folder import listed_checkout, write_shared
from foundry_git.workspace.index import is_small, literal
from foundry_git.workspace.linked_worktree import worktree_list_lock

_MARK = "git-foundry is landing"
_LANDING_TIMEOUT_S = 300.0


class _Dirs(NamedTuple):
    path: Path
    git_dir: Path
    common_dir: Path


def move_branch(
    repo: Repo, ref: str, *, expected: Oid | None, new: Oid, why: str, retrying: bool
) -> None:
    """Compare-and-set `ref`. Its checkouts follow, or nothing changes at all."""
    with _one_at_a_time(repo) as lock, ExitStack() as stack:
        checkouts = _checkouts(repo, ref, lock, all_if_at=expected)
        old = expected or repo.empty_tree
        for checkout in checkouts:
            checkout.finish_interrupted(repo)
        for checkout in checkouts if repo.refs.read(ref) == expected else ():
            checkout.lock(ref, old, new)
            stack.callback(checkout.unlock_unless_behind, repo, ref, new)
            checkout.rehearse(repo, old, new)
        repo.refs.move(ref, expected=expected, new=new, why=why, retrying=retrying)
        for checkout in checkouts:
            checkout.follow(old, new)


def finish_move(repo: Repo, ref: str, *, old: Oid | None, new: Oid) -> None:
    """Bring the checkouts to wherever the ref is, after a crash in `move_branch`."""
    with _one_at_a_time(repo) as lock:
        for checkout in _checkouts(repo, ref, lock, all_if_at=new):
            if checkout.finish_interrupted(repo) or not old or repo.refs.read(ref) != new:
                continue
            if checkout.is_behind(old, new):  # the user removed our lock file, as Git advises
                checkout.lock(ref, old, new)
                checkout.finish_interrupted(repo)


def _one_at_a_time(repo: Repo) -> AbstractContextManager[int]:
    return locks.exclusive(repo.locks_dir / "landing", "landing", timeout_s=_LANDING_TIMEOUT_S)


def _checkouts(repo: Repo, ref: str, lock: int, *, all_if_at: Oid | None) -> list["_Checkout"]:
    """Return the ref's checkouts. If it is at `all_if_at` they must follow, so none may be lost."""
    places, refusal = _find(repo, ref)
    if refusal and repo.refs.read(ref) == all_if_at:
        raise refusal
    # A branch that is being rebased shows as detached, and would be overwritten at the end.
    for pattern in ("rebase-*/head-name", "worktrees/*/rebase-*/head-name"):
        # Unlike `Path.glob`, this passes over a workspace that another run removes meanwhile.
        for name in glob.glob(pattern, root_dir=repo.common_dir):
            with suppress(FileNotFoundError):
                if (repo.common_dir / name).read_bytes().strip() == os.fsencode(ref):
                    hint = Hint("finish that rebase, or in its checkout", "git rebase --abort")
                    raise CheckoutDirty(f"{ref} is being rebased", hint)
    return [_Checkout(place, lock) for place in places]


class _Checkout:
    """One checkout of the branch. Its next index is built in a draft, which then replaces it."""

    def __init__(self, place: _Dirs, lock: int) -> None:
        self.path, self._dir = place.path, place.git_dir
        options = ("-c", "core.fsmonitor=false", "-c", "submodule.recurse=false")
        where = (f"--git-dir={self._dir}", f"--work-tree={self.path}")
        plain = Git(self.path, (*options, *where), pass_fds=(lock,))
        self._index, self._lock = self._dir / "index", self._dir / "index.lock"
        self._draft = self._dir / "foundry-index"
        self._git, self._users = plain.with_index(self._draft), plain
        self._followed = False
        #: The changes that the draft has already, if the rehearsal found the move a plain one.
        self._staged: list[PathChange] | None = None

    def lock(self, ref: str, old: Oid, new: Oid) -> None:
        mark = self._dir / "foundry-landing"
        write_shared(mark, os.fsencode(f"{_MARK} {ref} {old} {new}\n"))
        try:
            for _ in locks.retry_for(2.0):  # editors run `git status` all the time
                with suppress(FileExistsError):
                    os.link(mark, self._lock)
                    files.sync(self._dir)
                    failpoints.reach("checkout.locked")
                    return
        finally:
            mark.unlink()
        raise CheckoutDirty(
            f"another Git process is using the checkout at {self.path}",
            f"let it finish; if none is running, remove {self._lock}",
        )

    def unlock_unless_behind(self, repo: Repo, ref: str, new: Oid) -> None:
        if not self._followed and repo.refs.read(ref) != new:
            self._unlock()

    def is_behind(self, old: Oid, new: Oid) -> bool:
        """Return whether the index is still at `old` in every file that the move changes."""
        git = self._users
        moved = {one.path for one in changes_between(git, old, new)}
        staged = (
            one.path for one in index_changes(git, old, "--cached", "--ignore-submodules=none")
        )
        return bool(moved) and moved.isdisjoint(staged)

    def rehearse(self, repo: Repo, old: Oid, new: Oid) -> None:
        """Raise unless the checkout can follow. This changes none of its files."""
        picked = self._git.ask("rev-parse", "-q", "--verify", "CHERRY_PICK_HEAD")
        if picked or (self._dir / "MERGE_HEAD").exists():  # a file, however refs are stored
            abort = ["git", "-C", str(self.path), "cherry-pick" if picked else "merge", "--abort"]
            hint = Hint("finish it, or to give it up", shlex.join(abort))
            raise CheckoutDirty(f"a merge is under way at {self.path}", hint)
        changes = changes_between(self._git, old, new)
        for folder in {(self.path / one.path).parent for one in changes}:
            if not os.access(there := _nearest(folder), os.W_OK):
                raise CheckoutDirty(
                    f"the landing changes files in {there}, where you may not write",
                    "have its owner open it to you, or resume the run as that user",
                )
        index.refuse_to_overwrite(self._users, changes, "move those aside")
        if self._index.exists() and _is_plain(repo, self._users, self._dir, old, changes):
            self._copy_index()
            with suppress(StoreIo):  # `read-tree` says why
                stage(self._git, changes)
                self._staged = changes
                return
        self._start_draft()
        done = self._git.attempt("read-tree", "-n", "-m", "-u", old, new)
        if done.returncode:
            raise self._refusal(done.stderr, "commit or stash those edits")

    def follow(self, old: Oid, new: Oid) -> None:
        """Write the files and the index of `new`, sync them, and unlock."""
        changes, self._staged = self._staged, None
        if changes is not None and _is_untouched(self._users, changes):
            index.write_files(self._git, changes)
        else:
            if changes is not None:  # a file was edited since the rehearsal
                self._start_draft()
            changes = changes_between(self._git, old, new)
            advice = "the branch has moved, so move that file aside"
            index.refuse_to_overwrite(self._git, changes, advice)
            done = self._git.attempt("read-tree", "-m", "-u", old, new)
            if done.returncode:
                raise self._refusal(done.stderr, advice)
        failpoints.reach("checkout.written")
        moved = {Path(one.path) for one in changes}
        for path in moved.union(*(path.parents for path in moved)):  # deletions must last too
            with suppress(FileNotFoundError, NotADirectoryError):
                if not (self.path / path).is_symlink():
                    files.sync(self.path / path)
        self._draft.replace(self._index)
        failpoints.reach("checkout.followed")
        self._followed = True
        self._unlock()

    def finish_interrupted(self, repo: Repo) -> bool:
        """Finish or drop the move that our own lock file names. False if there is none."""
        try:
            with self._lock.open("rb") as file:
                mark = os.fsdecode(file.read(8192))
        except FileNotFoundError:
            return False
        if not mark.startswith(_MARK):
            return False
        ref, old, new = mark.removeprefix(_MARK).strip().split(" ")
        if repo.refs.read(ref) == new:
            self._start_draft()
            self._drop_half_written(Oid(old), Oid(new))
            self.follow(Oid(old), Oid(new))
            self._followed = False
        else:
            self._unlock()
        return True

    def _unlock(self) -> None:
        self._draft.unlink(missing_ok=True)
        self._lock.unlink(missing_ok=True)
        files.sync(self._dir)

    def _start_draft(self) -> None:
        self._copy_index()
        self._git.ask("update-index", "-q", "--unmerged", "--refresh")

    def _copy_index(self) -> None:
        for stale in (self._draft, self._dir / "foundry-index.lock"):
            stale.unlink(missing_ok=True)
        if self._index.exists():
            shutil.copy2(self._index, self._draft)  # Git compares the index's time with files'

    def _drop_half_written(self, old: Oid, new: Oid) -> None:
        """Remove files that hold the new content or the start of it; Git takes them for edits."""
        behind = {one.path for one in index_changes(self._git, new, "--cached")}
        changes = changes_between(self._git, old, new)
        written = (one.path for one in changes if one.new_mode)
        # Behind a link that the move has yet to replace, a file is not this checkout's.
        paths = [p for p in written if p in behind and files.is_direct(self.path, p)]
        ours = {path for path in paths if self._is_half_written(path, new)}
        doubtful = [p for p in paths if p not in ours and (self.path / p).is_file()]
        moved = {Path(one.path) for one in changes}
        if doubtful and any(path.name == ".gitattributes" for path in moved):
            ours.update(self._half_written_by_new_attributes(doubtful, new))
        for path in ours:
            (self.path / path).unlink()
        # An empty folder where the index still has a file counts as an edit too.
        folders = {folder for path in paths for folder in (Path(path), *Path(path).parents)}
        for folder in sorted(folders, reverse=True):
            if not moved.isdisjoint((folder, *folder.parents)):
                with suppress(OSError):
                    (self.path / folder).rmdir()

    def _is_half_written(self, path: str, new: Oid) -> bool:
        file, blob = self.path / path, f"{new}:{path}"
        if file.is_symlink():
            return os.fsencode(file.readlink()) == self._git.output("show", blob)
        return file.is_file() and _is_start_of(
            file, self._git.stream("cat-file", "--filters", blob)
        )

    def _half_written_by_new_attributes(self, paths: list[str], new: Oid) -> list[str]:
        """Find half-written files as converted by the attributes of `new`, not the checkout's."""
        scratch = self._dir / "foundry-expected"
        tree = scratch / "tree"
        files.remove_tree(scratch)
        tree.mkdir(parents=True)
        git = self._git._replace(cwd=tree, options=(*self._git.options, f"--work-tree={tree}"))
        git = git.with_config("core.splitIndex=false", "core.sparseCheckout=false")
        git = git.with_index(scratch / "index")
        try:
            git.output("read-tree", new)
            git.output("checkout-index", "-z", "--stdin", stdin=nul_list(paths))
            return [
                path
                for path in paths
                if (tree / path).is_file()
                and not (self.path / path).is_symlink()
                and _is_start_of(self.path / path, files.chunks_of(tree / path))
            ]
        finally:
            files.remove_tree(scratch)

    def _refusal(self, stderr: bytes, advice: str) -> FoundryError:
        complaint = said(stderr)
        if not re.search("uptodate|would be|would lose|unmerged|resolve|Cannot merge", complaint):
            return failure("read-tree", stderr)
        return CheckoutDirty(
            f"the checkout at {self.path} has edits in the way: {complaint}", advice
        )


def _nearest(folder: Path) -> Path:
    """Return that folder, or the first one above it that exists and is no link."""
    there = (one for one in (folder, *folder.parents) if os.path.isdir(one))
    return next(one for one in there if os.path.realpath(one) == str(one))


def _is_start_of(path: Path, chunks: Iterable[bytes]) -> bool:
    with path.open("rb") as file:
        return all(chunk.startswith(file.read(len(chunk))) for chunk in chunks) and not file.read(1)


def _is_plain(repo: Repo, git: Git, git_dir: Path, old: Oid, changes: list[PathChange]) -> bool:
    """Return whether the move changes a few ordinary files that the user has left alone.

    Any doubt means no. `git read-tree` then looks at every file, and decides.
    """
    if not (changes and is_small(repo, changes)) or (git_dir / "info/sparse-checkout").exists():
        return False
    if any(GITLINK in (one.old_mode, one.new_mode) for one in changes):
        return False
    paths = {Path(one.path) for one in changes}
    if any(path.name == ".gitattributes" for path in paths):
        return False
    # Any other letter is for a file that Git has been told to overlook.
    if any(row[0] != "H" for row in git.fields("ls-files", "-z", "-v", "--", *literal(paths))):
        return False
    staged = index_changes(git, old, "--cached", "--ignore-submodules=none")
    near = paths | _folders(changes) | _attributes(changes)
    if any(
        path in near or not paths.isdisjoint(path.parents)
        for path in (Path(one.path) for one in staged)
    ):
        return False
    return all(one.status != "U" for one in staged) and _is_untouched(git, changes)


def _is_untouched(git: Git, changes: list[PathChange]) -> bool:
    """Return whether the files to replace match the index, and the new ones have room."""
    for folder in (git.cwd / name for name in _folders(changes)):
        if os.path.lexists(folder) and (folder.is_symlink() or not folder.is_dir()):
            return False
    if any(os.path.lexists(git.cwd / one.path) for one in changes if not one.old_mode):
        return False
    watched = {Path(one.path) for one in changes if one.old_mode} | _attributes(changes)
    return not git.output("diff-files", "--name-only", "--", *literal(watched))


def _folders(changes: list[PathChange]) -> set[Path]:
    return {folder for one in changes for folder in Path(one.path).parents}


def _attributes(changes: list[PathChange]) -> set[Path]:
    """Return the files that say how the changed ones are written."""
    return {folder / ".gitattributes" for folder in _folders(changes)}


# Where a branch is checked out.
#
# Git's list of worktrees is only what was true once. A listed folder may since have been deleted or
# moved, and in a copy of a repository it belongs to the original. So each folder is asked.


def _find(repo: Repo, ref: str) -> tuple[list[_Dirs], CheckoutDirty | None]:
    """Return this repository's checkouts of `ref`, and a refusal if there may be one more."""
    with worktree_list_lock(repo):
        listed = repo.git.text("worktree", "list", "--porcelain", "-z")
    records = [record.split("\0") for record in listed.split("\0\0")]
    records = [fields for fields in records if f"branch {ref}" in fields]
    found: dict[Path, _Dirs] = {}
    missing: list[list[str]] = []
    for fields in records:
        place = _place_at(_path_of(fields), repo)
        if place and place.common_dir == repo.common_dir.resolve() and _is_on(place, ref):
            found[place.git_dir] = place
        elif not (_is_the_originals(place, repo) if place else _is_bare(_path_of(fields), repo)):
            missing.append(fields)
    if here := _here(repo, ref):
        if here.git_dir not in found:  # it was moved, or has a separate Git folder
            found[here.git_dir] = here
            missing = [f for f in missing if _path_of(f) != _listed_path(here)]
        elif not here.path.samefile(twin := found[here.git_dir].path):
            return list(found.values()), CheckoutDirty(
                f"{here.path} is a copy of the checkout at {twin}, and they share one index",
                f"remove the copy, and work in {twin}",
            )
    return list(found.values()), _not_found(repo, ref, missing[0]) if missing else None


def _path_of(fields: list[str]) -> Path:
    return Path(fields[0].removeprefix("worktree ")).resolve()


def _listed_path(place: _Dirs) -> Path:
    """Return the path under which Git lists that checkout."""
    if place.git_dir == place.common_dir:
        return place.git_dir.parent if place.git_dir.name == ".git" else place.git_dir
    return listed_checkout(place.git_dir)


def _here(repo: Repo, ref: str) -> _Dirs | None:
    """Return the checkout that the command was started in, if it is on `ref`."""
    if repo.checkout is None:
        return None
    here = _Dirs(repo.checkout, repo.git_dir.resolve(), repo.common_dir.resolve())
    if not _is_on(here, ref):
        return None
    # In a copy, `core.worktree` may still name the original's folder.
    is_others = (here.path / ".git").exists() and _place_at(here.path, repo) != here
    return None if is_others else here


def _place_at(path: Path, repo: Repo) -> _Dirs | None:
    """Return the checkout whose top is `path`, as Git sees it from there."""
    if not os.path.isdir(path):  # or it is in another user's home
        return None
    is_git_dir = path == repo.common_dir.resolve()
    flags = ("--path-format=absolute", "--show-toplevel", "--git-dir", "--git-common-dir")
    # With `safe.bareRepository`, a Git folder has to be named.
    named = (f"--git-dir={path}",) if is_git_dir and repo.config("core.worktree") else ()
    done = Git(path, named).attempt("rev-parse", *flags)
    lines = os.fsdecode(done.stdout).split("\n")[:-1]
    if done.returncode or len(lines) < 3:
        return None
    top = "\n".join(lines[:-2])  # a folder's name may hold a line break
    place = _Dirs(*(Path(line).resolve() for line in (top, *lines[-2:])))
    if place.path.is_dir() and place.path.samefile(path):
        return place
    # A submodule is listed by its Git folder, which names the checkout.
    return _place_at(place.path, repo) if is_git_dir else None


def _is_on(place: _Dirs, ref: str) -> bool:
    git = Git(place.git_dir, (f"--git-dir={place.git_dir}",))
    return git.ask("symbolic-ref", "-q", "HEAD") == os.fsencode(ref) + b"\n"


def _is_bare(path: Path, repo: Repo) -> bool:
    """Return whether `path` is the bare repository, which Git may list as a checkout."""
    common = repo.common_dir.resolve()
    if path != _listed_path(_Dirs(common, common, common)):
        return False
    return Git(common, (f"--git-dir={common}",)).text("rev-parse", "--is-bare-repository") == "true"


def _is_the_originals(place: _Dirs, repo: Repo) -> bool:
    """Return whether our record of this worktree was copied from another repository."""
    ours = place._replace(git_dir=repo.common_dir / "worktrees" / place.git_dir.name)
    return (
        place.common_dir not in (place.git_dir, repo.common_dir.resolve())
        and (ours.git_dir / "gitdir").is_file()
        and _listed_path(ours) == place.path
    )


def _is_another_users(path: Path, repo: Repo) -> bool:
    try:
        return bool(repo.shared_bits) and (path / ".git").stat().st_uid != os.geteuid()
    except OSError as cause:
        return isinstance(cause, PermissionError)


def _not_found(repo: Repo, ref: str, fields: list[str]) -> CheckoutDirty:
    path = _path_of(fields)
    message = f"{ref} is checked out in a worktree that Git cannot find at {path}"
    if path == repo.common_dir.resolve():
        return CheckoutDirty(message, "run the command in the main checkout")
    if _is_another_users(path, repo):
        return CheckoutDirty(
            f"{ref} is checked out in another user's worktree at {path}",
            "have them switch to another branch there, or resume the run themselves",
        )
    forget = "git worktree prune"
    if any(field.partition(" ")[0] == "locked" for field in fields):
        forget = f"git worktree unlock {shlex.quote(str(path))} && {forget}"
    hints = [Hint("if it was moved", "git worktree repair NEW-PATH")]
    if not os.path.lexists(path / ".git"):
        hints.append(Hint("if it was deleted", forget))
    elif _place_at(path, repo) is None:
        hints = [Hint("if this repository was moved", "git worktree repair")]
    else:
        hints.append(Hint(f"if it was deleted, move {path} aside for a moment, and", forget))
    return CheckoutDirty(message, *hints)
