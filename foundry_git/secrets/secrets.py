"""A run's secrets: the variables to withhold from its steps, and the values never to store."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property, partial

from foundry_git.base import files
from foundry_git.base.errors import FoundryError, GateFailed, Hint, Usage
from foundry_git.base.ids import Oid
from foundry_git.base.text import some_of
from foundry_git.git.changes import changes_between
from foundry_git.git.objects import GITLINK
from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo
from foundry_git.plan.plan import Plan
from foundry_git.plan.state import State
from foundry_git.secrets import credentials
from foundry_git.secrets.masking import Finder, Masker
from foundry_git.workspace.declared_secrets import declared_secrets
from foundry_git.workspace.outside_files import OutsideFiles

#: Every refusal ends with this hint.
IF_NO_SECRET = (
    "if it is no secret, unset or rename its variable, or commit the value where the run starts"
)

_LFS_POINTER = re.compile(rb"version https://git-lfs\S*\n(?:ext-.*\n)*oid sha256:([0-9a-f]{64})\n")


def refuse_secrets(repo: Repo, plan: Plan, base: Oid, tree: Oid, message: str) -> None:
    """Refuse a person's change that holds a secret, since sharing its run would push that."""
    if found := Secrets(repo, plan, base, None).in_change(base, tree, message):
        raise GateFailed(
            f"that change holds the value of a secret ({some_of(found)}); nothing was recorded",
            "take the value out",
            IF_NO_SECRET,
        )


def refuse_typed_secrets(repo: Repo, plan: Plan, base: Oid, texts: Mapping[str, bytes]) -> None:
    """Refuse texts that hold a secret, and would be stored as they are. The keys name them."""
    secrets = Secrets(repo, plan, base, None)
    for place, text in texts.items():
        if found := secrets.held_by([text], base):
            raise Usage(
                f"{place} holds the value of a secret ({some_of(found)}); nothing was recorded",
                "name the variable in place of its value",
                IF_NO_SECRET,
            )


def masked_feedback(repo: Repo, state: State, text: str) -> str:
    """Mask the secrets in what a person typed. Any other password in a URL may be meant."""
    return Secrets(repo, state.plan, state.head.base, None).masked(text, in_urls=False)


class Secrets:
    """The secrets of one run. Nothing is read until it is needed."""

    def __init__(self, repo: Repo, plan: Plan, base: Oid, remote: Remote | None) -> None:
        self._repo, self._plan, self._base, self._remote = repo, plan, base, remote
        self._git = repo.git.with_index(repo.git_dir / "no-index")  # the user's is of no use here
        self._holds = cache(self._commit_holds)

    @cached_property
    def names(self) -> set[str]:
        """The variables that reach only the steps that list them."""
        return declared_secrets(self._repo, self._plan, self._base, self._remote)

    def masker(self, *, in_urls: bool = True) -> Masker:
        return Masker([one.value for one in self._credentials], in_urls=in_urls)

    def masked(self, text: str, *, in_urls: bool = True) -> str:
        masker, data = self.masker(in_urls=in_urls), text.encode(errors="surrogateescape")
        return (masker.feed(data) + masker.finish()).decode(errors="surrogateescape")

    def mask_error(self, error: FoundryError) -> None:
        """Mask its message and its advice. The commands in its hints must stay as they are."""
        error.message = self.masked(error.message)
        error.hints = [Hint(self.masked(reason), command) for reason, command in error.hints]

    def held_by(self, chunks: Iterable[bytes], base: Oid) -> list[str]:
        """Return the names of those in the stream. A value that `base` holds is no secret."""
        found, is_old = self._finder.forms_in(chunks), partial(self._holds, base)
        new = (value for form, value in found.items() if not (is_old(value) or is_old(form)))
        return sorted({self._values[value] for value in new})

    def in_change(self, base: Oid, tree: Oid, message: str = "") -> list[str]:
        """Return "NAME in PATH" for each secret that `tree` or `message` adds to `base`."""
        if not self._values:
            return []
        places = [(name, "the commit message") for name in self.held_by([message.encode()], base)]
        changes = changes_between(self._git, base, tree, "--diff-filter=d")
        for path, blob in ((one.path, one.new_oid) for one in changes if one.new_mode != GITLINK):
            in_name = self.held_by([os.fsencode(path)], base)
            places += [(name, f"the name of {path}") for name in in_name]
            places += [(name, path) for name in self.held_by(self._content(blob), base)]
        return [f"{name} in {self.masked(place)}" for name, place in places]

    @cached_property
    def _credentials(self) -> list[credentials.Credential]:
        repo, names = self._repo, self.names
        found = [
            *credentials.in_git_settings(repo),
            *credentials.in_files(repo, OutsideFiles(repo).included, names),
            *credentials.in_variables(repo, os.environ),
            *(credentials.declared(name, os.environ.get(name, "")) for name in sorted(names)),
        ]
        return [one for one in found if one.value.strip()]

    @cached_property
    def _values(self) -> dict[bytes, str]:
        """The values that nothing stored may hold, each with a name for it."""
        return {one.value.strip(): one.name for one in self._credentials if not one.is_only_masked}

    @cached_property
    def _finder(self) -> Finder:
        return Finder(self._values)

    def _commit_holds(self, commit: Oid, value: bytes) -> bool:
        # On standard input, since any user of the machine can read a command's arguments.
        flags = ("-q", "-F", "--all-match", "--no-textconv", "--no-recurse-submodules", "-f", "-")
        lines = b"".join(line + b"\n" for line in value.splitlines() if line.strip())
        if self._git.ask("grep", *flags, commit, "--", ":/", stdin=lines) is not None:
            return True
        return value in self._git.output("ls-tree", "-rz", "--full-tree", "--name-only", commit)

    def _content(self, blob: Oid) -> Iterator[bytes]:
        """Yield its bytes and, if it points to a file of Git LFS, that file's too."""
        for chunk in self._repo.objects.stream(blob):
            yield chunk
            if pointer := _LFS_POINTER.match(chunk):
                name = pointer[1].decode()
                path = self._repo.common_dir / "lfs/objects" / name[:2] / name[2:4] / name
                yield from files.chunks_of(path) if path.is_file() else ()
