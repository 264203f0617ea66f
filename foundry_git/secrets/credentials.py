"""Recognising credentials that no profile declares: in variables, `.env` files and Git's config."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from foundry_git.git import settings
from foundry_git.git.repo import Repo
from foundry_git.secrets.masking import passwords_in
from foundry_git.workspace.outside_files import variables_in

_SHORTEST = 16

_MARKS_A_CREDENTIAL = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|(API|ACCESS|PRIVATE)_?KEY)S?(_|\d*$)"
    r"|(^|_)(PAT|PASS|AUTHORIZATION|JWT|DSN|WEBHOOK(_URL)?)$|_PWD$"
)
#: These are as often ordinary settings, such as SORT_KEY, so the value must look random too.
_MAY_MARK_ONE = re.compile(r"(^|_)(KEY|AUTH|COOKIE)$")
#: These say where a credential is or what it is called, or are keys that open nothing.
_MARKS_NONE = re.compile(
    r"_(NAME|FILE|PATH|DIR|(?<!WEBHOOK_)URL|URI|ENDPOINT|HOST|ARN|TYPE|COMMAND)$"
    r"|CACHE_KEY$|^GIT_FOUNDRY_"
)
_IS_PUBLIC = re.compile(r"(^|_)(PUBLIC|PUBLISHABLE)(_|$)")
_LONG_WORD = re.compile(r"[A-Za-z0-9]{12,}")
_MIXED = re.compile(r"[A-Za-z]\d|\d[A-Za-z]|[a-z][A-Z]{2}.*[a-z][A-Z]{2}")
_ORDINARY_TEXT = re.compile(r"[A-Za-z][a-z_-]{,14}|[A-Z]{,15}|.{,5}")


class Credential(NamedTuple):
    name: str
    value: bytes
    #: It may well be ordinary text or a public id, so nothing is refused for holding it.
    is_only_masked: bool = False


def declared(name: str, value: str) -> Credential:
    """Return the credential of a variable that a profile lists in `secrets`."""
    return Credential(name, os.fsencode(value), bool(_ORDINARY_TEXT.fullmatch(value.strip())))


def in_variables(repo: Repo, variables: Mapping[str, str]) -> Iterator[Credential]:
    """Yield the long values whose names mark a credential, and the long passwords of URLs."""
    for name, value in variables.items():
        if _is_marked(name, value) and _could_be_one(repo, value):
            yield Credential(name, os.fsencode(value))
        for password in passwords_in(os.fsencode(value)):
            if len(password) >= _SHORTEST:
                yield from (Credential(name, one) for one in (password, unquote_to_bytes(password)))


def in_files(repo: Repo, paths: Iterable[str], secrets: Collection[str]) -> Iterator[Credential]:
    """Yield those of the `.env` files among `paths`. Any random-looking value there is masked."""
    for path in paths:
        variables = variables_in(repo.git.cwd / path)
        found = list(in_variables(repo, variables))
        for name, value in variables.items():
            is_public = _IS_PUBLIC.search(_words(name))
            if name in secrets:
                found.append(declared(name, value))
            elif not is_public and _looks_random(value) and _could_be_one(repo, value):
                found.append(Credential(name, os.fsencode(value), is_only_masked=True))
        yield from (one._replace(name=f"{one.name} of {path}") for one in found)


def in_git_settings(repo: Repo) -> Iterator[Credential]:
    """Yield those that a step would print with `git config --list`, such as a CI job's token."""
    for key, value, *_ in settings.read(repo.git):
        if value and settings.is_credential(key, value):
            name = "a Git setting"  # its key may hold the credential
            # Of "Authorization: basic X", the last word.
            given = {"TOKEN": value.split(" ")[-1]} if key.endswith(".extraheader") else {}
            given |= {key.rpartition(".")[2]: value, "URL": key}
            yield from (one._replace(name=name) for one in in_variables(repo, given))


def _words(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name).upper()


def _is_marked(name: str, value: str) -> bool:
    """Return whether the variable's name marks it as a credential."""
    words = _words(name)
    if _MARKS_NONE.search(words) or _IS_PUBLIC.search(words):
        return False
    is_random_key = _MAY_MARK_ONE.search(words) and _looks_random(value)
    return bool(is_random_key or _MARKS_A_CREDENTIAL.search(words))


def _could_be_one(repo: Repo, value: str) -> bool:
    """Return whether it is long and no path. A key in base64 may start with a slash too."""
    parts = Path(value).parts
    start = Path(*parts[:2]) if value.startswith("/") else repo.git.cwd.joinpath(*parts[:1])
    is_path = value.startswith(("~/", "./", "../")) or os.path.exists(start)
    return len(value.strip()) >= _SHORTEST and not is_path


def _looks_random(value: str) -> bool:
    return any(map(_MIXED.search, _LONG_WORD.findall(value)))
