"""What a run holds in this clone, who else holds it, and taking it out."""

import mmap
import shlex
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from foundry_git.archive.host import without
from foundry_git.archive.shards import Row, known_shards
from foundry_git.base import failpoints, files
from foundry_git.base.errors import Hint, Integrity, SchemaTooNew, StoreBusy
from foundry_git.base.ids import Oid
from foundry_git.base.reporter import Reporter
from foundry_git.git.bulk import delete_refs, write_commits
from foundry_git.git.refs import RefMoved
from foundry_git.git.repo import Repo
from foundry_git.lineage.run_index import History
from foundry_git.plan.fold import FOLD
from foundry_git.repair.rebuild import rebuild_lock
from foundry_git.review.notify import LOG_NAME
from foundry_git.runs.local_data import EDITED, EDITED_KIND, SAVED_KIND, logs_dir
from foundry_git.runs.runs import Runs, facts_in
from foundry_git.sharing.remotes import RunCopy
from foundry_git.sharing.retire import drop_refs
from foundry_git.store import locations
from foundry_git.store.database import LEDGER_NAME, Database, check_pages
from foundry_git.store.events import Fact
from foundry_git.store.ledger import Ledger
from foundry_git.workspace import saved_work
from foundry_git.workspace.workspaces import Workspaces


def remove_damaged_objects(repo: Repo, objects: Collection[Oid]) -> None:
    for path in repo.objects.damaged_dir.glob("*.*"):
        if path.stem in objects:
            path.unlink(missing_ok=True)


def purge(runs: Runs, run_id: str, tombstone: Row, reporter: Reporter) -> list[Hint]:
    """Remove all that is left of a run that is out of the ledger, and return what has to stay."""
    repo, again = runs.repo, f"git foundry forget {run_id}"
    left = list(_remove_workspaces(Workspaces(runs, run_id, reporter), again))
    if (logs := logs_dir(repo.home, run_id)).exists():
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
    """Remove its workspaces and the whole pool, where its kept paths may have gone."""
    repo, run_ids = workspaces.repo, [workspaces.run_id]
    for slot in workspaces.every_slot():
        if (slot.last_run() in run_ids or not slot.is_linked) and not workspaces.remove_slot(slot):
            yield Hint(f"{slot.folder}, which is in use; once it is not", again)
    workspaces.remove()  # it names those that it may not remove
    saved_work.remove(repo, SAVED_KIND, run_ids)  # last, since a removal may save
    for place in saved_work.places(repo, EDITED_KIND, run_ids):
        if place.startswith(EDITED):
            yield Hint("a commit that was made by hand", f"git update-ref -d {place}")
        else:
            yield Hint("edits that were made by hand", f"rm -r {shlex.quote(place)}")


def _rewrite_fetched_shards(repo: Repo, run_id: str, tombstone: Row) -> None:
    """Take the run out of fetched shards, which may be other runs' only evidence."""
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
            ledger = Ledger(database, FOLD)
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


@dataclass
class Holdings:
    #: Its story, logs, outputs and candidates. Its bases and its profile are the branch's.
    objects: set[Oid] = field(default_factory=set)
    landed: set[Oid] = field(default_factory=set)
    artifacts: set[str] = field(default_factory=set)


def holdings_of(histories: Iterable[History]) -> Holdings:
    found = Holdings()
    for history in histories:
        for event, state in history:
            head, named = state.head, event.fact.attachments()
            found.objects |= {named[name] for name in named.keys() - {"plan.json", "profiles.toml"}}
            if head.tree and head.candidate != head.base:
                found.objects |= {head.candidate, head.tree}
                found.landed |= {head.candidate} if head.landed else set()
            if link := getattr(event.fact, "revision", None):
                found.artifacts.add(link.name)
    return found


def other_holders(
    repo: Repo, run_id: str, holdings: Holdings, copies: Iterable[RunCopy]
) -> list[str]:
    """Name the runs that hold its objects, apart from what it landed for them to build on."""
    objects, found = holdings.objects - {repo.formats.oid_of("blob", b"")}, set()
    objects -= holdings.landed
    objects -= {repo.objects.commit(c).tree for c in holdings.landed if repo.objects.exists(c)}
    for head, journal in copies:
        named = (oid for fact in facts_in(journal.lines(), head.id) for oid in _objects_of(fact))
        if head.start.fork_of == run_id or not objects.isdisjoint(named):
            found.add(head.id)
    for shard in known_shards(repo).values():
        for _, name, row in shard:
            if row.digest and (row.parent == run_id or objects & {*row.kept, *(row.change or ())}):
                found.add(name)
        for entry in repo.git.fields("ls-tree", "-rz", "--full-tree", shard.tip):
            if (words := entry.split())[2] in objects:
                found.add(words[3].split("/")[1])
    return sorted(found - {run_id})


def _objects_of(fact: Fact) -> list[Oid | None]:
    tree, source = getattr(fact, "tree", None), getattr(fact, "source", None)
    return [*fact.attachments().values(), *fact.commits(), tree, source]
