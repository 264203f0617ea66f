"""`doctor --bundle`: the evidence for a bug report."""

import json
import tarfile
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from foundry_git.base import files
from foundry_git.base.errors import FoundryError, Usage
from foundry_git.base.reporter import Reporter
from foundry_git.git.refs import FOUNDRY_REFS
from foundry_git.git.repo import Repo
from foundry_git.repair.doctor import Check
from foundry_git.repair.fsck import fsck
from foundry_git.store.database import LEDGER_NAME, copy_ledger
from foundry_git.store.journal import journal_ids, local_journal


def write_bundle(
    path: Path, checks: list[Check], open_repo: Callable[[], Repo], reporter: Reporter
) -> None:
    """Write the findings, the ledger and the journals to a .tar.gz that only its owner reads.

    It leaves out whatever is known to carry credentials: the environment, Git's configuration,
    step logs and source files.
    """
    if path.is_dir() or not path.parent.is_dir():
        raise Usage(f"{path} cannot be written", "name a file in a folder that exists")
    with tempfile.TemporaryDirectory() as scratch:
        folder, archive = Path(scratch, "foundry-evidence"), Path(scratch, "bundle")
        folder.mkdir()
        _write_json(folder / "doctor.json", checks)
        failures = []
        for collect in (_collect_ledger, _collect_refs, _collect_journals, _collect_fsck):
            try:
                collect(open_repo(), folder, reporter)
            except FoundryError as error:  # the worse the damage, the more the rest is needed
                failures.append(error.message)
        if failures:
            _write_json(folder / "incomplete.json", sorted(set(failures)))
        with tarfile.open(archive, "w:gz", compresslevel=6) as tar:
            tar.add(folder, folder.name)
        files.write_atomically(path, files.chunks_of(archive), mode=0o600)


def _write_json(path: Path, data: object) -> None:
    # Unlike msgspec, json can spell a file name that is not UTF-8.
    path.write_text(json.dumps(msgspec.to_builtins(data), indent=2) + "\n")


def _collect_ledger(repo: Repo, folder: Path, reporter: Reporter) -> None:
    if (repo.home / LEDGER_NAME).exists():
        copy_ledger(repo.home / LEDGER_NAME, folder)


def _collect_refs(repo: Repo, folder: Path, reporter: Reporter) -> None:
    refs = {}
    for name in repo.refs.names(FOUNDRY_REFS):
        try:
            refs[name] = str(repo.refs.read(name))
        except FoundryError as error:
            refs[name] = error.message
    _write_json(folder / "refs.json", refs)


def _collect_journals(repo: Repo, folder: Path, reporter: Reporter) -> None:
    (folder / "journals").mkdir()
    run_ids = journal_ids(repo)
    for number, run_id in enumerate(run_ids, 1):
        name = f"{run_id.replace('/', '%')}.jsonl"
        # As far as it can be read; fsck.json says why it ends early.
        with suppress(FoundryError), (folder / "journals" / name).open("wb") as file:
            if journal := local_journal(repo, run_id):
                file.writelines(line + b"\n" for line in journal.lines())
        reporter.progress("copying journals", number, len(run_ids))


def _collect_fsck(repo: Repo, folder: Path, reporter: Reporter) -> None:
    _write_json(folder / "fsck.json", fsck(repo, reporter))
