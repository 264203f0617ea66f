"""Runs, as text for people."""

from collections.abc import Sequence

import msgspec

from foundry_git.base.ids import short
from foundry_git.base.text import one_line, printable, some_of
from foundry_git.plan.candidate import for_other_trees
from foundry_git.plan.keys import assignments
from foundry_git.plan.state import ArchivedState
from foundry_git.review.situation import Situation, name_of
from foundry_git.review.values import Run


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = ("  ".join(map(str.ljust, row, widths)) for row in rows)
    return "\n".join(indent + line.rstrip() for line in padded)


def facts_text(facts: Sequence[tuple[str, str]], indent: str = "") -> str:
    """Lay out names and values. A value's later lines stay in its column, and pass for no name."""
    rows = [
        (name if number == 0 else "", line)
        for name, value in facts
        for number, line in enumerate(printable(value).rstrip("\n").split("\n"))
    ]
    return table(rows, indent)


def run_text(now: Situation, *, in_full: bool = False) -> str:
    head = now.state.head
    archived = " (archived)" if isinstance(now.state, ArchivedState) else ""
    lines = [f"{head.id}: {one_line(now.headline)}{archived}"]
    if head.work.question:  # marked, so that no line of it can pass for one of Foundry's
        lines += [f"  > {line}" for line in printable(head.work.question).split("\n")]
    if rejection := head.work.rejection:
        lines += [f"rejected by {one_line(rejection.by)}:"]
        lines += [f"  > {line}" for line in printable(rejection.message).split("\n")]
    if head.request:
        lines += [f"look: git foundry review {head.id}"]
    if now.turn == "another run":
        lines += [f"look: git foundry status {now.behind or now.after}"]
    is_a_choice = now.needs == "edit" or now.is_overtaken or now.has_closed_pull_request
    if is_a_choice or now.behind or (in_full and not head.request):
        lines += [f"{label}: {command}" for label, command in now.other_ways.items()]
    if now.command:
        lines += [f"next: {now.command}"]
    if not head.outcome or in_full:
        lines += pull_request_lines(now)
    return "\n".join(lines)


def pull_request_lines(now: Situation) -> list[str]:
    """Return the address of the run's pull request, if it has one, and each check that failed."""
    if (pull := now.state.head.landing.pull) is None:
        return []
    checks = (f"failed check: {one_line(one.name)} {one.url}" for one in pull.failed_checks)
    return [*map(str.rstrip, checks), f"pull request: {pull.url}"]


def status_text(run: Run, now: Situation, effects: int, orphans: Sequence[str]) -> str:
    state = now.state
    facts = [("story", one_line(run.title))]
    facts += [("author", one_line(run.author))] if run.author else []
    facts += [("plan", short(run.plan_digest))]
    facts += [("param", one_line(text)) for text in assignments(run.params)]
    facts += [("base", short(run.base))]
    if run.candidate != run.base:
        facts += [("candidate", f"{short(run.candidate)} (tree {short(run.tree)})")]
    facts += [("fork of", state.head.start.fork_of)] if state.head.start.fork_of else []
    facts += [("after", run.after)] if run.after else []
    if run.shared_through:
        facts += [("shared", one_line(run.shared_through))]
    if run.lease:
        until = f"until {run.lease.expires_at.astimezone():%Y-%m-%d %H:%M:%S} unless renewed"
        facts += [("lease", f"{one_line(run.lease.holder)}, token {run.lease.token}, {until}")]
    facts += [("usage", run.usage.text)] if run.usage.text else []
    facts += [("due at", f"{run.due_at.astimezone():%Y-%m-%d %H:%M:%S}")] if run.due_at else []
    if effects and not run.steps:
        facts += [("effects", str(effects))]
    if run.request and run.request.signers:
        facts += [("may sign", one_line(", ".join(run.request.signers)))]
    facts += [("in doubt", key) for key in run.in_doubt]
    facts += [("set aside", ref) for ref in orphans]
    if conflict := state.head.work.conflict:
        facts += [("conflict", one_line(some_of(conflict.paths)))]
    others = {s.name: state.head.steps[s.name].made_for for s in for_other_trees(state)}
    steps = []
    for step in run.steps:
        remarks = [f"{step.attempts} attempts"] if step.attempts > 1 else []
        done = state.head.steps[step.name]
        if step.signed_by:
            remarks += [one_line(f"signed by {' and '.join(step.signed_by)}")]
        if done.is_carried and done.approval:
            remarks += [f"carried from tree {short(done.approval.request.tree)}"]
        remarks += [f"for tree {short(others[step.name])}"] if step.name in others else []
        steps.append((step.name, step.kind, step.status, ", ".join(remarks)))
    headline, *after = run_text(now, in_full=True).split("\n")
    problem = []
    if run.problem:
        problem = [f"{run.problem.code}: " + run.problem.message.replace("\n", "\n  ")]
        problem += [f"hint: {hint}" for hint in run.problem.hint.splitlines() if not run.archived]
    blocks = [f"{headline}\n{table(facts, '  ')}", table(steps, "  "), "\n".join(problem + after)]
    return "\n\n".join(filter(None, blocks))


def list_text(runs: Sequence[Run]) -> str:
    def row(run: Run) -> tuple[str, ...]:
        status: str = run.status
        if status == "waiting":
            status = cut(run.why if run.why.startswith(status) else f"waiting: {run.why}", 48)
        status += " (archived)" if run.archived else ""
        time = f"{run.updated_at.astimezone():%Y-%m-%d %H:%M}"
        used = [run.usage.text] if has_usage else []
        return run.id, status, time, cut(name_of(run.author), 24), *used, one_line(run.title)

    has_usage = any(run.usage.text for run in runs)
    return table([*map(row, runs)])


def cut(text: str, most: int) -> str:
    """Return the text on one line of at most `most` characters."""
    line = one_line(text)
    return line if len(line) <= most else line[: most - 3] + "..."


def value_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def first_lines(lines: list[str], most: int = 20) -> str:
    more = [f"and {len(lines) - most} more (--json lists all)"] if len(lines) > most else []
    return "\n".join([*map(one_line, lines[:most]), *more])
