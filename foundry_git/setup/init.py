"""`init`: a repository's first profile, its team's address, and a workflow for its CI."""

import os
import re
import shlex
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from foundry_git.base import limits
from foundry_git.base.errors import FoundryError, Hint, Usage
from foundry_git.base.files import read_input, write_out
from foundry_git.git.addresses import identity_of, public_address
from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo, branch_at, default_branch_name, home_remote
from foundry_git.plan.keys import Place
from foundry_git.plan.plan import PROFILES_PATH
from foundry_git.profile.file_keys import repository_address
from foundry_git.profile.toml_file import parse
from foundry_git.setup.github_actions import WORKFLOW_PATH, workflow_for
from foundry_git.setup.starter_profile import shared_lines, starter_profile

_UPLOADS = (
    "sharing uploads each run's story, candidates, logs and outputs to {}, "
    "for everyone who can read that repository"
)
#: What `shared` goes after: `generation`, or else only a line that names a schema.
_BEFORE_SHARED = re.compile(
    rb"(?:\xef\xbb\xbf)?(?:(?:[ \t]*(?:#[^\r\n]*)?\r?\n)*generation *=.*\n|#:schema.*\n)?"
)


class Written(NamedTuple):
    files: list[str]
    project: str | None  # the type that was recognised, if a profile was written
    notes: list[str]
    next: str


def init(
    repo: Repo,
    *,
    agent: str | None,
    test: str | None,
    ci: bool,
    team: bool,
    agrees: Callable[[str], bool] | None,
) -> Written:
    """Write all of the files or none.

    `agrees` is told what sharing uploads, and says whether to write `shared`. It is asked with
    `team`, and for a first profile if there is a remote.
    """
    root = repo.checkout
    if root is None:
        raise Usage("there is no checkout here to write a profile in", "cd into a checkout")
    is_first = not os.path.lexists(root / PROFILES_PATH)
    if not is_first and (agent is not None or test is not None or not (ci or team)):
        hint = Hint("edit it, or use it", 'git foundry run "what to do"')
        raise _exists(PROFILES_PATH, Hint("leave out --agent and --test") if ci or team else hint)
    if ci and os.path.lexists(root / WORKFLOW_PATH):
        raise _exists(WORKFLOW_PATH, "leave out --ci, or move that file aside for a new one")
    old = b"" if is_first else read_input(root / PROFILES_PATH, limits.CONFIG_BYTES)
    was_shared = "shared" in parse(old, Place(PROFILES_PATH))
    if team and was_shared and not ci:
        raise Usage(f"{PROFILES_PATH} has `shared` already; nothing was written", "edit it there")
    address = None
    if agrees and not was_shared and (team or is_first):
        try:
            address = _address_of(repo, home_remote(repo))
        except FoundryError:  # there is no remote that runs could be shared through
            if team:
                raise
        if address and not agrees(_UPLOADS.format(address)):
            address = None

    texts, notes, project = dict[str, bytes](), list[str](), None
    if is_first:
        text, project, found = starter_profile(
            root, agent=agent, test=test, shared=address, repo=repo
        )
        texts[PROFILES_PATH], notes = text.encode(), list(found)
    elif address:
        lines = shared_lines(address).replace("\n", "\r\n" if b"\r\n" in old else "\n").encode()
        texts[PROFILES_PATH] = _BEFORE_SHARED.sub(lambda start: start[0] + lines, old, count=1)
    branch = default_branch_name(repo) or branch_at(repo, "HEAD") or "main"
    if ci:
        profiles, is_team = texts.get(PROFILES_PATH, old), was_shared or bool(address)
        workflow, needs = workflow_for(profiles, branch, is_team=is_team)
        texts[WORKFLOW_PATH] = workflow.encode()
        notes += needs
    _write(root, texts, editing=None if is_first else PROFILES_PATH)

    added = f"Add a Foundry {'profile' if is_first else 'workflow'}"
    then = _commit_command(repo, root, [*texts], added if is_first or ci else "Share Foundry runs")
    if address and branch == branch_at(repo, "HEAD"):
        then += " && git push " + shlex.join([home_remote(repo), branch])
    elif address:
        notes.append(f"runs are shared once this file is on {branch}")
    return Written(list(texts), project, notes, then)


def _exists(name: str, hint: Hint | str) -> Usage:
    return Usage(f"{name} exists already; nothing was written", hint)


def _address_of(repo: Repo, name: str) -> str:
    """Spell the remote's address so that every clone knows it, and with no credential."""
    if name not in repo.remote_names():
        add = Hint(command="git remote add origin URL")
        raise Usage("a team shares runs through a remote, and there is none", add)
    identity, address = Remote(repo, name).identity, public_address(repo, name)
    is_stated = f"remote.{name}.foundryidentity" in repo.settings
    if not address or not (is_stated or identity_of(address, repo.git.cwd) == identity):
        # It is an SSH alias of this user's, or a mirror of the repository that pushes go to.
        address = identity if identity.startswith("/") else f"ssh://{identity}"
    return repository_address(address, Place(f"the address of {name}"))


def _write(root: Path, texts: dict[str, bytes], *, editing: str | None) -> None:
    """Write all of the files or none, so that the same call can be made again."""
    with ExitStack() as undoing:
        for name in (name for name in texts if name != editing):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            with (root / name).open("xb") as file:
                undoing.callback((root / name).unlink)
                file.write(texts[name])
        if editing in texts:
            write_out(root / editing, texts[editing])
        undoing.pop_all()


def _commit_command(repo: Repo, root: Path, names: list[str], message: str) -> str:
    force = " -f" if repo.git.attempt("check-ignore", "--", *names).stdout else ""
    commit = f'git commit -m "{message}"'
    if repo.find("HEAD") is None and not force:  # a run sees only what is committed
        return f"git add -A && {commit}"
    paths = shlex.join(os.path.relpath(root / name) for name in names)
    # With the paths, so that whatever else is staged stays out of this commit.
    return f"git add{force} {paths} && {commit} {paths}"
