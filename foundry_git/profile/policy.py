"""The `[verify]` table, and whether a profile has changed between two commits."""

from typing import Literal, NamedTuple

from msgspec.structs import asdict

from foundry_git.base import limits
from foundry_git.base.errors import ConfigInvalid, LimitExceeded
from foundry_git.base.ids import Oid
from foundry_git.plan.plan import PROFILES_PATH
from foundry_git.profile import file_keys
from foundry_git.profile.resolve import Source, profiles_place
from foundry_git.profile.toml_file import Table, parse
from foundry_git.profile.validate import read

_DEFAULT = file_keys.Verify()


class Policy(NamedTuple):
    branches: tuple[str, ...] = _DEFAULT.branches
    require: Literal["foundry", "all"] = _DEFAULT.require
    profiles: tuple[str, ...] | None = _DEFAULT.profiles  # None: any
    pinned_overlays: bool = _DEFAULT.pinned_overlays
    names_branches: bool = False

    def protects(self, branch: str | None, *, default: str | None) -> bool:
        """Tell whether it covers a branch. One that names no branches covers the default one."""
        is_default = branch is not None and branch == default
        return branch in self.branches or (is_default and not self.names_branches)


def read_policy(source: Source, commit: Oid | None) -> Policy:
    """Read `[verify]`.

    Nothing else is checked, so that a mistake in a profile cannot block every push.
    """
    if commit is None:
        return Policy()
    table = _document(source, commit).get("verify", {})
    keys = asdict(read(file_keys.Verify, table, profiles_place(commit).at("verify")))
    return Policy(**keys, names_branches=isinstance(table, dict) and "branches" in table)


def same_profile(source: Source, name: str, one: Oid, other: Oid) -> bool:
    """Tell whether both commits hold the profile, with the same keys and values."""
    table = _profile_table(source, name, one)
    return table is not None and table == _profile_table(source, name, other)


def _document(source: Source, commit: Oid) -> Table:
    data = source.read_file(commit, PROFILES_PATH, limits.CONFIG_BYTES)
    return parse(data or b"", profiles_place(commit))


def _profile_table(source: Source, name: str, commit: Oid) -> object:
    try:
        profiles = _document(source, commit).get("profiles")
    except (ConfigInvalid, LimitExceeded):
        return None
    return profiles.get(name) if isinstance(profiles, dict) else None
