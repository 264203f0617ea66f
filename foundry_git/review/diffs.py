"""The difference between two trees, read so that neither tree has a say in what is shown.

Attributes and diff drivers are overruled: Git gives every file as text, and what is binary is
decided here. A patch is never held whole: it is read once to be counted, and again to be shown.
"""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Literal, NamedTuple

from msgspec import Struct

from foundry_git.base import limits
from foundry_git.base.ids import Oid, short
from foundry_git.base.text import count
from foundry_git.git.changes import PathChange, changes_between, parse_raw
from foundry_git.git.repo import Repo
from foundry_git.review.text import HIDDEN

#: Git needs several times a file's size in memory to compare it.
FILE_BYTES = 8 * limits.MIB
LINK, SUBMODULE, EXECUTABLE, ABSENT = "120000", "160000", "100755", "000000"

Change = Literal["added", "modified", "deleted", "renamed"]
_CHANGES: dict[str, Change] = {"A": "added", "D": "deleted", "R": "renamed"}
_FLAGS = ("-r", "--no-abbrev", "--ignore-submodules=none")
_PATCH = (
    "-p",
    "-U3",
    "--text",
    "--no-textconv",
    "--no-ext-diff",
    "--no-color",
    "--submodule=short",
)
_HUNK = re.compile(rb"@@ -(\d+)(?:,\d+)? \+(\d+)")
_CONFLICT_MARK = re.compile(r"(?:<{7}|>{7})(?: |\r?\Z)")
_JUNK = re.compile("[\x00-\x08\x0e-\x1f\udc80-\udcff]")
_SUFFIXES = (
    "sh bash zsh ps1 py rb pl php lua js mjs cjs jsx ts tsx go rs c h cc cpp hpp cs java kt swift "
    "sql html css json toml yml yaml xml ini cfg mk md txt"
)
_SOURCE = ("makefile", "dockerfile", *(f".{suffix}" for suffix in _SUFFIXES.split()))
_MOST_LEFT_OUT = 500  # pathspecs on one command line


class File(Struct, rename="camel"):
    path: str
    old_path: str | None
    change: Change
    old_mode: str
    mode: str
    old_blob: Oid | None  # None where there is no file, or a submodule
    blob: Oid | None
    added: int = 0
    removed: int = 0
    omitted: Literal["binary", "large"] | None = None
    hidden_characters: bool = False
    conflict_marks: bool = False

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if self.old_path is None else (self.old_path, self.path)

    @property
    def blobs(self) -> list[Oid]:
        return [blob for blob in (self.old_blob, self.blob) if blob]

    @property
    def name(self) -> str:
        return " -> ".join(self.paths)

    @property
    def remarks(self) -> list[str]:
        """List what the lines of the patch do not say."""
        kinds = {LINK: "symbolic link", SUBMODULE: "submodule", EXECUTABLE: "executable"}
        before, now = kinds.get(self.old_mode), kinds.get(self.mode)
        found: list[str | None] = [self.change if self.change != "modified" else None]
        if before != now:
            found += [before and (before if self.mode == ABSENT else f"no longer {before}")]
            found += [now and (now if self.old_mode == ABSENT else f"now {now}")]
        elif self.mode != EXECUTABLE:
            found += [now]
        found += [{"binary": "binary", "large": "too large to show", None: None}[self.omitted]]
        return [remark for remark in found if remark]


class Line(NamedTuple):
    sign: str  # "+", "-", " ", "@" for a hunk's heading, or "\\" for a missing final newline
    text: str  # as in the file: not yet safe to show
    old: int | None = None
    new: int | None = None


class Diff:
    def __init__(self, repo: Repo, old: Oid, new: Oid) -> None:
        self.old, self.new = old, new
        self._git = repo.git.with_config("diff.suppressBlankEmpty=false")
        listed = [*map(_file, changes_between(repo.git, old, new))]
        self._large = self._find_large(listed)
        left_out = (f":(top,exclude,literal){file.path}" for file in self._large)
        self._args = ("-M", "-l1000", old, new, "--", *left_out)
        if len(self._large) > _MOST_LEFT_OUT:
            self._small, self._large = [], listed
        else:
            fields = self._git.fields("diff-tree", "-z", "--raw", *_FLAGS, *self._args)
            self._small = [*map(_file, parse_raw(fields))]
        for file in self._large:
            file.omitted = "large"
        for file, lines in self._sections():
            _measure(file, lines)
        self.files = self._small + self._large

    @property
    def summary(self) -> str:
        added, removed = sum(f.added for f in self.files), sum(f.removed for f in self.files)
        return f"{count(len(self.files), 'file')}, +{added:,} -{removed:,}"

    @property
    def command(self) -> str:
        """Return the command that shows all of it."""
        return f"git diff-tree -p --text {short(self.old)} {short(self.new)}"

    def patches(self) -> Iterator[tuple[File, Iterable[Line]]]:
        """Yield each file with its lines, which must be read before the next file is asked for."""
        for file, lines in self._sections():
            yield file, () if file.omitted else lines
        yield from ((file, ()) for file in self._large)

    def _find_large(self, listed: list[File]) -> list[File]:
        asked = "".join(f"{blob}\n" for file in listed for blob in file.blobs).encode()
        answer = self._git.text(
            "cat-file", "--batch-check=%(objectname) %(objectsize)", stdin=asked
        )
        sizes = (row.split() for row in answer.splitlines())
        large = {blob for blob, size in sizes if size.isdigit() and int(size) > FILE_BYTES}
        # A pathspec also matches a folder of that name, which would take its files out of sight.
        folders = {file.path for file in listed if large.intersection(file.blobs)}
        under = tuple(f"{path}/" for path in folders)
        return [file for file in listed if file.path in folders or file.path.startswith(under)]

    def _sections(self) -> Iterator[tuple[File, Iterator[Line]]]:
        if not self._small:
            return
        # Git writes a change of type, such as a file that became a link, as two sections.
        owners = (
            index
            for index, file in enumerate(self._small)
            for _ in {mode[:2] for mode in (file.old_mode, file.mode) if mode != ABSENT}
        )
        owner = -1

        def owner_of(row: bytes) -> int:
            nonlocal owner
            if row.startswith(b"diff --git "):
                owner = next(owners)
            return owner

        chunks = self._git.stream("diff-tree", *_PATCH, *_FLAGS, *self._args)
        for index, rows in groupby(_rows(chunks), owner_of):
            yield self._small[index], _lines(rows)


def _file(found: PathChange) -> File:
    old_mode, mode = f"{found.old_mode:06o}", f"{found.new_mode:06o}"
    old_blob = None if old_mode in (ABSENT, SUBMODULE) else found.old_oid
    blob = None if mode in (ABSENT, SUBMODULE) else found.new_oid
    change = _CHANGES.get(found.status, "modified")
    return File(found.path, found.old_path, change, old_mode, mode, old_blob, blob)


def _rows(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(b"\n")
        yield from whole


def _lines(rows: Iterable[bytes]) -> Iterator[Line]:
    in_hunk, old, new = False, 0, 0
    for row in rows:
        sign = row[:1]
        if sign == b"@" and (found := _HUNK.match(row)):
            in_hunk, old, new = True, int(found[1]) - 1, int(found[2]) - 1
            yield Line("@", os.fsdecode(row[1:]))
        elif sign == b"d":
            in_hunk = False
        elif in_hunk:
            text = row[1:].decode(errors="surrogateescape")
            if sign == b"+":
                yield Line("+", text, None, new := new + 1)
            elif sign == b"-":
                yield Line("-", text, old := old + 1, None)
            elif sign == b" ":  # a line ending matters only on a line that changed
                yield Line(" ", text.removesuffix("\r"), old := old + 1, new := new + 1)
            else:
                yield Line("\\", text)


def _measure(file: File, lines: Iterable[Line]) -> None:
    """Fill in the file's counts and marks from its lines, and decide whether it is binary."""
    size = junk = 0
    nul_signs, signs = set[str](), set[str]()
    is_source = file.path.lower().endswith(_SOURCE)
    for sign, text, _, number in lines:
        if sign in "@\\":
            continue
        size += len(text)
        signs.add(sign)
        file.added += sign == "+"
        file.removed += sign == "-"
        is_source = is_source or (number == 1 and text.startswith("#!"))
        file.conflict_marks |= sign == "+" and bool(_CONFLICT_MARK.match(text))
        if text.isascii() and text.isprintable():
            continue
        junk += _JUNK.subn("", text)[1]
        if "\0" in text:
            nul_signs.add(sign)
        if sign == "+" and not file.hidden_characters:
            usual = text.removeprefix("\ufeff" if number == 1 else "").removesuffix("\r")
            file.hidden_characters = bool(HIDDEN.search(usual.strip("\f")))
    # One NUL makes a file binary for Git, while a shell or an interpreter still runs it.
    was_text = signs - {"+"} and not nul_signs - {"+"}
    if nul_signs and junk * 10 > size and not (is_source or was_text):
        file.omitted, file.added, file.removed, file.hidden_characters = "binary", 0, 0, False
