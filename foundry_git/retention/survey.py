"""What `archive` and `forget` ask first: where a run is decided, and whether it may go."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from foundry_git.archive.host import Addition, Host
from foundry_git.base.errors import FoundryError, Hint, Integrity, NotFound, SchemaTooNew
from foundry_git.base.ids import Oid
from foundry_git.base.reporter import Reporter
from foundry_git.git.remote import Remote, usable_remotes
from foundry_git.lineage.run_index import entry_for
from foundry_git.plan.fold import FOLD
from foundry_git.plan.head import Head
from foundry_git.plan.stack import forks_in_its_place
from foundry_git.runs.runs import Runs
from foundry_git.sharing.remotes import RunCopy, fetch_journal
from foundry_git.store import leases
from foundry_git.store.journal import Journal
from foundry_git.store.reconcile import flush_journal


class Survey:
    """The copies of runs on each host, read once."""

    def __init__(self, runs: Runs, reporter: Reporter) -> None:
        self._runs, self._repo, self._reporter = runs, runs.repo, reporter
        self.own = Host(runs.repo, None)
        self._hosts: dict[str, Host] = {}
        self._copies: dict[Host, dict[str, RunCopy]] = {}
        #: By journal tip. Replaying a journal gives its entry too, so that is kept.
        self._entries: dict[Oid, Addition] = {}
        #: The runs that cannot be read, by id.
        self.faults: dict[str, FoundryError] = {}
        self._heads = {h.id: h for h in runs.ledger.heads()} if runs.ledger_path.exists() else {}

    def host(self, remote: Remote) -> Host:
        return self._hosts.setdefault(remote.name, Host(self._repo, remote))

    def host_at(self, identity: str | None) -> Host | None:
        return next((self.host(one) for one in self._remotes if one.is_at(identity)), None)

    def deciding(self, head: Head) -> Host | None:
        """Return the host that decides for a run. A bare repository may be that host itself."""
        if host := self.host_at(head.remote):
            return host
        return self.own if head.remote is None or self._repo.checkout is None else None

    def copies(self, host: Host) -> dict[str, RunCopy]:
        """Return every run that has a journal on that host, by id."""
        if host not in self._copies:
            tips: dict[str, Oid | None] = {**host.fetch_journals(in_passing=True)}
            if host is self.own:
                left = self._runs.ledger.removed_ids() if self._runs.ledger_path.exists() else ()
                tips = dict.fromkeys(self._heads) | {n: tips[n] for n in tips if n not in left}
            found = self._copies[host] = {}
            for number, (run_id, tip) in enumerate(tips.items(), 1):
                try:
                    if copy := self._copy(host, run_id, tip):
                        found[run_id] = copy
                except (Integrity, SchemaTooNew) as fault:
                    self.faults[run_id] = fault
                self._reporter.progress(f"reading the runs of {host.name}", number, len(tips))
        return self._copies[host]

    def entry(self, copy: RunCopy) -> Addition:
        """Return what the archive would keep of that copy."""
        return self._entries.get(copy.oid) or entry_for(copy.journal.history(FOLD))[1]

    def dependents(self, leaving: Iterable[str]) -> dict[str, str]:
        """Map each run that another still needs to that other. Those `leaving` need none."""
        heads = (copy.head for copies in self._copies.values() for copy in copies.values())
        return needed_runs(heads, set(leaving))

    def why_unfinished(self, head: Head) -> Hint | None:
        if leases.is_live(self._repo, head.lease) and not head.is_closed:
            return Hint("it is running", f"git foundry status {head.id}")
        if head.reserved:
            return Hint("an effect is in doubt", f"git foundry status {head.id}")
        if head.outcome is None:
            return Hint("it has not ended; to end it", f"git foundry cancel {head.id}")
        return None

    @cached_property
    def _remotes(self) -> list[Remote]:
        return list(usable_remotes(self._repo))

    def _copy(self, host: Host, run_id: str, tip: Oid | None) -> RunCopy | None:
        runs, head = self._runs, self._heads.get(run_id)
        if host.remote:
            journal = fetch_journal(host.remote, run_id, tip=tip)
        else:
            journal = Journal(self._repo.objects, run_id, tip) if tip else None
        if journal and head and journal.tip.digest == head.digest:
            return RunCopy(head, journal)
        if head and not host.remote:  # one of the two is behind
            try:
                state = runs.verified(run_id)
            except NotFound:  # it has been archived
                return None
            tip = flush_journal(self._repo, runs.ledger, run_id).oid
            journal = Journal(self._repo.objects, run_id, tip)
            if journal.tip.digest == state.head.digest:
                return RunCopy(state.head, journal)
        if journal is None:
            return None
        state, self._entries[journal.tip.oid] = entry_for(journal.history(FOLD))
        return RunCopy(state.head, journal)


def needed_runs(copies: Iterable[Head], leaving: set[str]) -> dict[str, str]:
    """Apply the rule of `Survey.dependents`. Of a run's copies, the longest one counts."""
    latest: dict[str, Head] = {}
    for head in copies:
        if head.id not in latest or latest[head.id].seq < head.seq:
            latest[head.id] = head
    forks = sorted((h for h in latest.values() if h.start.fork_of), key=lambda h: h.created_at)
    needs: dict[str, str] = {}
    for head in latest.values():
        if head.can_go_on and head.id not in leaving:
            needed = [
                head.start.fork_of,
                *_parents(head, latest, forks),
                *_landed_before(head, latest),
            ]
            needs |= dict.fromkeys(filter(None, needed), head.id)
    return needs


def _parents(head: Head, heads: Mapping[str, Head], forks: Sequence[Head]) -> Iterator[str]:
    """Yield the run that it builds on, the forks that may take its place, and those between."""
    if not head.waits.parent:
        return
    yield (parent := head.waits.parent.run)
    for name in forks_in_its_place(forks, parent):
        while name != parent:
            yield name
            name = heads[name].start.fork_of or parent


def _landed_before(head: Head, heads: Mapping[str, Head]) -> set[str]:
    """Return the runs whose steps after landing it waits for, by way of others too."""
    found: set[str] = set()
    while head.waits.is_held and head.waits.lands_after and head.waits.lands_after not in found:
        found.add(head.waits.lands_after)
        head = heads.get(head.waits.lands_after, head)
    return found


def is_needed_by(other: str) -> Hint:
    return Hint(f"run {other} builds on it, and can still go on", f"git foundry status {other}")
