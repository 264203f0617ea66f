"""Taking runs out of this clone, once an archive holds them or their tombstones."""

import re
from collections.abc import Collection, Iterable

from foundry_git.archive.shards import REMOTES, Archived
from foundry_git.base.ids import Oid
from foundry_git.git.bulk import delete_refs
from foundry_git.git.repo import Repo
from foundry_git.plan.head import Head
from foundry_git.runs.runs import Runs
from foundry_git.store import leases, locations
from foundry_git.store.journal import keep_as_orphan, stub_oid
from foundry_git.store.reconcile import flush_journal

_FETCHED = re.compile(rf"{REMOTES}(?:-copied|.+/runs)/([^/]+)")


def retire(runs: Runs, copies: Iterable[tuple[Head, Archived]]) -> set[str]:
    """Drop this clone's copies of runs that a remote has archived. Returns those that went.

    Events that the archive lacks are kept as an orphan: the remote's word destroys nothing here.
    """
    repo, copies = runs.repo, list(copies)
    for head, found in copies:
        if not found.holds(head.seq, head.digest):
            keep_as_orphan(repo, head.id, flush_journal(repo, runs.ledger, head.id).oid)
        if head.lease:
            leases.fence(repo, head.lease.nonce)
    gone = runs.ledger.remove({head.id: head.digest for head, _ in copies})
    drop_refs(repo, gone)
    return gone


def refs_of(repo: Repo, run_ids: Collection[str]) -> dict[str, Oid]:
    """Return the refs of those runs: journals, pins and fetched copies."""
    prefixes = [locations.RUNS, locations.PINS, REMOTES]
    listed, stub = repo.list_refs(*prefixes) if run_ids else {}, stub_oid(repo.formats)
    return {
        ref: tip
        for ref, tip in listed.items()
        if run_of(ref) in run_ids and not (tip == stub and ref.startswith(locations.RUNS))
    }


def drop_refs(repo: Repo, run_ids: Collection[str]) -> None:
    delete_refs(repo, refs_of(repo, run_ids))


def run_of(ref: str) -> str | None:
    if ref.startswith(locations.PINS):
        return ref.removeprefix(locations.PINS).rpartition(".")[0]
    if ref.startswith(REMOTES):
        return found[1] if (found := _FETCHED.fullmatch(ref)) else None
    return ref.split("/")[3]
