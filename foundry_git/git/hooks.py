"""The user's hooks, of both kinds: scripts in a folder, and commands in Git's settings."""

import os
from collections.abc import Mapping

from foundry_git.git.command import Git, git_version

CONFIG_HOOKS_SINCE = (2, 54)
#: Those that a checkout, a snapshot or the move of a ref sets off.
_EVENTS = ("post-checkout", "post-index-change", "reference-transaction")


def turned_off(settings: Mapping[str, str]) -> tuple[str, ...]:
    """Return the settings with which no hook runs, given the user's `hook.*` ones.

    Git 2.54 turns off a hook only by its name. Later versions can do it for a whole event.
    """
    events = (key for key in settings if key.startswith("hook.") and key.endswith(".event"))
    names = (key.removeprefix("hook.").removesuffix(".event") for key in events)
    off = (f"hook.{name}.enabled=false" for name in (*_EVENTS, *names) if "=" not in name)
    return (f"core.hooksPath={os.devnull}", *off)


def configured(git: Git, *events: str) -> set[str]:
    """Return the names of the hooks in Git's settings that are for one of these events."""
    listed = git.ask(
        "config", "-z", "--get-regexp", r"^hook\..*\.event$", f"^({'|'.join(events)})$"
    )
    if not listed or git_version() < CONFIG_HOOKS_SINCE:
        return set()
    keys = (item.partition("\n")[0] for item in os.fsdecode(listed).split("\0") if item)
    return {key.removeprefix("hook.").removesuffix(".event") for key in keys}
