"""`inbox`: the runs that need a person, and the others that are under way.

This reads no settled run. Where nothing is shared, it loads neither libgit2 nor the TOML reader.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from foundry_git.base.errors import FormatTooNew
from foundry_git.base.ids import digest_of
from foundry_git.base.reporter import Reporter
from foundry_git.git.repo import Repo
from foundry_git.plan.head import Head
from foundry_git.plan.queue import in_landing_order, is_queued
from foundry_git.review.history import is_detached
from foundry_git.review.situation import Situation, Surroundings, name_of, situation_of
from foundry_git.review.status import summary_of
from foundry_git.review.values import Run
from foundry_git.runs.runs import Runs
from foundry_git.sharing.listing import Listing, ask_remotes
from foundry_git.store import leases

_CONTACT = re.compile(r"[^<>\n\0]*<[^<>\n\0]+>")


class InboxEntry(NamedTuple):
    run: Run
    situation: Situation

    @property
    def since(self) -> datetime:
        return self.situation.state.head.stands_since


class Overview(NamedTuple):
    needs_person: list[InboxEntry]  # the oldest need first
    running: list[InboxEntry]
    queue: list[InboxEntry]  # in landing order. Each of these is in one of the other lists too
    waiting: list[InboxEntry]  # for another runner or run, or for the program that drives it
    ended: list[InboxEntry]  # the latest first


def inbox(
    runs: Runs, remote: str | None, reporter: Reporter, *, mine: bool = False, local: bool = False
) -> list[InboxEntry]:
    """List the runs that need a person, the oldest need first."""
    found = overview(
        runs, ask_remotes(runs, reporter, remote, local=local), reporter, ended=0
    ).needs_person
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


def to_review(
    runs: Runs, reporter: Reporter, *, remote: str | None, local: bool
) -> list[InboxEntry]:
    """List the runs with an open request that this user has not signed, the oldest first."""
    me, found = str(runs.repo.identity), []
    for one in inbox(runs, remote, reporter, local=local):
        head = one.situation.state.head
        if local and head.remote:  # an answer would have to go to its remote
            continue
        if head.request and all(s.by != me for s in head.steps[head.request.step].signatures):
            found.append(one)
    return found


def overview(runs: Runs, listing: Listing, reporter: Reporter, *, ended: int = 10) -> Overview:
    """Sort every open run, and the last few that ended, by whose turn it is."""
    heads = [*runs.open_heads(), *runs.last_ended(ended)]
    for fault in runs.too_new().values():
        reporter.warning(f"{fault.message}; it is left out")
    entries = {one.run.id: one for one in _entries(runs, heads, listing)}
    found = Overview([], [], [], [], [])
    for one in sorted(entries.values(), key=lambda one: one.since):
        if one.situation.turn == "person":
            found.needs_person.append(one)
        elif one.situation.state.head.outcome:
            found.ended.append(one)
        else:
            (found.running if one.run.status == "running" else found.waiting).append(one)
    queue = in_landing_order(
        [one.situation.state for one in entries.values() if is_queued(one.situation.state)]
    )
    return found._replace(
        queue=[entries[state.head.id] for state in queue], ended=found.ended[::-1][:ended]
    )


def search(runs: Runs, text: str, listing: Listing, *, limit: int = 50) -> list[InboxEntry]:
    """List the runs that have every word of `text` in their id or title, the latest first."""
    words = text.casefold().split()

    def heads() -> Iterator[Head]:
        for run_id, title in runs.titles():
            if all(word in f"{run_id} {title}".casefold() for word in words):
                with suppress(FormatTooNew):
                    yield from filter(None, [runs.ledger.find_head(run_id)])

    return list(islice(_entries(runs, heads(), listing), limit))


def fingerprint(runs: Runs) -> str:
    """Return a value that changes when a run of this clone does, or when a controller dies."""
    heads = [*runs.open_heads(), *runs.last_ended(1)]
    repo = runs.repo
    facts = [(h.digest, leases.is_live(repo, h.lease), is_detached(repo.home, h)) for h in heads]
    return digest_of(repr(facts).encode())


def _entries(runs: Runs, heads: Iterable[Head], listing: Listing) -> Iterator[InboxEntry]:
    around, too_new = Surroundings.here(runs), runs.too_new()
    for head in heads:
        if listing.covers(head.id) and head.id not in too_new:
            now = situation_of(runs.ledger.state_of(head), around)
            yield InboxEntry(summary_of(now), now)
