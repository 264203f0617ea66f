"""`run --after`: a run that builds on another, which has not landed."""

from typing import NamedTuple

from foundry_git.base.errors import Hint, Usage
from foundry_git.base.ids import Oid, short
from foundry_git.git.remote import Remote
from foundry_git.landing.stack import stacked_on
from foundry_git.lineage.trust import Trust
from foundry_git.plan.candidate import MessageSet
from foundry_git.plan.head import fork_command
from foundry_git.plan.kinds.land import land_step, target_branch
from foundry_git.plan.stack import RunStacked, is_on_its_target
from foundry_git.plan.state import State
from foundry_git.runs.runs import Runs
from foundry_git.sharing.branches import Branch
from foundry_git.sharing.open_run import Opened, open_run
from foundry_git.sharing.share import not_shared
from foundry_git.steering.sealing import (
    PARAMS,
    Draft,
    Drafting,
    draft_on,
    find_run,
    join,
    plan_inputs,
    seal_draft,
    with_story,
)
from foundry_git.store.events import Fact
from foundry_git.store.pins import pin

_INPUTS = ("story", "profile", "overlay", PARAMS, "source", "parent")


class Footing(NamedTuple):
    """Where a new run starts: its plan comes from the target, and its base may be a candidate."""

    branch: Branch
    draft: Draft
    base: Oid
    facts: list[Fact]


def open_parent(runs: Runs, run_id: str, remote: Remote | None) -> Opened:
    """A run on a shared one is shared through the same remote."""
    opened = open_run(runs, run_id, remote.name if remote else None)
    parent = opened.state.without_prediction()
    head, land = parent.head, land_step(parent.plan)
    if land is None or (land.owns_branch and not land.merged_into):
        raise Usage(
            f"run {run_id} lands on no branch that another run could follow it to",
            "leave out --after",
            Hint(
                "to start from its candidate all the same",
                f'git foundry run "what to do" --base {short(head.candidate)}',
            ),
        )
    if not (head.can_go_on or is_on_its_target(parent)):
        raise Usage(
            f"run {run_id} has ended ({head.outcome}), so its change will not land",
            Hint("to carry its work into a new run", fork_command(head)),
        )
    if remote and not (opened.remote or head.landed):
        raise not_shared("the new run", parent, remote)
    return Opened(runs, parent, opened.remote or remote)


def footing_on(parent: Opened, drafting: Drafting) -> Footing:
    runs, state, remote = parent
    branch = Branch(runs.repo, remote, target_branch(state.plan) or "")
    draft = draft_on(branch, drafting)
    tip = draft.plan.sealed_base
    if (target := target_branch(draft.plan)) != branch.name:
        raise Usage(
            f"run {state.head.id} is for {branch.name}, and this profile lands on {target}",
            "choose a profile with the same target, with --profile",
        )
    stacked = RunStacked(state.head.id, "working", tip, runs.repo.objects.commit(tip).tree)
    if not is_on_its_target(state):  # otherwise its first controller finds that out
        stacked = stacked_on(runs, Trust(runs, remote), remote, state, tip)
    return Footing(branch, draft, stacked.base, [stacked])


def is_trusted(parent: Opened) -> bool:
    """Whoever sealed a fetched run chose its target, so that branch gets the usual check."""
    runs, state, remote = parent
    return state.head.remote is None or Trust(runs, remote).is_own(state)


def seal_after(
    parent: Opened,
    story: str | None,
    message: str | None,
    *,
    run_id: str | None,
    drafting: Drafting,
) -> State:
    runs, _, remote = parent
    names, wanted = (*_INPUTS, "--after"), {"--after": parent.state.head.id}
    if known := find_run(runs, run_id, remote, names):
        draft = with_story(drafting(known.plan.sealed_base, known.plan.start_branch), story)
        return join(runs, known, plan_inputs(draft.plan, names) | wanted, remote)
    _, draft, base, facts = footing_on(parent, drafting)
    draft = with_story(draft, story)
    run_id = draft.choose_id(run_id)
    pin(runs.repo, run_id, lambda: base)
    facts += [MessageSet(message)] if message else []
    state = seal_draft(runs, run_id, draft, remote, facts, trusted=is_trusted(parent))
    return join(runs, state, plan_inputs(draft.plan, names) | wanted, remote)
