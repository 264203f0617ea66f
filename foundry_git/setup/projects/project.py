"""What a kind of project is given to look at, and what it answers.

A setup command runs under `sh -e` after every cleaning, so it must be quick on an existing install
and leave tracked files alone. It asks in the checkout whether there is a lock file, since the one
in the user's folder may not be committed. Its files are named by pattern, so that those which the
project gains later count too. A test command must fail if it finds no test.
"""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from foundry_git.base import limits
from foundry_git.base.errors import FoundryError
from foundry_git.base.text import decode
from foundry_git.plan.keys import Place
from foundry_git.profile.toml_file import Table, parse

#: It follows a command that fails if there is no test, for a tool that would pass then.
OR_NO_TESTS = "|| { echo 'no test was found' >&2; exit 1; }"
#: It checks the JUnit reports that a build has just written.
HAS_RUN_JUNIT = f"git ls-files -oz '*TEST-*.xml' | xargs -0 cat | grep -q '<testcase' {OR_NO_TESTS}"


class Project(NamedTuple):
    name: str
    #: The program that its commands need on PATH.
    needs: str | None = None
    test: str | None = None
    #: False if its files show only a language, so that `test` is a guess.
    shows_tests: bool = True
    setup: str | None = None
    keep: tuple[str, ...] = ()
    #: Git pathspecs, in which `*` matches a slash too.
    setup_files: tuple[str, ...] = ()
    #: The manifest which shows that an install may read any file, if one does.
    builds_in: str | None = None
    #: The tools that `setup` installs, and shell lines that put them first on PATH.
    tools: tuple[str, ...] = ()
    use_tools: tuple[str, ...] = ()
    #: The caches without which its tools stop.
    writable: tuple[str, ...] = ()


class Folder:
    """The top of a checkout. A file that cannot be read counts as empty, and gets a note."""

    def __init__(self, path: Path, test: str = "") -> None:
        self.path = path
        #: The user's own test command.
        self.test = test
        self.notes: list[str] = []

    def has(self, *names: str) -> bool:
        return any(os.path.isfile(self.path / name) for name in names)

    def script(self, name: str) -> str | None:
        """Return the command that starts a wrapper, even one that was committed on Windows."""
        if not self.has(name):
            return None
        return f"./{name}" if os.access(self.path / name, os.X_OK) else f"bash {name}"

    def text(self, name: str) -> str:
        if not self.has(name):
            return ""
        try:
            with (self.path / name).open("rb") as file:
                return decode(file.read(limits.CONFIG_BYTES), name)
        except OSError as cause:
            self._note_unread(f"{name}: {cause.strerror}")
        except FoundryError as cause:
            self._note_unread(cause.message)
        return ""

    def toml(self, name: str) -> Table:
        try:
            return parse(self.text(name).encode(), Place(name))
        except FoundryError as cause:
            self._note_unread(cause.message)
        return {}

    def json(self, name: str) -> Table:
        try:
            return table(json.loads(self.text(name) or "{}"))
        except (ValueError, RecursionError) as cause:
            self._note_unread(f"{name}: {cause}")
        return {}

    def _note_unread(self, why: str) -> None:
        note = f"check the profile, which was written without reading {why}"
        if note not in self.notes:
            self.notes.append(note)


def table(value: Any, *keys: str) -> Table:
    """Return the table below those keys; an empty one if a manifest has anything else there."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}
