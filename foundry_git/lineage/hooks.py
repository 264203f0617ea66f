"""`hooks`: installing them, running one, and explaining a refused push."""

import os
import shlex
from contextlib import suppress
from pathlib import Path

from foundry_git.base.errors import FoundryError, Hint, LineageBroken
from foundry_git.base.ids import Oid, short
from foundry_git.base.text import one_line
from foundry_git.git.repo import Repo, home_remote
from foundry_git.lineage import hook_install
from foundry_git.lineage.findings import Finding, hints_for
from foundry_git.lineage.protected_paths import profile_changes_between
from foundry_git.lineage.push_check import (
    Push,
    Update,
    guarded_default,
    parse_updates,
    pre_commit_update,
)
from foundry_git.lineage.trusted_policy import Policies, Warn, known_default_tips
from foundry_git.plan.key_checks import Place
from foundry_git.plan.plan import PROFILES_PATH
from foundry_git.runs.runs import refuse_inside_step


class PushRefused(LineageBroken):
    commits: list[Finding]


def install(repo: Repo, *, server: bool, warn: Warn) -> tuple[str, Path, Path | None]:
    """Install a hook. Return its name, its file, and where the earlier hook is kept."""
    hook = hook_install.PRE_RECEIVE if server else hook_install.PRE_PUSH
    path, kept, warnings = hook_install.install(repo, hook)
    if not server and repo.checkout is None:
        warnings.append("to check pushes into this repository: git foundry hooks install --server")
    warnings += _unguarded(repo, server=server, warn=warn)
    for warning in warnings:
        warn(warning)
    return hook, path, kept


def _unguarded(repo: Repo, *, server: bool, warn: Warn) -> list[str]:
    """Return a warning if the repository has branches and the policy protects none."""
    remote = None if server else home_remote(repo)
    prefixes = ["refs/heads/", *([] if server else [f"refs/remotes/{remote}/"])]
    branches = {ref.removeprefix(at) for at in prefixes for ref in repo.list_refs(at)}
    tip = next(iter(known_default_tips(repo)), None) or repo.find("HEAD")
    policy, default = Policies(repo, warn).at(tip), guarded_default(repo, remote)
    if not branches or any(policy.protects(name, default=default) for name in branches):
        return []
    return [
        f"the hook guards none of the branches here; list them as `branches` under [verify] in "
        f"{PROFILES_PATH}"
    ]


def uninstall(repo: Repo) -> list[Path]:
    refuse_inside_step(repo, "remove the hooks")
    return hook_install.uninstall(repo)


def check_push(repo: Repo, hook_input: str, remote: str | None, warn: Warn) -> None:
    """Raise unless the push may go to `remote`. None means that this repository receives it."""
    _check(repo, parse_updates(hook_input, server=remote is None), remote, warn)


def check_push_for_pre_commit(repo: Repo, remote: str, warn: Warn) -> None:
    if update := pre_commit_update(repo, os.environ):
        _check(repo, [update], os.environ.get("PRE_COMMIT_REMOTE_NAME", remote), warn)
    else:
        warn("nothing is being pushed; to check by hand: git foundry verify A..B")


def _check(repo: Repo, updates: list[Update], remote: str | None, warn: Warn) -> None:
    if remote is not None and remote not in repo.remote_names():  # `git push URL`
        from foundry_git.git.remote import remote_at

        named = remote_at(repo, remote)
        remote = named.name if named else remote
    refusals = Push(repo, updates, remote, warn).refusals()
    if not refusals:
        return
    from foundry_git.archive.shards import ARCHIVE_REFS

    refused = [refusal.finding for refusal in refusals if refusal.finding]
    hints = []
    if unknown := [finding for finding in refused if finding.verdict == "unknown"]:
        hints = _fetching_hints(repo, unknown[0]) if remote else [_sending_hint(unknown)]
    if remote and any(finding.verdict == "untested-merge" for finding in refused):
        hints.append(
            Hint("if git pull rebased it, undo that and merge instead", "git pull --no-rebase")
        )
    for ref, old, new in updates:
        if of_ref := [one.finding for one in refusals if one.finding and one.ref == ref]:
            where = shlex.join(
                ["--base", ref.removeprefix("refs/heads/"), "--remote", remote or "origin"]
            )
            if old and new and repo.find(old) and profile_changes_between(repo, old, new):
                where += f" --profile {_profile_for_profiles(repo, old)}"
            hints += hints_for(of_ref, f"git foundry run --from {short(new)} {where}")
    ours = {ref for ref, _, _ in refusals if ref.startswith("refs/foundry")}
    if shards := {ref for ref in ours if ref.startswith(ARCHIVE_REFS)}:
        hints.append(Hint("change the archive only with git foundry archive and forget"))
    if ours - shards:
        hints.append(
            Hint("leave refs/foundry/ out of the push; to send a run", "git foundry share RUN")
        )
    hints = hints or [Hint("git fetch, and put your work on top of the branch as it is")]
    lines = (f"{ref}: {finding or one_line(reason)}" for ref, reason, finding in refusals)
    error = PushRefused("\n".join(["this push is refused", *lines]), *hints)
    error.commits = refused
    raise error


def _sending_hint(unknown: list[Finding]) -> Hint:
    commands = dict.fromkeys(f"git foundry share {f.run}" for f in unknown if f.run)
    return Hint("send what is missing first", " && ".join(commands) or "git fetch --unshallow")


def _fetching_hints(repo: Repo, missing: Finding) -> list[Hint]:
    # A commit that is on its way to a fork has its run where the commit came from.
    query = ("--count=1", "--format=%(refname:lstrip=2)", "--contains", missing.oid, "refs/remotes")
    source = repo.git.text("for-each-ref", *query).partition("/")[0] or home_remote(repo)
    hints = [Hint("to fetch the runs", f"git foundry fetch --remote {shlex.quote(source)}")]
    if repo.shallow_commits():
        hints.append(Hint("to fetch the history", "git fetch --unshallow"))
    return hints


def _profile_for_profiles(repo: Repo, commit: Oid) -> str:
    """Name a profile that may change .foundry/."""
    from foundry_git.profile.resolve import UNRESOLVED, committed_profiles, read_profiles

    with suppress(*UNRESOLVED):
        for name, found in read_profiles(committed_profiles(repo, commit), Place("")).items():
            if not isinstance(found, FoundryError) and found.allow_profile_changes:
                return name
    return "ONE-WITH-allowProfileChanges"
