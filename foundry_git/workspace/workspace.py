"""One workspace, at any level of isolation: resetting it, and first saving what it alone holds.

Small files beside it say since when its changes count, and whose they are.
"""

import os
import zlib
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from socket import socket

import msgspec

from foundry_git.base import files, locks
from foundry_git.base.errors import FoundryError, Integrity, RemoteUnavailable, StoreIo
from foundry_git.base.ids import Oid
from foundry_git.base.reporter import Reporter
from foundry_git.base.text import some_of
from foundry_git.git.repo import Repo
from foundry_git.runs.local_data import EDITED_KIND, SAVED_KIND, SavedKind, saved_dir
from foundry_git.workspace import included_files, ports, saved_work, unsaved
from foundry_git.workspace.pool import Slot, workspaces_dir
from foundry_git.workspace.unsaved import Unsaved
from foundry_git.workspace.worktree import Worktree

_COARSEST_CLOCK_S = 2.5


class _AttemptMark(msgspec.Struct, frozen=True):
    name: str = "attempt"
    start: str = ""
    keep: tuple[str, ...] = ()


def how_to_edit(run_id: str) -> str:
    return (
        f"to change a run by hand, use `git foundry checkout {run_id}` "
        f"and then `git foundry amend {run_id}`"
    )


def hand_edits(slot: Slot, worktree: Worktree) -> Unsaved:
    """Find what a person has changed there since the last command left."""
    with suppress(FileNotFoundError):
        if not slot.left_mark.stat().st_size:  # a command may be at work
            return Unsaved([], [])
    return unsaved.hand_edits(worktree, files.written_ns(slot.left_mark))


class Workspace:
    """A worktree that this controller alone uses, with a folder beside it for a command's files."""

    def __init__(
        self, repo: Repo, run_id: str, reporter: Reporter, slot: Slot, worktree: Worktree, lock: int
    ) -> None:
        self._repo, self._run_id, self._reporter = repo, run_id, reporter
        self._slot, self.worktree, self._lock = slot, worktree, lock
        self.path, self.scratch = worktree.path, slot.beside(".io")
        self.out = self.scratch / "out"
        self.teardown_mark = slot.teardown_mark
        #: Where the links among the included files lead.
        self.linked_to: list[Path] = []
        #: The candidate that the folder is known to hold, set up and ready for more work.
        self.ready_at: Oid | None = None
        #: Untracked paths that were there before any work step, and are not part of the work.
        self.left_out: list[str] = []
        self._commit = ""
        self._keep: tuple[str, ...] = ()
        self._ignored: dict[str, list[str]] | None = None

    @property
    def port(self) -> int | None:
        return self._ports and self._ports[0]

    @cached_property
    def _ports(self) -> tuple[int, socket] | None:
        return ports.reserve(zlib.crc32(os.fsencode(self.path)))

    def close(self) -> None:
        if held := vars(self).get("_ports"):
            held[1].close()
        self.worktree.release()
        os.close(self._lock)

    def include(self, names: list[str], withheld: Collection[str]) -> None:
        """Copy in those of the user's files, which are no part of any work."""
        self.left_out = included_files.copy(self._repo, names, self.path, withheld)
        self.linked_to = included_files.mend_links(self._repo, self.left_out, self.path)

    def check_out(self, commit: Oid, *, keep: tuple[str, ...]) -> None:
        """Reset it to `commit`. `Workspaces.get` has saved what it held."""
        self.ready_at, self._commit, self._keep = None, commit, keep or self._keep
        self._stop_watching()
        if self._slot.reusable_mark.exists() and self.worktree.is_intact():
            with suppress(StoreIo, Integrity, RemoteUnavailable, OSError):  # it is made again
                self.worktree.check_out(commit, keep=keep)
                return
        warn_of_undeletable(self._reporter, self.worktree.remove())
        self._slot.reusable_mark.touch()
        self.worktree.create(commit)
        self.worktree.check_out(commit, keep=keep)

    def begin_attempt(self, name: str) -> None:
        """Note that until `end_attempt`, the folder holds work that nothing has recorded."""
        still_since_ns = files.written_ns(self._slot.left_mark) if self.ready_at else 0
        self.ready_at = self._ignored = None
        mark = self._slot.attempt_mark
        if mark.exists():  # the command is run again, on its own files
            return
        mark.write_bytes(msgspec.json.encode(_AttemptMark(name, self._commit, self._keep)))
        if still_since_ns:  # nothing has changed since the last step, so the wait below can be less
            os.utime(mark, ns=(still_since_ns, still_since_ns))
        # The clock of files moves in ticks, and all that the step writes must be younger.
        for _ in locks.retry_for(_COARSEST_CLOCK_S):
            self._stop_watching()
            if files.written_ns(self._slot.left_mark) > files.written_ns(mark):
                break

    def has_unfinished(self) -> bool:
        return self._slot.attempt_mark.exists()

    def ignored_work(self) -> list[str]:
        """List the attempt's new paths that its snapshot left out, less caches and kept paths."""
        since_ns, no_work = files.written_ns(self._slot.attempt_mark), set(self.left_out)
        self._ignored = unsaved.left_out_files(self.worktree, since_ns, self._keep, no_work)
        return list(self._ignored)

    def end_attempt(self, candidate: Oid) -> None:
        """Save what `candidate` lacks of the attempt, and make ready for more work on it."""
        if self._ignored is None:
            self.ignored_work()
        self._move_head(candidate, self._ignored or {})
        self._watch()
        self._slot.attempt_mark.unlink()
        self.ready_at = self._commit = candidate

    def undo_commits(self, candidate: Oid) -> None:
        """Put HEAD back during an attempt, and leave the files. Other lines of work are saved."""
        self._move_head(candidate, {})
        self.worktree.head.forget_log()

    def _move_head(self, candidate: Oid, ignored: dict[str, list[str]]) -> None:
        attempt, since_ns = self._attempt(), files.written_ns(self._slot.attempt_mark)
        found = Unsaved([path for inside in ignored.values() for path in inside], [])
        held = [attempt.start, self.worktree.last_commit()]
        found = unsaved.with_commits(self.worktree, found, since_ns, held)
        if places := self._save(found, SAVED_KIND, attempt.name, since_ns):
            names = some_of(found._replace(files=list(ignored)).names or ["other files"])
            self._reporter.note(f"not in the candidate: {names}; saved in {places}")
        self.worktree.set_head(candidate)

    def leave(self) -> None:
        """Note that no command is at work here any more, and save an attempt that did not end."""
        if not self.has_unfinished():
            self._watch()
            return
        try:
            self.save()
        except (FoundryError, OSError) as cause:  # the next use of the workspace tries again
            self._reporter.warning(f"the unfinished attempt in {self.path} is not saved: {cause}")

    def save(self) -> None:
        """Save and name whatever no candidate holds. This comes before any reset or removal."""
        if self.has_unfinished():
            attempt, since_ns = self._attempt(), files.written_ns(self._slot.attempt_mark)
            found = unsaved.unfinished_work(self.worktree, since_ns, attempt.start, attempt.keep)
            if places := self._save(found, SAVED_KIND, attempt.name, since_ns, with_outputs=True):
                self._reporter.note(f"the unfinished attempt is saved in {places}")
        elif (found := hand_edits(self._slot, self.worktree)).names:
            since_ns = files.written_ns(self._slot.left_mark)
            if places := self._save(found, EDITED_KIND, self.path.name, since_ns):
                self._reporter.warning(
                    f"edits made by hand in a workspace ({some_of(found.names)}) are not part of "
                    f"the run; they are kept in {places}; {how_to_edit(self._run_id)}"
                )
        else:
            return
        self.ready_at = None
        self._slot.reusable_mark.unlink(missing_ok=True)  # not even its kept paths are reused
        self._watch()
        self._slot.attempt_mark.unlink(missing_ok=True)

    def clear_scratch(self) -> None:
        warn_of_undeletable(self._reporter, files.discard(self.scratch))

    def hand_on(self) -> None:
        """Leave nothing here that belongs to this run, but the files of its last command."""
        self.save()
        self._stop_watching()
        self.teardown_mark.unlink(missing_ok=True)
        self.clear_scratch()

    def remove(self) -> None:
        self.hand_on()
        warn_of_undeletable(self._reporter, self.worktree.remove())
        self._slot.remove_marks()

    def _save(
        self, found: Unsaved, kind: SavedKind, name: str, since_ns: int, with_outputs: bool = False
    ) -> str:
        """Copy it out of the cache. Returns where it is now, in words; empty if there was none."""
        worktree, refs = self.worktree, []
        if found.commits:
            try:
                worktree.bring_home(found.commits)
            except (StoreIo, Integrity):
                found = unsaved.with_raw_repository(worktree, found, since_ns)
            refs = saved_work.save_commits(self._repo, kind, self._run_id, found.commits)
        if found.submodules:
            with suppress(FoundryError, OSError):  # the files matter most
                worktree.detach_submodules()
        paths = {*found.files, *unsaved.younger_files(self.path, found.submodules, 0)}
        if found.commits:  # they hold only pointers to large files
            paths.update(unsaved.younger_files(self.path, [".git/lfs/objects"], since_ns))
        # A step may make a worktree or a clone beside its own, as `../NAME`.
        above = self._slot.folder
        others = [one.name for one in above.glob("*") if one != self.path and not one.is_symlink()]
        parts = {
            "": (self.path, sorted(paths)),
            ".beside": (above, unsaved.younger_files(above, others, since_ns)),
            ".out": (self.out, unsaved.younger_files(self.out, [""], 0) if with_outputs else []),
        }
        folders = [
            self._save_files(kind, name + suffix, top, inside)
            for suffix, (top, inside) in parts.items()
            if inside
        ]
        return " and ".join([*map(str, folders), *refs])

    def _save_files(self, kind: SavedKind, name: str, top: Path, paths: list[str]) -> Path:
        folder = files.unused(saved_dir(self._repo.home, self._run_id, kind) / name)
        refused = saved_work.save_files(folder, {path: top / path for path in paths})
        if refused:
            why = next(iter(refused.values())).strerror
            names = some_of([path[:100] for path in refused])
            self._reporter.warning(f"{names} in {top} cannot be saved: {why}")
        return folder

    def _attempt(self) -> _AttemptMark:
        with suppress(msgspec.MsgspecError):  # a power cut may have emptied it
            return msgspec.json.decode(self._slot.attempt_mark.read_bytes(), type=_AttemptMark)
        return _AttemptMark()

    def _watch(self) -> None:
        """Note the moment, by the mark's own time. Whatever changes after it is a person's."""
        with suppress(FileNotFoundError):  # the step has deleted the cache
            self.worktree.head.forget_log()  # a step's own commits are no edits
            self._slot.left_mark.touch()
            os.truncate(self._slot.left_mark, 1)  # a size, with no block to allot and free

    def _stop_watching(self) -> None:
        if not self._slot.folder.parent.is_dir():  # the cache was deleted
            workspaces_dir(self._repo).mkdir(parents=True, exist_ok=True)
        self._slot.left_mark.write_bytes(b"")


def warn_of_undeletable(reporter: Reporter, left: Path | None) -> None:
    if left:
        reporter.warning(
            f"{left} holds files that you cannot remove, such as a container's; "
            "remove it as their owner"
        )
