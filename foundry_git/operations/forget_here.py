"""Taking a forgotten run out of this clone: its refs, logs, workspaces, and the ledger's files."""

import mmap
import shlex
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from pathlib import Path

from foundry_git.git.bulk_import import write_commits
from foundry_git.git.bulk_refs import delete_refs
from foundry_git.git.refs import RefMoved
from foundry_git.git.repo import Repo
from foundry_git.model.errors import Hint, Integrity, SchemaTooNew, StoreBusy
from foundry_git.model.ids import Oid
from foundry_git.model.reporter import Reporter
from foundry_git.operations.notify import LOG_NAME
from foundry_git.operations.rebuild import rebuild_lock
from foundry_git.runner import saved_work
from foundry_git.runner.workspaces import Workspaces
from foundry_git.store import locations
from foundry_git.store.archive import Row, known_shards
from foundry_git.store.archive_host import without
from foundry_git.store.database import LEDGER_NAME, Database, check_pages
from foundry_git.store.ledger import Ledger
from foundry_git.store.retire import drop_refs
from foundry_git.store.runs import Runs
from foundry_git.system import failpoints, files


def remove_damaged_objects(repo: Repo, objects: Collection[Oid]) -> None:
    for path in repo.objects.damaged_dir.glob("*.*"):
        if path.stem in objects:
            path.unlink(missing_ok=True)


def purge(runs: Runs, run_id: str, tombstone: Row, reporter: Reporter) -> list[Hint]:
    """For a run that has left the ledger. Returns what stays. It can be run again."""
    repo, again = runs.repo, f"git foundry forget {run_id}"
    left = list(_remove_workspaces(Workspaces(runs, run_id, reporter), again))
    if (logs := locations.logs_dir(repo.home, run_id)).exists():
        files.remove_tree(logs)
    for path in (repo.home / LOG_NAME, repo.home / "report.html"):
        if _mentions(path, run_id):
            path.unlink(missing_ok=True)
    failpoints.reach("forget.folders")
    drop_refs(repo, [run_id])
    delete_refs(repo, repo.list_refs(f"{locations.ORPHANS}{run_id}/"))
    _rewrite_fetched_shards(repo, run_id, tombstone)
    # `rebuild` makes the copies, so none is made from the old pages meanwhile.
    with rebuild_lock(repo):
        if not runs.ledger.compact():
            raise StoreBusy(
                f"run {run_id} is forgotten, but a reader keeps the ledger's old pages in use",
                Hint("end what has the ledger open, then", again),
            )
        failpoints.reach("forget.compacted")
        unfinished = (repo.home / LEDGER_NAME).with_suffix(".new")
        for path in (*repo.objects.damaged_dir.glob(f"ledger-*/{LEDGER_NAME}"), unfinished):
            _purge_copy(path, run_id, reporter)
    return left


def _remove_workspaces(workspaces: Workspaces, again: str) -> Iterator[Hint]:
    """The whole pool goes, since a later run may have been handed this one's kept paths."""
    repo, run_ids = workspaces.repo, [workspaces.run_id]
    for slot in workspaces.every_slot():
        if (slot.last_run() in run_ids or not slot.is_linked) and not workspaces.remove_slot(slot):
            yield Hint(f"{slot.folder}, which is in use; once it is not", again)
    workspaces.remove()  # it names those that it may not remove
    saved_work.remove(repo, locations.SAVED_KIND, run_ids)  # last, since a removal may save
    for place in saved_work.places(repo, locations.EDITED_KIND, run_ids):
        if place.startswith(locations.EDITED):
            yield Hint("a commit that was made by hand", f"git update-ref -d {place}")
        else:
            yield Hint("edits that were made by hand", f"rm -r {shlex.quote(place)}")


def _rewrite_fetched_shards(repo: Repo, run_id: str, tombstone: Row) -> None:
    """Those of a host that was not asked. They may be the only copy of other runs' evidence."""
    for ref, shard in known_shards(repo, run_id).items():
        if (
            (found := shard.get(run_id))
            and found.row.digest
            and found.row.origin == tombstone.origin
        ):
            if repo.shallow_commits():
                delete_refs(repo, {ref: shard.tip})
                continue
            tip = write_commits(repo, {ref: without(found, tombstone)})[ref]
            with suppress(RefMoved):
                repo.refs.move(ref, expected=shard.tip, new=tip)
        # Only with `core.logAllRefUpdates=always` is there a log to expire.
        repo.git.attempt("reflog", "expire", "--expire=all", ref)


def _purge_copy(path: Path, run_id: str, reporter: Reporter) -> None:
    parts = [Path(f"{path}{suffix}") for suffix in ("-wal", "-shm", "")]
    if not any(_mentions(part, run_id) for part in parts):
        return
    try:
        with closing(Database(path)) as database:
            check_pages(database)
            ledger = Ledger(database)
            ledger.remove({run_id: ledger.last_digest(run_id)})
            if ledger.compact():
                return
    except (Integrity, SchemaTooNew):
        pass
    for part in parts:
        part.unlink(missing_ok=True)
    reporter.warning(f"{path} was removed: the run could not be taken out of that damaged copy")


def _mentions(path: Path, run_id: str) -> bool:
    if not (path.is_file() and path.stat().st_size):
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(run_id.encode()) >= 0
