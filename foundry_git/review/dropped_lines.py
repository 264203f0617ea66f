"""What rebases, and the settling of their conflicts, took out of a run's own change."""

from collections import Counter
from collections.abc import Iterator

from foundry_git.base.ids import short
from foundry_git.git.repo import Repo
from foundry_git.review.diffs import SUBMODULE, Diff
from foundry_git.review.timeline import Rebase
from foundry_git.review.warnings import ReviewWarning

_MOST_LINES = 1000


def about_rebases(repo: Repo, rebases: list[Rebase], now: Diff) -> Iterator[ReviewWarning]:
    dropped: list[str] = []
    for rebase in rebases:
        if rebase.old_base != rebase.old_candidate:
            dropped += _dropped(repo, rebase, now)
    if dropped:
        more = [f"and {len(dropped) - _MOST_LINES:,} more"] * (len(dropped) > _MOST_LINES)
        message = "Dropped from this change in a rebase"
        yield ReviewWarning("dropped-lines", message, (*dropped[:_MOST_LINES], *more))
    if paths := sorted({path for rebase in rebases for path in rebase.conflicts}):
        yield ReviewWarning("conflicts", "A rebase had conflicts in", tuple(paths))


def _dropped(repo: Repo, rebase: Rebase, now: Diff) -> list[str]:
    """Lines are compared without their files, so that a rename on either side drops nothing."""
    before = Diff(repo, rebase.old_base, rebase.old_candidate)
    after = Diff(repo, rebase.base, rebase.candidate) if rebase.candidate else now
    made = list(_changes(repo, before))
    missing = Counter(change for _, change in made)
    # Later work may have put a line back, and the target may have made the same change.
    missing = (missing - _count(repo, after, missing)) & (missing - _count(repo, now, missing))
    if missing:  # today's base counts, since one in between may have had the line only for a time
        missing -= _count(repo, Diff(repo, rebase.old_base, now.old), missing)
    # If only some of several equal lines are gone, they are those of a file that had a conflict.
    made.sort(key=lambda item: item[0] not in rebase.conflicts)
    found = []
    for path, change in made:
        if missing[change] > 0:
            missing[change] -= 1
            found.append(f"{path}: {change}")
    return found


def _count(repo: Repo, diff: Diff, wanted: Counter[str]) -> Counter[str]:
    return Counter(change for _, change in _changes(repo, diff) if change in wanted)


def _changes(repo: Repo, diff: Diff) -> Iterator[tuple[str, str]]:
    for file, lines in diff.patches():
        if file.change == "deleted":
            yield file.path, f"the deletion of {file.path}"
        elif file.omitted or file.mode == SUBMODULE:
            entry = repo.git.text(
                "ls-tree", "--full-tree", "--object-only", diff.new, "--", f":(literal){file.path}"
            )
            yield file.path, f"the content {short(entry)}"
        for line in lines:
            if line.sign in "+-" and line.text.strip():
                yield file.path, line.sign + line.text.rstrip()
