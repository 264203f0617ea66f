"""What a reviewer should know before reading the diff, the gravest first."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import msgspec

from foundry_git.base.codec import ProblemSummary
from foundry_git.base.errors import GateFailed, Integrity, RemoteMismatch
from foundry_git.base.ids import short
from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo
from foundry_git.landing.own_change import forecast
from foundry_git.lineage.carried_approvals import why_not_carried
from foundry_git.lineage.evidence import check_evidence, unmatched_paths, why_not_recomputed
from foundry_git.lineage.gate import check_approvals
from foundry_git.lineage.signatures import shortfalls
from foundry_git.lineage.trust import Trust
from foundry_git.plan.candidate import for_other_trees, rebase_refusal
from foundry_git.plan.kinds.checkpoint import Checkpoint, waiting_checkpoint
from foundry_git.plan.kinds.land import always_rebases, land_step, target_branch
from foundry_git.plan.kinds.publish import Publish
from foundry_git.plan.kinds.test import Test
from foundry_git.plan.plan import Plan
from foundry_git.plan.schedule import has_work_left, next_gated, resume_command
from foundry_git.plan.stack import is_on_its_target
from foundry_git.plan.state import State
from foundry_git.plan.step import CommandStep
from foundry_git.profile.resolve import UNRESOLVED, resolve_again
from foundry_git.review.diffs import SUBMODULE, Diff
from foundry_git.review.file_warnings import about_files
from foundry_git.review.history import profile_keys
from foundry_git.review.timeline import Rebase, Timeline
from foundry_git.review.values import ReviewWarning
from foundry_git.runs.runs import Runs
from foundry_git.sharing.branches import Branch
from foundry_git.sharing.remotes import deciding_remote

_MOST_LINES = 1000  # that are listed as dropped


def find_warnings(
    runs: Runs, timeline: Timeline, diff: Diff, problem: ProblemSummary | None, *, fetch: bool
) -> Iterator[ReviewWarning]:
    """Yield every warning about the run, the gravest first."""
    repo, state = runs.repo, timeline.state
    if problem:
        yield ReviewWarning("stopped", f"The run stopped with {problem.code}", (problem.message,))
    yield from _about_gate(runs, state, fetch=fetch)
    yield from _about_rebases(repo, timeline.rebases, diff)
    yield from _about_carrying(repo, state)
    yield from _about_stack(runs, state)
    yield from _about_other_trees(state)
    yield from _about_publishing(repo, state)
    if state.head.can_go_on and (missing := (*shortfalls(repo, state.plan, state.plan_base),)):
        yield ReviewWarning("signers", "Signers are missing at the base", missing)
    yield from about_files(repo, state, diff.files)
    if not state.plan.is_external:
        yield from _about_plan(repo, state)
        yield from _about_target(runs, state, fetch=fetch)
    yield from _about_attempts(timeline)


def _about_plan(repo: Repo, state: State) -> Iterator[ReviewWarning]:
    plan, show = state.plan, f"git foundry plan {state.head.id}"
    if doubt := why_not_recomputed(repo, state, state.plan_base):
        message = "The plan cannot be derived here from the committed profile and its overlay"
        yield ReviewWarning("plan", message, (doubt,), show)
    if plan.overlay_digest:
        message = "An overlay changed the plan"
        if plan.baseline_ref:
            message += f", and pins the profile as it was at {short(plan.baseline_ref)}"
        try:
            changes = tuple(_differences(resolve_again(repo, plan, state.plan_base, None), plan))
        except UNRESOLVED:
            changes = tuple(
                f"{s.name} runs {s.run}" for s in plan.steps_of(CommandStep) if s.overlaid
            )
        yield ReviewWarning("overlay", message, changes)
    tests = [step for step in plan.steps_of(Test) if step.paths]
    if items := [f"{s.name}: {one}" for s in tests for one in unmatched_paths(repo, state, s)]:
        message = "Pathspecs match no file, so these tests are never skipped"
        yield ReviewWarning("unmatched-paths", message, tuple(items))
    if not plan.steps_of(Test):
        yield ReviewWarning("no-tests", "This profile has no test step")


def _differences(plain: Plan, plan: Plan) -> Iterator[str]:
    for key in ("setup", "keep", "protect"):
        yield from _changed(key, getattr(plain, key), getattr(plan, key))
    for key in ("isolation", "writable", "hide", "teardown"):
        yield from _changed(key, getattr(plain, key) or None, getattr(plan, key) or None)
    yield from _changed("setupFiles", plain.setup_files or (), plan.setup_files or ())
    for step in plan.steps:
        if before := plain.step(step.name):
            old, new = profile_keys(before), profile_keys(step)
            for key in (key for key in new if key != "overlaid"):
                yield from _changed(f"{step.name}: {key}", old.get(key), new[key])
        else:
            added, run = f"{step.name}: {step.kind} step added", step.commands().get("run")
            yield f"{added}, runs {run}" if run else added
    yield from (f"{step.name}: step left out" for step in plain.steps if not plan.step(step.name))
    # A pinned profile may land before the checkpoint that now comes first.
    order = [step.name for step in plan.steps if plain.step(step.name)]
    yield from _changed("order", [step.name for step in plain.steps if step.name in order], order)


def _changed(key: str, old: object, new: object) -> Iterator[str]:
    if old != new:
        before, now = (msgspec.json.encode(value).decode() for value in (old, new))
        yield f"{key} = {now} (was {before})"


def _about_other_trees(state: State) -> Iterator[ReviewWarning]:
    steps = state.head.steps
    if items := [
        f"{s.name} (tree {short(steps[s.name].made_for)})" for s in for_other_trees(state)
    ]:
        yield ReviewWarning("other-tree", "Done for another tree, and not done again", tuple(items))


def _about_carrying(repo: Repo, state: State) -> Iterator[ReviewWarning]:
    step = waiting_checkpoint(state)
    earlier = step and step.carry and state.head.steps[step.name].earlier_approval
    if step and earlier and (found := why_not_carried(repo, state, step, earlier.request)):
        message = f"The approval of request {short(earlier.request.digest)} does not carry"
        yield ReviewWarning("not-carried", message, tuple(found))


def _about_stack(runs: Runs, state: State) -> Iterator[ReviewWarning]:
    if not (state.head.waits.parent and state.head.can_go_on):
        return
    name = state.head.waits.parent.run
    parent = runs.find(name)
    message = f"It builds on run {name}, whose change is not shown here"
    hint = f"git foundry review {name}"
    if parent and not (parent.head.can_go_on or is_on_its_target(parent)):
        message = f"It builds on run {name}, which has ended ({parent.head.outcome})"
        hint = resume_command(state)
    elif parent and parent.head.tree != runs.repo.objects.commit(state.head.base).tree:
        message, hint = f"It builds on run {name}, which has changed since", resume_command(state)
    yield ReviewWarning("stacked", message, hint=hint)


def _about_attempts(timeline: Timeline) -> Iterator[ReviewWarning]:
    head, entries = timeline.state.head, timeline.entries
    if doubts := dict.fromkeys(
        entry.step
        for entry in entries
        if entry.step in head.reserved and entry.outcome == "in doubt"
    ):
        message, status = "Effects may or may not have happened", f"git foundry status {head.id}"
        yield ReviewWarning("in-doubt", message, tuple(map(str, doubts)), status)
    now = [(entry.step, entry.outcome) for entry in entries if entry.tree == head.tree]
    failed = {name for name, outcome in now if outcome == "failed"}
    if flaky := {str(name) for name, outcome in now if outcome == "passed" and name in failed}:
        yield ReviewWarning(
            "flaky", "Tests both failed and passed on this tree", tuple(sorted(flaky))
        )
    refused = (asked for asked in timeline.requests if asked.entry.outcome == "rejected")
    if head.request and any(asked.request.tree == head.tree for asked in refused):
        yield ReviewWarning("rejected-before", "This very tree was rejected before")


def _about_gate(runs: Runs, state: State, *, fetch: bool) -> Iterator[ReviewWarning]:
    repo, head, plan = runs.repo, state.head, state.plan
    if has_work_left(head, plan.steps) and head.candidate == head.base:
        return
    before = next_gated(state)
    try:
        check_evidence(repo, state, before)
        if not head.outcome and any(
            step.signed for step in plan.steps_of(Checkpoint, before=before)
        ):
            remote = _remote(repo, state)
            if not head.remote or (fetch and remote):  # a shared run's signers are on its remote
                trusted = partial(Trust(runs, remote).signers_commit, state)
                check_approvals(repo, remote, state, before, trusted)
    except (GateFailed, Integrity) as cause:
        yield ReviewWarning("gate", "The gate would refuse this candidate", (cause.message,))


def _about_target(runs: Runs, state: State, *, fetch: bool) -> Iterator[ReviewWarning]:
    repo = runs.repo
    head, name = state.head, target_branch(state.plan)
    is_elsewhere = head.landed or head.waits.parent
    if is_elsewhere or rebase_refusal(state) or not land_step(state.plan):
        return
    remote = _remote(repo, state)
    if name is None or (head.remote and remote is None):
        return
    branch, hint = Branch(repo, remote, name), f"git foundry rebase {head.id}"
    if remote is None or fetch:
        tip = branch.tip()
        if tip is None:
            yield ReviewWarning("target-moved", f"The target, {branch}, does not exist")
            return
        tips, when = [tip], ""
    else:
        refs = (remote.tracking(branch.ref), f"refs/remotes/{remote.name}/{name}")
        known = filter(None, map(repo.refs.read, refs))
        # A copy that is merely out of date has not moved.
        tips = [tip for tip in known if not repo.is_ancestor(tip, head.base)]
        when = " (as last fetched)"
    if tip := next((tip for tip in tips if tip not in (head.base, head.candidate)), None):
        message = f"The target, {branch}, has moved from {short(head.base)} to {short(tip)}{when}"
        if repo.is_ancestor(head.base, tip) is False:
            message += ", which lacks the base"
        step = waiting_checkpoint(state)
        if step and step.carry:
            why = forecast(runs, state, tip, before_asking=True).obstacle
            if why is None and always_rebases(state):
                return  # nothing that the reviewer need do or know
            message += f"; {why or 'an approval would carry to it'}"
        yield ReviewWarning("target-moved", message, hint=f"{hint} && {resume_command(state)}")


def _remote(repo: Repo, state: State) -> Remote | None:
    with suppress(RemoteMismatch):
        if state.head.remote:
            return deciding_remote(repo, state.head, None, offline=True)
    return None


def _about_publishing(repo: Repo, state: State) -> Iterator[ReviewWarning]:
    """Warn of files that are missing, so that nobody signs a release that cannot be published."""
    head, items = state.head, []
    for step in state.plan.steps_of(Publish) if head.can_go_on else ():
        if head.has_succeeded(step.producer) and not head.has_succeeded(step.name):
            tree = head.steps[step.producer].outputs
            written = dict(sorted(repo.objects.walk(tree))) if tree else {}
            items += [f"{step.name}: {why}"] if (why := step.why_no_file(written)) else []
    if items:
        yield ReviewWarning("no-file-to-publish", "Publish steps will fail", tuple(items))


def _about_rebases(repo: Repo, rebases: list[Rebase], now: Diff) -> Iterator[ReviewWarning]:
    dropped: list[str] = []
    for rebase in rebases:
        if rebase.old_base != rebase.old_candidate:
            dropped += _dropped(repo, rebase, now)
    if more := dropped[_MOST_LINES:]:
        dropped[_MOST_LINES:] = [f"and {len(more):,} more"]
    if dropped:
        yield ReviewWarning("dropped-lines", "Dropped from this change in a rebase", tuple(dropped))
    if paths := sorted({path for rebase in rebases for path in rebase.conflicts}):
        yield ReviewWarning("conflicts", "A rebase had conflicts in", tuple(paths))


def _dropped(repo: Repo, rebase: Rebase, now: Diff) -> list[str]:
    """List the lines of the run's own change that the rebase, or settling its conflict, took out.

    Lines are compared without their files, so that a rename on either side drops nothing.
    """
    before = Diff(repo, rebase.old_base, rebase.old_candidate)
    after = Diff(repo, rebase.base, rebase.candidate) if rebase.candidate else now
    made = list(_changes(repo, before))
    missing = Counter(change for _, change in made)
    # Later work may have put a line back, and the target may have made the same change.
    missing = (missing - _count(repo, after, missing)) & (missing - _count(repo, now, missing))
    if missing:  # today's base counts, since one in between may have had the line only for a time
        missing -= _count(repo, Diff(repo, rebase.old_base, now.old), missing)
    # If only some of several equal lines are gone, they are those of a file that had a conflict.
    made.sort(key=lambda item: item[0] not in rebase.conflicts)
    found = []
    for path, change in made:
        if missing[change] > 0:
            missing[change] -= 1
            found.append(f"{path}: {change}")
    return found


def _count(repo: Repo, diff: Diff, wanted: Counter[str]) -> Counter[str]:
    return Counter(change for _, change in _changes(repo, diff) if change in wanted)


def _changes(repo: Repo, diff: Diff) -> Iterator[tuple[str, str]]:
    for file, lines in diff.patches():
        if file.change == "deleted":
            yield file.path, f"the deletion of {file.path}"
        elif file.omitted or file.mode == SUBMODULE:
            entry = repo.git.text(
                "ls-tree", "--full-tree", "--object-only", diff.new, "--", f":(literal){file.path}"
            )
            yield file.path, f"the content {short(entry)}"
        for line in lines:
            if line.sign in "+-" and line.text.strip():
                yield file.path, line.sign + line.text.rstrip()
