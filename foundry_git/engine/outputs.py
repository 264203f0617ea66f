"""What a command writes to `$GIT_FOUNDRY_OUT`: into Git, and back out for later commands."""

import os
import re
import stat
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NoReturn

from foundry_git.base import files, limits
from foundry_git.base.errors import LimitExceeded, StepFailed
from foundry_git.base.ids import Oid
from foundry_git.git.objects import EXECUTABLE, FILE, TREE, Entry, Objects
from foundry_git.secrets.secrets import IF_NO_SECRET, Secrets
from foundry_git.sharing.session import Session

# `git fsck`, and so a server, refuses trees in which these hold arbitrary data.
_RESERVED_NAME = re.compile(
    r"(?:^|\\)(?:\.git(?:modules|attributes)?|(?:git|gitmod|gitatt|gi7eba|gi7d29)~\d)"
    r"[. ]*(?:$|[:\\])",
    re.IGNORECASE,
)
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")  # to macOS


def is_reserved(name: str) -> bool:
    return bool(_RESERVED_NAME.search(_INVISIBLE.sub("", name)))


def store_outputs(session: Session, folder: Path, secrets: Secrets) -> Oid | None:
    """Store the folder as a pinned tree; None if it holds no file."""
    if not _check(folder, partial(secrets.held_by, base=session.state.as_predicted().head.base)):
        return None

    def write() -> Oid:
        tree = _write_tree(session.repo.objects, folder)
        assert tree is not None
        return tree

    return session.pin(write)


def extract(objects: Objects, tree: Oid, folder: Path) -> None:
    for name, entry in objects.walk(tree):
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(objects.stream(entry.oid))
        if entry.mode == EXECUTABLE:
            path.chmod(0o755)


def _check(folder: Path, secrets_in: Callable[[Iterable[bytes]], list[str]]) -> bool:
    """Refuse what cannot be recorded, before any of it is. Returns whether there is a file."""
    count = size_bytes = 0
    has_file = False
    if not os.path.lexists(folder):
        return False

    def unreadable(cause: OSError) -> NoReturn:
        shown = os.path.relpath(cause.filename, folder)
        what = "folder of outputs" if shown == "." else f"output {shown}"
        raise StepFailed(f"its {what} cannot be read: {cause.strerror}")

    for parent, folders, names in os.walk(folder, onerror=unreadable):
        for path in (Path(parent, name) for name in (*folders, *names)):
            shown = path.relative_to(folder)
            if held := secrets_in([os.fsencode(shown)]):
                raise _leak("the name of one of its outputs", held[0])
            try:
                found = path.lstat()
                if is_file := stat.S_ISREG(found.st_mode):
                    path.open("rb").close()
            except PermissionError as cause:
                unreadable(cause)
            if not (is_file or stat.S_ISDIR(found.st_mode)):
                raise StepFailed(f"its output {shown} is not a regular file; copy it instead")
            if is_reserved(path.name):
                raise StepFailed(f"its output {shown} has a name that Git reserves; archive it")
            count, has_file = count + 1, has_file or is_file
            size_bytes += found.st_size if is_file else 0
            if count > limits.OUTPUT_FILES or len(shown.parts) > limits.NESTING:
                raise LimitExceeded(
                    f"its outputs have more than {limits.OUTPUT_FILES} entries or "
                    f"{limits.NESTING} levels",
                    "put them in one archive",
                )
            limits.check_size("its output", size_bytes, limits.FILE_BYTES, "write less")
            if is_file and (held := secrets_in(files.chunks_of(path))):
                raise _leak(f"its output {shown}", held[0])
    return has_file


def _leak(what: str, secret: str) -> StepFailed:
    return StepFailed(
        f"{what} holds the value of the secret {secret}, so no output was stored",
        "keep it out of $GIT_FOUNDRY_OUT",
        IF_NO_SECRET,
    )


def _write_tree(objects: Objects, folder: Path) -> Oid | None:
    entries = {}
    for path in folder.iterdir():
        if not path.is_dir():
            mode = EXECUTABLE if path.stat().st_mode & stat.S_IXUSR else FILE
            entries[path.name] = Entry(mode, objects.write_file(path))
        elif tree := _write_tree(objects, path):
            entries[path.name] = Entry(TREE, tree)
    return objects.write_tree(entries) if entries else None
