"""`share --moved-from`: taking every shared run to another host.

The order is: copy, close on the old host, open on the new one. Each write is a compare-and-set on
a remote, and what is left to do is read from the two remotes each time. So a move that is killed
is finished by the same command, in any clone, and at no moment can both hosts drive a run.
"""

import os
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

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
from foundry_git.git.remote import Remote, remote_at
from foundry_git.git.repo import Repo
from foundry_git.plan import sharing
from foundry_git.plan.fold import FOLD
from foundry_git.plan.state import State
from foundry_git.runs.runs import Runs, refuse_inside_step
from foundry_git.sharing import moved_hosts, sync
from foundry_git.sharing.move_plan import Due, MovePlan, MovePlanner
from foundry_git.sharing.remotes import RunCopy, default_remote
from foundry_git.sharing.share import copy_entries, offer_revisions
from foundry_git.store import fold, leases, locations
from foundry_git.store.events import Fact, LeaseAcquired, LeaseReleased
from foundry_git.store.journal import write_batch
from foundry_git.store.ledger import now
from foundry_git.store.runs import new_nonce

_ROUNDS = 12
_UNNAMED = "the-old-host"
_ONE_RUNS_FAULT = (Integrity, RunExists, SchemaTooNew, ArtifactConflict, OverlayConflict)


def move_runs(
    runs: Runs, moved_from: str, remote_name: str | None, reporter: Reporter, *, gone: bool
) -> list[State]:
    """Move the runs, and return those that the new host now decides for.

    With `gone`, go on even if they cannot be closed on the old host.

    A run that cannot be moved is raised once the others have been.
    """
    repo = runs.repo
    refuse_inside_step(repo, "move runs to another host")
    new = default_remote(repo, remote_name, pushing=True)
    old, identities = _old_host(repo, moved_from, gone=gone)
    if any(map(new.is_at, identities)):
        raise Usage(
            f"{new.name} is the host that the runs are to leave, {new.identity}",
            "add the new one (git remote add NAME URL), and name it with --remote",
            f"if {new.name} is the new one, unset remote.{new.name}.foundryIdentity",
        )
    if repo.shallow_commits():
        raise Usage("a shallow clone cannot send whole runs", Hint(command="git fetch --unshallow"))
    return _Mover(runs, old, identities, new, reporter, gone=gone).move()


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


class _Mover:
    def __init__(
        self,
        runs: Runs,
        old: Remote | None,
        identities: tuple[str, ...],
        new: Remote,
        reporter: Reporter,
        *,
        gone: bool,
    ) -> None:
        self._runs, self._repo, self._reporter, self._gone = runs, runs.repo, reporter, gone
        self._old, self._identities, self._new = old, identities, new
        self._can_read = self._can_close = old is not None
        #: What could not be closed on the old host, and is moved on a person's word.
        self._closed_here: dict[str, Oid] = {}
        # Before any fetch replaces them: the new remote may be the old one with another address.
        seen = self._fetched(locations.RUNS)
        self._planner = MovePlanner(runs, identities, new, gone=gone, seen=seen)
        self._seen_archived = [
            found for tip in self._fetched_shards() for found in Shard(self._repo.objects, tip)
        ]
        self._seen_revisions = {
            prefix + name: tip
            for prefix in locations.REVISIONS.values()
            for name, tip in self._fetched(prefix).items()
        }

    def move(self) -> list[State]:
        has_begun, faults = False, list[FoundryError]()
        for _ in range(_ROUNDS):
            tips = self._tips_on_old() | self._closed_here
            archived = self._archived_on_old(tips)  # second: a run is there before its ref goes
            plan = self._planner.plan(tips, archived)
            if plan.to_close or not has_begun:
                self._check_not_held(plan.to_close, has_begun=has_begun)
                # First, so that a new host which refuses them leaves the old one as it was.
                self._copy(plan.to_copy)
                self._copy_archive(archived)
                self._close(plan.to_close)
                has_begun = True
            elif plan.to_open:
                # No run can publish on the old host any more, and none on the new one yet.
                faults = self._copy_revisions(plan.to_open)
                self._open(plan.to_open)
            else:
                faults = faults or self._copy_revisions([])
                return self._finish(plan, faults + self._copy_archive(archived))
        raise StoreBusy(
            "runs keep changing on the old host", "stop its jobs, then run this command again"
        )

    def _tips_on_old(self) -> dict[str, Oid]:
        if self._old and self._can_read:
            try:
                return Host(self._repo, self._old).fetch_journals()
            except RemoteUnavailable as error:
                self._go_without(error)
                self._can_read = False
        return {}

    def _archived_on_old(self, journals: Collection[str]) -> dict[str, Archived]:
        entries = self._seen_archived
        if self._old and self._can_read:
            old = Host(self._repo, self._old)
            old.read()
            entries = [*entries, *old.entries()]
        return {found.run_id: found for found in entries if found.run_id not in journals}

    def _copy_archive(self, archived: Mapping[str, Archived]) -> list[FoundryError]:
        return copy_entries(archived.values(), Host(self._repo, self._new)) if archived else []

    def _fetched_shards(self) -> Iterator[Oid]:
        for remote in filter(None, (self._new, self._old)) if self._gone else ():
            yield from self._repo.list_refs(remote.tracking(ARCHIVE_REFS)).values()

    def _fetched(self, prefix: str) -> dict[str, Oid]:
        """With --gone, return by name what this clone last fetched under `prefix`."""
        remotes = filter(None, (self._new, self._old)) if self._gone else ()
        return {
            name: tip
            for remote in remotes
            for ref, tip in self._repo.list_refs(remote.tracking(prefix)).items()
            if is_name(name := ref.removeprefix(remote.tracking(prefix)))
        }

    def _check_not_held(self, due: list[Due], *, has_begun: bool) -> None:
        heads = (one.source.head for one in due if not one.source.head.is_closed)
        if held := [head for head in heads if leases.is_live(self._repo, head.lease)]:
            lease = leases.held(held[0], held[0].lease).message if held[0].lease else ""
            others = f"; so are {some_of([head.id for head in held[1:]])}" if held[1:] else ""
            done = "the move is not finished" if has_begun else "nothing was changed"
            raise LeaseHeld(
                f"{lease}{others}; {done}",
                "let that work end, or its lease run out; then run this command again",
            )

    def _copy(self, due: list[Due]) -> None:
        self._new.push_many({one.source.ref: one.to(one.source.oid) for one in due})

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

    def _close(self, due: list[Due]) -> None:
        new_host, tips = self._new.identity, dict[str, Oid]()
        for source, _ in due:
            self._ask_hook(source)
            tips[source.head.id] = self._extended(source, sharing.RunMoved(new_host))
        if self._old and self._can_close:
            try:
                if not self._new.is_at(chosen := moved_hosts.post(self._old, new_host)):
                    raise RemoteMismatch(
                        f"the runs of {self._old.name} have moved to {chosen}, or are on their way",
                        "move them on from there",
                    )
                moves = {one.source.ref: one.to(tips[one.source.head.id]) for one in due}
                self._old.push_many(moves)
                return
            except (RemoteDeclined, RemoteUnavailable) as error:
                self._go_without(error)
        self._closed_here |= tips

    def _open(self, due: list[Due]) -> None:
        moved_hosts.post(self._new, None)
        moves = {}
        for one in due:
            moves[one.source.ref] = one.to(self._extended(one.source, sharing.RunArrived()))
        self._new.push_many(moves)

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

    def _copy_revisions(self, opening: list[Due]) -> list[FoundryError]:
        repo, new, faults = self._repo, self._new, list[FoundryError]()
        patterns = [f"{prefix}*" for prefix in locations.REVISIONS.values()]
        tips = dict(self._seen_revisions)
        if self._old and self._can_read:
            listed = self._old.list_refs(*patterns)
            self._old.fetch_many(patterns)
            tips |= {ref: tip for ref, tip in listed.items() if is_name(ref.rpartition("/")[2])}
        tips.pop(moved_hosts.NOTICE_REF, None)
        there = new.list_refs(*patterns)
        if differing := [ref for ref in tips if there.get(ref, tips[ref]) != tips[ref]]:
            new.fetch_many(differing)
        moves = {}
        for ref, tip in tips.items():
            if (theirs := there.get(ref)) and repo.is_ancestor(tip, theirs):
                continue
            if theirs is None or repo.is_ancestor(theirs, tip):
                moves[ref] = Move(theirs, tip)
            else:
                faults.append(_other_revisions(ref, new))
        for ref, actual in new.push_many(moves).items():
            if actual != moves[ref].new:
                faults.append(_other_revisions(ref, new))
        for run_id in (one.source.head.id for one in opening if not self._can_read):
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

    def _finish(self, plan: MovePlan, faults: list[FoundryError]) -> list[State]:
        runs, new = self._runs, self._new
        faults = [*plan.faults, *faults]
        if moved_hosts.moved_to(new) in self._identities:
            moved_hosts.post(new, None)
        for head, _ in plan.arrived:
            try:
                if runs.find(head.id) and not head.is_closed:
                    tip = self._repo.refs.read(new.tracking(locations.RUNS + head.id))
                    sync.sync(runs, new, head.id, tip=tip)
            except _ONE_RUNS_FAULT as fault:
                faults.append(fault)
        for warning in (*plan.warnings, *self._cautions(plan)):
            self._reporter.warning(warning)
        for other in faults[1:]:
            self._reporter.warning(other.message)
        if faults:
            faults[0].message += f"\n{len(plan.arrived)} of the runs have moved"
            raise faults[0]
        replayed = (copy.journal.replay(FOLD) for copy in plan.arrived)
        return [State(plan=state.plan, head=state.head) for state in replayed]

    def _cautions(self, plan: MovePlan) -> list[str]:
        new, cautions = self._new, []
        unended = [head.id for head, _ in plan.arrived if head.can_go_on]
        if self._closed_here and not self._can_read:
            unsure = [name for name in unended if name in self._closed_here]
            check = f" (check {some_of(unsure)})" if unsure else ""
            cautions.append(
                "only what this clone had fetched was moved; an effect or a key that was done "
                f"elsewhere since then can run again{check}"
            )
        with suppress(RemoteUnavailable):
            if unended and not new.list_refs("refs/heads/*"):
                push = f"git push {shlex.quote(new.name)} --all"
                cautions.append(f"{new.name} has no branch yet, and the runs need theirs: {push}")
        return cautions


def _other_revisions(ref: str, new: Remote) -> ArtifactConflict:
    return ArtifactConflict(
        f"{ref} was not moved: {new.name} has other revisions of that name",
        "publish the one that should be the latest there again",
    )
