"""The `HEAD` of one of Foundry's worktrees and its reflog, however the repository stores refs."""

import os
import re
from contextlib import suppress
from pathlib import Path

from foundry_git.base import files
from foundry_git.base.ids import Oid
from foundry_git.git.back_end import Failed
from foundry_git.git.command import Git, failure
from foundry_git.git.repo import Repo

#: Git takes no folder for its own without a `HEAD` file, even if that ref is stored elsewhere.
_STAND_IN = b"ref: refs/heads/.invalid\n"


class WorktreeHead:
    """A HEAD that is a file, with a reflog beside it."""

    #: One that Git lists must be, since a HEAD that a power cut has emptied would break `git gc`.
    is_synced = True

    def __init__(self, repo: Repo, admin: Path, git: Git) -> None:
        self._admin, self._git = admin, git
        self._folder = admin
        if repo.formats.refs_dir != repo.common_dir:
            self._folder = repo.formats.refs_dir / "worktrees" / admin.name

    def create(self, commit: Oid) -> None:
        """Make HEAD. The Git folder must have its `commondir` by now."""
        files.make_folder(self._folder)
        if self._folder != self._admin:
            write_shared(self._admin / "HEAD", _STAND_IN)
        self.set(commit)

    def exists(self) -> bool:
        """Tell whether Git can find it.

        It cannot in the pool after `git refs migrate`, which does not know of those worktrees.
        """
        folder = self._folder
        return os.path.exists(f"{folder}/HEAD") and not os.path.exists(f"{folder}/reftable")

    def remove(self) -> None:
        """Remove what is stored outside the Git folder."""
        self.close()
        if self._folder != self._admin:
            files.discard(self._folder)

    def close(self) -> None:
        """End the process that moves it, if there is one."""

    def set(self, commit: Oid) -> None:
        write_shared(self._folder / "HEAD", f"{commit}\n".encode(), sync=self.is_synced)

    def detached_at(self) -> Oid | None:
        with suppress(FileNotFoundError):
            if (text := (self._folder / "HEAD").read_bytes().strip()).isalnum():
                return Oid(text.decode())
        return None

    def unlock(self) -> None:
        """Remove HEAD's lock file.

        Call this only once the processes of the last command are gone.
        """
        (self._folder / "HEAD.lock").unlink(missing_ok=True)

    def forget_operations(self) -> None:
        for name in ("CHERRY_PICK_HEAD", "REVERT_HEAD"):
            (self._folder / name).unlink(missing_ok=True)

    def forget_log(self) -> None:
        (self._folder / "logs/HEAD").unlink(missing_ok=True)

    def moves_since(self, since_ns: int) -> list[tuple[str, str]]:
        """List each commit that it has been at since `forget_log`, with Git's reason."""
        if files.written_ns(log := self._folder / "logs/HEAD") > since_ns:
            return re.findall(r"(?m)^\w+ (\w+) [^\t\n]*\t(.+)", os.fsdecode(log.read_bytes()))
        if files.written_ns(self._folder / "HEAD") > since_ns:  # reflogs are turned off
            return [(f"worktrees/{self._admin.name}/HEAD", "unknown")]
        return []


class _ReftableHead(WorktreeHead):
    """It is in the worktree's own tables, whose list changes with every write."""

    #: That list, when `HEAD` was last known to be at this commit, and when its log was emptied.
    _set: tuple[bytes, Oid] | None = None
    _forgotten: bytes | None = None

    def __init__(self, repo: Repo, admin: Path, git: Git) -> None:
        from foundry_git.git.process_back_end import LongLived

        super().__init__(repo, admin, git)
        self._git = git._replace(tables=self._list.parent)
        # Git adds to a reflog that exists, even if reflogs are turned off.
        self._mover = LongLived(git, "update-ref", "--no-deref", "--create-reflog", "--stdin")

    def close(self) -> None:
        self._mover.close()

    def create(self, commit: Oid) -> None:
        files.make_folder(self._list.parent)
        files.make_folder(self._admin / "refs")
        write_shared(self._admin / "refs/heads", b"the refs are in tables\n")
        write_shared(self._admin / "HEAD", _STAND_IN)
        self.set(commit)

    def exists(self) -> bool:
        return self._list.exists()

    def set(self, commit: Oid) -> None:
        if self._set != (before := self._tables(), commit):
            try:
                with self._mover.turn() as mover:
                    for order in ("start", f"update HEAD {commit}\nprepare", "commit"):
                        mover.ask(order.encode())
            except Failed as cause:
                raise failure("update-ref", os.fsencode(str(cause))) from None
            self._git.sync_tables()
            self._set = (self._tables(), commit)
            if before == self._forgotten:  # an entry that gives no reason counts for nothing
                self._forgotten = self._set[0]

    def detached_at(self) -> Oid | None:
        if at := self._known():
            return at
        said = self._git.attempt("rev-parse", "HEAD", "--symbolic-full-name", "HEAD", "--").stdout
        found = re.match(rb"(\w+)\nHEAD\n", said)
        return Oid(found[1].decode()) if found else None

    def unlock(self) -> None:
        self._list.with_suffix(".list.lock").unlink(missing_ok=True)

    def forget_operations(self) -> None:
        if not self._known():
            orders = b"delete CHERRY_PICK_HEAD\ndelete REVERT_HEAD\n"
            self._git.output("update-ref", "--no-deref", "--stdin", stdin=orders)

    def forget_log(self) -> None:
        if self.exists() and self._tables() != self._forgotten:
            at = self._known()
            self.unlock()
            self._git.attempt("reflog", "expire", "--expire=all", "HEAD")  # it may be a wreck
            self._git.sync_tables()
            self._forgotten = self._tables()
            self._set = (self._forgotten, at) if at else None

    def moves_since(self, since_ns: int) -> list[tuple[str, str]]:
        if files.written_ns(self._list) <= since_ns:
            return []
        flags = ("--walk-reflogs", "--no-show-signature", "--format=%H %gs")
        listed = self._git.attempt("log", *flags, "HEAD", "--").stdout
        return re.findall(r"(?m)^(\w+) (.+)", os.fsdecode(listed))

    @property
    def _list(self) -> Path:
        return self._folder / "reftable/tables.list"

    def _tables(self) -> bytes:
        with suppress(FileNotFoundError):
            return self._list.read_bytes()
        return b""

    def _known(self) -> Oid | None:
        return self._set[1] if self._set and self._set[0] == self._tables() else None


def head_of(
    repo: Repo, admin: Path, settings: tuple[str, ...], locks: tuple[int, ...]
) -> WorktreeHead:
    git = Git(repo.common_dir, (*settings, f"--git-dir={admin}"), pass_fds=locks)
    return (_ReftableHead if repo.formats.refs == "reftable" else WorktreeHead)(repo, admin, git)


def write_shared(path: Path, data: bytes, *, sync: bool = True) -> None:
    """Write a worktree's record so that every user's Git can read it."""
    files.write_atomically(path, data, sync=sync)
    files.inherit_mode(path)


def linked_admin(checkout: Path) -> Path:
    """Return the folder that a checkout's `.git` file names.

    `git worktree repair` may have made that relative.
    """
    if not (link := checkout / ".git").is_file():
        return link
    said = os.fsdecode(files.tail_of(link, 8192)).partition("\0")[0]
    return Path(os.path.realpath(checkout / said.removeprefix("gitdir: ").removesuffix("\n")))


def listed_checkout(admin: Path) -> Path:
    """Return the checkout that a linked worktree's Git folder names."""
    link = os.fsdecode((admin / "gitdir").read_bytes()).removesuffix("\n")
    return (admin / link).parent.resolve()
