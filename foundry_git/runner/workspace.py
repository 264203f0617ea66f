"""One workspace: checking out, and setting aside what must not be lost or reused."""

import os
import zlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from socket import socket
from typing import Protocol

from foundry_git.git.repo import Repo
from foundry_git.git.worktree import Worktree
from foundry_git.model.errors import Integrity, RemoteUnavailable, StoreIo
from foundry_git.model.ids import Oid, short
from foundry_git.model.reporter import Reporter
from foundry_git.model.text import some_of
from foundry_git.runner import hand_edits, included_files
from foundry_git.runner.pool import TEARDOWN_SUFFIX
from foundry_git.store import locations
from foundry_git.system import files, ports

SAVED_PREFIX = "saved-"
EDITED_PREFIX = "edited-"


class Owner(Protocol):
    """The run that a workspace serves."""

    repo: Repo
    run_id: str
    reporter: Reporter

    @property
    def root(self) -> Path: ...

    def edits_in(self, worktree: Worktree) -> hand_edits.Edits | None: ...


def how_to_edit(run_id: str) -> str:
    return (
        f"to change a run by hand, use `git foundry checkout {run_id}` "
        f"and then `git foundry amend {run_id}`"
    )


class Workspace:
    """A worktree that this controller alone uses, with a folder beside it for a command's files."""

    def __init__(self, run: Owner, worktree: Worktree, lock: int) -> None:
        self._run, self.worktree, self._lock, self._reporter = run, worktree, lock, run.reporter
        self.path, self.scratch = worktree.path, worktree.beside(".io")
        self.out = self.scratch / "out"
        self._attempt_file = worktree.beside(".attempt")
        #: It is there from a step's first command until the profile's teardown has run.
        self.teardown_mark = worktree.beside(TEARDOWN_SUFFIX)
        #: Where the links among the included files lead.
        self.linked_to: list[Path] = []
        #: The candidate that the folder is known to hold, set up and ready for more work.
        self.ready_at: Oid | None = None
        #: Untracked paths that were there before any work step, and are not part of the work.
        self.left_out: list[str] = []

    @property
    def port(self) -> int | None:
        return self._ports and self._ports[0]

    @cached_property
    def _ports(self) -> tuple[int, socket] | None:
        return ports.reserve(zlib.crc32(os.fsencode(self.path)))

    def close(self) -> None:
        if held := vars(self).get("_ports"):
            held[1].close()
        self.worktree.head.close()
        os.close(self._lock)

    def include(self, names: list[str]) -> None:
        """Copy in those of the user's files, which are no part of any work."""
        self.left_out = included_files.copy(self._run.repo, names, self.worktree)
        self.linked_to = included_files.mend_links(self._run.repo, self.left_out, self.path)

    def check_out(self, commit: Oid, *, keep: tuple[str, ...]) -> None:
        self.ready_at = None
        hand_edits.stop_watching(self.worktree)
        if self.worktree.is_intact():
            with suppress(StoreIo, Integrity, RemoteUnavailable, OSError):  # it is made again
                self.worktree.check_out(commit, keep=keep)
                return
        warn_of_undeletable(self._reporter, self.worktree.remove())
        self.worktree.create(commit)
        self.worktree.check_out(commit, keep=keep)

    def begin_attempt(self, name: str) -> None:
        """From here until `end_attempt`, the folder holds work that nothing has recorded."""
        self.ready_at = None
        self._attempt_file.write_text(name)
        hand_edits.stop_watching(self.worktree)

    def end_attempt(self, candidate: Oid) -> None:
        self.worktree.set_head(candidate)
        self.leave()
        self._attempt_file.unlink()
        self.ready_at = candidate

    def leave(self) -> None:
        """No command is at work here any more, so whatever changes from now on is a person's."""
        with suppress(FileNotFoundError):  # the step has deleted the cache
            hand_edits.watch(self.worktree)

    def clear_scratch(self) -> None:
        warn_of_undeletable(self._reporter, files.discard(self.scratch))

    def has_unfinished(self) -> bool:
        return self._attempt_file.exists()

    def save_edits(self) -> None:
        """If a person has edited the folder, set it aside and say so."""
        run = self._run
        if not (edits := run.edits_in(self.worktree)):
            return
        kept = self._keep_commits(edits)
        self.ready_at = None
        if self.path.is_dir():
            folder = files.unused(run.root / (EDITED_PREFIX + self.path.name))
            run.root.mkdir(parents=True, exist_ok=True)
            self.worktree.save_as(folder)
            kept.insert(0, str(folder))
        self._reporter.warning(
            f"edits made by hand in a workspace ({some_of(edits.names)}) are not part of the run; "
            f"they are kept in {' and '.join(kept)}; {how_to_edit(run.run_id)}"
        )
        hand_edits.stop_watching(self.worktree)

    def _keep_commits(self, edits: hand_edits.Edits) -> list[str]:
        """Only the worktree's own records lead to them, and those are about to go."""
        refs = [locations.edited_ref(self._run.run_id, short(commit)) for commit in edits.commits]
        for ref, commit in zip(refs, edits.commits, strict=True):
            self._run.repo.git.output("update-ref", ref, commit)
        return refs

    def hand_on(self) -> None:
        """Leave nothing here that belongs to this run, but the files of its last command."""
        if self.has_unfinished():
            self.save_unfinished()
        else:
            self.save_edits()
        hand_edits.forget(self.worktree)
        self.teardown_mark.unlink(missing_ok=True)
        self.clear_scratch()

    def remove(self) -> None:
        self.save_edits()
        self.save_unfinished()
        hand_edits.stop_watching(self.worktree)
        warn_of_undeletable(self._reporter, self.worktree.remove())
        self.clear_scratch()
        self.teardown_mark.unlink(missing_ok=True)
        hand_edits.forget(self.worktree)

    def save_unfinished(self) -> Path | None:
        """Set aside the files of an attempt that did not end well, so that none is reused."""
        if not self.has_unfinished():
            return None
        if (edits := self._run.edits_in(self.worktree)) and (refs := self._keep_commits(edits)):
            self._reporter.warning(
                f"commits made by hand in a workspace are not part of the run; they are kept in "
                f"{' and '.join(refs)}; {how_to_edit(self._run.run_id)}"
            )
        saved = None
        if self.path.is_dir():
            name = SAVED_PREFIX + self._attempt_file.read_text(errors="replace").strip("\0")
            saved = files.unused(self._run.root / name)
            self._run.root.mkdir(parents=True, exist_ok=True)
            self.worktree.save_as(saved)
            with suppress(OSError):
                self.out.rmdir()  # only if it is empty
            with suppress(OSError):
                if not self.out.is_symlink():
                    self.out.chmod(0o700)  # moving a folder writes to it
                self.out.rename(files.unused(saved.with_name(f"{saved.name}.out")))
        hand_edits.stop_watching(self.worktree)
        self._attempt_file.unlink()
        return saved


def warn_of_undeletable(reporter: Reporter, left: Path | None) -> None:
    if left:
        reporter.warning(
            f"{left} holds files that you cannot remove, such as a container's; "
            "remove it as their owner"
        )
