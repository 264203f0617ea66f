"""Whether an approval holds for a rebased candidate: it must be exactly the approved change.

That is worked out each time, from objects alone. No merge driver, attribute, rename detection or
user setting has a say, so every clone and server gets the same answer.
"""

import tempfile
from collections import defaultdict
from io import BytesIO
from itertools import islice
from pathlib import Path

from foundry_git.base import limits
from foundry_git.base.errors import FSCK_HINT, GateFailed
from foundry_git.base.ids import Oid, short
from foundry_git.base.text import some_of
from foundry_git.git.changes import changes_between
from foundry_git.git.command import failure
from foundry_git.git.objects import EXECUTABLE, FILE, Entry
from foundry_git.git.repo import Repo
from foundry_git.plan.head import Request
from foundry_git.plan.kinds.checkpoint import Checkpoint, other_outputs
from foundry_git.plan.plan import SIGNERS_PATH, Plan
from foundry_git.plan.state import State
from foundry_git.profile.resolve import same_profile

_CONTEXT_LINES = 3
_FEW_PLACES = 8


def check_approval(repo: Repo, state: State, step: Checkpoint) -> None:
    """Raise unless the approval is for this change: its base counts as well as its tree."""
    head, done = state.head, state.head.steps[step.name]
    if done.approval is None:
        return
    approved = done.approval.request
    if done.is_carried:
        if found := why_not_carried(repo, state, step, approved):
            why = f"the approval at {step.name!r} does not carry to this tree: {some_of(found)}"
            raise GateFailed(why, FSCK_HINT)
    elif repo.objects.commit(approved.base).tree != repo.objects.commit(head.base).tree:
        raise GateFailed(
            f"{step.name!r} approved this tree on {short(approved.base)}, "
            f"not on {short(head.base)}",
            FSCK_HINT,
        )


def why_not_carried(repo: Repo, state: State, step: Checkpoint, approved: Request) -> list[str]:
    """List how the candidate differs from what the person approved."""
    head = state.head
    outputs = [f"the outputs of {name} differ" for name in other_outputs(state, step, approved)]
    new = (head.base, head.candidate)
    return differences(repo, state.plan, (approved.base, approved.tree), new) + outputs


def differences(repo: Repo, plan: Plan, old: tuple[Oid, Oid], new: tuple[Oid, Oid]) -> list[str]:
    """List the differences between two changes, each given as its base and its tree."""
    assert plan.profile is not None
    found = []
    if repo.changed_paths(old[0], new[0], ":(top).foundry"):
        if not same_profile(repo, plan.profile, old[0], new[0]):
            found.append(f"profile {plan.profile!r} has changed")
        if repo.changed_paths(old[0], new[0], f":(top){SIGNERS_PATH}"):
            found.append(f"{SIGNERS_PATH} has changed")
    return found + [f"{path}: {why}" for path, why in inexact_paths(repo, *old, *new).items()]


def inexact_paths(repo: Repo, old_base: Oid, old: Oid, base: Oid, new: Oid) -> dict[str, str]:
    """Say, by path, why `base`..`new` is not the change `old_base`..`old`. Trees will do too."""
    ours, theirs = _changes(repo, old_base, old), _changes(repo, old_base, base)
    now = _changes(repo, base, new)
    found = dict.fromkeys(now.keys() - ours.keys(), "the approved change does not touch it")
    for path, (before, approved) in ours.items():
        on_target = theirs[path][1] if path in theirs else before
        result = now[path][1] if path in now else on_target
        if on_target in (before, approved):
            if result != approved:
                found[path] = "it is not the approved version"
        elif why := _why_not_merged(repo, [before, approved, on_target, result]):
            found[path] = why
    return dict(sorted(found.items()))


def _changes(repo: Repo, old: Oid, new: Oid) -> dict[str, tuple[Entry, Entry]]:
    """Map each changed path to its entry before and after. A mode of 0 means that it is absent."""
    return {
        one.path: (Entry(one.old_mode, one.old_oid), Entry(one.new_mode, one.new_oid))
        for one in changes_between(repo.git, old, new)
    }


def _why_not_merged(repo: Repo, entries: list[Entry]) -> str | None:
    """Say why a file that both sides changed is not their exact merge, if it is not."""
    modes = {entry.mode for entry in entries}
    if 0 in modes:
        return "the target changed it too, and it was added, deleted or renamed"
    if modes not in ({FILE}, {EXECUTABLE}):
        return "the target changed it too, and it is not a file of one mode throughout"
    if any(repo.objects.header(entry.oid)[1] > limits.OBJECT_BYTES for entry in entries):
        return "the target changed it too, and it is too large to compare"
    base, ours, theirs, merged = (repo.objects.read(entry.oid) for entry in entries)
    if _merge_file(repo, base, ours, theirs) != merged:
        return "it is not the clean merge of the approved lines with the target's"
    if _patched(base, ours, theirs) != merged:
        return "an approved hunk could belong in two places"
    return None


def _merge_file(repo: Repo, base: bytes, ours: bytes, theirs: bytes) -> bytes | None:
    """Merge three versions of a file. Return None for a conflict, and for binary files."""
    if any(b"\0" in data for data in (base, ours, theirs)):
        return None
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("ours", "base", "theirs")]
        for path, data in zip(paths, (ours, base, theirs), strict=True):
            path.write_bytes(data)
        done = repo.git.attempt("merge-file", "-p", "-q", *map(str, paths))
    if done.returncode > 127:  # up to there, it counts conflicts
        raise failure("merge-file", done.stderr)
    return None if done.returncode else done.stdout


def _patched(base: bytes, ours: bytes, theirs: bytes) -> bytes | None:
    """Apply each of our hunks to their version, in the one place that has the lines around it.

    None if there is no such place. A merge picks one all the same, and where the target has
    moved similar code about, it may not be the one that the person looked at.
    """
    from foundry_git.git.libgit2_back_end import hunks_between

    # The markers tie a hunk at either end of the file to that end. No text file has a NUL.
    old, mine, new = ([b"\0start", *BytesIO(data), b"\0end"] for data in (base, ours, theirs))
    in_old, in_new = _Finder(old), _Finder(new)
    result: list[bytes] = []
    copied = 0
    for hunk in hunks_between(base, ours):
        first, places = hunk.old_start + (hunk.old_lines == 0), []
        for around in range(_CONTEXT_LINES, 0, -1):  # the target may have changed some of them
            start = max(first - around, 0)
            lines = old[start : first + hunk.old_lines + around]
            if places := in_new.places(lines):
                break
        if not places:  # the target has made this change too, or the merge would not be clean
            continue
        at = places[0] + first - start
        if places[1:] or in_old.places(lines)[1:] or at < copied:
            return None
        result += new[copied:at] + mine[hunk.new_start : hunk.new_start + hunk.new_lines]
        copied = at + hunk.old_lines
    return b"".join((result + new[copied:])[1:-1])


class _Finder:
    """Looks for lines in a row by the rarest of them, or by the rarest run of 2, 4, 8... lines."""

    def __init__(self, lines: list[bytes]) -> None:
        self._lines, self._hashes = lines, [hash(line) for line in lines]
        #: For runs of 1, 2, 4... lines: where each starts, by its hash. Made when first needed.
        self._starts = [_by_value(self._hashes)]

    def places(self, wanted: list[bytes]) -> list[int]:
        """Return the first two at which these lines occur in a row."""
        hashes, level = [hash(line) for line in wanted], 0
        while True:
            counts = [len(self._starts[level].get(one, ())) for one in hashes]
            width = 2**level
            if min(counts) <= _FEW_PLACES or 2 * width > len(wanted):
                break
            hashes, level = _doubled(hashes, width), level + 1
            if level == len(self._starts):
                self._hashes = _doubled(self._hashes, width)
                self._starts.append(_by_value(self._hashes))
        offset = counts.index(min(counts))
        starts = (at - offset for at in self._starts[level].get(hashes[offset], ()) if at >= offset)
        found = (at for at in starts if self._lines[at : at + len(wanted)] == wanted)
        return list(islice(found, 2))


def _doubled(hashes: list[int], width: int) -> list[int]:
    """Turn the hashes of all runs of `width` lines into those of the runs twice as long."""
    return list(map(hash, zip(hashes, hashes[width:], strict=False)))


def _by_value(values: list[int]) -> dict[int, list[int]]:
    found = defaultdict[int, list[int]](list)
    for position, value in enumerate(values):
        found[value].append(position)
    return found
