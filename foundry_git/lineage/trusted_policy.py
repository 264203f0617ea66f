"""Which commit's policy and signers count. It is never one that the commit being judged brings."""

from collections.abc import Callable

from foundry_git.config.policy import Policy, read_policy
from foundry_git.git.names import USUAL_BRANCHES, default_branch_name, home_remote
from foundry_git.git.repo import Repo
from foundry_git.lineage.commits import Commit
from foundry_git.model.errors import ConfigInvalid, LimitExceeded
from foundry_git.model.ids import Oid, short
from foundry_git.model.plan import PROFILES_PATH

Warn = Callable[[str], None]


class Policies:
    def __init__(self, repo: Repo, warn: Warn) -> None:
        self._repo, self._warn = repo, warn
        self._known: dict[Oid | None, tuple[Policy, str]] = {}
        self._warned: set[str] = set()

    def at(self, commit: Oid | None, *, quietly: bool = False) -> Policy:
        """The policy at `commit`, or the last readable one before it.

        So a mistake in the file neither turns the check off nor blocks the push that mends it.
        """
        if commit not in self._known:
            self._known[commit] = self._read(commit)
        policy, warning = self._known[commit]
        if warning and not quietly and warning not in self._warned:
            self._warned.add(warning)
            self._warn(warning)
        return policy

    def _read(self, commit: Oid | None) -> tuple[Policy, str]:
        repo = self._repo
        try:
            return read_policy(repo, commit), ""
        except (ConfigInvalid, LimitExceeded) as cause:
            assert commit is not None
            for earlier in profile_changes(repo, commit):
                try:
                    policy = read_policy(repo, earlier)
                except (ConfigInvalid, LimitExceeded):
                    continue
                return policy, f"{cause.message}; using the policy at {short(earlier)}"
            if repo.shallow_commits():
                cause.hint = "to use the policy from before that: git fetch --unshallow"
                raise
            return Policy(), f"{cause.message}; using the default policy"


def profile_changes(repo: Repo, tip: Oid) -> list[Oid]:
    """The commits on the branch's own line that changed the profiles, newest first."""
    listed = repo.git.text("rev-list", "--first-parent", tip, "--", f":(top){PROFILES_PATH}")
    return list(map(Oid, listed.split()))


def default_tip(repo: Repo, prefix: str, *, head: str | None) -> Oid | None:
    """The tip of the default branch among the refs under `prefix`: `head`, main or master."""
    names = [*([head] if head else []), *(prefix + name for name in USUAL_BRANCHES)]
    return next(filter(None, map(repo.list_refs(*names).get, names)), None)


def known_default_tips(repo: Repo) -> list[Oid]:
    """The default branch as this clone knows it: the remote's copy, then its own."""
    name = default_branch_name(repo)
    tips = (default_tip(repo, at, head=name and at + name) for at in _copies(repo))
    return [tip for tip in tips if tip]


def known_tips(repo: Repo, name: str) -> list[Oid]:
    """A branch as this clone knows it: the remote's copy, then its own."""
    refs = [at + name for at in _copies(repo)]
    return list(filter(None, map(repo.list_refs(*refs).get, refs)))


def _copies(repo: Repo) -> tuple[str, str]:
    return f"refs/remotes/{home_remote(repo)}/", "refs/heads/"


def before_joining(repo: Repo, commit: Commit, tip: Oid) -> Oid | None:
    """The branch at `tip` as it was just before `commit` joined it; None if it never did."""
    if not repo.is_ancestor(commit.oid, tip):
        return None
    parent, span = commit.parents[0], f"{commit.oid}..{tip}"
    later = set(repo.git.text("rev-list", "--ancestry-path", span).split())
    rows = repo.git.text("rev-list", "--first-parent", "--parents", span).splitlines()
    holders = [row.split()[:2] for row in rows if row.split()[0] in later]
    if not holders or holders[-1][1] == commit.oid:
        return parent
    merge, before = holders[-1]
    # `git pull` makes the branch's own history a second parent, and the merge keeps its settings.
    theirs, kept = (
        repo.git.output("ls-tree", "--full-tree", at, "--", ".foundry") for at in (parent, merge)
    )
    return parent if theirs == kept else Oid(before)
