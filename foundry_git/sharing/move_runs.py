"""`share --moved-from`: taking every shared run to another host.

The order is: copy, close on the old host, open on the new one. Each write is a compare-and-set on
a remote, and what is left to do is read from the two remotes each time. So a move that is killed
is finished by the same command, in any clone, and at no moment can both hosts drive a run.
"""

import os
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from foundry_git.archive.host import Host
from foundry_git.archive.shards import ARCHIVE_REFS, Archived, Shard
from foundry_git.base.errors import (
    ArtifactConflict,
    FoundryError,
    Hint,
    Integrity,
    LeaseHeld,
    NotFound,
    OverlayConflict,
    RemoteDeclined,
    RemoteMismatch,
    RemoteUnavailable,
    RunExists,
    SchemaTooNew,
    StoreBusy,
    Usage,
)
from foundry_git.base.ids import Oid, is_name
from foundry_git.base.reporter import Reporter
from foundry_git.base.text import did_you_mean, some_of
from foundry_git.git.addresses import identity_of
from foundry_git.git.bulk import Move
from foundry_git.git.remote import ALL_HISTORY, Remote, remote_at
from foundry_git.git.repo import Repo
from foundry_git.plan.events import RunArrived, RunMoved
from foundry_git.plan.fold import FOLD
from foundry_git.plan.state import State
from foundry_git.runs.runs import Runs, refuse_inside_step
from foundry_git.sharing import moved_hosts, sync
from foundry_git.sharing.remotes import RunCopy, default_remote
from foundry_git.sharing.share import copy_entries, offer_revisions
from foundry_git.store import fold, leases, locations
from foundry_git.store.events import Fact, LeaseAcquired, LeaseReleased
from foundry_git.store.journal import Journal, write_batch
from foundry_git.store.ledger import now
from foundry_git.store.reconcile import flush_journal
from foundry_git.store.runs import new_nonce

_ROUNDS = 12
_UNNAMED = "the-old-host"
_ONE_RUNS_FAULT = (Integrity, RunExists, SchemaTooNew, ArtifactConflict, OverlayConflict)
#: A write to a run's ref that is still to be made: the copy to build on, and the one to replace.
_Due = tuple[RunCopy, RunCopy | None]


class _Plan(NamedTuple):
    to_copy: list[_Due]  # to the new host, where they can be read but not yet continued
    to_close: list[_Due]
    to_open: list[_Due]
    arrived: list[RunCopy]
    faults: list[FoundryError]
    warnings: list[str]


def move_runs(
    runs: Runs, moved_from: str, remote_name: str | None, reporter: Reporter, *, gone: bool
) -> list[State]:
    """Move the runs, and return those that the new host now decides for.

    With `gone`, go on even if they cannot be closed on the old host. The error of a run that cannot
    be moved is raised once the others have been.
    """
    refuse_inside_step(runs.repo, "move runs to another host")
    new = default_remote(runs.repo, remote_name, pushing=True)
    return _Mover(runs, moved_from, new, gone=gone).move(reporter)


def _old_host(repo: Repo, text: str, *, gone: bool) -> tuple[Remote | None, tuple[str, ...]]:
    """Find the old host and its identities from a name, an address or (if gone) an identity."""
    if text in repo.remote_names():
        remote = Remote(repo, text)
    elif ":" in text or (text and os.path.isdir(text)):
        address = text if ":" in text else os.path.abspath(text)
        remote = remote_at(repo, address) or Remote(repo, _UNNAMED, address=address)
    elif gone and "/" in text:
        return None, (text, identity_of(text, repo.git.cwd))
    else:
        raise NotFound(
            f"{text!r} is neither a remote of this clone nor an address",
            did_you_mean(text, repo.remote_names()) + "give the old host's address",
            "if that host is gone, add --gone, and give the `sharedThrough` of a run",
        )
    return remote, remote.identities


def _read_copy(repo: Repo, run_id: str, tip: Oid | None) -> RunCopy | None:
    journal = Journal(repo.objects, run_id, tip) if tip else None
    return RunCopy(journal.replay(FOLD).head, journal) if journal else None


class _Mover:
    def __init__(self, runs: Runs, moved_from: str, new: Remote, *, gone: bool) -> None:
        self._runs, self._repo, self._new, self._gone = runs, runs.repo, new, gone
        #: None once it turns out that the old host cannot be read.
        self._old, self._identities = _old_host(runs.repo, moved_from, gone=gone)
        if any(map(new.is_at, self._identities)):
            raise Usage(
                f"{new.name} is the host that the runs are to leave, {new.identity}",
                "add the new one (git remote add NAME URL), and name it with --remote",
                f"if {new.name} is the new one, unset remote.{new.name}.foundryIdentity",
            )
        if runs.repo.shallow_commits():
            raise Usage(
                "a shallow clone cannot send whole runs", Hint(command="git fetch --unshallow")
            )
        self._can_close, self._copy_at = True, cache(partial(_read_copy, runs.repo))
        #: What could not be closed on the old host, and is moved on a person's word.
        self._closed_here: dict[str, Oid] = {}
        # Before any fetch replaces them: the new remote may be the old one with another address.
        prefixes = (locations.RUNS, ARCHIVE_REFS, *locations.REVISIONS.values())
        self._seen = {prefix: self._last_fetched(prefix) for prefix in prefixes}

    def _last_fetched(self, prefix: str) -> list[tuple[str, Oid]]:
        """With --gone, list the names and tips that this clone last fetched under `prefix`."""
        remotes = filter(None, (self._new, self._old)) if self._gone else ()
        return [
            (name, tip)
            for remote in remotes
            for ref, tip in self._repo.list_refs(remote.tracking(prefix)).items()
            if is_name(name := ref.removeprefix(remote.tracking(prefix)))
        ]

    def move(self, reporter: Reporter) -> list[State]:
        has_begun, faults = False, list[FoundryError]()
        for _ in range(_ROUNDS):
            tips, archived = self._read_old_host()
            plan = self._plan(tips, archived)
            if plan.to_close or not has_begun:
                self._check_not_held(plan.to_close, has_begun=has_begun)
                # First, so that a new host which refuses them leaves the old one as it was.
                self._new.push_many(self._moves(plan.to_copy, None))
                self._copy_archive(archived)
                self._close(plan.to_close)
                has_begun = True
            elif plan.to_open:
                # No run can publish on the old host any more, and none on the new one yet.
                faults = self._copy_revisions(plan.to_open)
                moved_hosts.post(self._new, None)
                self._new.push_many(self._moves(plan.to_open, RunArrived()))
            else:
                plan.faults.extend(faults or self._copy_revisions([]))
                plan.faults.extend(self._copy_archive(archived))
                return self._finish(plan, reporter)
        raise StoreBusy(
            "runs keep changing on the old host", "stop its jobs, then run this command again"
        )

    def _read_old_host(self) -> tuple[dict[str, Oid], dict[str, Archived]]:
        """Return its journals' tips, and the archive entries of its other runs, both by id."""
        shards = (Shard(self._repo.objects, tip) for _, tip in self._seen[ARCHIVE_REFS])
        tips, entries = {}, [found for shard in shards for found in shard]
        if self._old:
            old = Host(self._repo, self._old)
            try:
                tips = old.fetch_journals()
            except RemoteUnavailable as error:
                self._go_without(error)
                self._old = None
            else:
                old.read()  # second, since a run reaches the archive before its ref goes
                entries += old.entries()
        tips |= self._closed_here
        return tips, {found.run_id: found for found in entries if found.run_id not in tips}

    def _plan(self, on_old: Mapping[str, Oid], archived: Collection[str]) -> _Plan:
        """Work out what is left to do. Copies of the `archived` runs are ignored."""
        runs, plan, seen = (
            self._runs,
            _Plan([], [], [], [], [], []),
            dict(self._seen[locations.RUNS]),
        )
        on_new = Host(self._repo, self._new).fetch_journals()
        own = {  # these may have events that the old host lacks
            head.id: flush_journal(runs.repo, runs.ledger, head.id).oid
            for head in list(runs.heads())
            if head.remote in self._identities and not sync.is_copied(runs.repo, head.id)
        }
        for run_id in sorted({*on_old, *on_new, *own, *seen}.difference(archived)):
            try:
                copies = [
                    self._copy_at(run_id, at.get(run_id)) for at in (on_old, on_new, seen, own)
                ]
                at_old, at_new = copies[:2]
                if at_old and at_old.head.is_closed and not self._is_leaving(at_old):
                    self._place_closed(plan, at_old, at_new)
                elif leaving := [copy for copy in copies if copy and self._is_leaving(copy)]:
                    self._place_leaving(plan, leaving, at_old, at_new)
                elif at_old and not self._new.is_at(home := at_old.head.remote):
                    if at_new is None:  # the old host does not decide for it, but `verify` needs it
                        plan.to_copy.append((at_old, None))
                    if home:
                        plan.warnings.append(f"run {run_id} is shared through {home}; it stays so")
            except (Integrity, RunExists, SchemaTooNew) as fault:
                if run_id in on_old or run_id in own:
                    fault.message = f"{run_id} was not moved: {fault.message}"
                    plan.faults.append(fault)
        return plan

    def _place_leaving(
        self, plan: _Plan, copies: list[RunCopy], at_old: RunCopy | None, at_new: RunCopy | None
    ) -> None:
        source = copies[0]
        for copy in copies:
            source = copy if copy.holds(source) else source
        if at_new and self._has_arrived(at_new, source):  # earlier, on a person's word
            plan.arrived.append(at_new)
            if at_old and self._is_leaving(at_old):
                plan.to_close.append((at_old, at_old))
            elif not at_new.holds(source):
                plan.warnings.append(self._lacks_events(source))
        elif source.holds(at_new) and source.holds(at_old):
            plan.to_close.append((source, at_old))
            # Not `source`: what the old host has yet to accept may still lose a race there.
            if at_old and not (at_new and at_new.holds(at_old)):
                plan.to_copy.append((at_old, at_new))
        else:
            raise self._other_run(source)

    def _place_closed(self, plan: _Plan, closed: RunCopy, at_new: RunCopy | None) -> None:
        new, run_id = self._new, closed.head.id
        if not new.is_at(closed.head.remote):
            plan.warnings.append(f"run {run_id} has moved to {closed.head.remote} already")
        elif closed.holds(at_new):
            here = self._runs.find(run_id)
            if here and new.is_at(here.head.remote) and not here.head.is_closed:
                # It was open there once. If it has been lost since, this says so.
                sync.sync(self._runs, new, run_id)
            plan.to_open.append((closed, at_new))
        elif at_new and (at_new.holds(closed) or self._has_arrived(at_new, closed)):
            plan.arrived.append(at_new)
            if not at_new.journal.contains(closed.journal.tip.parents[0]):
                plan.warnings.append(self._lacks_events(closed))
        else:
            raise self._other_run(closed)

    def _is_leaving(self, copy: RunCopy) -> bool:
        """Tell whether the old host decides for it. One still on its way there needs --gone."""
        return copy.head.remote in self._identities and (self._gone or not copy.head.is_closed)

    def _has_arrived(self, at_new: RunCopy, source: RunCopy) -> bool:
        head = at_new.head
        is_open = self._new.is_at(head.remote) and not head.is_closed
        return is_open and head.origin == source.head.origin

    def _lacks_events(self, copy: RunCopy) -> str:
        return (
            f"run {copy.head.id} was moved to {self._new.name} from an older copy; "
            "effects that it did on the old host after that can run again"
        )

    def _other_run(self, copy: RunCopy) -> RunExists:
        name = self._new.name
        return RunExists(
            f"{name} has a different run with the id {copy.head.id}",
            Hint("yours stays on the old host; to see theirs", f"git foundry list --remote {name}"),
        )

    def _copy_archive(self, archived: Mapping[str, Archived]) -> list[FoundryError]:
        return copy_entries(archived.values(), Host(self._repo, self._new)) if archived else []

    def _check_not_held(self, due: list[_Due], *, has_begun: bool) -> None:
        heads = (source.head for source, _ in due if not source.head.is_closed)
        if held := [head for head in heads if leases.is_live(self._repo, head.lease)]:
            lease = leases.held(held[0], held[0].lease).message if held[0].lease else ""
            others = f"; so are {some_of([head.id for head in held[1:]])}" if held[1:] else ""
            done = "the move is not finished" if has_begun else "nothing was changed"
            raise LeaseHeld(
                f"{lease}{others}; {done}",
                "let that work end, or its lease run out; then run this command again",
            )

    def _close(self, due: list[_Due]) -> None:
        for source, _ in due:
            self._ask_hook(source)
        moves = self._moves(due, RunMoved(self._new.identity))
        if self._old and self._can_close:
            try:
                if not self._new.is_at(chosen := moved_hosts.post(self._old, self._new.identity)):
                    raise RemoteMismatch(
                        f"the runs of {self._old.name} have moved to {chosen}, or are on their way",
                        "move them on from there",
                    )
                self._old.push_many(moves)
                return
            except (RemoteDeclined, RemoteUnavailable) as error:
                self._go_without(error)
        self._closed_here |= {one.head.id: tip for one, _ in due if (tip := moves[one.ref].new)}

    def _ask_hook(self, source: RunCopy) -> None:
        """Run the pre-push hook for source that has never left this machine."""
        run_id, journal = source.head.id, source.journal
        if self._repo.refs.read(source.ref) != journal.tip.oid:
            return
        unsent = journal.since(sync.accepted_seq(self._runs, run_id))
        if any(batch.parents[1:] for batch in unsent) and (
            objection := self._new.ask_hook(source.ref, Move(None, source.oid))
        ):
            raise objection

    def _moves(self, due: list[_Due], fact: Fact | None) -> dict[str, Move]:
        """Return the move of each run's ref, to its copy with `fact` added."""
        return {
            one.ref: Move(old and old.oid, self._extended(one, fact) if fact else one.oid)
            for one, old in due
        }

    def _extended(self, copy: RunCopy, fact: Fact) -> Oid:
        """Write a batch with `fact` on top of the copy. The ledger learns of it from the remote."""
        state, events, time = copy.journal.replay(FOLD), [], now()
        holder, token = leases.holder_name(self._repo), state.head.token + 1
        lease = LeaseAcquired(holder, new_nonce(), 1, time, locked=False, batching=False)
        for one in fold.in_current_format(state.head, [lease, fact, LeaseReleased()]):
            line = fold.encode_event(state.head.seq + 1, time, token, state.head.digest, one)
            events.append(FOLD.parse(line, "the new event"))
            FOLD.apply(state, events[-1])
        head = state.head
        return write_batch(self._repo.objects, head.id, events, copy.journal.tip, head).oid

    def _copy_revisions(self, opening: list[_Due]) -> list[FoundryError]:
        repo, new, prefixes = self._repo, self._new, locations.REVISIONS.values()
        patterns = [f"{prefix}*" for prefix in prefixes]
        tips = {prefix + name: tip for prefix in prefixes for name, tip in self._seen[prefix]}
        if self._old:
            listed = self._old.look(*patterns, depth=ALL_HISTORY)
            tips |= {ref: tip for ref, tip in listed.items() if is_name(ref.rpartition("/")[2])}
        tips.pop(moved_hosts.NOTICE_REF, None)
        there = new.look(*patterns, depth=ALL_HISTORY)
        lacking = [r for r in tips if r not in there or not repo.is_ancestor(tips[r], there[r])]
        ahead = (r for r in lacking if r not in there or repo.is_ancestor(there[r], tips[r]))
        pushed = new.push_many({ref: Move(there.get(ref), tips[ref]) for ref in ahead})
        faults: list[FoundryError] = [
            ArtifactConflict(
                f"{ref} was not moved: {new.name} has other revisions of that name",
                "publish the one that should be the latest there again",
            )
            for ref in lacking
            if pushed.get(ref) != tips[ref]
        ]
        for run_id in (source.head.id for source, _ in opening if not self._old):
            try:
                if self._runs.find(run_id):
                    offer_revisions(self._runs, run_id, new)
            except _ONE_RUNS_FAULT as fault:
                faults.append(fault)
        return faults

    def _go_without(self, error: FoundryError) -> None:
        if not self._gone:
            why = "if nobody can ever push there again, say so"
            error.hints.append(Hint(why, "git foundry share --moved-from OLD --gone"))
            raise error
        self._can_close = False

    def _finish(self, plan: _Plan, reporter: Reporter) -> list[State]:
        runs, new, faults = self._runs, self._new, plan.faults
        if moved_hosts.moved_to(new) in self._identities:
            moved_hosts.post(new, None)
        for head, _ in plan.arrived:
            try:
                if runs.find(head.id) and not head.is_closed:
                    tip = self._repo.refs.read(new.tracking(locations.RUNS + head.id))
                    sync.sync(runs, new, head.id, tip=tip)
            except _ONE_RUNS_FAULT as fault:
                faults.append(fault)
        for warning in (*plan.warnings, *self._cautions(plan), *(f.message for f in faults[1:])):
            reporter.warning(warning)
        if faults:
            faults[0].message += f"\n{len(plan.arrived)} of the runs have moved"
            raise faults[0]
        replayed = (copy.journal.replay(FOLD) for copy in plan.arrived)
        return [State(plan=state.plan, head=state.head) for state in replayed]

    def _cautions(self, plan: _Plan) -> Iterator[str]:
        new = self._new
        unended = [head.id for head, _ in plan.arrived if head.can_go_on]
        if self._closed_here and not self._old:
            unsure = [name for name in unended if name in self._closed_here]
            check = f" (check {some_of(unsure)})" if unsure else ""
            yield (
                "only what this clone had fetched was moved; an effect or a key that was done "
                f"elsewhere since then can run again{check}"
            )
        with suppress(RemoteUnavailable):
            if unended and not new.list_refs(only_branches=True):
                push = f"git push {shlex.quote(new.name)} --all"
                yield (f"{new.name} has no branch yet, and the runs need theirs: {push}")
