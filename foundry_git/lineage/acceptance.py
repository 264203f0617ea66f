"""Which protected branches have accepted a commit, and how each stood just before it did."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import cache, cached_property, partial
from typing import NamedTuple

from foundry_git.base.ids import Oid
from foundry_git.git.repo import Repo
from foundry_git.lineage.change import ListedCommit
from foundry_git.lineage.trusted_policy import settings_at


class Standing(NamedTuple):
    """The state of a branch by which a commit, or an approval, is judged."""

    trusted: Oid | None  # the commit whose policy, profiles and signers count
    #: The parent of a commit that has been accepted. None: it is yet to land.
    accepted_on: Oid | None = None

    def time_for(self, repo: Repo, approved_at: datetime) -> datetime:
        """Return the time at which the keys of an approval must have been valid.

        Whoever writes an event chooses its time, so that counts only once a branch has accepted
        the commit, and it never reaches back past the commit's parent.
        """
        now = datetime.now(UTC)
        if self.accepted_on is None:
            return now
        flags = ("--max-count=1", "--no-commit-header", "--format=%ct")
        seconds = repo.git.text("rev-list", *flags, "--ignore-missing", self.accepted_on, "--")
        # A parent that is dated in the future shows only that someone's clock was wrong.
        if seconds.isdigit() and approved_at.timestamp() < int(seconds) <= now.timestamp():
            return datetime.fromtimestamp(int(seconds), UTC)
        return min(approved_at, now)


class Accepted:
    """What the protected branches hold beyond the commit `since`.

    A branch is given as the tips of its copies, of which the first that holds a commit decides.
    Each is read once, however many commits are asked about.
    """

    def __init__(self, repo: Repo, branches: Iterable[Sequence[Oid]], since: Oid | None) -> None:
        self._branches = list(branches)
        self._history = cache(partial(_BranchHistory, repo, since=since))

    def standings(
        self, commit: ListedCommit, *, as_first_parent: bool = False
    ) -> Iterator[Standing]:
        """Yield how each branch that holds `commit` stood just before the commit joined it.

        `as_first_parent` is for a commit that is about to join another branch's own line. It must
        have been accepted by its parent's signers, which are that branch's, and not by a merge's.
        """
        if commit.cut or not commit.parents:
            return
        parent, seen = commit.parents[0], set()
        for copies in self._branches:
            found = (self._history(tip).before_joining(commit) for tip in copies)
            before = next(filter(None, found), None)
            if before and before not in seen and (before == parent or not as_first_parent):
                seen.add(before)
                yield Standing(before, parent)


class _BranchHistory:
    def __init__(self, repo: Repo, tip: Oid, since: Oid | None) -> None:
        self._repo, self._tip = repo, tip
        rows = repo.git.text("rev-list", "--parents", tip, *([f"^{since}"] if since else []), "--")
        listed = ([Oid(oid) for oid in row.split()] for row in rows.splitlines())
        self._parents = {oid: parents for oid, *parents in listed}
        self._fork = cache(partial(repo.git.ask, "merge-base"))

    def before_joining(self, commit: ListedCommit) -> Oid | None:
        """Return the branch as it was just before `commit` joined it; None if it never did."""
        merge, parent = self._joined_at.get(commit.oid), commit.parents[0]
        if merge is None or merge == commit.oid:
            return merge and parent
        # `git pull` makes the branch's own history a second parent, and the merge keeps its
        # settings: those that the commit had, or later ones where the puller changed none.
        before, *merged = self._parents[merge]
        settings = self._settings
        if settings.get(parent) == settings[merge]:
            return parent
        if settings[merge] in map(settings.get, merged):
            fork = Oid((self._fork(before, parent) or b"").decode().strip())
            if fork and settings_at(self._repo, [fork])[fork] == settings[before]:
                return parent
        return before

    @cached_property
    def _joined_at(self) -> dict[Oid, Oid]:
        """Map each commit to the oldest one on the branch's own line that holds it."""
        line, at = [], [self._tip]
        while at and at[0] in self._parents:
            line.append(at[0])
            at = self._parents[at[0]]
        joined_at: dict[Oid, Oid] = {}
        for holder in reversed(line):
            todo = [holder]
            while todo:
                if (oid := todo.pop()) in self._parents and oid not in joined_at:
                    joined_at[oid] = holder
                    todo += self._parents[oid]
        return joined_at

    @cached_property
    def _settings(self) -> dict[Oid, str]:
        return settings_at(self._repo, set(self._parents).union(*self._parents.values()))
