"""`archive`: keeping finished runs' evidence, and dropping the rest.

The order is: the bundle, the archive's shards, the journals' refs on their host, and last this
clone's copies. So a kill loses nothing, and the same command finishes the job.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import Struct, field

from foundry_git.archive.host import Addition, Host
from foundry_git.base import failpoints, files
from foundry_git.base.errors import FoundryError, Hint, Integrity, NotFound, Usage
from foundry_git.base.ids import check_name
from foundry_git.base.reporter import Reporter
from foundry_git.base.text import one_line, some_of
from foundry_git.git.bulk import delete_refs
from foundry_git.git.remote import Remote
from foundry_git.plan.head import Head
from foundry_git.retention.bundle import check_can_bundle, write_bundle
from foundry_git.retention.survey import Survey, is_needed_by
from foundry_git.runs.local_data import logs_dir
from foundry_git.runs.runs import Runs, refuse_inside_step
from foundry_git.sharing.remotes import RunCopy, default_remote
from foundry_git.sharing.retire import drop_refs, retire, run_of
from foundry_git.store import locations
from foundry_git.store.ledger import now
from foundry_git.workspace.workspaces import remove_finished


class Archival(Struct, rename="camel"):
    dry_run: bool
    archived: list[str] = field(default_factory=list)
    #: The reason for each, by id.
    left_alone: dict[str, str] = field(default_factory=dict)
    stubs_removed: int = 0
    bundle: str | None = None


def archive(
    runs: Runs,
    run_ids: Sequence[str],
    reporter: Reporter,
    *,
    older_than_s: float | None,
    remote_name: str | None,
    bundle: Path | None,
    dry_run: bool,
) -> Archival:
    """Archive the named runs, or all that ended that long ago, here and on a named remote."""
    if (run_ids and older_than_s is not None) or (not run_ids and older_than_s is None):
        raise Usage(
            "either name the runs to archive, or give --older-than",
            Hint(command="git foundry archive --older-than 30d --dry-run"),
        )
    for run_id in run_ids:
        check_name("run id", run_id)
    if not dry_run:
        refuse_inside_step(runs.repo, "archive runs")
    if bundle:
        check_can_bundle(runs.repo, bundle)
    archiver = _Archiver(runs, set(run_ids), older_than_s, reporter, Archival(dry_run))
    archiver.choose(remote_name)
    return archiver.preview() if dry_run else archiver.carry_out(bundle)


class _Archiver:
    def __init__(
        self,
        runs: Runs,
        named: set[str],
        older_than_s: float | None,
        reporter: Reporter,
        done: Archival,
    ) -> None:
        self._runs, self._repo, self._reporter, self._done = runs, runs.repo, reporter, done
        self._named, self._older_than_s = named, older_than_s
        self._survey = Survey(runs, reporter)
        self._here = self._survey.copies(self._survey.own)
        #: What is to be archived, by the host that decides for it.
        self._due: dict[Host, dict[str, RunCopy]] = {}
        #: What another clone has archived, while this one still has a copy.
        self._stale: dict[Host, list[Head]] = {}
        #: The named runs that were archived before this command.
        self._earlier: set[str] = set()

    # Choosing

    def choose(self, remote_name: str | None) -> None:
        survey, wanted = self._survey, dict[Host, set[str]]()
        for head, _ in self._here.values():
            if not self._is_asked_for(head):
                continue
            if host := survey.deciding(head):
                wanted.setdefault(host, set()).add(head.id)
            else:
                self._leave(head.id, f"this clone has no remote for {head.remote}")
        unknown = self._named - self._here.keys() - survey.faults.keys()
        self._earlier = {run_id for run_id in unknown if self._runs.locate(run_id).has_left}
        if remote_name is not None:
            host = survey.host(Remote(self._repo, remote_name))
            there = (
                head.id for head, _ in survey.copies(host).values() if self._is_asked_for(head)
            )
            wanted.setdefault(host, set()).update(there, unknown)
        elif unknown - self._earlier:
            wanted.setdefault(self._usual_host(), set()).update(unknown)
        for host, run_ids in wanted.items():
            self._choose_on(host, run_ids)
        self._leave_what_others_need()
        for run_id, fault in survey.faults.items():
            if run_id in self._named or self._older_than_s is not None:
                self._leave(run_id, fault.message)

    def _usual_host(self) -> Host:
        with suppress(NotFound):
            return self._survey.host(default_remote(self._repo, None))
        return self._survey.own

    def _is_asked_for(self, head: Head) -> bool:
        if self._older_than_s is None:
            return head.id in self._named
        return (now() - head.stands_since).total_seconds() >= self._older_than_s

    def _choose_on(self, host: Host, run_ids: set[str]) -> None:
        copies, due = self._survey.copies(host), self._due.setdefault(host, {})
        absent = sorted(run_ids - copies.keys() - self._survey.faults.keys())
        host.read(absent)
        for run_id in absent:
            ours, found = self._here.get(run_id), host.get(run_id)
            if ours and found and found.row.origin == ours.head.origin:
                self._stale.setdefault(host, []).append(ours.head)
            elif ours:
                self._leave(run_id, Hint(f"{host.name} lacks it", f"git foundry share {run_id}"))
            elif found:
                self._earlier.add(run_id)
            elif run_id not in self._earlier:
                raise self._runs.not_found(run_id)
        for run_id in sorted(run_ids & copies.keys()):
            if why := self._why_not(host, copies[run_id].head):
                self._leave(run_id, why)
            elif self._is_asked_for(copies[run_id].head):
                due[run_id] = copies[run_id]

    def _why_not(self, host: Host, head: Head) -> Hint | None:
        ours = self._ours(head)
        if head.is_closed or (host.remote and head.remote and not host.remote.is_at(head.remote)):
            return Hint(f"{host.name} has only a copy, and {head.remote} decides for it")
        if ours and ours.seq > head.seq:
            return Hint(f"{host.name} lacks its last events", f"git foundry share {head.id}")
        if head.outcome == "failed" and head.id not in self._named:
            why = "it failed, and can still be resumed or forked; to archive it all the same"
            return self._survey.why_unfinished(head) or Hint(why, f"git foundry archive {head.id}")
        return self._survey.why_unfinished(head)

    def _leave_what_others_need(self) -> None:
        while True:
            leaving = {run_id for due in self._due.values() for run_id in due}
            needs = self._survey.dependents(leaving | self._stale_ids())
            if not (needed := leaving & needs.keys()):
                return
            for run_id in needed:
                self._leave(run_id, is_needed_by(needs[run_id]))

    def _leave(self, run_id: str, why: Hint | str) -> None:
        self._done.left_alone[run_id] = one_line(str(why))
        for due in self._due.values():
            due.pop(run_id, None)

    def _ours(self, head: Head) -> Head | None:
        """Return this clone's copy of that run, unless its id here is another run's."""
        ours = self._here.get(head.id)
        return ours.head if ours and ours.head.origin == head.origin else None

    def _stale_ids(self) -> set[str]:
        return {head.id for heads in self._stale.values() for head in heads}

    def _chosen(self) -> set[str]:
        return self._earlier.union(self._stale_ids(), *self._due.values())

    def preview(self) -> Archival:
        self._done.archived = sorted(self._chosen())
        self._done.stubs_removed = sum(len(host.stubs()) for host in self._due)
        return self._done

    # Doing it

    def carry_out(self, bundle: Path | None) -> Archival:
        runs, repo = self._runs, self._repo
        entries = {host: self._entries(due) for host, due in self._due.items()}
        chosen = self._chosen()
        if self._older_than_s is not None and runs.ledger_path.exists():
            chosen |= runs.ledger.removed_ids()  # their logs may still be here
        orphans = repo.list_refs(locations.ORPHANS)
        if bundle:
            stale = (self._here[run_id] for run_id in sorted(self._stale_ids()))
            copies = [*stale, *(copy for due in self._due.values() for copy in due.values())]
            if write_bundle(repo, bundle, [copy.journal for copy in copies], chosen):
                self._done.bundle = str(bundle)
            else:
                self._reporter.warning(f"{bundle} was not written: there is nothing to save")
            if earlier := some_of(sorted(self._earlier)):
                self._reporter.warning(f"archived earlier, and so not in the bundle: {earlier}")
        try:
            for host, due in self._due.items():
                self._archive_on(host, due, entries[host])
        except FoundryError as error:
            if self._done.bundle:
                error.hints.append(Hint(f"keep {bundle}: it has every run that was to be archived"))
            raise
        self._done.archived = sorted(self._chosen())
        if chosen:
            gone = chosen & runs.ledger.removed_ids()
            drop_refs(repo, gone)
            delete_refs(repo, {ref: tip for ref, tip in orphans.items() if run_of(ref) in gone})
            self._remove_folders(gone)
            if runs.ledger.is_mostly_free():
                runs.ledger.compact()
        return self._done

    def _entries(self, due: dict[str, RunCopy]) -> dict[str, Addition]:
        entries, total = {}, len(due)
        for number, (run_id, copy) in enumerate(list(due.items()), 1):
            try:
                entries[run_id] = self._survey.entry(copy)
            except Integrity as fault:
                self._leave(run_id, fault.message)
            self._reporter.progress("collecting evidence", number, total)
        return entries

    def _archive_on(
        self, host: Host, due: dict[str, RunCopy], entries: dict[str, Addition]
    ) -> None:
        host.add(entries[run_id] for run_id in due)
        failpoints.reach("archive.added")
        for run_id, (head, _) in list(due.items()):
            if not ((found := host.get(run_id)) and found.row.digest == head.digest):
                self._leave(run_id, f"the archive of {host.name} has another history for that id")
        # The ledger is the commit point of a run that is not shared, and the ref of one that is.
        alone = {n: c.head.digest for n, c in due.items() if not (host.remote or c.head.remote)}
        tips = {run_id: copy.oid for run_id, copy in due.items() if run_id not in alone}
        removed = host.remove_journals(tips)
        failpoints.reach("archive.removed")
        self._retire(host, [*(due[run_id].head for run_id in removed), *self._stale.get(host, ())])
        if alone:
            removed |= self._runs.ledger.remove(alone)
        for run_id in due.keys() - removed:
            self._leave(run_id, "it went on while it was being archived")
        self._done.stubs_removed += len(host.remove_journals(host.stubs()))

    def _retire(self, host: Host, heads: list[Head]) -> None:
        runs, copies = self._runs, []
        for ours in filter(None, map(self._ours, heads)):
            if (found := host.get(ours.id)) and (
                found.row.digest == ours.digest or runs.find(ours.id)
            ):
                copies.append((ours, found))
        if heads:
            retire(runs, copies)
            runs.ledger.remove({head.id: None for head in heads if head.id not in self._here})

    def _remove_folders(self, run_ids: Collection[str]) -> None:
        """Remove the runs' workspaces and logs. Edits made by hand stay, as in `prune`."""
        run_ids, logs = set(run_ids), logs_dir(self._repo.home, "").glob("*/")
        removals = [partial(remove_finished, self._runs, run_ids, self._reporter)]
        removals += [partial(files.remove_tree, one) for one in logs if one.name in run_ids]
        for remove in removals:
            try:
                remove()
            except OSError as cause:
                self._reporter.warning(f"{cause.filename} could not be removed: {cause.strerror}")
