"""`inbox`: the runs that need a person, and the others that are under way.

Without a remote, this reads no settled run, and loads neither libgit2 nor the TOML reader.
"""

import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from foundry_git.base.errors import FormatTooNew
from foundry_git.base.ids import digest_of
from foundry_git.base.reporter import Reporter
from foundry_git.git.repo import Repo
from foundry_git.plan.head import Head
from foundry_git.plan.queue import in_landing_order, is_queued
from foundry_git.plan.state import State
from foundry_git.review.history import is_detached
from foundry_git.review.situation import Situation, Surroundings, name_of, situation_of
from foundry_git.review.status import summary_of
from foundry_git.review.values import Run
from foundry_git.runs.runs import Runs
from foundry_git.store import leases

_CONTACT = re.compile(r"[^<>\n\0]*<[^<>\n\0]+>")


class InboxEntry(NamedTuple):
    run: Run
    situation: Situation
    remote: str | None  # that it was read from, because this clone lacks it or is behind

    @property
    def since(self) -> datetime:
        return self.situation.state.head.stands_since


class Overview(NamedTuple):
    needs_person: list[InboxEntry]  # the oldest need first
    running: list[InboxEntry]
    queue: list[InboxEntry]  # in landing order. Each of these is in one of the other lists too
    waiting: list[InboxEntry]  # for another runner or run, or for the program that drives it
    ended: list[InboxEntry]  # the latest first


class Shared(NamedTuple):
    """What a remote had at one moment, that this clone lacked."""

    remote: str
    states: list[State]
    archived: set[str]  # runs of which this clone still has a copy; the forgotten ones too


def inbox(
    runs: Runs, remote: str | None, reporter: Reporter, *, mine: bool = False
) -> list[InboxEntry]:
    """List the runs that need a person, the oldest need first."""
    found = overview(runs, fetch_shared(runs, remote, reporter), reporter, ended=0).needs_person
    return only_mine(runs.repo, found) if mine else found


def only_mine(repo: Repo, entries: list[InboxEntry]) -> list[InboxEntry]:
    """Keep the runs that this user started."""
    me = who_is_me(repo, (one.run.author for one in entries))
    return [one for one in entries if one.run.author in me]


def who_is_me(repo: Repo, authors: Iterable[str | None]) -> set[str | None]:
    """Return those authors that are this user, going by their address, after `.mailmap`.

    The author of an older run may have no address. Then the name decides.
    """
    me, authors = str(repo.identity), set(authors)
    people = [*filter(_CONTACT.fullmatch, {me, *filter(None, authors)})]
    mapped = repo.git.text("check-mailmap", "--stdin", stdin="\n".join([*people, ""]).encode())
    address = {
        person: contact.rpartition("<")[2].casefold()
        for person, contact in zip(people, mapped.split("\n"), strict=False)
    }

    def is_me(author: str | None) -> bool:
        if author in address and me in address:
            return address[author] == address[me]
        return name_of(author) == repo.identity.name

    return set(filter(is_me, authors))


def to_review(runs: Runs, remote: str | None, reporter: Reporter) -> list[InboxEntry]:
    """List the runs with an open request that this user has not signed, the oldest first."""
    me, found = str(runs.repo.identity), []
    for one in inbox(runs, remote, reporter):
        head = one.situation.state.head
        if head.request and all(s.by != me for s in head.steps[head.request.step].signatures):
            found.append(one)
    return found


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
    """Sort every open run, and the last few that ended, by whose turn it is."""
    heads = [*runs.open_heads(), *runs.last_ended(ended)]
    for fault in runs.too_new().values():
        reporter.warning(f"{fault.message}; it is left out")
    theirs = _newer_copies(runs, shared)
    left_out = _left_out(runs, shared)
    states = {head.id: runs.ledger.state_of(head) for head in heads if head.id not in left_out}
    states |= theirs
    entries = {one.run.id: one for one in _entries(runs, states.values(), theirs, shared)}
    found = Overview([], [], [], [], [])
    for one in sorted(entries.values(), key=lambda one: one.since):
        if one.situation.turn == "person":
            found.needs_person.append(one)
        elif one.situation.state.head.outcome:
            found.ended.append(one)
        else:
            (found.running if one.run.status == "running" else found.waiting).append(one)
    queue = in_landing_order([state for state in states.values() if is_queued(state)])
    return found._replace(
        queue=[entries[state.head.id] for state in queue], ended=found.ended[::-1][:ended]
    )


def search(
    runs: Runs, text: str, shared: Shared | None = None, *, limit: int = 50
) -> list[InboxEntry]:
    """List the runs that have every word of `text` in their id or title, the latest first."""
    words, left_out = text.casefold().split(), _left_out(runs, shared)

    def matches(run_id: str, title: str) -> bool:
        return all(word in f"{run_id} {title}".casefold() for word in words)

    theirs = _newer_copies(runs, shared)
    ids = (n for n, title in runs.titles() if n not in left_out and matches(n, title))
    ours = filter(None, (_ours(runs, name) for name in islice(ids, limit)))
    states = {head.id: runs.ledger.state_of(head) for head in ours}
    states |= {name: one for name, one in theirs.items() if matches(name, one.head.title)}
    latest = sorted(states.values(), key=lambda one: one.head.created_at, reverse=True)[:limit]
    return list(_entries(runs, latest, theirs, shared))


def fingerprint(runs: Runs) -> str:
    """Return a value that changes when a run of this clone does, or when a controller dies."""
    heads = [*runs.open_heads(), *runs.last_ended(1)]
    repo = runs.repo
    facts = [(h.digest, leases.is_live(repo, h.lease), is_detached(repo.home, h)) for h in heads]
    return digest_of(repr(facts).encode())


def _left_out(runs: Runs, shared: Shared | None) -> set[str]:
    """Return the runs of which this clone's copy is known to be out of date for good."""
    return {*runs.too_new(), *(shared.archived if shared else ())}


def _ours(runs: Runs, run_id: str) -> Head | None:
    with suppress(FormatTooNew):
        return runs.ledger.find_head(run_id) if runs.ledger_path.exists() else None
    return None


def _is_news(runs: Runs, theirs: Head) -> bool:
    """Say whether the remote's copy has an event that this clone lacks."""
    ours = _ours(runs, theirs.id)
    if ours is None or ours.seq < theirs.seq:
        return True
    return runs.ledger.event(ours.id, theirs.seq).digest != theirs.digest


def _newer_copies(runs: Runs, shared: Shared | None) -> dict[str, State]:
    """Return the remote's copies of the runs in which this clone is still behind."""
    return {s.head.id: s for s in (shared.states if shared else ()) if _is_news(runs, s.head)}


def _entries(
    runs: Runs, states: Iterable[State], theirs: dict[str, State], shared: Shared | None
) -> Iterator[InboxEntry]:
    around = Surroundings.here(runs).with_runs(theirs.values())
    for state in states:
        now = situation_of(state, around)
        run, remote = summary_of(now), shared.remote if shared and state.head.id in theirs else None
        if remote and run.next:
            run = replace(run, next=_command_through(remote, run))
        yield InboxEntry(run, now, remote)


def _command_through(remote: str, run: Run) -> str:
    """Return the run's next command, for a clone that has yet to fetch it."""
    flag = f"--remote {shlex.quote(remote)}"
    if run.needs == "attention":  # its way on may be two commands
        return f"git foundry fetch {run.id} {flag} && {run.next}"
    return f"{run.next} {flag}"
