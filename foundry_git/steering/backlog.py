"""`--each`: one run for each file of a backlog, named after it."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from foundry_git.base import limits
from foundry_git.base.errors import FoundryError, Hint, RunExists, Usage
from foundry_git.base.files import read_input
from foundry_git.base.ids import digest_of, is_name, short
from foundry_git.base.reporter import Reporter, WithoutRepeats
from foundry_git.base.text import decode
from foundry_git.git.remote_refs import remembering
from foundry_git.plan.state import State
from foundry_git.runs.runs import Runs
from foundry_git.sharing.remotes import look_ahead
from foundry_git.steering.sealing import StartRequest
from foundry_git.steering.start import starter_for


@remembering()
def seal_each(
    runs: Runs, files: Sequence[Path], request: StartRequest, reporter: Reporter
) -> list[State]:
    """Seal a run for each file, or join the one that is there. If a file is bad, none is sealed."""
    if not files or len(files) > limits.BACKLOG_FILES:
        raise Usage(
            f"--each takes from 1 to {limits.BACKLOG_FILES:,} files, not {len(files):,}",
            Hint(command="git foundry run --each backlog/*.md"),
        )
    if any(one is not None for one in (request.run_id, request.source, request.message)):
        raise Usage("--id, --from and -m are for one run", "leave them out with --each")
    by_id, once, starters = dict[str, Path](), WithoutRepeats(reporter), []
    for file in files:
        other = by_id.setdefault(run_id_for(file), file)
        if os.path.abspath(other) != os.path.abspath(file):
            message = f"{other} and {file} would both be run {run_id_for(file)}"
            raise Usage(f"{message}; nothing was started", "rename one of them")
    for run_id, file in by_id.items():
        with _about(file):
            story = decode(read_input(file, limits.STORY_BYTES), str(file))
            starters.append(starter_for(runs, replace(request, story=story, run_id=run_id), once))
    if remote := starters[0].remote:
        look_ahead(remote, by_id, *starters[0].likely_refs(remote))
    for number, (starter, file) in enumerate(zip(starters, by_id.values(), strict=True), 1):
        with _about(file):
            starter.check()
        reporter.progress("reading the stories", number, len(starters))
    states = []
    for starter in starters:
        states.append(starter.start())
        reporter.progress("sealing the stories", len(states), len(starters))
    return states


def run_id_for(file: Path) -> str:
    """Return the id of a file's run: its name, without the extension.

    A name that an id cannot spell, as in another script, ends in a digest so that it stays apart.
    """
    name = unicodedata.normalize("NFC", file.stem).lower()
    words = re.sub(r"[^a-z0-9._-]+", "-", name).strip("-")
    if name.isascii() and is_name(words):
        return words
    plain = "-".join(re.findall(r"[a-z0-9]+", name))[: limits.NAME_CHARS - 16].strip("-")
    return f"{plain or 'story'}-{short(digest_of(os.fsencode(name)))[:8]}"


@contextmanager
def _about(file: Path) -> Iterator[None]:
    try:
        yield
    except FoundryError as error:
        named = error.message if str(file) in error.message else f"{file}: {error.message}"
        error.message = f"{named.removesuffix('; nothing was started')}; nothing was started"
        if isinstance(error, RunExists):
            error.hints[0] = Hint("for a new run, rename the file")
        raise
