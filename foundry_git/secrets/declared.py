"""Which variables the repository's profiles declare as secrets."""

import os
from collections.abc import Iterator
from contextlib import suppress

from foundry_git.base import limits
from foundry_git.base.errors import ConfigInvalid, LimitExceeded, NotFound
from foundry_git.base.ids import Oid
from foundry_git.git.names import default_branch_name
from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo
from foundry_git.lineage.trusted_policy import known_default_tips, known_tips, profile_changes
from foundry_git.plan.key_checks import Place
from foundry_git.plan.kinds.land import target_branch
from foundry_git.plan.plan import PROFILES_PATH, Plan
from foundry_git.profile.toml_file import parse


def declared_secrets(repo: Repo, plan: Plan, base: Oid, remote: Remote | None) -> set[str]:
    """Return the names in any profile at the run's bases, its target and the default branch.

    The branches are taken as this clone last saw them.
    """
    commits = {plan.sealed_base, base, plan.baseline_ref, *known_default_tips(repo)}
    branch = target_branch(plan) or plan.start_branch
    commits.update(known_tips(repo, branch) if branch else ())
    if remote:
        names = filter(None, (branch, default_branch_name(repo, remote.name)))
        commits.update(repo.refs.read(remote.tracking(f"refs/heads/{name}")) for name in names)
    given = os.environ.get(SECRETS_VARIABLE, "").split()
    return plan.secrets.union(given, *(_names_at(repo, commit) for commit in commits if commit))


def _names_at(repo: Repo, commit: Oid) -> set[str]:
    """A mistake in the file must not hand its secrets out, so an earlier version then counts."""

    def versions() -> Iterator[Oid]:
        yield commit
        yield from profile_changes(repo, commit)

    with suppress(NotFound):  # a shallow clone lacks the commit
        for version in versions():
            with suppress(ConfigInvalid, LimitExceeded):
                data = repo.read_file(version, PROFILES_PATH, limits.CONFIG_BYTES)
                return set(_names_in(parse(data or b"", Place(PROFILES_PATH)).get("profiles")))
    return set()


def _names_in(profiles: object) -> Iterator[str]:
    """Nothing else is checked: a profile that this Foundry cannot use still has its secrets."""
    for profile in profiles.values() if isinstance(profiles, dict) else ():
        steps = profile.get("steps") if isinstance(profile, dict) else None
        for step in steps if isinstance(steps, list) else ():
            listed = step.get("secrets") if isinstance(step, dict) else None
            names = listed if isinstance(listed, list) else [listed]
            yield from (name for name in names if isinstance(name, str))


#: Names that count as secrets even if no profile lists them any longer.
SECRETS_VARIABLE = "GIT_FOUNDRY_SECRETS"
