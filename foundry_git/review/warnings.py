"""What a reviewer should know before reading the diff, the gravest first."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec

from foundry_git.base.errors import GateFailed, Integrity, RemoteMismatch
from foundry_git.base.ids import short
from foundry_git.engine.ignored_files import left_out_as_ignored
from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo
from foundry_git.landing.prediction import forecast
from foundry_git.lineage.carried_approvals import why_not_carried
from foundry_git.lineage.evidence import check_evidence, unmatched_paths
from foundry_git.lineage.gate import check_approvals
from foundry_git.lineage.plan_snapshot import why_not_recomputed
from foundry_git.lineage.protected_paths import profile_changes_between, protected_changes
from foundry_git.lineage.trust import Trust
from foundry_git.plan.candidate import for_other_trees, rebase_refusal
from foundry_git.plan.kinds.checkpoint import Checkpoint, waiting_checkpoint
from foundry_git.plan.kinds.land import always_rebases, land_step, target_branch
from foundry_git.plan.kinds.test import Test
from foundry_git.plan.plan import Plan
from foundry_git.plan.schedule import has_work_left, next_gated, resume_command
from foundry_git.plan.stack import is_on_its_target
from foundry_git.plan.state import State
from foundry_git.plan.step import CommandStep
from foundry_git.profile.resolve import UNRESOLVED, resolve_again
from foundry_git.review.diffs import LINK, SUBMODULE, File
from foundry_git.review.remaining_steps import profile_keys
from foundry_git.review.script_usage import Scripts
from foundry_git.review.text import HIDDEN
from foundry_git.review.timeline import Timeline
from foundry_git.review.values import Run
from foundry_git.runs.runs import Runs
from foundry_git.sharing.branches import Branch
from foundry_git.sharing.remotes import deciding_remote


def _paths(pattern: str) -> Callable[[str], object]:
    return re.compile(f"(?:^|/)(?:{pattern})\\Z", re.DOTALL).search


_is_test = _paths(
    r"(?i:(?:tests?|specs?|__tests__|__snapshots__|testdata|e2e)/.*|(?:test_|tests?\.|conftest\.)"
    r"[^/]*|[^/]*[._-](?:test|spec)s?\.\w+)|[^/]*[a-z]Tests?\.\w+"
)
_is_ci = _paths(
    r"(?:\.(?:github|gitea|forgejo)/(?:workflows|actions)|\.ci|\.circleci|\.buildkite|\.gitlab/ci"
    r"|\.woodpecker|\.husky|\.githooks)/.*|Jenkinsfile|CODEOWNERS|(?:\.gitlab-ci|\.travis|\.drone"
    r"|\.woodpecker|azure-pipelines|bitbucket-pipelines|\.pre-commit-config|lefthook)\.ya?ml"
)
_is_lock = _paths(
    r"[^/]*\.lock(?:b|file)?|[^/]*[-.]lock\.(?:json|ya?ml|hcl)|npm-shrinkwrap\.json|go\.(?:sum|mod)"
    r"|pylock[^/]*\.toml|(?:requirements|constraints)[^/]*\.txt|Package\.resolved"
)
_is_setting = _paths(
    r"\.gitattributes|\.gitmodules|\.lfsconfig|\.worktreeinclude|\.envrc|\.mcp\.json|\.cursorrules"
    r"|(?:AGENTS|CLAUDE|GEMINI)\.md|\.aider\.conf\.yml|opencode\.jsonc?"
    r"|\.(?:claude|codex|cursor|gemini|opencode)/.*"
)


class ReviewWarning(msgspec.Struct, frozen=True):
    code: str
    message: str
    items: tuple[str, ...] = ()
    hint: str | None = None


class _Command(NamedTuple):
    who: str
    text: str
    acts_outside: bool


def about_files(repo: Repo, state: State, files: list[File]) -> Iterator[ReviewWarning]:
    def named(test: Callable[[str], object]) -> list[str]:
        return [file.name for file in files if any(map(test, file.paths))]

    tests = [file for file in files if file.change != "added" and _is_test(file.paths[0])]
    # A test that is renamed may no longer be collected, so that counts as a change.
    gone = {file.name for file in tests if file.change == "deleted" or not _is_test(file.path)}
    changed = [
        f"{file.name} (+{file.added} -{file.removed})" for file in tests if file.name not in gone
    ]
    runs_outside, runs_in_tests = _scripts(repo, state, files)
    found = (
        ("protected-paths", "Protected paths changed", protected_changes(repo, state)),
        (
            "profile-changes",
            "Profiles or signers changed",
            profile_changes_between(repo, state.head.base, state.head.candidate)
            if state.plan.allow_profile_changes is True
            else [],
        ),
        (
            "ignored-files",
            "New files left out because Git ignores them",
            left_out_as_ignored(repo, state.head),
        ),
        ("conflict-marks", "Conflict marks added", [f.name for f in files if f.conflict_marks]),
        (
            "hidden-characters",
            "Invisible or control characters added (spelled out in the diff)",
            [file.name for file in files if file.hidden_characters or HIDDEN.search(file.path)],
        ),
        ("tests-deleted", "Tests deleted", sorted(gone)),
        ("tests-changed", "Tests changed", changed),
        ("effect-scripts", "Files that later steps run changed", runs_outside),
        ("test-scripts", "Files that the tests run changed", runs_in_tests),
        ("ci-files", "CI or hook files changed", named(_is_ci)),
        ("lock-files", "Lock files changed", named(_is_lock)),
        ("tool-settings", "Settings for Git or coding agents changed", named(_is_setting)),
        (
            "links",
            "Symbolic links or submodules changed",
            [file.name for file in files if file.mode in (LINK, SUBMODULE)],
        ),
        (
            "not-shown",
            "Binary or very large files changed (not in the diff)",
            [file.name for file in files if file.omitted and file.change != "deleted"],
        ),
    )
    return (ReviewWarning(code, message, tuple(items)) for code, message, items in found if items)


def _scripts(repo: Repo, state: State, files: list[File]) -> tuple[list[str], list[str]]:
    """Changed files that run in an effect step, and those that run only for the tests."""
    plan, scripts = state.plan, Scripts(repo, state.head.candidate, files)
    has_effect = any(step.acts_outside and step.commands() for step in plan.steps)
    commands = [_Command("setup", plan.setup or "", has_effect)]
    for step in plan.steps:
        if not step.changes_candidate:
            text = "\n".join(step.commands().values())
            commands.append(_Command(step.name, text, step.acts_outside))
    users: dict[str, list[_Command]] = {}
    for command in commands:
        for path in scripts.run_by(command.text) if command.text else ():
            users.setdefault(path, []).append(command)
    outside: list[str] = []
    inside: list[str] = []
    for path, by in users.items():
        item = f"{path} ({', '.join(command.who for command in by)})"
        if any(command.acts_outside for command in by):
            outside.append(item)
        elif not _is_test(path) or path.endswith("conftest.py"):  # tests have their own warning
            inside.append(item)
    return outside, inside


def about_plan(repo: Repo, state: State) -> Iterator[ReviewWarning]:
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
            run = step.commands().get("run")
            yield f"{step.name}: {step.kind} step added" + f", runs {run}" * bool(run)
    yield from (f"{step.name}: step left out" for step in plain.steps if not plan.step(step.name))
    # A pinned profile may land before the checkpoint that now comes first.
    order = [step.name for step in plan.steps if plain.step(step.name)]
    yield from _changed("order", [step.name for step in plain.steps if step.name in order], order)


def _changed(key: str, old: object, new: object) -> Iterator[str]:
    if old != new:
        before, now = (msgspec.json.encode(value).decode() for value in (old, new))
        yield f"{key} = {now} (was {before})"


def about_other_trees(state: State) -> Iterator[ReviewWarning]:
    steps = state.head.steps
    if items := [
        f"{s.name} (tree {short(steps[s.name].made_for)})" for s in for_other_trees(state)
    ]:
        yield ReviewWarning("other-tree", "Done for another tree, and not done again", tuple(items))


def about_carrying(repo: Repo, state: State) -> Iterator[ReviewWarning]:
    step = waiting_checkpoint(state)
    earlier = step and step.carry and state.head.steps[step.name].earlier_approval
    if step and earlier and (found := why_not_carried(repo, state, step, earlier.request)):
        message = f"The approval of request {short(earlier.request.digest)} does not carry"
        yield ReviewWarning("not-carried", message, tuple(found))


def about_stack(runs: Runs, state: State) -> Iterator[ReviewWarning]:
    if not (state.head.stacked_on and state.head.can_go_on):
        return
    name = state.head.stacked_on.run
    parent = runs.find(name)
    message = f"It builds on run {name}, whose change is not shown here"
    hint = f"git foundry review {name}"
    if parent and not (parent.head.can_go_on or is_on_its_target(parent)):
        message = f"It builds on run {name}, which has ended ({parent.head.outcome})"
        hint = resume_command(state)
    elif (
        parent
        and parent.without_prediction().head.tree != runs.repo.objects.commit(state.head.base).tree
    ):
        message, hint = f"It builds on run {name}, which has changed since", resume_command(state)
    yield ReviewWarning("stacked", message, hint=hint)


def about_attempts(timeline: Timeline) -> Iterator[ReviewWarning]:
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


def about_stop(run: Run) -> Iterator[ReviewWarning]:
    if problem := run.problem:
        yield ReviewWarning("stopped", f"The run stopped with {problem.code}", (problem.message,))


def about_gate(runs: Runs, state: State, *, fetch: bool) -> Iterator[ReviewWarning]:
    repo, head, plan = runs.repo, state.head, state.plan
    if plan.is_external or (has_work_left(head, plan.steps) and head.candidate == head.base):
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


def about_target(repo: Repo, state: State, *, fetch: bool) -> Iterator[ReviewWarning]:
    head, name = state.head, target_branch(state.plan)
    is_elsewhere = head.landed or head.stacked_on or head.prediction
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
            why = forecast(repo, state, tip, before_asking=True).obstacle
            if why is None and always_rebases(state):
                return  # nothing that the reviewer need do or know
            message += f"; {why or 'an approval would carry to it'}"
        yield ReviewWarning("target-moved", message, hint=f"{hint} && {resume_command(state)}")


def _remote(repo: Repo, state: State) -> Remote | None:
    with suppress(RemoteMismatch):
        if state.head.remote:
            return deciding_remote(repo, state.head, None, offline=True)
    return None
