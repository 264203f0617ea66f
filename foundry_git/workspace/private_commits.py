"""The commits that were made in a private repository, whose files Git is never asked to obey."""

import os
import re
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from foundry_git.base import files
from foundry_git.base.errors import StoreIo
from foundry_git.base.ids import Oid
from foundry_git.git.command import Git
from foundry_git.git.repo import Repo

_MOST_BYTES = 64 * files.CHUNK_BYTES
_USERS_OWN = ("--branches", "--tags", "--remotes", "--glob=refs/notes")
# A reflog entry, unless it only moves among commits that were there.
_MADE = re.compile(r"(?m)^\w+ (\w+) [^\t\n]*\t(?!checkout:|reset:|branch:|fetch)")


def find(repo: Repo, own: Path, since_ns: int, held: Sequence[str]) -> list[Oid]:
    """Return the latest commit of each line of work in the Git folder `own` since that moment."""
    if os.path.lexists(own / "reftable"):
        raise StoreIo("its refs are in tables, which only Git can read")
    paths = dict(_ref_files(own))
    if all(written_ns <= since_ns for written_ns in paths.values()):
        return []
    made, fetched = set[str](), set(held)
    for path, written_ns in paths.items():
        name, text = str(path.relative_to(own)), os.fsdecode(files.tail_of(path, _MOST_BYTES))
        named = [(text.strip(), name)]
        if name == "packed-refs":
            named = re.findall(r"(?m)^(\w+) (.+)", text)
        elif name.startswith("logs/"):
            named = [(oid, name.removeprefix("logs/")) for oid in _MADE.findall(text)]
        for oid, ref in named:
            if re.fullmatch(f"[0-9a-f]{{{2 * repo.formats.oid_bytes}}}", oid):
                if ref.startswith("refs/remotes/"):
                    fetched.add(oid)
                elif written_ns > since_ns:
                    made.add(oid)
    return latest_of(borrowing(repo.git, own), made, fetched, *_USERS_OWN)


def latest_of(git: Git, made: set[str], held: set[str], *held_refs: str) -> list[Oid]:
    """Return those commits that are in the history of no other, made or held."""
    if not made:
        return []
    asked = "".join([*(f"{one}\n" for one in made), *(f"^{one}\n" for one in held)]).encode()
    flags = ("--parents", "--ignore-missing", "--stdin", "--not", *held_refs, "--")
    rows = [row.split() for row in git.text("rev-list", *flags, stdin=asked).splitlines()]
    parents = {parent for row in rows for parent in row[1:]}
    return [Oid(row[0]) for row in rows if row[0] not in parents]


def bring_home(repo: Repo, own: Path, commits: Sequence[Oid]) -> None:
    """Copy the commits and their history into `repo`, which hashes and checks every object anew."""
    both = borrowing(repo.git, own)
    flags = ("--objects", "--no-object-names", "--missing=allow-promisor")
    listed = both.output("rev-list", *flags, *commits, "--not", *_USERS_OWN, "--")
    with tempfile.TemporaryFile() as names, tempfile.TemporaryFile(dir=repo.home) as pack:
        names.write(listed)
        names.seek(0)
        both.with_files("pack-objects", "-q", "--stdout", stdin=names, stdout=pack)
        pack.seek(0)
        repo.git.with_files("unpack-objects", "-q", "--strict", stdin=pack)
    # An object that was stored under a false name is now missing.
    repo.git.output("rev-list", "--quiet", *flags, *commits, "--not", *_USERS_OWN, "--")


def borrowing(git: Git, own: Path) -> Git:
    """Return a `git` that can read the objects of the Git folder `own` too."""
    quoted = re.sub(r'["\\]', r"\\\g<0>", str(own / "objects"))  # or a colon would end the path
    return git._replace(env={**git.env, "GIT_ALTERNATE_OBJECT_DIRECTORIES": f'"{quoted}"'})


def _ref_files(own: Path) -> Iterator[tuple[Path, int]]:
    """Yield each file that may name a commit, and when it changed. No link is followed."""
    if own.is_symlink():
        return
    waiting = [f"{own}/{name}" for name in ("HEAD", "packed-refs", "refs", "logs")]
    waiting += [f"{path}/HEAD" for path in own.glob("worktrees/*") if not path.is_symlink()]
    while waiting:
        with suppress(FileNotFoundError, NotADirectoryError):
            found = os.lstat(path := waiting.pop())
            if stat.S_ISREG(found.st_mode):
                yield Path(path), found.st_ctime_ns
            elif stat.S_ISDIR(found.st_mode):
                waiting += [f"{path}/{name}" for name in os.listdir(path)]
