"""`outputs`: the files that a run's steps have recorded, and copies of them for a person."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from foundry_git.base import files
from foundry_git.base.errors import FSCK_HINT, Integrity, NotFound, Usage
from foundry_git.base.text import did_you_mean, some_of
from foundry_git.engine.outputs import is_reserved
from foundry_git.git.objects import EXECUTABLE, Entry
from foundry_git.git.repo import Repo
from foundry_git.plan.kinds.publish import Publish
from foundry_git.plan.state import State
from foundry_git.review.values import OutputFile


def sha256_of(chunks: Iterable[bytes]) -> str:
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.hexdigest()


def recorded(repo: Repo, state: State, step: str) -> dict[str, Entry]:
    """Return one step's files, by path, in order."""
    tree = state.head.steps[step].outputs
    return dict(sorted(repo.objects.walk(tree))) if tree else {}


def list_outputs(repo: Repo, state: State, step: str | None = None) -> list[OutputFile]:
    """List the outputs, with SHA-256 digests since package indexes and `sha256sum` show those."""
    objects, found = repo.objects, []
    digest = cache(lambda oid: sha256_of(objects.stream(oid)))
    for name in _steps(state, step):
        written, artifacts = recorded(repo, state, name), dict[str, tuple[str, ...]]()
        for publish in (one for one in state.plan.steps_of(Publish) if one.producer == name):
            if len(paths := publish.matches(written)) == 1:
                artifacts[paths[0]] = (*artifacts.get(paths[0], ()), publish.artifact)
        for path, (_, oid) in written.items():
            size_bytes = objects.header(oid)[1]
            found.append(
                OutputFile(name, path, size_bytes, oid, digest(oid), artifacts.get(path, ()))
            )
    return found


def copy_outputs(repo: Repo, state: State, step: str | None, folder: Path) -> None:
    """Copy the outputs to `<folder>/<step>/<file>`, like `$GIT_FOUNDRY_IN`, replacing no file."""
    if folder.exists() and not folder.is_dir():
        raise Usage(f"{folder} is not a folder", "name a folder, new or not, with -o")
    wanted = {folder / name: entry for name, entry in _to_copy(repo, state, step)}
    present = {path for path in wanted if os.path.lexists(path)}
    if others := sorted(str(path) for path in present if not _holds(repo, path, wanted[path])):
        raise Usage(
            f"other files are in the way ({some_of(others)}); nothing was copied",
            "name a new folder with -o, or move them",
        )
    there = (path for name in _steps(state, step) for path in (folder / name).rglob("*"))
    if extra := sorted(str(path) for path in there if path not in wanted and not path.is_dir()):
        repo.warn(f"these were there already, and are not this run's outputs: {some_of(extra)}")
    for path, entry in wanted.items():
        if path in present:
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        mode = 0o777 if entry.mode == EXECUTABLE else 0o666
        files.write_atomically(path, repo.objects.stream(entry.oid), mode=mode)


def _holds(repo: Repo, path: Path, entry: Entry) -> bool:
    digest = files.is_regular(path) and sha256_of(files.chunks_of(path))
    return digest == sha256_of(repo.objects.stream(entry.oid))


def _to_copy(repo: Repo, state: State, step: str | None) -> Iterator[tuple[str, Entry]]:
    for name in _steps(state, step):
        for path, entry in recorded(repo, state, name).items():
            # No step can record such a name, and a `.git` folder could make Git run commands.
            if any(map(is_reserved, path.split("/"))):
                raise Integrity(f"output {name}/{path} has a name that Git reserves", FSCK_HINT)
            yield f"{name}/{path}", entry


def _steps(state: State, step: str | None) -> list[str]:
    names = [one.name for one in state.plan.steps]
    if step is not None and step not in names:
        raise NotFound(
            f"run {state.head.id} has no step {step!r}",
            f"{did_you_mean(step, names)}its steps are: {some_of(names, 20) or 'none'}",
        )
    return names if step is None else [step]
