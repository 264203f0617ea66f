"""Judging a push, on either side. It writes nothing, fetches nothing and runs no step.

pygit2 and the journal are loaded only when a commit or a ref needs them.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from foundry_git.base.errors import FormatTooNew, Hint, Usage
from foundry_git.base.ids import Oid, short
from foundry_git.git.repo import Repo, branch_at, default_branch_name
from foundry_git.lineage import change
from foundry_git.lineage.acceptance import Accepted, Standing
from foundry_git.lineage.findings import Finding
from foundry_git.lineage.trusted_policy import Policies, Warn, default_tip, tips_under
from foundry_git.profile.policy import Policy
from foundry_git.store import locations

if TYPE_CHECKING:
    from foundry_git.lineage.foundry_ref_check import RefRules
    from foundry_git.lineage.run_index import RunIndex

_HEADS = "refs/heads/"
_OID = "[0-9a-f]{40,64}"
# The local side of a pre-push line is what the user typed, which may hold spaces.
_PRE_PUSH = re.compile(rf".* (?P<new>{_OID}) (?P<ref>[^ ]+) (?P<old>{_OID})")
_PRE_RECEIVE = re.compile(rf"(?P<old>{_OID}) (?P<new>{_OID}) (?P<ref>[^ ]+)")
#: A refusal lists this many commits for each branch, and then stops looking.
MOST_REFUSED = 20


class Update(NamedTuple):
    ref: str
    old: Oid | None
    new: Oid | None


class Refusal(NamedTuple):
    ref: str
    reason: str
    finding: Finding | None = None


def parse_updates(text: str, *, server: bool) -> list[Update]:
    updates = []
    for line in filter(None, (line.removesuffix("\r") for line in text.split("\n"))):
        found = (_PRE_RECEIVE if server else _PRE_PUSH).fullmatch(line)
        if not found:
            raise Usage(
                f"this is not what Git gives that hook: {line[:200]!r}",
                Hint(
                    "pass the hook's input on unchanged; to check by hand",
                    "git foundry verify A..B",
                ),
            )
        old, new = (Oid(found[side]) if found[side].strip("0") else None for side in ("old", "new"))
        updates.append(Update(found["ref"], old, new))
    return updates


def pre_commit_update(repo: Repo, environ: Mapping[str, str]) -> Update | None:
    """Return the one ref that the pre-commit framework shows; None outside a push."""
    ref, remote = environ.get("PRE_COMMIT_REMOTE_BRANCH"), environ.get("PRE_COMMIT_REMOTE_NAME")
    new = environ.get("PRE_COMMIT_TO_REF") or environ.get("PRE_COMMIT_LOCAL_BRANCH")
    if not ref or not new:
        return None
    # Its FROM_REF may be any commit that the remote has, so it cannot supply the policy.
    old = repo.find(f"refs/remotes/{remote}/{ref.removeprefix(_HEADS)}")
    return Update(ref, old, repo.find(new, "object") or repo.commit(new))


class Push:
    def __init__(self, repo: Repo, updates: list[Update], remote: str | None, warn: Warn) -> None:
        """Take a push that goes to `remote`; None means that this repository receives it."""
        self._repo, self._remote = repo, remote
        self._updates = updates if remote else _through_aliases(repo, updates)
        self._policies = Policies(repo, warn)
        self._branches = _HEADS if remote is None else f"refs/remotes/{remote}/"
        self._arriving: dict[str, Oid] = {}

    def refusals(self) -> list[Refusal]:
        # Journals first, since a branch in the same push may rest on them.
        found = [*self._check_stored()]
        for update in self._updates:
            if update.ref.startswith(_HEADS):
                found += self._check_branch(update)
        return found

    def _check_stored(self) -> Iterator[Refusal]:
        for ref, old, new in self._updates:
            if not f"{ref}/".startswith("refs/foundry/"):
                continue
            try:
                reason = self._ref_rules.objection(ref, old, new)
            except FormatTooNew as cause:
                # A server must not take what it cannot check. A client leaves that to the server.
                reason = (
                    None if self._remote else f"{cause.message}; upgrade git foundry on the server"
                )
            if reason:
                yield Refusal(ref, reason)
            elif new and ref.startswith(locations.RUNS) and not self._ref_rules.is_removal(new):
                self._arriving[ref.removeprefix(locations.RUNS)] = new

    @cached_property
    def _ref_rules(self) -> "RefRules":
        from foundry_git.lineage.foundry_ref_check import RefRules

        return RefRules(self._repo, is_server=self._remote is None)

    def _check_branch(self, update: Update) -> Iterator[Refusal]:
        repo, (ref, old, new) = self._repo, update
        name = ref.removeprefix(_HEADS)
        # Git takes a sender's word for the old value of a ref that it deletes.
        if (new is None and self._remote is None) or (old and not repo.find(old)):
            old = repo.list_refs(self._branches + name).get(self._branches + name)
        protection = self._protection(name, old)
        if protection is None:
            return
        trusted, policy = protection
        strict = policy.require == "all"
        if new is None:
            if strict:
                yield Refusal(ref, 'under require = "all", a protected branch may not be deleted')
            return
        # What some other branch of the server holds has been checked by nobody.
        since = old or trusted
        line = change.first_parent_line(repo, since, new) if strict else []
        if strict and update.old and update.old not in (line[-1].parents[:1] if line else [new]):
            yield Refusal(ref, rewrites(update.old))
            return
        claims = (c for c in change.between(repo, since, new) if c.runs or c.cut)
        # The first push has no branch before it, so it is taken as the history that it shows.
        accepted = Accepted(repo, self._protected(trusted) if trusted else [[new]], since)
        joining, refused = {commit.oid for commit in line} if old else set(), 0
        for commit in {commit.oid: commit for commit in (*line, *claims)}.values():
            from foundry_git.lineage.verdicts import judge

            standings = accepted.standings(commit, as_first_parent=commit.oid in joining)
            rules = [(one, self._policies.at(one.trusted, quietly=True)) for one in standings]
            finding = judge(self._index, commit, rules or [(Standing(trusted), policy)])
            finding = replace(finding, required=True)
            if finding.refused:
                yield Refusal(ref, finding.reason, finding)
                if (refused := refused + 1) == MOST_REFUSED:
                    return

    def _protected(self, target: Oid) -> Iterator[list[Oid]]:
        """Yield the protected branches as they are before this push."""
        repo, default, places = self._repo, self._default_name, [self._branches]
        # What goes to a fork was accepted in the repository that our default branch follows.
        if self._remote and (followed := repo.config(f"branch.{default}.remote")):
            places.append(f"refs/remotes/{followed}/")
        for name in self._policies.protected(default, self._default, target):
            yield tips_under(repo, dict.fromkeys(places), name)

    def _protection(self, name: str, old: Oid | None) -> tuple[Oid | None, Policy] | None:
        """Return the commit whose policy protects the branch, and that policy; None if none."""
        policies, default = self._policies, self._default
        tips: list[Oid | None] = [tip for tip in (old, default) if tip] or [None]
        listing = [
            tip
            for tip in tips
            if policies.at(tip, quietly=True).protects(name, default=self._default_name)
        ]
        if not listing:
            return None
        policy = policies.at(listing[0])
        # A branch cut from an old commit does not escape what the default branch asks of it.
        if policies.at(listing[-1]).require == "all":
            policy = policy._replace(require="all")
        return listing[0], policy

    @cached_property
    def _default(self) -> Oid | None:
        name = self._default_name
        return default_tip(self._repo, self._branches, head=name and self._branches + name)

    @cached_property
    def _default_name(self) -> str | None:
        return guarded_default(self._repo, self._remote)

    @cached_property
    def _index(self) -> "RunIndex":
        from foundry_git.lineage.run_index import RunIndex

        return RunIndex(self._repo, arriving=self._arriving)


def guarded_default(repo: Repo, remote: str | None) -> str | None:
    """Name the default branch of the repository that takes the push (None: this one)."""
    return branch_at(repo, "HEAD") if remote is None else default_branch_name(repo, remote)


def _through_aliases(repo: Repo, updates: list[Update]) -> list[Update]:
    """Replace each symbolic ref by its target, which is the ref that a push moves."""
    targets: dict[str, str] = {}
    if updates:  # a mirror's refs would not fit in one command
        refs = [update.ref for update in updates] if len(updates) <= 200 else []
        rows = repo.git.text("for-each-ref", "--format=%(refname) %(symref)", "--", *refs)
        targets |= (row.partition(" ")[::2] for row in rows.split("\n"))
    return [update._replace(ref=targets.get(update.ref) or update.ref) for update in updates]


def rewrites(old: Oid) -> str:
    return (
        f'under require = "all", the branch may only grow, and {short(old)} is not among the first '
        "parents of its new tip"
    )
