"""Starting runs: from a committed profile, or for a program that drives its own."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from foundry_git.base import codec, limits
from foundry_git.base.errors import Usage
from foundry_git.base.ids import Oid, digest_of
from foundry_git.base.reporter import Reporter
from foundry_git.base.text import typed_text
from foundry_git.git.names import as_branch, warn_if_ambiguous
from foundry_git.git.remote import Remote, named_remote
from foundry_git.lineage.change import holds_change
from foundry_git.plan.candidate import BaseReplaced, MessageSet, RunRebased
from foundry_git.plan.kinds.land import land_step, target_branch
from foundry_git.plan.plan import Plan
from foundry_git.plan.schedule import reword_command
from foundry_git.plan.state import State
from foundry_git.profile.params import Given
from foundry_git.runs.local_data import trusted_base
from foundry_git.runs.runs import Runs
from foundry_git.sharing.open_run import check_one_place
from foundry_git.sharing.remote_ids import skip_look
from foundry_git.steering.sealing import (
    PARAMS,
    Draft,
    Drafting,
    draft_plan,
    find_run,
    join,
    plan_inputs,
    seal_draft,
    warn_of_uncommitted,
    with_story,
)
from foundry_git.steering.start_after import open_parent, seal_after
from foundry_git.steering.start_from import seal_from
from foundry_git.store import local_flags

_PROFILE_INPUTS = ("story", "profile", "overlay", PARAMS, "base", "source", "parent", "--after")
#: Not the base: a program's run has no candidate, so any commit may ask for it.
_PROGRAM_INPUTS = ("story", "plan")


def seal(
    runs: Runs,
    story: str | None,
    *,
    run_id: str | None,
    profile: str | None,
    overlay: str | Path | None,
    base: str | None,
    remote_name: str | None,
    reporter: Reporter,
    source: str | None = None,
    message: str | None = None,
    after: str | None = None,
    params: Mapping[str, str] | None = None,
    local: bool = False,
) -> State:
    """Seal a plan, or find the run that has this id and was sealed from the same inputs."""
    check_one_place(remote_name, local=local)
    repo, remote = runs.repo, named_remote(runs.repo, remote_name)
    story = None if story is None else typed_text(story, "the story", limits.STORY_BYTES)
    message = None if message is None else typed_text(message, "the message", limits.MESSAGE_BYTES)
    if after is not None and base is not None:
        raise Usage("--after takes the base and the target from that run", "leave out --base")
    base = base and as_branch(repo, base)
    if source is not None:
        warn_if_ambiguous(repo, source)
    parent = None if after is None else open_parent(runs, after, remote)
    remote = parent.remote if parent else remote
    drafting = partial(
        draft_plan,
        repo,
        profile=profile,
        overlay=overlay,
        params=Given.of(params),
        remote=remote,
        reporter=reporter,
    )
    if source is not None:
        state = seal_from(
            runs,
            source,
            story,
            message,
            run_id=run_id,
            drafting=drafting,
            base=base,
            parent=parent,
            remote=remote,
        )
    elif parent:
        state = seal_after(parent, story, message, run_id=run_id, drafting=drafting)
    else:
        state = _seal_at(runs, base, story, message, run_id, remote, drafting, reporter)
    if local or run_id is None:
        skip_look(runs, state)
    if message not in (None, state.head.message):
        how = reword_command(state.head)
        reporter.warning(f"run {state.head.id} exists, and keeps its message; to change it: {how}")
    return state


def _seal_at(
    runs: Runs,
    base: str | None,
    story: str | None,
    message: str | None,
    run_id: str | None,
    remote: Remote | None,
    drafting: Drafting,
    reporter: Reporter,
) -> State:
    repo = runs.repo
    revision = "HEAD" if base is None else base
    commit = repo.commit(revision)
    branch, vouched = repo.branch_of(revision) or repo.branch_of("HEAD"), True
    known = find_run(runs, run_id, remote, _PROFILE_INPUTS)
    if branch is None and known:
        # A detached clone carries on from the run's own branch. Whoever sealed the run chose that
        # one, so only the remote's default branch counts as this clone's choice too.
        branch = known.plan.start_branch
        vouched = branch is None or (remote is not None and branch == remote.default_branch())
    if known and accounts_for(runs, known, revision=revision, commit=commit, branch=branch):
        # That base is the run's word and not this clone's choice, so it earns no trust here.
        commit, vouched = known.plan.sealed_base, False
    draft = with_story(drafting(commit, branch), story)
    more = [MessageSet(message)] if message else []
    with ThreadPoolExecutor(1) as beside:  # `git status` looks at every file, so seal meanwhile
        if base is None:
            warned = beside.submit(warn_of_uncommitted, repo, reporter, only_the_profile=False)
        state = known or seal_draft(runs, draft.choose_id(run_id), draft, remote, more)
    if base is None:
        warned.result()
    state = join(runs, state, plan_inputs(draft.plan, _PROFILE_INPUTS), remote)
    if vouched and state.plan == draft.plan:  # this clone would have sealed it itself
        run_id, digest = state.head.id, state.head.plan_digest
        runs.ledger.set_flag(run_id, local_flags.TRUSTED_PLAN, digest)
        runs.ledger.set_flag(run_id, trusted_base(digest, commit), "sealed")
    return state


def create(
    runs: Runs,
    story: str,
    *,
    run_id: str | None,
    plan: Any,
    remote_name: str | None,
    base: Oid | None = None,
    local: bool = False,
) -> State:
    """A run whose plan is the caller's own JSON, or the run with this id, story and plan."""
    check_one_place(remote_name, local=local)
    custom = msgspec.json.decode(codec.encode_user_json(plan, "the plan"))
    remote = named_remote(runs.repo, remote_name)
    base = base or runs.repo.commit("HEAD")
    draft = Draft(Plan(digest_of(b""), base, custom=custom), {}).with_story(story)
    state = find_run(runs, run_id, remote, _PROGRAM_INPUTS) or seal_draft(
        runs, draft.choose_id(run_id), draft, remote
    )
    state = join(runs, state, plan_inputs(draft.plan, _PROGRAM_INPUTS), remote)
    if local or run_id is None:
        skip_look(runs, state)
    return state


def accounts_for(
    runs: Runs, state: State, *, revision: str, commit: Oid, branch: str | None
) -> bool:
    """Whether the run itself explains why `revision`, on `branch`, is now at `commit`."""
    repo, plan, head = runs.repo, state.plan, state.head
    if commit == plan.sealed_base or branch not in (plan.start_branch, target_branch(plan)):
        return False
    events = runs.ledger.events(head.id, after=0, until=head.seq) if plan.steps else ()
    moves = (event.fact for event in events if isinstance(event.fact, RunRebased | BaseReplaced))
    if any(move.base == commit for move in moves):
        return True
    # A landing that was cut short may have moved the branch without recording that.
    land = land_step(plan)
    if land is None or not (head.landed or land.name in head.reserved):
        return False
    if commit == head.candidate:
        return True
    if revision != "HEAD" and repo.branch_of(revision) is None:  # a tag or an id does not move
        return False
    if repo.is_ancestor(head.candidate, commit):
        return True
    # A pull request that was squashed, which the run has yet to notice.
    awaits_merge = head.steps[land.name].status == "waiting"
    return awaits_merge and holds_change(repo, head, commit)
