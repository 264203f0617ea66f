"""`archive --bundle`: whole runs in a Git bundle. `git clone --mirror` makes a store of it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from foundry_git.base import failpoints, files
from foundry_git.base.errors import Hint, Usage
from foundry_git.base.ids import Oid, is_name
from foundry_git.git.bulk import NewCommit, write_commits
from foundry_git.git.repo import Repo
from foundry_git.runs.local_data import EDITED, logs_dir
from foundry_git.runs.runs import facts_in
from foundry_git.sharing.retire import run_of
from foundry_git.store import locations
from foundry_git.store.events import revision_named_by
from foundry_git.store.journal import Journal

#: A commit with the full logs, as `<run>/<file>`. A journal has only the end of each.
LOGS_REF = "refs/foundry/logs"


def check_can_bundle(repo: Repo, path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise Usage(
            f"{path} exists, and may hold runs that are nowhere else; nothing was archived",
            "keep it; name another file, or to finish what was cut short, leave out --bundle",
        )
    if not path.parent.is_dir():
        raise Usage(f"{path} cannot be written", "name a file in a folder that exists")
    if repo.shallow_commits():
        raise Usage("a shallow clone cannot save whole runs", Hint(command="git fetch --unshallow"))


def write_bundle(
    repo: Repo, path: Path, journals: Sequence[Journal], run_ids: Collection[str]
) -> bool:
    """Write the bundle, and sync it to the disk. Return False if there is nothing to save."""
    refs = {locations.RUNS + journal.run_id: journal.tip.oid for journal in journals}
    set_aside = repo.list_refs(locations.ORPHANS, EDITED)
    refs |= {ref: tip for ref, tip in set_aside.items() if run_of(ref) in run_ids}
    refs |= _revisions(repo, journals)
    folders = (logs_dir(repo.home, run_id) for run_id in sorted(run_ids))
    logs = [
        (f"{folder.name}/{log.name}", log)
        for folder in folders
        for log in folder.glob("*.log")
        if is_name(log.stem.rpartition(".")[0] or log.stem)
    ]
    if logs:
        refs |= write_commits(repo, {LOGS_REF: NewCommit("Full logs\n", None, (), logs)})
    if refs:
        files.write_atomically(path, _bundle(repo, refs), mode=0o600)
        files.sync(path.parent)
        failpoints.reach("archive.bundled")
    return bool(refs)


def _revisions(repo: Repo, journals: Sequence[Journal]) -> dict[str, Oid]:
    """Return the tips of the artifacts and overlays that the runs name and this clone has."""
    facts = (fact for journal in journals for fact in facts_in(journal.lines(), journal.run_id))
    links = filter(None, map(revision_named_by, facts))
    named = {locations.REVISIONS[link.kind] + link.name for link in links}
    listed = repo.list_refs(*locations.REVISIONS.values())
    return {ref: tip for ref, tip in listed.items() if ref in named}


def _bundle(repo: Repo, refs: Mapping[str, Oid]) -> Iterator[bytes]:
    """Yield a bundle's bytes. `git bundle create` cannot rename a fetched journal's ref."""
    yield f"# v3 git bundle\n@object-format={repo.formats.objects}\n".encode()
    yield "".join(f"{tip} {ref}\n" for ref, tip in refs.items()).encode() + b"\n"
    tips = "".join(f"{tip}\n" for tip in refs.values()).encode()
    flags = ("--revs", "--stdout", "--delta-base-offset", "--quiet")
    yield from repo.git.stream("pack-objects", *flags, stdin=tips)
