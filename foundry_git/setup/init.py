"""`init`: a repository's first profile, and a workflow for its CI."""

import os
import shlex
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from foundry_git.base import limits
from foundry_git.base.errors import FoundryError, Hint, Usage
from foundry_git.base.files import read_input
from foundry_git.git.repo import Repo, branch_at, default_branch_name
from foundry_git.git.settings import configured_hooks
from foundry_git.plan.key_checks import Place
from foundry_git.plan.kinds.land import Land
from foundry_git.plan.kinds.test import Test
from foundry_git.plan.plan import PROFILES_PATH
from foundry_git.plan.step import CommandStep, Step
from foundry_git.profile.expansion import may_be_for
from foundry_git.profile.resolve import read_profiles, steps_of
from foundry_git.setup.github_actions import WORKFLOW_PATH, github_workflow, repository_secret
from foundry_git.setup.hook_managers import MESSAGE_HOOKS
from foundry_git.setup.starter_profile import starter_profile

_CI_RUNNER = "ci"


class Written(NamedTuple):
    files: list[str]
    project: str | None  # the type that was recognised, if a profile was written
    notes: list[str]
    next: str


def init(repo: Repo, *, agent: str | None, test: str | None, ci: bool) -> Written:
    root = repo.checkout
    if root is None:
        raise Usage("there is no checkout here to write a profile in", "cd into a checkout")
    texts, notes, project = dict[str, str](), list[str](), None
    if not os.path.lexists(root / PROFILES_PATH):
        texts[PROFILES_PATH], project, found = starter_profile(
            root,
            agent=agent,
            test=test,
            hooks=repo.hooks_dir(),
            has_hook_in_config=bool(configured_hooks(repo.git, *MESSAGE_HOOKS)),
        )
        notes += found
    elif not ci or agent is not None or test is not None:
        hint = Hint("edit it, or use it", 'git foundry run "what to do"')
        raise _exists(PROFILES_PATH, Hint("leave out --agent and --test") if ci else hint)
    if ci:
        profile = texts.get(PROFILES_PATH, "").encode()
        texts[WORKFLOW_PATH] = _workflow(repo, root, profile, notes)
    _write_new(root, texts)
    return Written(list(texts), project, notes, _commit_command(repo, root, list(texts)))


def _exists(name: str, hint: Hint | str) -> Usage:
    return Usage(f"{name} exists already; nothing was written", hint)


def _workflow(repo: Repo, root: Path, profile: bytes, notes: list[str]) -> str:
    if os.path.lexists(root / WORKFLOW_PATH):
        raise _exists(WORKFLOW_PATH, "leave out --ci, or move that file aside for a new one")
    profile = profile or read_input(root / PROFILES_PATH, limits.CONFIG_BYTES)
    secrets: dict[str, list[str]] = {}  # for each profile that has a step for CI
    landing, tests_elsewhere = list[str](), set[str]()
    for name, found in read_profiles(profile, Place(PROFILES_PATH)).items():
        if isinstance(found, FoundryError):  # the workflow would lack that profile's secrets
            raise found
        every = [
            replace(step, runner=_CI_RUNNER) if may_be_for(_CI_RUNNER, found, keys) else step
            for keys, step in zip(found.steps, steps_of(found), strict=True)
        ]
        if ours := [step for step in every if step.runner == _CI_RUNNER]:
            secrets[name] = [one for s in ours if isinstance(s, CommandStep) for one in s.secrets]
        if land := next(filter(_queues_in_ci, every), None):
            landing.append(name)
            tests = (step for step in every[: every.index(land)] if isinstance(step, Test))
            tests_elsewhere |= {step.name for step in tests if step.runner != _CI_RUNNER}
    if tests_elsewhere:
        notes.append(
            f'give {", ".join(sorted(tests_elsewhere))} runner = "{_CI_RUNNER}" too, '
            "or CI cannot land a run once its target has moved"
        )
    if not secrets:
        notes.append(f'CI does only the steps with runner = "{_CI_RUNNER}"; none has that yet')
    names = sorted({name for listed in secrets.values() for name in listed})
    if to_set := [stored for name in names if (stored := repository_secret(name))]:
        notes.append(f"on GitHub, set the repository secrets {', '.join(to_set)}")
    notes.append("on GitHub, set the variable GIT_FOUNDRY_REQUIREMENT, as the workflow explains")
    branch = default_branch_name(repo) or branch_at(repo, "HEAD") or "main"
    return github_workflow(branch=branch, secrets=secrets, landing=landing)


def _queues_in_ci(step: Step) -> bool:
    """Tell whether CI's queue lands this step. A pull request is the forge's to queue."""
    return isinstance(step, Land) and step.runner == _CI_RUNNER and not step.owns_branch


def _write_new(root: Path, texts: dict[str, str]) -> None:
    """Write all of the files or none, so that the same call can be made again."""
    written = []
    try:
        for name, text in texts.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            with (root / name).open("xb") as file:
                written.append(root / name)
                file.write(text.encode())
    except BaseException:
        for path in written:
            path.unlink()
        raise


def _commit_command(repo: Repo, root: Path, names: list[str]) -> str:
    force = " -f" if repo.git.attempt("check-ignore", "--", *names).stdout else ""
    what = "profile" if PROFILES_PATH in names else "workflow"
    commit = f'git commit -m "Add a Foundry {what}"'
    if repo.find("HEAD") is None and not force:  # a run sees only what is committed
        return f"git add -A && {commit}"
    paths = shlex.join(os.path.relpath(root / name) for name in names)
    # With the paths, so that whatever else is staged stays out of this commit.
    return f"git add{force} {paths} && {commit} {paths}"
