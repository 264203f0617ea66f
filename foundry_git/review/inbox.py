"""`inbox`: the runs that need a person, and the others that are under way.

Without a remote, this reads no settled run, and loads neither libgit2 nor the TOML reader.
"""

import shlex
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from foundry_git.base.errors import FormatTooNew
from foundry_git.base.ids import digest_of
from foundry_git.base.reporter import Reporter
from foundry_git.base.text import some_of
from foundry_git.plan.head import Head
from foundry_git.plan.queue import in_landing_order, is_queued
from foundry_git.plan.schedule import next_action
from foundry_git.plan.stack import awaited_run
from foundry_git.plan.state import State
from foundry_git.review.logs import is_detached
from foundry_git.review.situation import Others, with_awaited
from foundry_git.review.status import summarise
from foundry_git.review.values import Run
from foundry_git.runs.runs import Runs
from foundry_git.store import leases


class Entry(NamedTuple):
    run: Run
    state: State
    why: str  # one line, which may hold a user's or a step's text
    since: datetime  # when it came to stand so
    remote: str | None  # that it was read from, because this clone lacks it or is behind


class Overview(NamedTuple):
    needs_person: list[Entry]  # the oldest need first
    running: list[Entry]
    queue: list[Entry]  # in landing order. Each of these is in one of the other lists too
    waiting: list[Entry]  # for another runner or run, or for the program that drives it
    ended: list[Entry]  # the latest first


class Shared(NamedTuple):
    """What a remote had at one moment, that this clone lacked."""

    remote: str
    states: list[State]
    archived: set[str]  # runs of which this clone still has a copy; the forgotten ones too


def inbox(runs: Runs, remote: str | None, reporter: Reporter) -> list[Entry]:
    """The runs that need a person, the oldest need first."""
    return overview(runs, fetch_shared(runs, remote, reporter), reporter, ended=0).needs_person


def fetch_shared(runs: Runs, remote: str | None, reporter: Reporter) -> Shared | None:
    """Read the remote's runs. Nothing goes into the ledger."""
    if remote is None:
        return None
    from foundry_git.sharing.fetch import archived_there, remote_states

    states, too_new = remote_states(runs.repo, remote, reporter)
    news = []
    for state in states:
        ours = _ours(runs, state.head.id)
        if ours and ours.origin != state.head.origin:
            reporter.warning(f"{remote}'s run {ours.id} is left out: another run here has its id")
        elif _is_news(runs, state.head):
            news.append(state)
    for fault in too_new.values():
        reporter.warning(f"{fault.message}; it is left out")
    journals = {state.head.id for state in states}
    return Shared(remote, news, archived_there(runs, remote, journals, reporter))


def overview(runs: Runs, shared: Shared | None, reporter: Reporter, *, ended: int = 10) -> Overview:
    """Every open run, and the last few that ended."""
    heads = [*runs.open_heads(), *runs.last_ended(ended)]
    for fault in runs.too_new().values():
        reporter.warning(f"{fault.message}; it is left out")
    theirs, others = _with_shared(runs, shared)
    left_out = _left_out(runs, shared)
    states = {head.id: runs.ledger.state_of(head) for head in heads if head.id not in left_out}
    states |= theirs
    entries = {
        name: _entry(runs, state, others, shared if name in theirs else None)
        for name, state in states.items()
    }
    found = Overview([], [], [], [], [])
    for one in sorted(entries.values(), key=lambda one: one.since):
        if _needs_a_person(runs, one):
            found.needs_person.append(one)
        elif one.state.head.outcome:
            found.ended.append(one)
        else:
            (found.running if one.run.status == "running" else found.waiting).append(one)
    queue = in_landing_order([state for state in states.values() if is_queued(state)])
    return found._replace(
        queue=[entries[state.head.id] for state in queue], ended=found.ended[::-1][:ended]
    )


def search(runs: Runs, text: str, shared: Shared | None = None, *, limit: int = 50) -> list[Entry]:
    """The runs that have every word of `text` in their id or title, the latest first."""
    words, left_out = text.casefold().split(), _left_out(runs, shared)

    def matches(run_id: str, title: str) -> bool:
        return all(word in f"{run_id} {title}".casefold() for word in words)

    theirs, others = _with_shared(runs, shared)
    ids = (n for n, title in runs.titles() if n not in left_out and matches(n, title))
    ours = filter(None, (_ours(runs, name) for name in islice(ids, limit)))
    states = {head.id: runs.ledger.state_of(head) for head in ours}
    states |= {name: one for name, one in theirs.items() if matches(name, one.head.title)}
    latest = sorted(states.values(), key=lambda one: one.head.created_at, reverse=True)[:limit]
    return [_entry(runs, s, others, shared if s.head.id in theirs else None) for s in latest]


def entry(runs: Runs, state: State) -> Entry:
    return _entry(runs, state, Others.here(runs), None)


def fingerprint(runs: Runs) -> str:
    """A value that changes when a run of this clone does, or when a controller dies."""
    heads = [*runs.open_heads(), *runs.last_ended(1)]
    repo = runs.repo
    facts = [(h.digest, leases.is_live(repo, h.lease), is_detached(repo.home, h)) for h in heads]
    return digest_of(repr(facts).encode())


def _needs_a_person(runs: Runs, one: Entry) -> bool:
    if one.run.needs == "resume":  # a detached `land` may have yet to come to it
        return not is_detached(runs.repo.home, one.state.head)
    return one.run.needs not in (None, "runner", "parent")


def _left_out(runs: Runs, shared: Shared | None) -> set[str]:
    """The runs of which this clone's copy is known to be out of date for good."""
    return {*runs.too_new(), *(shared.archived if shared else ())}


def _ours(runs: Runs, run_id: str) -> Head | None:
    with suppress(FormatTooNew):
        return runs.ledger.find_head(run_id) if runs.ledger_path.exists() else None
    return None


def _is_news(runs: Runs, theirs: Head) -> bool:
    """The remote's copy counts, unless this clone has all of its events."""
    ours = _ours(runs, theirs.id)
    if ours is None or ours.seq < theirs.seq:
        return True
    return runs.ledger.event(ours.id, theirs.seq).digest != theirs.digest


def _with_shared(runs: Runs, shared: Shared | None) -> tuple[dict[str, State], Others]:
    """The shared runs that are still news, and a view of all runs in which they come first."""
    theirs = {s.head.id: s for s in (shared.states if shared else ()) if _is_news(runs, s.head)}
    here, there = Others.here(runs), Others.among(theirs.values())
    return theirs, Others(
        lambda name: there.find(name) or here.find(name),
        lambda: [*(head for head in here.forks() if head.id not in theirs), *there.forks()],
    )


def _entry(runs: Runs, state: State, others: Others, shared: Shared | None) -> Entry:
    run = with_awaited(summarise(runs.repo, state), state, others)
    if shared and run.next:
        run = replace(run, next=_through(shared.remote, run))
    why = _why(run, state).strip().partition("\n")[0]
    return Entry(run, state, why, state.head.stands_since, shared.remote if shared else None)


def _through(remote: str, run: Run) -> str:
    """Its next command, for a clone that has yet to fetch it."""
    flag = f"--remote {shlex.quote(remote)}"
    if run.needs == "attention":  # its way on may be two commands
        return f"git foundry fetch {run.id} {flag} && {run.next}"
    return f"{run.next} {flag}"


def _why(run: Run, state: State) -> str:
    state = state.without_prediction()
    head, steps = state.head, next_action(state.plan, state.head).steps
    if run.needs == "decision":
        return f"in doubt: did {some_of(run.in_doubt)} happen?"
    if run.problem:
        return f"{run.status}: {run.problem.message}"
    if head.outcome:
        return head.outcome
    if run.status == "running":
        running = [step.name for step in run.steps if step.status == "running"]
        return f"running {some_of(running)}"
    if run.question:
        return f"asks: {run.question.strip()}"
    if run.needs == "conflict" and head.conflict:
        return f"has a conflict in {some_of(head.conflict.paths)}"
    if run.needs == "parent":
        return f"waiting for {awaited_run(state)}"
    if run.needs == "resume":
        at = f" at {steps[0].name}" if steps else ""
        if run.status == "sealed":
            return "sealed, and not started"
        if run.status != "waiting":
            return f"interrupted{at}"
        return "ready to land" if is_queued(state) and not head.landed else f"ready to go on{at}"
    return f"waiting {steps[0].waiting_text(head) if steps else 'for its program'}"
