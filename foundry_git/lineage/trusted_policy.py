"""Which commit's policy and signers count. It is never one that the commit being judged brings."""

from collections.abc import Callable, Collection, Iterable

from foundry_git.base.errors import ConfigInvalid, LimitExceeded
from foundry_git.base.ids import Oid, short
from foundry_git.git.repo import USUAL_BRANCHES, Repo, default_branch_name, home_remote
from foundry_git.plan.plan import PROFILES_PATH
from foundry_git.profile.policy import Policy, read_policy

Warn = Callable[[str], None]


class Policies:
    def __init__(self, repo: Repo, warn: Warn) -> None:
        self._repo, self._warn = repo, warn
        self._known: dict[Oid | None, tuple[Policy, str]] = {}
        self._warned: set[str] = set()

    def at(self, commit: Oid | None, *, quietly: bool = False) -> Policy:
        """Return the policy at `commit`, or the last readable one before it.

        So a mistake in the file neither turns the check off nor blocks the push that mends it.
        """
        if commit not in self._known:
            self._known[commit] = self._read(commit)
        policy, warning = self._known[commit]
        if warning and not quietly and warning not in self._warned:
            self._warned.add(warning)
            self._warn(warning)
        return policy

    def at_each(self, commits: Collection[Oid]) -> dict[Oid, Policy]:
        """Return the policy at each commit, reading each version of the file once."""
        found, by_settings = {}, dict[str, Policy]()
        for commit, settings in settings_at(self._repo, commits).items():
            found[commit] = by_settings.get(settings) or self.at(commit, quietly=True)
            if commit in self._known and not self._known[commit][1]:
                by_settings[settings] = found[commit]
        return found

    def protected(
        self, default: str | None, default_tip: Oid | None, target: Oid | None
    ) -> list[str]:
        """Name the branches whose acceptance of a commit counts, the default one first.

        `target` is the tip of the branch that commits are about to land on, if they are.
        """
        policy = self.at(default_tip, quietly=True)
        own = self.at(target, quietly=True) if target else None
        names = [default] if default else []
        if own and not all(one.protects(default, default=default) for one in (own, policy)):
            # Anyone can push to the default branch, so neither it nor its list is believed.
            policy, names = own, []
        # Both usual names are listed unasked, and on a forge anyone may create the unused one.
        return names + [name for name in policy.branches if name not in (default, *USUAL_BRANCHES)]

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
    """List the first parents of `tip` that changed the profiles, newest first."""
    listed = repo.git.text("rev-list", "--first-parent", tip, "--", f":(top){PROFILES_PATH}")
    return list(map(Oid, listed.split()))


def default_tip(repo: Repo, prefix: str, *, head: str | None) -> Oid | None:
    """Return the default branch's tip among the refs under `prefix`: `head`, main or master."""
    names = [*([head] if head else []), *(prefix + name for name in USUAL_BRANCHES)]
    return next(filter(None, map(repo.list_refs(*names).get, names)), None)


def known_default_tips(repo: Repo) -> list[Oid]:
    """Return the default branch as this clone knows it: the remote's, then its own."""
    name = default_branch_name(repo)
    tips = (default_tip(repo, at, head=name and at + name) for at in _copies(repo))
    return [tip for tip in tips if tip]


def known_tips(repo: Repo, name: str) -> list[Oid]:
    """Return a branch as this clone knows it: the remote's copy, then its own."""
    return tips_under(repo, _copies(repo), name)


def tips_under(repo: Repo, prefixes: Iterable[str], name: str) -> list[Oid]:
    refs = [prefix + name for prefix in prefixes]
    return list(filter(None, map(repo.list_refs(*refs).get, refs)))


def _copies(repo: Repo) -> tuple[str, str]:
    return f"refs/remotes/{home_remote(repo)}/", "refs/heads/"


def settings_at(repo: Repo, commits: Collection[Oid]) -> dict[Oid, str]:
    """Return the id of each commit's `.foundry` folder, or "" where it has none."""
    asked = "".join(f"{commit}:.foundry\n" for commit in commits).encode()
    rows = repo.git.text("cat-file", "--batch-check=%(objectname)", stdin=asked).splitlines()
    return {oid: "" if " " in row else row for oid, row in zip(commits, rows, strict=True)}
