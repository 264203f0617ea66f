"""The protected branches as they are now: on a remote, or as this clone knows them."""

from collections.abc import Iterator
from functools import cached_property

from foundry_git.archive.shards import ARCHIVE_REFS
from foundry_git.base.ids import Oid
from foundry_git.git.remote import Remote
from foundry_git.git.repo import USUAL_BRANCHES, Repo, default_branch_name, home_remote
from foundry_git.lineage import change, trusted_policy
from foundry_git.lineage.acceptance import Accepted, Standing
from foundry_git.lineage.trusted_policy import Policies, Warn
from foundry_git.plan.kinds.checkpoint import Checkpoint
from foundry_git.plan.kinds.land import land_step
from foundry_git.plan.state import State
from foundry_git.sharing.branches import Branch
from foundry_git.store import locations


class ProtectedBranches:
    def __init__(self, repo: Repo, remote: Remote | None, warn: Warn) -> None:
        self._repo, self._remote, self._warn = repo, remote, warn
        self._known: dict[str, list[Oid]] = {}

    def as_accepted(self, state: State) -> Iterator[Standing]:
        """Yield how each protected branch that holds a run's candidate stood when it took it."""
        head = state.head
        # From the base, not the parent: with no work step they differ, and it may list the signer.
        commit = change.read_commit(self._repo, head.candidate)._replace(parents=(head.base,))
        since = head.base if head.base != head.candidate else None
        return Accepted(self._repo, self.tips(commit.oid), since).standings(commit)

    def in_retrospect(self, state: State, step: Checkpoint) -> Iterator[Standing]:
        """Yield the standings by which an approval is judged once its run has ended."""
        repo, head = self._repo, state.head
        first = None
        for standing in self.as_accepted(state):
            first = first or standing
            yield standing
        approval = head.steps[step.name].approval
        copies = self.tips_of(self.default) if self.default else []
        if first is None:
            yield Standing(next(iter(copies), head.base))
        elif copies and approval and not lands_with_the_commit(state, step):
            # It came after the commit, and so may its signer have.
            tip = next((at for at in copies if repo.is_ancestor(head.candidate, at)), copies[0])
            until = f"--min-age={int(first.time_for(repo, approval.time).timestamp())}"
            if then := repo.git.text("rev-list", "-1", "--first-parent", until, tip, "--"):
                yield first._replace(trusted=Oid(then))

    def tips(self, wanted: Oid, target: Oid | None = None) -> Iterator[list[Oid]]:
        """Yield the tips of each protected branch's copies, deep enough to show `wanted`.

        `target` is the tip of the branch that it is about to land on, if it is.
        """
        remote = self._remote
        for name in self.names(target):
            tips = self.tips_of(name)
            if target and not remote and self._pushed_tip(name) == target:
                continue  # what our own copy has beyond that is yet to be pushed
            if remote and tips:
                remote.holds(name, tips[0], wanted)
            yield tips

    def names(self, target: Oid | None) -> list[str]:
        default = self.default
        tip = next(iter(self.tips_of(default)), None) if default else None
        return Policies(self._repo, self._warn).protected(default, tip, target)

    def tips_of(self, name: str) -> list[Oid]:
        """Return the remote's tip of a branch; with no remote, the copies that this clone has."""
        repo, remote = self._repo, self._remote
        if name not in self._known:
            if remote:
                self._known[name] = [*filter(None, [self._remote_tip(remote, name)])]
            elif name == self.default:
                self._known[name] = trusted_policy.known_default_tips(repo)
            else:
                self._known[name] = trusted_policy.known_tips(repo, name)
        return self._known[name]

    def _remote_tip(self, remote: Remote, name: str) -> Oid | None:
        """Return the remote's tip of a branch, fetching it only if it has moved."""
        branch = Branch(self._repo, remote, name)
        listed = self.listing[1].get(branch.ref)
        return listed if listed is None or listed in remote.known_branch_tips() else branch.tip()

    @cached_property
    def listing(self) -> tuple[str | None, dict[str, Oid]]:
        """The remote's default branch, and all the refs that a verdict may need."""
        prefixes = ("refs/heads/", locations.RUNS, ARCHIVE_REFS)
        if self._remote is None:
            return None, {}
        return self._remote.default_branch_and_refs(*(f"{prefix}*" for prefix in prefixes))

    def _pushed_tip(self, name: str) -> Oid | None:
        return self._repo.find(f"refs/remotes/{home_remote(self._repo)}/{name}")

    @cached_property
    def default(self) -> str | None:
        """The name of the default branch."""
        if self._remote is None:
            return default_branch_name(self._repo)
        names = filter(None, (self.listing[0], *USUAL_BRANCHES))
        return next(filter(self.tips_of, names), None)


def lands_with_the_commit(state: State, step: Checkpoint) -> bool:
    """Tell whether a checkpoint's approval is one that landing its run's change took."""
    land, head = land_step(state.plan), state.head
    return bool(land and step in state.plan.before(land.name) and head.candidate != head.base)
