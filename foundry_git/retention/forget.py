"""`forget`: taking a run out, evidence and all. A tombstone keeps its id taken.

The order is that of `archive`: the tombstone, the journal's ref on its host, then this clone.
"""

import shlex
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct, field

from foundry_git.archive.host import Host
from foundry_git.archive.shards import REMOTES, Archived, Row, known_shards
from foundry_git.base import failpoints
from foundry_git.base.errors import Hint, LeaseHeld, NotFound, RemoteDeclined, RunExists, Usage
from foundry_git.base.ids import check_name, short
from foundry_git.base.reporter import Reporter
from foundry_git.base.text import some_of
from foundry_git.git.remote import Remote
from foundry_git.plan.fold import FOLD
from foundry_git.plan.head import Head
from foundry_git.retention import forget_here
from foundry_git.retention.forget_here import Holdings, holdings_of, other_holders
from foundry_git.retention.survey import Survey, is_needed_by
from foundry_git.runs.runs import Runs, refuse_inside_step
from foundry_git.sharing import moved_hosts
from foundry_git.sharing.remotes import deciding_remote, default_remote
from foundry_git.sharing.retire import refs_of
from foundry_git.steering.hand_edits import last_checkout


class Forgotten(Struct, rename="camel"):
    id: str
    #: Those that it was taken from, as well as from this clone.
    remotes: list[str] = field(default_factory=list)
    #: Other runs that hold some of the same Git objects, or began with its work.
    also_held_by: list[str] = field(default_factory=list)
    #: Where its content may still be, each with what can be done about that.
    out_of_reach: list[str] = field(default_factory=list)


def forget(
    runs: Runs,
    run_id: str,
    reporter: Reporter,
    *,
    remote_name: str | None,
    confirm: Callable[[Forgotten], None] = lambda _: None,
) -> Forgotten:
    """Forget a run. `confirm` is first shown what will stay out of reach, and may raise."""
    check_name("run id", run_id)
    refuse_inside_step(runs.repo, "forget a run")
    forgetter = _Forgetter(runs, run_id, remote_name, reporter)
    done, holdings = forgetter.foresee()
    confirm(done)
    forgetter.carry_out(done, holdings)
    return done


class _Forgetter:
    def __init__(
        self, runs: Runs, run_id: str, remote_name: str | None, reporter: Reporter
    ) -> None:
        self._runs, self._repo, self._id, self._reporter = runs, runs.repo, run_id, reporter
        survey = self._survey = Survey(runs, reporter)
        self._ours = survey.copies(survey.own).get(run_id)
        self._hosts = self._find_hosts(remote_name)
        self._copies = {h: copy for h in self._hosts if (copy := survey.copies(h).get(run_id))}
        if fault := survey.faults.get(run_id):
            raise fault
        for host in self._hosts:
            host.read()  # every shard, for the runs that hold the same objects
        self._entries = {host: found for host in self._hosts if (found := host.get(run_id))}
        self._tombstone = self._identify()
        self._check_may_go()

    def _find_hosts(self, remote_name: str | None) -> list[Host]:
        survey, repo = self._survey, self._repo
        hosts = [survey.own] if survey.own.get(self._id) else []
        if remote_name is not None:
            hosts.append(survey.host(Remote(repo, remote_name)))
        found = self._runs.locate(self._id).archived
        head = self._ours.head if self._ours else _head_of(found)
        if (deciding := head and survey.deciding(head)) and (self._ours or not hosts):
            hosts.append(deciding)
            # An archive that has moved still names the host that its runs were shared through.
            if deciding.remote and (new := moved_hosts.moved_to(deciding.remote)):
                if (there := survey.host_at(new)) is None:
                    raise moved_hosts.moved(repo, f"run {self._id}", deciding.remote, new)
                hosts.append(there)
        elif self._ours:
            hosts.append(survey.host(deciding_remote(repo, self._ours.head, remote_name)))
        elif not hosts:
            with suppress(NotFound):
                hosts.append(survey.host(default_remote(repo, None)))
        if hosts == [survey.own] and not self._ours:  # `share` may have sent its evidence
            with suppress(NotFound, Usage):
                usual = default_remote(repo, None, pushing=True)
                if usual.name in self._other_remotes([]):
                    hosts.append(survey.host(usual))
        return list(dict.fromkeys(hosts))

    def _identify(self) -> Row:
        copies = filter(None, (self._ours, *self._copies.values()))
        entries = self._entries.values() or filter(None, [self._runs.locate(self._id).archived])
        rows = {Row(head.origin, head.start.fork_of) for head, _ in copies}
        rows |= {Row(found.row.origin, found.row.parent) for found in entries}
        if not rows:
            raise self._runs.not_found(self._id)
        if len({row.origin for row in rows}) > 1:
            places = " and ".join(
                dict.fromkeys(["this repository", *(h.name for h in self._hosts)])
            )
            raise RunExists(
                f"the id {self._id} names different runs in {places}; nothing was forgotten",
                "forget this clone's without --remote, and the remote's from another clone",
            )
        return rows.pop()

    def _check_may_go(self) -> None:
        heads = [copy.head for copy in self._copies.values()]
        if self._ours and not self._entries.keys() - self._copies.keys():
            heads.append(self._ours.head)  # last, so that it counts only if it is ahead
        latest = max(heads, key=lambda head: head.seq, default=None)
        why = latest and self._survey.why_unfinished(latest)
        if not why and (other := self._survey.dependents([self._id]).get(self._id)):
            why = is_needed_by(other)
        if why:
            raise Usage(f"run {self._id} cannot be forgotten yet; nothing was changed", why)

    def foresee(self) -> tuple[Forgotten, Holdings]:
        journals = [copy.journal for copy in filter(None, (self._ours, *self._copies.values()))]
        entries = [found for found in self._entries.values() if not found.row.is_forgotten]
        holdings = holdings_of(
            [*(j.history(FOLD) for j in journals), *(e.history() for e in entries)]
        )
        done = Forgotten(self._id, [host.name for host in self._hosts if host.remote])
        every = (
            c for h in {self._survey.own, *self._hosts} for c in self._survey.copies(h).values()
        )
        done.also_held_by = other_holders(self._repo, self._id, holdings, every)
        done.out_of_reach = [str(hint) for hint in self._out_of_reach(holdings, done)]
        return done, holdings

    def _out_of_reach(self, holdings: Holdings, done: Forgotten) -> list[Hint]:
        runs, again, hints = self._runs, f"git foundry forget {self._id}", []
        if done.remotes or self._repo.checkout is None:
            hints += [Hint("other clones, and their backups; in each", again)]
        with_copies = self._other_remotes(done.remotes)
        for name in (name for name in self._repo.remote_names() if name not in done.remotes):
            what = f"its copy on {name}" if name in with_copies else f"if it was pushed to {name}"
            hints += [Hint(what, f"{again} --remote {shlex.quote(name)}")]
        for commit in holdings.landed:
            hints += [Hint(f"the commit that it landed, {short(commit)}, with its message")]
        if holdings.artifacts:
            hints += [Hint(f"what it published as {some_of(sorted(holdings.artifacts))}")]
        if others := done.also_held_by:
            hints += [Hint(f"objects that other runs hold too: {some_of(others, 10)}")]
        checkout = runs.ledger_path.exists() and last_checkout(runs, self._id)
        if checkout and checkout.exists():
            remove = f"git worktree remove {shlex.quote(str(checkout))}"
            hints += [Hint("your checkout of it", remove)]
        for name in done.remotes:
            hints += [Hint(f"objects that {name} has yet to collect; on a forge, ask its support")]
        return [*hints, Hint("objects that Git has yet to collect here", "git gc --prune=now")]

    def _other_remotes(self, handled: list[str]) -> list[str]:
        """Name the remotes, apart from `handled`, from which this clone fetched the run."""
        shards = known_shards(self._repo, self._id).items()
        refs = [ref for ref, shard in shards if (e := shard.get(self._id)) and e.row.digest]
        refs += refs_of(self._repo, [self._id])
        names = (name for name in self._repo.remote_names() if name not in handled)
        return [n for n in names if any(r.startswith(f"{REMOTES}{n}/") for r in refs)]

    def carry_out(self, done: Forgotten, holdings: Holdings) -> None:
        runs, run_id = self._runs, self._id
        # Now, since nothing says which objects were the run's once its events have gone.
        forget_here.remove_damaged_objects(self._repo, holdings.objects)
        # Remotes first: a server hook may decline, and this clone is then as it was.
        for host in sorted(self._hosts, key=lambda host: host.remote is None):
            try:
                host.forget(run_id, self._tombstone)
            except RemoteDeclined as declined:
                there = f"git --git-dir=REPOSITORY foundry forget {run_id}"
                declined.hints.insert(0, Hint("if it has the hook, run this there", there))
                raise
            failpoints.reach("archive.added")
            self._remove_journal(host)
            failpoints.reach("archive.removed")
        head = self._ours.head if self._ours else None
        is_ours_alone = head and head.remote is None
        last = head.digest if head and is_ours_alone else runs.ledger.last_digest(run_id)
        if not runs.ledger.remove({run_id: last}):
            raise self._went_on()
        left = forget_here.purge(runs, run_id, self._tombstone, self._reporter)
        done.out_of_reach += map(str, left)

    def _remove_journal(self, host: Host) -> None:
        copy = self._copies.get(host)
        if host.remote or (copy and copy.head.remote):
            tip = copy.oid if copy else host.journal_tips().get(self._id)
            if copy or tip == host.stub or not (tip or host in self._entries):
                if not host.remove_journals({self._id: tip}):
                    raise self._went_on()
            elif tip:
                raise self._went_on()

    def _went_on(self) -> LeaseHeld:
        return LeaseHeld(
            f"run {self._id} went on while it was being forgotten, and still has its journal",
            Hint("once it has ended", f"git foundry forget {self._id}"),
        )


def _head_of(found: Archived | None) -> Head | None:
    return found.state().head if found and not found.row.is_forgotten else None
