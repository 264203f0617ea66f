"""What a folder held when it was checked out, to find in one pass all that has changed since.

No program can set a ctime back. Every change moves that of a file, or that of the folder which
gains or loses a name. So only folders with a new ctime are listed, and Git compares the files with
a copy of the index. Git counts whole seconds, so files from the last second are compared here.
"""

import os
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from foundry_git.base import files
from foundry_git.base.ids import Oid
from foundry_git.git.command import Git

_RECORD = "inventory"
_SECOND_NS = 10**9


class _Folder(msgspec.Struct, array_like=True, frozen=True):
    inode: int = 0
    changed_ns: int = 0
    #: The latest ctime among it and its files.
    newest_ns: int = 0
    #: The tracked files and links, between NULs.
    files: bytes = b""
    folders: list[bytes] = []
    #: Whether it held more, such as a kept path or a submodule.
    has_strays: bool = True


class _Record(msgspec.Struct, frozen=True):
    commit: Oid | None = None
    shape: str = ""
    taken_ns: int = 0
    gitlinks: list[bytes] = []
    #: By path, which ends in a slash but for the top's.
    folders: dict[bytes, _Folder] = {}


class Changes(NamedTuple):
    #: Tracked paths that are gone, or that anything was done to, even if Git would overlook it.
    touched: set[str]
    #: All else in the tracked folders, but the top's `.git`. A folder stands for all that is in it.
    strays: set[str]


class Inventory:
    """It stays true through a checkout that is killed, since that only makes more changes.

    Where none has been taken, nothing is tracked.
    """

    def __init__(self, top: Path, admin: Path) -> None:
        self._top, self._admin = top, admin
        self._prefix = os.fsencode(top) + b"/"
        self._record = _Record()
        with suppress(OSError, msgspec.MsgspecError):
            self._record = msgspec.msgpack.decode((admin / _RECORD).read_bytes(), type=_Record)
        #: These describe the last checkout.
        self.commit, self.shape = self._record.commit, self._record.shape
        self.gitlinks = [*map(os.fsdecode, self._record.gitlinks)]

    def changes(self, git: Git) -> Changes:
        """Find all that has changed. Raise `OSError` if a folder cannot be read."""
        touched, strays = self.changes_without_git()
        if self.commit:
            # Git reads every file that is as young as the index. Those were compared just now.
            with suppress(PermissionError):
                os.utime(self._index)
            flags = ("-z", "--name-only", "--no-renames", "--ignore-submodules")
            touched.update(git.with_index(self._index).fields("diff-files", *flags))
        return Changes(touched, strays)

    def changes_without_git(self) -> Changes:
        """Find all the strays, and those touched paths that Git could miss."""
        found = Changes(set(), set())
        for path, known, _ in self._unsettled():
            tracked, folders = set(known.files.split(b"\0")), set(known.folders)
            for name, entry in self._entries(path):
                if name in tracked:
                    if entry.stat(follow_symlinks=False).st_ctime_ns >= self._record.taken_ns:
                        found.touched.add(os.fsdecode(path + name))
                elif name not in folders:
                    found.strays.add(os.fsdecode(path + name))
                elif not stat.S_ISDIR(entry.stat(follow_symlinks=False).st_mode):
                    found.touched.add(os.fsdecode(path + name))
        return found

    def remove_pipes(self, only_named: Collection[str]) -> None:
        """Remove the named pipes, or only those of some names. Whoever opens one waits for ever."""
        waiting = [(self._prefix + path, known.folders) for path, known, _ in self._unsettled()]
        while waiting:
            folder, tracked = waiting.pop()
            with suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        waiting += [] if entry.name in tracked else [(entry.path, [])]
                    elif not entry.is_file(follow_symlinks=False):  # the listing tells that much
                        path = Path(os.fsdecode(entry.path))
                        is_wanted = not only_named or path.name in only_named
                        if is_wanted and stat.S_ISFIFO(path.lstat().st_mode):
                            files.open_up(path.parent)
                            path.unlink()

    def set_folder_modes(self, mode: int) -> None:
        for path, _, found in self._unsettled():
            if stat.S_IMODE(found.st_mode) != mode:
                os.chmod(self._prefix + path, mode)

    def restore_index(self) -> None:
        """Call this once the touched files are gone: Git will take the others for unchanged."""
        (self._admin / "index").unlink(missing_ok=True)
        if self.commit:
            shutil.copyfile(self._index, self._admin / "index")

    def take(self, commit: Oid, shape: str, untracked: list[str], gitlinks: list[str]) -> None:
        """Record the folder, which now holds `commit` and besides only the `untracked` paths."""
        os.utime(self._top)  # the time by this disk's own clock
        taken_ns, folders = self._top.stat().st_ctime_ns, {}
        strays = {os.fsencode(path.removesuffix("/")) for path in untracked + gitlinks}
        waiting = [b""]
        while waiting:
            path = waiting.pop()
            known, found = self._record.folders.get(path, _Folder()), os.lstat(self._prefix + path)
            is_settled = self._is_settled(known, found)
            folders[path] = known if is_settled else self._list(path, found, strays)
            waiting += [path + name + b"/" for name in folders[path].folders]
        self._record = _Record(commit, shape, taken_ns, [*map(os.fsencode, gitlinks)], folders)
        shutil.copyfile(self._admin / "index", self._index)
        files.sync(self._index)
        files.write_atomically(self._admin / _RECORD, msgspec.msgpack.encode(self._record))
        for older in set(self._admin.glob("index-*")) - {self._index}:
            older.unlink()

    @property
    def _index(self) -> Path:
        """Each record has its own, so that a kill never pairs it with another's."""
        return self._admin / f"index-{self._record.taken_ns}"

    def _list(self, path: bytes, found: os.stat_result, strays: set[bytes]) -> _Folder:
        names, folders, newest_ns, has_strays = [], [], found.st_ctime_ns, not path
        for name, entry in self._entries(path):
            if strays and path + name in strays:
                has_strays = True
            elif name == b".git" or is_special(entry):  # in a kept folder that is tracked now
                files.remove_tree(self._top / os.fsdecode(path + name))
            elif entry.is_dir(follow_symlinks=False):
                folders.append(name)
            else:
                names.append(name)
                newest_ns = max(newest_ns, entry.stat(follow_symlinks=False).st_ctime_ns)
        listed = b"\0".join(names)
        return _Folder(found.st_ino, found.st_ctime_ns, newest_ns, listed, folders, has_strays)

    def _entries(self, path: bytes) -> Iterator[tuple[bytes, os.DirEntry[str]]]:
        for entry in files.entries_of(self._top / os.fsdecode(path)):
            if path or entry.name != ".git":
                yield os.fsencode(entry.name), entry

    def _unsettled(self) -> Iterator[tuple[bytes, _Folder, os.stat_result]]:
        """Yield the tracked folders that have to be listed, each before those in it."""
        waiting = [b""]
        while waiting:
            path = waiting.pop()
            try:
                found = os.lstat((self._prefix + path)[:-1])  # a last slash would follow a link
            except OSError:  # the folder above has changed, and listing it tells how
                continue
            if stat.S_ISDIR(found.st_mode):
                known = self._record.folders.get(path, _Folder())
                if not self._is_settled(known, found):
                    yield path, known, found
                waiting += [path + name + b"/" for name in known.folders]

    def _is_settled(self, known: _Folder, found: os.stat_result) -> bool:
        """Tell whether a folder holds only its tracked files, and Git will see any edit to them."""
        is_same = (known.inode, known.changed_ns) == (found.st_ino, found.st_ctime_ns)
        is_old = known.newest_ns // _SECOND_NS < self._record.taken_ns // _SECOND_NS
        return is_same and is_old and not known.has_strays


def is_special(entry: os.DirEntry[str] | Path) -> bool:
    """Tell whether it is a socket, pipe or device. Git neither tracks nor cleans one."""
    return not (entry.is_symlink() or entry.is_file() or entry.is_dir())
