"""Finding the commit that a run's branch was merged as, and deleting a branch that has served."""

from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from foundry_git.base import failpoints
from foundry_git.base.errors import FoundryError, Hint, NotAccepted, Usage
from foundry_git.base.ids import Oid, short
from foundry_git.base.text import some_of
from foundry_git.git.bulk import Move
from foundry_git.git.merge import replay
from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo
from foundry_git.landing.pulls import pulls_of
from foundry_git.lineage.commits import between, holds_change, patch_ids, read_commit
from foundry_git.plan.head import Head
from foundry_git.plan.kinds.land import Land, is_unmerged, land_step
from foundry_git.plan.state import State, resume_command
from foundry_git.sharing.branches import Branch

if TYPE_CHECKING:
    from foundry_git.forges.forge import PullRequest

#: A forge that merges by rebase writes each commit within this time of the one before.
_MOMENT_S = 2


class Merge(NamedTuple):
    commit: Oid
    #: Why a person must say whether this is the commit, if one must.
    doubt: str | None = None


class Landing:
    """The branch that a run has pushed, and the one that it is to be merged into."""

    def __init__(self, repo: Repo, remote: Remote | None, state: State) -> None:
        step, pushed = land_step(state.plan), state.head.landing.branch
        assert step and step.merged_into and pushed
        self.repo, self.head, self.step, self.pushed = repo, state.head, step, pushed
        self.state = state
        self.branch = Branch(repo, remote, step.branch_for(state.head.id))
        self.target = Branch(repo, remote, step.merged_into)

    def base_of(self, tip: Oid, target_tip: Oid) -> Oid | None:
        """Return the last commit of the target that the branch has, once it is at `tip`."""
        self.target.line_since(self.pushed.base, target_tip)  # these deepen a shallow clone
        self.branch.line_since(self.pushed.base, tip)
        found = self.repo.git.ask("merge-base", target_tip, tip)
        return Oid(found.decode().strip()) if found else None

    def merged_whole(self, tip: Oid, merged: Oid) -> bool:
        """Tell whether the commit `merged` has all that the branch has at `tip`."""
        base = self.base_of(tip, merged)
        if base in (None, tip):
            return base == tip
        assert base is not None
        tree, conflicts, _ = replay(self.repo, base=base, candidate=tip, onto=merged)
        return not conflicts and tree == self.repo.objects.commit(merged).tree

    def was_emptied_by_a_rebase(self) -> bool:
        """Tell whether nothing is left to merge, since the base has all that was pushed before."""
        head = self.head
        if head.candidate != head.base or not head.landing.pushed:
            return False
        return self.merged_whole(head.landing.pushed[0], head.base)

    def by_forge(self, pull: "PullRequest") -> Merge | None:
        """Return the commit that the forge names, if that is on the target. Otherwise ask Git."""
        commit, target, pushed = pull.merged_commit, self.target, self.pushed
        if commit and target.holds(commit, target.tip()):
            return Merge(commit)
        if pull.state != "merged" or pull.target != target.name:
            return self._pushed_by_hand() if pull.head == pushed.tip else None
        if target.remote:
            target.remote.look(target.ref, again=True)  # it may have been merged since that fetch
        if commit and target.holds(commit, target.tip()):
            return Merge(commit)
        # GitLab names no commit when it rebases the branch and then fast-forwards.
        merge = self.by_git()
        if merge and pull.head not in (self.branch.tip(), pushed.tip):
            return Merge(merge.commit, "the branch had commits that the run has not seen")
        return merge

    def _pushed_by_hand(self) -> Merge | None:
        """Find the branch's own commits on the target, where Gitea does not notice them."""
        pushed, tip = self.pushed, self.target.tip()
        if tip is None or pushed.base in (tip, pushed.tip):
            return None  # nothing has landed, or the branch has no commits
        has_more = self.branch.tip() not in (None, pushed.tip)
        if has_more or not self.repo.is_ancestor(pushed.tip, tip):
            return None
        commit = self._holding(pushed.tip, self.target.line_since(pushed.base, tip))
        return Merge(commit) if commit else None

    def by_git(self) -> Merge | None:
        """Find the earliest commit on the target's own line that holds the whole change."""
        head, pushed, tip = self.head, self.pushed, self.target.tip()
        if tip is None:
            return None
        has_base = self.target.holds(head.base, tip)  # not if the branch was rewritten
        if head.candidate == head.base:
            return Merge(head.candidate) if has_base and head.landed else None
        # The base may show through a merged side branch while the line itself is still cut short.
        line = self.target.line_since(head.base, tip)
        if not line:
            return None
        now = self.branch.tip() if self.step.owns_branch else pushed.tip
        last_known = now or pushed.moved_to or pushed.tip
        found = None
        is_another = last_known != head.candidate and not pushed.lacks_edits
        if is_another and _is_its_branch(self.repo, head, last_known):
            found = self._holding(last_known, line)
        is_exact = bool(found and now) or now == head.candidate
        found = found or self._holding_candidate(line)
        if found is None:
            return self._naming_the_run(line)
        return Merge(found, None if is_exact else self._why_partial(found, line))

    def _holding(self, tip: Oid, line: list[Oid]) -> Oid | None:
        """Find where the branch at `tip` came in: whole, squashed, or as the last of several."""
        repo = self.repo
        if repo.is_ancestor(tip, line[-1]):
            later = repo.git.text("rev-list", "--ancestry-path", f"{tip}..{line[-1]}").split()
            return next((oid for oid in line if oid in {tip, *later}), None)
        base = self.base_of(tip, line[-1])
        for first in self._touching(base, tip, line) if base else ():
            assert base is not None
            before = repo.objects.commit(first).parents[0]
            tree, conflicts, _ = replay(repo, base=base, candidate=tip, onto=before)
            if conflicts or tree == repo.objects.commit(before).tree:
                continue
            for oid in line[line.index(first) :]:
                if repo.objects.commit(oid).tree == tree:
                    return oid
        return None

    def _holding_candidate(self, line: list[Oid]) -> Oid | None:
        repo, head = self.repo, self.head
        if repo.is_ancestor(head.candidate, line[-1]):
            return self._holding(head.candidate, line)
        touching = self._touching(head.base, head.candidate, line)
        found = next((oid for oid in touching if holds_change(repo, head, oid)), None)
        return found or (self._holding(head.candidate, line) if self.pushed.was_edited else None)

    def _touching(self, base: Oid, tip: Oid, line: list[Oid]) -> list[Oid]:
        """List the commits of `line` that touch what the change from `base` to `tip` touches."""
        paths = [f":(literal){path}" for path in self.repo.changed_paths(base, tip)[:100]]
        commits = f"{self.head.base}..{line[-1]}"
        touching = set(
            self.repo.git.text("rev-list", "--first-parent", commits, "--", *paths).split()
        )
        return [oid for oid in line if oid in touching and self.repo.objects.commit(oid).parents]

    def _naming_the_run(self, line: list[Oid]) -> Merge | None:
        """Find a commit with the run's trailers, which every version of its change has had."""
        repo, head = self.repo, self.head
        for oid in (
            self._touching(head.base, head.candidate, line) if self.pushed.was_edited else ()
        ):
            commit = read_commit(repo, oid)
            if head.id not in commit.runs:
                continue
            earlier = [read_commit(repo, one) for one in head.landing.pushed[:1]]
            ids = patch_ids(repo, [(c.parents[0], c.oid) for c in (commit, *earlier) if c.parents])
            if all(ids.get(one.oid) != ids.get(oid) for one in earlier):
                return Merge(oid, "it names the run, but may be an earlier version of its change")
        return None

    def _why_partial(self, found: Oid, line: list[Oid]) -> str | None:
        """Say why a merge by rebase may have gone on after that commit, if it may have."""
        following = line[line.index(found) + 1 :][:1]
        if not following or len(self.repo.objects.commit(found).parents) > 1:
            return None
        commit, after, own = (
            read_commit(self.repo, oid) for oid in (found, following[0], self.head.candidate)
        )
        if self.head.id not in commit.runs and commit.subject != own.subject:
            return None  # only a squash writes a new message, and that is one commit
        if len(after.parents) > 1 or set(after.runs) - {self.head.id}:
            return None
        rows = self.repo.git.text(
            "rev-list", "--no-walk", "--no-commit-header", "--format=%ct %ce %cn", found, after.oid
        )
        (time, committer), (other_time, other) = (row.split(" ", 1) for row in rows.split("\n"))
        if committer != other or abs(int(time) - int(other_time)) > _MOMENT_S:
            return None
        return f"the same committer wrote {short(after.oid)} in the same moment"


def _is_its_branch(repo: Repo, head: Head, tip: Oid) -> bool:
    """Tell whether a commit of the run's own is among those that lead from its base to `tip`."""
    assert head.landing.branch is not None
    commits = between(repo, head.landing.branch.base, tip)
    return any(head.id in commit.runs and head.plan_digest in commit.plans for commit in commits)


def merge_of(repo: Repo, remote: Remote | None, state: State) -> Merge | None:
    """Return the merge that the run has yet to record. Without the forge's word, Git decides."""
    if not is_unmerged(state.head):
        return None
    landing, known = Landing(repo, remote, state), state.head.landing.pull
    with suppress(NotAccepted):
        if known and (pulls := pulls_of(remote, state)):
            return landing.by_forge(pulls.recent(known.number))
    return landing.by_git()


def find_merge(repo: Repo, remote: Remote | None, state: State) -> Oid | None:
    """Return the commit that the run's branch is merged as, if that is certain. Write nothing."""
    merge = merge_of(repo, remote, state)
    return merge.commit if merge and not merge.doubt else None


def check_not_merged(repo: Repo, remote: Remote | None, state: State) -> None:
    """Raise if the run's pull request is merged. Call this before its candidate changes."""
    if merge := merge_of(repo, remote, state):
        raise Usage(
            f"the change of run {state.head.id} is merged as {short(merge.commit)}, so its "
            "candidate stays as it is",
            Hint(command=resume_command(state)),
        )


def _spent_landing(state: State) -> Land | None:
    """Return the land step, if the run has pushed a branch of its own that it needs no more."""
    head, step = state.head, land_step(state.plan)
    is_over = head.landing.is_merged or head.outcome in ("cancelled", "undone")
    return step if step and step.owns_branch and head.landing.branch and is_over else None


def delete_branches(repo: Repo, remote: Remote | None, states: list[State]) -> None:
    """Delete the branches of merged or cancelled runs, but none that holds anyone else's work.

    A branch that stays does no harm, so a failure is only a warning.
    """
    named = {
        Branch(repo, remote, step.branch_for(state.head.id)): state
        for state in states
        if (step := _spent_landing(state))
    }
    try:
        if remote and named:
            remote.look(*(branch.ref for branch in named))
        found = ((branch, branch.tip()) for branch in named)
        # Anyone who can push can write a journal that names any branch, so the commits must agree.
        tips = {b: tip for b, tip in found if tip and _is_its_branch(repo, named[b].head, tip)}
        spent = {b.ref: tip for b, tip in tips.items() if _is_spent(b, named[b], tip)}
        if kept := [branch.name for branch in tips if branch.ref not in spent]:
            repo.warn(f"not deleted, since someone else has pushed there: {some_of(kept)}")
        if not spent:
            return
        failpoints.reach("branch.deleting")
        if remote:
            remote.push_many({ref: Move(tip, None) for ref, tip in spent.items()})
        for ref, tip in () if remote else spent.items():
            if not repo.git.text("for-each-ref", "--format=%(worktreepath)", ref):
                repo.refs.run("update-ref", "--no-deref", "-d", ref, tip)
        failpoints.reach("branch.deleted")
    except FoundryError as error:
        repo.warn(f"a branch that is no longer needed was not deleted: {error.message}")


def _is_spent(branch: Branch, state: State, tip: Oid) -> bool:
    """Tell whether the run itself pushed `tip`, or the merge has all that is there."""
    head, landing = state.head, Landing(branch.repo, branch.remote, state)
    if tip in (landing.pushed.candidate, head.candidate):
        return True
    return head.landing.is_merged and landing.merged_whole(tip, head.candidate)
