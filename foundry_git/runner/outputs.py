"""What a command writes to `$GIT_FOUNDRY_OUT`: into Git, and back out for later commands."""

import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from foundry_git.git.objects import EXECUTABLE, FILE, TREE, Entry, Objects
from foundry_git.model import limits
from foundry_git.model.errors import LimitExceeded, StepFailed
from foundry_git.model.ids import Oid
from foundry_git.store.session import Session
from foundry_git.system import files

# `git fsck`, and so a server, refuses trees in which these hold arbitrary data.
_RESERVED_NAME = re.compile(
    r"(?:^|\\)(?:\.git(?:modules|attributes)?|(?:git|gitmod|gitatt|gi7eba|gi7d29)~\d)"
    r"[. ]*(?:$|[:\\])",
    re.IGNORECASE,
)
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")  # to macOS
# Of a secret with several lines. Shorter ones, like its "-----BEGIN", are in harmless files too.
_TELLING_LINE_BYTES = 40


def is_reserved(name: str) -> bool:
    return bool(_RESERVED_NAME.search(_INVISIBLE.sub("", name)))


def store_outputs(session: Session, folder: Path, secrets: Mapping[str, bytes]) -> Oid | None:
    """The folder as a pinned tree; None if it holds no file. `secrets` are values, by name."""
    if not _check(folder, _telltales(secrets)):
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


def _check(folder: Path, telltales: Mapping[bytes, str]) -> bool:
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
            if secret := _secret_in(os.fsencode(shown), telltales):
                raise _leak("the name of one of its outputs", secret)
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
            if is_file and telltales and (secret := _secret_in_file(path, telltales)):
                raise _leak(f"its output {shown}", secret)
    return has_file


def _telltales(secrets: Mapping[str, bytes]) -> dict[bytes, str]:
    """The bytes that give a secret away, and its name."""
    found: dict[bytes, str] = {}
    for name, value in secrets.items():
        lines = (line.strip() for line in value.splitlines())
        long = (one for one in lines if len(one) >= _TELLING_LINE_BYTES)
        found |= dict.fromkeys(filter(None, (value.strip(), *long)), name)
    return found


def _secret_in(data: bytes, telltales: Mapping[bytes, str]) -> str | None:
    return next((name for value, name in telltales.items() if value in data), None)


def _secret_in_file(path: Path, telltales: Mapping[bytes, str]) -> str | None:
    overlap_bytes, data = max(map(len, telltales)), b""
    for chunk in files.chunks_of(path):
        data = data[-overlap_bytes:] + chunk
        if name := _secret_in(data, telltales):
            return name
    return None


def _leak(what: str, secret: str) -> StepFailed:
    return StepFailed(
        f"{what} holds the value of its secret {secret}, so no output was stored",
        f"keep it out of $GIT_FOUNDRY_OUT; if {secret} is no secret, take it out of `secrets`",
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
