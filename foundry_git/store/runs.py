"""The runs of one repository: finding them, and sealing new ones.

Git's object layer is imported only by the methods that need it, so reading a status stays quick.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING

import msgspec

from foundry_git.git.repo import Repo
from foundry_git.model import codec
from foundry_git.model import events as ev
from foundry_git.model.archived import ArchivedState, RunArchived
from foundry_git.model.errors import FormatTooNew, FoundryError, Hint, Integrity, NotFound, Usage
from foundry_git.model.evidence import RevisionLink
from foundry_git.model.fact import FORMAT, Fact
from foundry_git.model.head import Head, SnapshotFile
from foundry_git.model.ids import Digest, check_name, digest_of
from foundry_git.model.kinds.publish import PredecessorSet
from foundry_git.model.plan import Plan
from foundry_git.model.state import State
from foundry_git.model.text import did_you_mean
from foundry_git.store import local_flags, locations
from foundry_git.store.database import LEDGER_NAME, Database
from foundry_git.store.home_owner import claim_home
from foundry_git.store.ledger import Ledger

if TYPE_CHECKING:
    from foundry_git.store.archive import Archived


def new_nonce() -> str:
    return os.urandom(16).hex()


class Runs:
    def __init__(self, repo: Repo) -> None:
        self.repo = repo
        self.ledger_path = repo.home / LEDGER_NAME
        #: Told of a run whose lease this process has just given up. It must not raise.
        self.on_release: Callable[[State], None] = lambda _: None

    @cached_property
    def ledger(self) -> Ledger:
        """Made on first use, so that a command which is refused leaves nothing behind."""
        claim_home(self.repo)
        return Ledger(Database(self.ledger_path))

    def close(self) -> None:
        if ledger := self.__dict__.pop("ledger", None):
            ledger.database.close()

    def find(self, run_id: str) -> State | None:
        """The run's stored projection. A run that only its journal knows is imported first."""
        check_name("run id", run_id)
        if self.ledger_path.exists() and (head := self.ledger.find(run_id)):
            return self.ledger.state_of(head)
        if not self.repo.refs.read(locations.RUNS + run_id):
            return None
        with suppress(RunArchived):  # archiving was cut short before that ref went
            self._reconcile(run_id)
        head = self.ledger.find(run_id)  # the ref may be a stub
        return self.ledger.state_of(head) if head else None

    def archived(self, run_id: str) -> "Archived | None":
        """In this repository's archive, or in what it has fetched of a remote's."""
        from foundry_git.store.archive import find_archived

        return find_archived(self.repo, check_name("run id", run_id))

    def has_left(self, run_id: str) -> bool:
        """Whether this clone has seen that id go to an archive."""
        from foundry_git.store.archive import in_own_archive

        is_flagged = self.ledger_path.exists() and self.ledger.is_archived(run_id)
        return is_flagged or in_own_archive(self.repo, run_id) is not None

    def get_or_archived(self, run_id: str | None) -> State:
        """As `get`, for a reader to whom the evidence is enough."""
        try:
            return self.get(run_id)
        except RunArchived:
            if found := run_id and self.archived(run_id):
                return found.state()
            raise

    def lines(self, state: State) -> Iterator[bytes]:
        """The run's stored events, wherever it is."""
        found = self.archived(state.head.id) if isinstance(state, ArchivedState) else None
        return found.lines() if found else self.ledger.lines(state.head.id)

    def get(self, run_id: str | None) -> State:
        """That run, or the latest."""
        if run_id is None:
            for head in self.heads():
                return self.ledger.state_of(head)
            raise NotFound(
                "this repository has no runs yet", Hint(command='git foundry run "what to do"')
            )
        if state := self.find(run_id):
            return state
        raise self.not_found(run_id)

    def not_found(self, run_id: str) -> FoundryError:
        if found := self.archived(run_id):
            return found.error
        if self.has_left(run_id):
            return RunArchived(run_id, forgotten=False)
        if too_new := self.too_new().get(run_id):
            return too_new
        near = did_you_mean(run_id, self.ledger.ids() if self.ledger_path.exists() else ())
        return NotFound(
            f"there is no run {run_id}",
            Hint(f"{near}to see the runs", "git foundry list"),
            Hint("for a shared run", f"git foundry fetch {run_id}"),
        )

    def heads(self) -> Iterator[Head]:
        """Every run, the latest first."""
        return self.ledger.heads() if self._has_runs() else iter(())

    def open_heads(self) -> list[Head]:
        """The runs that can go on or are in doubt, the latest first. No other run is read."""
        return self.ledger.open_heads() if self._has_runs() else []

    def last_ended(self, most: int) -> list[Head]:
        return self.ledger.last_ended(most) if self._has_runs() else []

    def titles(self) -> list[tuple[str, str]]:
        return self.ledger.titles() if self._has_runs() else []

    def too_new(self) -> dict[str, FormatTooNew]:
        """The runs that this release has found it cannot read, with the error for each."""
        flags = self.ledger.flags("", local_flags.TOO_NEW) if self.ledger_path.exists() else {}
        formats = {run_id: int(value or 0) for run_id, value in flags.items()}
        return {
            name: FormatTooNew(f"run {name}", n, FORMAT)
            for name, n in formats.items()
            if n > FORMAT
        }

    def verified(self, run_id: str) -> State:
        """The run, after comparing its projections, its events and its journal."""
        self.get(run_id)
        self._reconcile(run_id)
        self._check_not_archived(run_id)
        return self.ledger.verify(run_id)

    def caught_up(self, run_id: str) -> State:
        """The run, for a write under an earlier token: the ledger may have been restored since."""
        from foundry_git.store.journal import local_journal

        state, journal = self.get(run_id), None
        with suppress(Integrity):  # a damaged journal is mended below
            journal = local_journal(self.repo, run_id)
        if journal is None or journal.tip.digest != state.head.digest:
            self._reconcile(run_id)
            self._check_not_archived(run_id)
            state = self.ledger.state(run_id)
        self.check_not_suspect(run_id)
        return state

    def check_not_suspect(self, run_id: str) -> None:
        if holder := self.ledger.flag(run_id, local_flags.SUSPECT):
            raise Integrity(
                f"run {run_id} was restored from a journal that ends while {holder} was batching "
                "its writes, so its last events, effects among them, may be missing",
                Hint(
                    "check what that program did after the last of", f"git foundry events {run_id}"
                ),
                "then take the lease with --takeover (in Python, takeover=True)",
            )

    def seal(
        self,
        run_id: str,
        plan: Plan,
        *,
        title: str,
        files: Mapping[SnapshotFile, bytes],
        predecessors: Mapping[str, Digest | None],
        overlay_revision: RevisionLink | None,
        more: Sequence[Fact] = (),
        trusted: bool = True,
    ) -> State | None:
        """Record a new run, in the ledger and the journal. None if the id was taken meanwhile."""
        from foundry_git.store.flush import flush_journal
        from foundry_git.store.pins import pin
        from foundry_git.store.witness import Witness

        repo, ledger = self.repo, self.ledger
        ledger.database.check_writable()  # or Git would be the first to fail, and less clearly
        if not ledger.flag("", local_flags.IMPORTED):
            self._import_all()  # so that this run stays the latest
        plan_json = codec.encode(plan)
        everything: dict[SnapshotFile, bytes] = {"plan.json": plan_json, **files}
        blobs = {
            name: pin(repo, run_id, partial(repo.objects.write_blob, data))
            for name, data in everything.items()
        }
        base = pin(repo, run_id, lambda: plan.sealed_base)
        digest, raw = digest_of(plan_json), msgspec.Raw(plan_json)
        facts = [
            ev.RunSealed(FORMAT, run_id, new_nonce(), title, raw, digest, blobs, overlay_revision),
            ev.BaseSet(base, repo.objects.commit(base).tree),
            *(PredecessorSet(*item) for item in predecessors.items()),
            *more,
        ]
        trust = {local_flags.TRUSTED_PLAN: digest, local_flags.trusted_base(digest, base): "sealed"}
        state = ledger.create(facts, flags=trust if trusted else {})
        if state:
            Witness(repo, ledger, run_id).begin(state.head)
        flush_journal(repo, ledger, run_id)
        return state

    def _has_runs(self) -> bool:
        """False if there is no ledger, and no cause to make one. Otherwise it has every run."""
        if not self.ledger_path.exists() and not journals_oldest_first(self.repo):
            return False
        if not self.ledger.flag("", local_flags.IMPORTED):
            self._import_all()
        return True

    def _check_not_archived(self, run_id: str) -> None:
        """A ledger from a backup may hold a run that has since finished, and been archived."""
        from foundry_git.store.archive import in_own_archive, supersedes

        if found := in_own_archive(self.repo, run_id):
            head, has_journal = (
                self.ledger.find(run_id),
                self.repo.refs.read(locations.RUNS + run_id),
            )
            if head is None or supersedes(found.row, head.origin, head.seq - (not has_journal)):
                self.ledger.remove({run_id: head.digest if head else None})
                raise found.error

    def _reconcile(self, run_id: str) -> None:
        from foundry_git.store.reconcile import reconcile_run

        reconcile_run(self.repo, self.ledger, run_id)

    def _import_all(self) -> None:
        """Offer every journal to a new ledger."""
        for run_id in journals_oldest_first(self.repo):
            try:
                with suppress(Integrity, Usage):  # it must not hide the others; `fsck` names it
                    self.find(run_id)
            except FormatTooNew as error:
                self.ledger.note_too_new(run_id, error)
        self.ledger.set_flag("", local_flags.IMPORTED, "yes")


def journals_oldest_first(repo: Repo) -> list[str]:
    query = ("--format=%(refname:lstrip=3)", locations.RUNS)
    listed = repo.git.attempt("for-each-ref", "--sort=committerdate", *query)
    # Sorting reads each commit, so it fails if one is damaged.
    return os.fsdecode(listed.stdout or repo.git.attempt("for-each-ref", *query).stdout).split()
