"""`run --from`: a run that starts with a person's own commits."""

from foundry_git.base.errors import Hint, Usage
from foundry_git.base.ids import Oid
from foundry_git.git.commit_message import Wording
from foundry_git.git.merge import Replayed, replay
from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo
from foundry_git.git.squash import squashed, squashed_message
from foundry_git.landing.candidate_commit import own_commits, reworded, write_candidate
from foundry_git.landing.rebase import conflict_facts
from foundry_git.landing.returning_work import likely_builds
from foundry_git.lineage.protected_paths import refuse_protected
from foundry_git.plan.candidate import CandidateSet, MessageSet, check_takes_a_change
from foundry_git.plan.kinds.land import target_branch
from foundry_git.plan.kinds.work import Work, WorkSkipped
from foundry_git.plan.stack import stage_of
from foundry_git.plan.state import State
from foundry_git.runs.runs import Runs
from foundry_git.secrets.secrets import refuse_secrets
from foundry_git.sharing.branches import Branch, default_branch
from foundry_git.sharing.open_run import Opened
from foundry_git.steering.sealing import (
    PARAMS,
    Draft,
    Drafting,
    draft_on,
    find_run,
    join,
    plan_inputs,
    seal_draft,
)
from foundry_git.steering.start_after import Footing, footing_on, is_trusted
from foundry_git.store.events import Fact

#: Not the base, which is wherever the target's tip was at the first call.
_INPUTS = ("profile", "overlay", PARAMS, "source", "parent", "--after")


def seal_from(
    runs: Runs,
    revision: str,
    story: str | None,
    message: str | None,
    *,
    run_id: str | None,
    base: str | None,
    parent: Opened | None,
    remote: Remote | None,
    drafting: Drafting,
) -> State:
    repo = runs.repo
    source, names = repo.commit(revision), _INPUTS + ("story",) * (story is not None)
    given = {"source": source, "--after": parent.state.head.id if parent else None}
    if known := find_run(runs, run_id, remote, names):
        draft = drafting(known.plan.sealed_base, known.plan.start_branch)
        wanted = plan_inputs(draft.with_story(story or "-").plan, names)
        return join(runs, known, wanted | given, remote)
    branch, draft, tip, facts = (
        footing_on(parent, drafting) if parent else _at_target(repo, remote, base, drafting)
    )
    plan = draft.plan
    if parent and stage_of(parent.state) == "working":
        raise Usage(
            f"run {parent.state.head.id} has not finished its work, so no commit can follow it yet",
            Hint(command=f"git foundry status {parent.state.head.id}"),
        )
    check_takes_a_change(plan, is_own_work=False)
    fork_point = _fork_point(branch, tip, source, revision)
    merge = replay(repo, base=fork_point, candidate=source, onto=tip)
    if merge.tree == repo.objects.commit(tip).tree and not merge.conflicts:
        raise Usage(
            f"{revision} has no change that {branch} lacks; nothing was started",
            "name the branch with your commits; for the remote's copy of the target, add --remote",
        )
    refuse_protected(repo, plan, fork_point, source)
    commits = own_commits(repo.git, tip, source)
    messages = "\n".join([message or "", *(one.message for one in commits)])
    refuse_secrets(repo, plan, tip, merge.tree, messages)
    wording = squashed(commits)
    draft = draft.with_story(story or squashed_message(commits) or wording.message)
    run_id = draft.choose_id(run_id)
    wording = reworded(wording, message) if message else wording
    facts += [MessageSet(message)] if message else []
    facts += first_candidate(repo, run_id, tip, draft, merge, wording)
    # What is to be shipped has to be built, whoever wrote the change.
    skipped = (s.name for s in plan.steps_of(Work) if s.name not in likely_builds(plan))
    facts += [WorkSkipped(name, None, merge.tree) for name in skipped]
    facts += conflict_facts(repo, plan, {}, fork_point, merge) if merge.conflicts else []
    state = seal_draft(runs, run_id, draft, remote, facts, trusted=not parent or is_trusted(parent))
    return join(runs, state, plan_inputs(draft.plan, names) | given, remote)


def first_candidate(
    repo: Repo, run_id: str, base: Oid, draft: Draft, merge: Replayed, wording: Wording
) -> list[Fact]:
    repo.objects.sync_new(merge.tree, repo.objects.commit(base).tree)
    candidate = write_candidate(repo, run_id, draft.digest, merge.tree, base, wording)
    return [CandidateSet(candidate, merge.tree, merge.labels[1], str(repo.identity))]


def _at_target(repo: Repo, remote: Remote | None, base: str | None, drafting: Drafting) -> Footing:
    """The profile always comes from the target, and never from the person's branch."""
    branch = (
        default_branch(repo, remote)
        if base is None
        else Branch(repo, remote, repo.branch_of(base) or base)
    )
    draft = draft_on(branch, drafting)
    if base is None and (target := target_branch(draft.plan)) and target != branch.name:
        branch = Branch(repo, remote, target)
        draft = draft_on(branch, drafting)
    return Footing(branch, draft, draft.plan.sealed_base, [])


def _fork_point(branch: Branch, tip: Oid, source: Oid, revision: str) -> Oid:
    for _ in branch.remote.deepening(branch.name) if branch.remote else [None]:
        if found := branch.repo.git.ask("merge-base", tip, source):
            return Oid(found.decode().strip())
    hint = Hint("check the revision, and --base")
    if branch.repo.shallow_commits():
        hint = Hint("this clone is shallow", "git fetch --unshallow")
    raise Usage(f"{revision} shares no history with {branch}; nothing was started", hint)
