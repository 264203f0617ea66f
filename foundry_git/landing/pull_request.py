"""Keeping a pull request moving: opening it, and acting on its news. All of it needs the lease."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from foundry_git.base import failpoints, limits
from foundry_git.base.errors import Hint, MergeUnclear, ProfileChanged, Usage
from foundry_git.base.ids import Oid, short
from foundry_git.base.reporter import Reporter
from foundry_git.base.text import one_line, storable
from foundry_git.landing.merges import Landing, Merge, delete_branches
from foundry_git.landing.news import Asked, Outdated, Pushed, Unopened, look, standing, web_address
from foundry_git.landing.pulls import pulls_of
from foundry_git.landing.pushed_edits import take_push
from foundry_git.landing.rebase import (
    paths_by_work_step,
    rebase_run,
    recheck_plan,
    returning,
    steps_to_tell,
    warn_of_other_trees,
)
from foundry_git.lineage.commits import same_patch
from foundry_git.lineage.trust import Trust
from foundry_git.plan.candidate import reopening
from foundry_git.plan.events import RunReopened
from foundry_git.plan.head import KnownPull, fork_command
from foundry_git.plan.kinds.checkpoint import CheckpointWithdrawn, change_checkpoints
from foundry_git.plan.kinds.land import (
    BranchMoved,
    PullSeen,
    ReviewTaken,
    RunMerged,
    forge_of,
    is_unmerged,
)
from foundry_git.plan.state import State, next_action
from foundry_git.secrets.secrets import masked_feedback
from foundry_git.sharing.session import Session
from foundry_git.store.events import Fact
from foundry_git.store.state import Problem

if TYPE_CHECKING:
    from foundry_git.forges.forge import Feedback, PullRequest

#: Given why the run has stopped, if it has, return a title and a body for that pull request.
Describe = Callable[[State, Problem | None, "PullRequest | None"], tuple[str, str]]


def follow(
    session: Session, trust: Trust, reporter: Reporter, describe: Describe, *, may_rebase: bool
) -> bool:
    """Act on the most urgent news. Return whether the run may now have something else to do."""
    state = session.state
    match news := look(session.runs, session.remote, state, may_rebase=may_rebase, to_act=True):
        case Merge():
            record_merge(session, trust, reporter, news)
        case Unopened(found):
            return _open(session, trust, reporter, describe, found)
        case Pushed(tip):
            if state.head.landing.branch and state.head.landing.branch.moved_to != tip:
                session.append(BranchMoved(session.pin(lambda: tip)))
            if forge_of(state):
                take_push(session, trust, reporter, tip)
        case Asked(feedback):
            for one in feedback:
                _take_feedback(session, reporter, one)
        case Outdated(tip, why):
            reporter.note(f"the pull request must be rebased: {why}")
            return rebase_run(session, trust, reporter, tip)
        case KnownPull():
            before = state.head.landing.pull
            if news != before:
                session.append(PullSeen(news))
            return before is not None and news.state != before.state
    return news is not None


def _open(
    session: Session,
    trust: Trust,
    reporter: Reporter,
    describe: Describe,
    pull: "PullRequest | None",
) -> bool:
    """Record the pull request from the run's branch, and open it first if there is none."""
    state, pulls = session.state, pulls_of(session.remote, session.state)
    assert pulls is not None
    landing, described = Landing(session.repo, session.remote, state), None
    names = landing.branch.name, landing.target.name
    if pull is None:
        if merge := landing.by_git():
            record_merge(session, trust, reporter, merge)
            return True
        if landing.branch.tip() is None:  # as when the run has been shared since it landed
            session.append(*reopening(state))
            return True
        session.flush_and_push()  # of two workers, only the one that has the lease gets past this
        title, body = describe(state, None, None)
        failpoints.reach("pull.opening")
        pull, described = pulls.forge.open(*names, title, body), standing(state, None)
        failpoints.reach("pull.opened")
        reporter.note(f"opened pull request {pull.number}")
    known = KnownPull(pull.number, web_address(pull.url), pull.state, described=described)
    session.append(PullSeen(known))
    return described is None


def update_description(session: Session, describe: Describe, problem: Problem | None) -> None:
    """Have the pull request say how the run stands, unless it does."""
    state, known = session.state, session.head.landing.pull
    if not (known and known.state == "open" and is_unmerged(state.head)):
        return
    pulls, now = pulls_of(session.remote, state), standing(state, problem)
    if pulls is None or known.described == now:
        return
    session.flush_and_push()
    pull = pulls.forge.get(known.number)
    title, body = describe(state, problem, pull)
    if (title, body) != (pull.title, pull.body):
        failpoints.reach("pull.updating")
        pulls.forge.update(pull.number, body=body, title=None if title == pull.title else title)
        failpoints.reach("pull.updated")
    session.append(PullSeen(replace(known, described=now)))


def _take_feedback(session: Session, reporter: Reporter, feedback: "Feedback") -> None:
    """Send it to the work step. One write records both that and the review's id."""
    state, by = session.state, storable(one_line(feedback.author))
    plan, head = state.plan, state.head
    parts = [f"{by} asks for changes on the pull request.", feedback.text.strip()]
    for comment in feedback.lines:
        place = comment.path if comment.line is None else f"{comment.path}:{comment.line}"
        parts.append(f"{place} ({comment.author}):\n{comment.text.strip()}")
    text = masked_feedback(session.repo, state, storable("\n\n".join(filter(None, parts))))
    if len(data := text.encode()) > limits.MESSAGE_BYTES:
        text = data[: limits.MESSAGE_BYTES - 100].decode(errors="ignore") + "\n[The rest is cut.]"
    if head.work.question:
        told = [next_action(plan, head).steps[0].name]
    else:
        paths = [comment.path for comment in feedback.lines]
        told = steps_to_tell(plan, paths_by_work_step(session.runs, head.id), paths)
    taken = ReviewTaken(feedback.id, by)
    session.append(*reopening(state), taken, *returning(plan, told, "reply", text))
    reporter.note(f"{by} asks for changes")


def record_merge(session: Session, trust: Trust, reporter: Reporter, merge: Merge) -> None:
    """Make the merged commit the candidate, and delete the run's branch."""
    repo, state, head, merged = session.repo, session.state, session.head, merge.commit
    landing = Landing(repo, session.remote, state)
    if merge.doubt:
        raise MergeUnclear(
            f"{short(merged)} may not be the commit that {landing.branch.name} was merged as: "
            f"{merge.doubt}; the run went no further",
            Hint(
                f"name the last commit that the merge put on {landing.target.name}",
                f"git foundry resolve {head.id} {landing.step.name} --merged-as COMMIT",
            ),
            Hint("or, to propose what the target still lacks", fork_command(head)),
        )
    landing.target.line_since(head.base, merged)  # a shallow clone needs its parent
    commit = repo.objects.commit(merged)
    base = head.base if merged == head.candidate else commit.parents[0]
    is_one = merged == head.candidate or commit.parents[1:] or same_patch(repo, head, base, merged)
    tip = landing.branch.tip() if landing.step.owns_branch else None
    may_have_more = landing.pushed.lacks_edits or tip == head.candidate
    if may_have_more and not landing.merged_whole(head.candidate, merged):
        reporter.warning(
            f"{short(merged)} was merged without the run's last changes. To propose them: "
            f"git foundry run --from {short(head.candidate)}"
        )
    session.pin(lambda: merged)
    trust.chose_base(state, base)
    facts: list[Fact] = [RunReopened()] if head.outcome else []
    facts.append(RunMerged(base, merged, commit.tree, is_last_of_several=not is_one))
    again = "" if commit.tree == head.tree else "; its tree differs, so tests and approvals repeat"
    if not again and repo.changed_paths(head.base, base):
        steps = change_checkpoints(state.plan, before=landing.step.name)
        facts += [CheckpointWithdrawn(one.name) for one in steps if head.has_succeeded(one.name)]
        again = "; its base differs, so approvals repeat" if steps else ""
    try:
        facts += recheck_plan(repo, state, landing.target, base)
    except ProfileChanged:  # the merge has happened all the same; the gate keeps it from shipping
        reporter.warning(f"{short(merged)} will not verify: the profile changed before its merge")
    session.append(*facts)
    reporter.note(f"the change is merged as {short(merged)}{again}")
    if state.plan.regenerate and base != head.base:
        reporter.warning(f"its change was generated from {short(head.base)}, not {short(base)}")
    warn_of_other_trees(session.state, reporter)
    if tip:
        session.flush_and_push()  # first, since other clones may need the branch to see the merge
        delete_branches(repo, session.remote, [session.state])


def named_merge(landing: Landing, revision: str) -> Merge:
    """Return the merge that a person has named. Raise unless it is a new commit of the target."""
    tip, base = landing.target.tip(), landing.pushed.base
    line: list[Oid] = landing.target.line_since(base, tip) if tip else []
    if (commit := landing.repo.find(revision.strip())) and commit in line:
        return Merge(commit)
    raise Usage(
        f"{revision[:100]!r} is not a commit that {landing.target} has gained since {short(base)}; "
        "nothing was recorded",
        Hint("to see those", f"git log --first-parent {short(base)}..{short(tip or base)}"),
    )
