"""Recognising credentials that no profile declares: in variables, `.env` files and Git's config."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote_to_bytes

from foundry_git.base import limits
from foundry_git.git import settings
from foundry_git.git.repo import Repo
from foundry_git.secrets.masking import passwords_in

_SHORTEST = 16

_MARKS_A_CREDENTIAL = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|(API|ACCESS|PRIVATE)_?KEY)S?(_|\d*$)"
    r"|(^|_)(KEY|PAT|PASS|AUTH|AUTHORIZATION|COOKIE|JWT|DSN|WEBHOOK(_URL)?)$|_PWD$"
)
#: These say where a credential is or what it is called, or are keys that open nothing.
_MARKS_NONE = re.compile(
    r"_(NAME|FILE|PATH|DIR|(?<!WEBHOOK_)URL|URI|ENDPOINT|HOST|ARN|TYPE|COMMAND)$"
    r"|(PUBLIC|PUBLISHABLE|CACHE)_KEY$|^GIT_FOUNDRY_"
)
_SETTINGS_FILE = re.compile(r"\.env.*|.*\.env|\.dev\.vars|\.npmrc|\.pypirc")
_ASSIGNMENT = re.compile(
    r"""^[ \t]*+(?:export[ \t]++)?([^\s=#]++)[ \t]*+=[ \t]*+"""
    r"""(?:"((?:[^"\\]|\\.)*+)"|'([^']*+)'|((?:[^\n#]|(?<!\s)#)*+))""",
    re.MULTILINE,
)
_WORD = re.compile(rf"[A-Za-z0-9]{{{_SHORTEST},}}")

Named = tuple[str, bytes]


def in_variables(repo: Repo, variables: Mapping[str, str]) -> Iterator[Named]:
    """Yield the long values whose names mark a credential, and the long passwords of URLs."""
    for name, value in variables.items():
        words = re.sub(r"[\W_]+", "_", name).upper()
        is_marked = _MARKS_A_CREDENTIAL.search(words) and not _MARKS_NONE.search(words)
        if is_marked and _could_be_one(repo, value):
            yield name, os.fsencode(value)
        for password in passwords_in(os.fsencode(value)):
            if len(password) >= _SHORTEST:
                yield from ((name, password), (name, unquote_to_bytes(password)))


def in_files(repo: Repo, paths: Iterable[str], declared: Collection[str]) -> Iterator[Named]:
    """Yield those of the `.env` files among `paths`. There, a random-looking value is one too."""
    for path in paths:
        if _SETTINGS_FILE.fullmatch(os.path.basename(path)):
            variables = _assignments(repo.git.cwd / path)
            found = list(in_variables(repo, variables))
            for name, value in variables.items():
                if name in declared or (_looks_random(value) and _could_be_one(repo, value)):
                    found.append((name, os.fsencode(value)))
            yield from ((f"{name} of {path}", value) for name, value in found)


def in_git_settings(repo: Repo) -> Iterator[Named]:
    """Yield those that a step would print with `git config --list`, such as a CI job's token."""
    for key, value, *_ in settings.read(repo.git):
        if value and settings.is_credential(key, value):
            name = "a Git setting"  # its key may hold the credential
            # Of "Authorization: basic X", the last word.
            given = {"TOKEN": value.split(" ")[-1]} if key.endswith(".extraheader") else {}
            given |= {key.rpartition(".")[2]: value, "URL": key}
            yield from ((name, one) for _, one in in_variables(repo, given))


def _could_be_one(repo: Repo, value: str) -> bool:
    """Return whether it is long and no path. A key in base64 may start with a slash too."""
    parts = Path(value).parts
    start = Path(*parts[:2]) if value.startswith("/") else repo.git.cwd.joinpath(*parts[:1])
    is_path = value.startswith(("~/", "./", "../")) or os.path.exists(start)
    return len(value.strip()) >= _SHORTEST and not is_path


def _looks_random(value: str) -> bool:
    return any(not (word.isalpha() or word.isdigit()) for word in _WORD.findall(value))


def _assignments(path: Path) -> dict[str, str]:
    text = ""
    with suppress(OSError):
        if path.is_file():  # a password manager may serve it through a pipe, which would block
            with path.open("rb") as file:
                text = os.fsdecode(file.read(limits.CONFIG_BYTES))
    return {
        name: double.replace("\\n", "\n").replace('\\"', '"') or single or bare.strip()
        for name, double, single, bare in _ASSIGNMENT.findall(text.removeprefix("\ufeff"))
    }
