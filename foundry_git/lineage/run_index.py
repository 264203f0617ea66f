"""Runs as Git holds them, in journals and in the archive. Nothing here reads the ledger."""

import copy
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from foundry_git.archive.host import Addition, Host
from foundry_git.archive.shards import (
    ARCHIVE_REFS,
    REMOTES,
    Archived,
    Row,
    Shard,
    known_shards,
    shard_ref,
)
from foundry_git.base.errors import Integrity, SchemaTooNew
from foundry_git.base.ids import Oid, is_name
from foundry_git.git.objects import FILE, Entry
from foundry_git.git.repo import Repo
from foundry_git.lineage.commits import ListedCommit, patch_ids
from foundry_git.lineage.evidence import GatePass, check_stored_files
from foundry_git.plan.fold import FOLD
from foundry_git.plan.head import CANDIDATE_TRAILER
from foundry_git.plan.kinds.checkpoint import CheckpointRejected, CheckpointRequested
from foundry_git.plan.kinds.land import land_step
from foundry_git.plan.kinds.test import TestFinished
from foundry_git.plan.state import State
from foundry_git.store import locations
from foundry_git.store.events import EffectReserved, EffectRetried, Event, RunFinished
from foundry_git.store.journal import EVENTS_FILE, Journal

if TYPE_CHECKING:
    from foundry_git.git.remote import Remote

History = Iterable[tuple[Event, State]]
#: A shard that cannot be read says nothing against a run that has a journal.
_UNREADABLE = (Integrity, SchemaTooNew)
_HINT = re.compile(r"\S*/runs/([^/ ]+) ([0-9a-f]+)" + " ([0-9a-f]{40,64})" * 3)


class Recorded(NamedTuple):
    state: State  # after the last event
    gate_passes: list[GatePass]
    is_archived: bool = False  # its logs and outputs have gone


class CandidateHint(NamedTuple):
    """What a journal's tip says of its candidate. Anyone can write it, so it proves nothing."""

    run_id: str
    tip: Oid
    base: Oid
    candidate: Oid
    tree: Oid


class RunIndex:
    def __init__(
        self,
        repo: Repo,
        *,
        remote: "Remote | None" = None,
        arriving: Mapping[str, Oid] = {},
    ) -> None:
        """Index the runs of this clone and of `remote`.

        `arriving` are journals, by run id, that come in the same push and have no ref yet.
        """
        self.repo, self._remote, self._arriving = repo, remote, arriving
        self._host = Host(repo, remote)
        self._fetched: dict[str, Oid | None] = {}
        self._read: dict[tuple[str, Oid], Recorded] = {}
        self._shards: dict[Oid, Shard] = {}

    def prefetch(self, run_ids: Iterable[str]) -> None:
        """Bring those runs, from their journals or the archive, with one fetch."""
        names = [name for name in run_ids if is_name(name) and name not in self._fetched]
        if self._remote and names:
            tips = self._host.fetch(names, with_shards=True)
            self._fetched |= {name: tips.get(name) for name in names}
            self.__dict__.pop("_known_shards", None)

    def tips(self, run_id: str) -> Iterator[Oid]:
        """Yield the tips of a run's journals, and of the shards that hold it, without a scan."""
        if run_id in self._arriving:
            yield self._arriving[run_id]
        self.prefetch([run_id])
        if self.has_tombstone(run_id):
            return
        stored = (self.repo.refs.read(prefix + run_id) for prefix in self._journal_prefixes)
        read: list[Oid] = []
        for tip in chain([self._fetched.get(run_id)], stored):
            # An older copy of a sound journal adds nothing, and may lack a withdrawal.
            is_older = tip and any(self.repo.is_ancestor(tip, newer) for newer in read)
            if tip and tip != self._host.stub and not is_older:
                yield tip
                read += [tip] if (run_id, tip) in self._read else []
        yield from (one.shard.tip for one in self._archived(run_id) if not one.row.is_forgotten)

    def has_tombstone(self, run_id: str) -> bool:
        """Tell whether the host has forgotten the run. Then no copy of it here counts."""
        with suppress(*_UNREADABLE):
            return bool((found := self._host.get(run_id)) and found.row.is_forgotten)
        return False

    def is_forgotten(self, run_id: str) -> bool:
        with suppress(*_UNREADABLE):
            return any(one.row.is_forgotten for one in self._archived(run_id))
        return False

    def read(self, run_id: str, tip: Oid) -> Recorded:
        if (run_id, tip) not in self._read:
            if found := tip in self._shards and self._shards[tip].get(run_id):
                self._host.fetch_kept([found.row])
                history = found.history()
            else:
                self.prefetch([run_id])
                if self._remote and self.repo.shallow_commits() and self._fetched.get(run_id):
                    from foundry_git.sharing.remotes import fetch_journal

                    # A shallow clone's first fetch may have cut a long journal.
                    fetch_journal(self._remote, run_id, tip=self._fetched[run_id])
                history = Journal(self.repo.objects, run_id, tip).history(FOLD)
            self._read[run_id, tip] = replay(history)._replace(is_archived=bool(found))
        return self._read[run_id, tip]

    def resembling(self, commit: ListedCommit) -> Iterator[CandidateHint]:
        """Yield the runs whose candidate has the commit's tree, and then those with its patch."""
        yield from self._by_tree.get(commit.tree, ())
        if self._hints:
            for patch_id in patch_ids(self.repo, [(commit.parents[0], commit.oid)]).values():
                yield from self._by_patch.get(patch_id, ())

    @cached_property
    def _hints(self) -> list[CandidateHint]:
        """Every run that has a candidate. This is the only scan."""
        if self._remote:
            self._host.fetch(None, with_shards=True)
            self.__dict__.pop("_known_shards", None)
        trailer = f"%(trailers:key={CANDIDATE_TRAILER},valueonly,unfold,separator=%x20)"
        fields = f"--format=%(refname) %(objectname) {trailer}"
        rows = self.repo.git.text("for-each-ref", fields, *self._journal_prefixes).split("\n")
        for run_id, tip in self._arriving.items():
            text = self.repo.objects.commit(tip).message.partition(f"\n{CANDIDATE_TRAILER}: ")[2]
            rows.append(f"{locations.RUNS}{run_id} {tip} {text.strip()}")
        found = (match.groups() for match in map(_HINT.fullmatch, rows) if match)
        hints = [
            CandidateHint(run_id, *map(Oid, oids)) for run_id, *oids in found if is_name(run_id)
        ]
        for shard in self._known_shards.values():
            with suppress(*_UNREADABLE):
                hints += [CandidateHint(n, shard.tip, *r.change) for _, n, r in shard if r.change]
        return list(dict.fromkeys(hints))

    @cached_property
    def _by_tree(self) -> dict[Oid, list[CandidateHint]]:
        index = defaultdict(list)
        for hint in self._hints:
            index[hint.tree].append(hint)
        return index

    @cached_property
    def _by_patch(self) -> dict[str | None, list[CandidateHint]]:
        # One hint that names a missing object would end the diff for all the others.
        asked = "".join(f"{hint.base}\n{hint.candidate}\n" for hint in self._hints).encode()
        check = "--batch-check=%(objecttype) %(objectname)"
        here = set(self.repo.git.text("cat-file", check, stdin=asked).split("\n"))
        hints = [x for x in self._hints if {f"commit {x.base}", f"commit {x.candidate}"} <= here]
        ids = patch_ids(self.repo, {(hint.base, hint.candidate) for hint in hints})
        index = defaultdict(list)
        for hint in hints:
            index[ids.get(hint.candidate)].append(hint)
        return index

    @cached_property
    def _journal_prefixes(self) -> list[str]:
        return [locations.RUNS, *(f"{REMOTES}{name}/runs/" for name in self.repo.remote_names())]

    @cached_property
    def _known_shards(self) -> dict[str, Shard]:
        found = known_shards(self.repo).items()
        return {ref: self._shards.setdefault(shard.tip, shard) for ref, shard in found}

    def _archived(self, run_id: str) -> Iterator[Archived]:
        name = shard_ref(run_id).removeprefix(ARCHIVE_REFS)
        shards = (shard for ref, shard in self._known_shards.items() if ref.endswith(name))
        return filter(None, (shard.get(run_id) for shard in shards))


def replay(history: History) -> Recorded:
    """Fold a run's events, noting each time that its candidate had passed the gate."""
    gate_passes: dict[tuple[str, ...], GatePass] = {}
    for event, state in history:
        match event.fact:
            case EffectReserved(key=step) | EffectRetried(key=step) if not state.head.undo:
                before: str | None = step
            case CheckpointRequested(request=request):
                before = request.step
            case RunFinished(status="succeeded"):
                before = None
            case CheckpointRejected(request=digest):  # a landing may have been tried, and given up
                gate_passes = {key: one for key, one in gate_passes.items() if digest not in key}
                continue
            case _:
                continue
        plan, head, land = state.plan, state.head, land_step(state.plan)
        # A gate before an earlier step has checked less than landing needs, so it does not count.
        if plan.is_external or (before and not (land and land not in plan.after(before))):
            continue
        approvals = tuple(
            done.approval.request.digest for done in head.steps.values() if done.approval
        )
        if (key := (head.base, head.candidate, *approvals)) not in gate_passes:
            gate_passes[key] = GatePass(State(plan=plan, head=copy.deepcopy(head)), before)
    return Recorded(State(plan=state.plan, head=state.head), list(gate_passes.values()))


def entry_for(history: History) -> tuple[State, Addition]:
    """Replay a run, and return its last state and its entry for the archive."""
    files: dict[str, Entry] = {}
    with_tree: dict[Oid | None, Oid] = {}
    compressor, events = zlib.compressobj(1), bytearray()

    def noting() -> Iterator[tuple[Event, State]]:
        for event, state in history:
            if isinstance(event.fact, TestFinished):
                files[f"{event.seq}.test-result"] = Entry(FILE, event.fact.test_result)
            events.extend(compressor.compress(event.line + b"\n"))
            with_tree[state.head.tree] = state.head.candidate
            yield event, state

    state, gate_passes, _ = replay(noting())
    head, kept = state.head, list[Oid]()
    files |= {str(name): Entry(FILE, oid) for name, oid in head.files.items()}
    for passed, _ in gate_passes:
        kept += [passed.plan_base, passed.head.base, passed.head.candidate]
        # A carried approval is worked out again from the tree that the person saw.
        for request in (s.approval.request for s in passed.head.steps.values() if s.approval):
            kept.append(request.base)
            if request.tree != passed.head.tree:
                kept.append(with_tree[request.tree])
    change = None
    if gate_passes and head.tree and head.candidate != head.base:
        change = head.base, head.candidate, head.tree
        kept += change[:2]
    row = Row(
        head.origin, head.start.fork_of, head.seq, head.digest, change, tuple(dict.fromkeys(kept))
    )
    return state, Addition(head.id, row, files, bytes(events) + compressor.flush())


def check_entry(repo: Repo, found: Archived) -> None:
    """Raise unless the entry is just what archiving its events gives, with every file intact."""
    state, entry = entry_for(check_stored_files(repo, *one) for one in found.history())
    files = found.files()
    del files[EVENTS_FILE]
    if not state.head.outcome or state.head.reserved:
        raise found.damaged("is of a run that has not finished")
    if (entry.row, entry.files) != (found.row, files):
        raise found.damaged("does not hold just what its events name")
