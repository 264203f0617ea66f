"""The user's Git settings, read with their includes, and written out for another repository."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from foundry_git.git.command import Git, git_version

_CREDENTIAL = re.compile(
    r"credential\.|core\.askpass\Z|foundry\.notify\Z|http\..*(extraheader|cookiefile|sslkey)\Z"
    r"|.*\.[^.]*(token|password|smtppass|secret|api-?key)[^.]*\Z|.*https?://[^/]*@",
    re.IGNORECASE | re.DOTALL,
)
_USER_IN_URL = re.compile(r"(?<=://)[^/@\s]*:[^/@\s]*@|(?<=https://)[^/@\s]*@")
_USER_IN_PROXY = re.compile(r"\A[^/@]*@")  # its address needs no scheme


class Setting(NamedTuple):
    key: str  # the section and the name are in lower case
    value: str | None  # None: the name stands alone, which means true
    scope: str = "local"
    origin: Path | None = None


def read(git: Git, *where: str) -> list[Setting]:
    """List the settings, in the order in which Git applies them."""
    fields = git.fields("config", *where, "--list", "-z", "--show-scope", "--show-origin")
    found = []
    for scope, origin, item in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
        key, has_value, value = item.partition("\n")
        path = git.cwd / origin.removeprefix("file:") if origin.startswith("file:") else None
        found.append(Setting(key, value if has_value else None, scope, path))
    return found


def last(settings: Iterable[Setting], key: str) -> str | None:
    values = [one.value for one in settings if one.key == key]
    return values[-1] if values else None


def lacking(wanted: Iterable[Setting], present: Iterable[Setting]) -> list[Setting]:
    """Return the `wanted` settings that are not `present`, less those of the environment."""
    there, found, keys = {one[:3] for one in present}, [], set()
    for one in wanted:
        # A later setting that overrides one of them must go on doing so.
        if (one[:3] not in there or one.key in keys) and one.scope != "command":
            found.append(one)
            keys.add(one.key)
    return found


def is_credential(key: str, value: str | None) -> bool:
    return bool(_CREDENTIAL.match(key) or _without_user(key, value) != value)


def without_credentials(settings: Iterable[Setting]) -> list[Setting]:
    return [
        one._replace(value=_without_user(one.key, one.value))
        for one in settings
        if not _CREDENTIAL.match(one.key)
    ]


def _without_user(key: str, value: str | None) -> str | None:
    if value and key.endswith(".proxy"):
        value = _USER_IN_PROXY.sub("", value)
    return value and _USER_IN_URL.sub("", value)


def as_file(settings: Iterable[Setting]) -> bytes:
    lines = []
    for key, value, *_ in settings:
        owner, _, name = key.rpartition(".")
        section, has_subsection, subsection = owner.partition(".")
        lines.append(f"[{section} {_quoted(subsection)}]" if has_subsection else f"[{section}]")
        lines.append(f"\t{name}" if value is None else f"\t{name} = {_quoted(value)}")
    return os.fsencode("".join(f"{line}\n" for line in lines))


def as_variables(settings: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Return variables that add these settings to the environment's.

    Unlike `-c`, they show in no list of processes.
    """
    first = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
    variables = {"GIT_CONFIG_COUNT": str(first + len(settings))}
    for number, (key, value) in enumerate(settings, first):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return variables


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


# Hooks are of two kinds: scripts in a folder, and commands in the settings.

CONFIG_HOOKS_SINCE = (2, 54)
#: Those that a checkout, a snapshot or the move of a ref sets off.
_EVENTS = ("post-checkout", "post-index-change", "reference-transaction")


def hooks_off(settings: Mapping[str, str]) -> tuple[str, ...]:
    """Return the settings with which no hook runs, given the user's `hook.*` ones.

    Git 2.54 turns off a hook only by its name. Later versions can do it for a whole event.
    """
    events = (key for key in settings if key.startswith("hook.") and key.endswith(".event"))
    names = (key.removeprefix("hook.").removesuffix(".event") for key in events)
    off = (f"hook.{name}.enabled=false" for name in (*_EVENTS, *names) if "=" not in name)
    return (f"core.hooksPath={os.devnull}", *off)


def configured_hooks(git: Git, *events: str) -> set[str]:
    """Return the names of the hooks in Git's settings that are for one of these events."""
    listed = git.ask(
        "config", "-z", "--get-regexp", r"^hook\..*\.event$", f"^({'|'.join(events)})$"
    )
    if not listed or git_version() < CONFIG_HOOKS_SINCE:
        return set()
    keys = (item.partition("\n")[0] for item in os.fsdecode(listed).split("\0") if item)
    return {key.removeprefix("hook.").removesuffix(".event") for key in keys}
