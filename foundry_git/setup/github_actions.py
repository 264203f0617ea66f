"""The GitHub Actions workflow that finishes shared runs."""

import json
import re
from collections.abc import Collection, Mapping
from importlib.resources import files

import jinja2
from msgspec.structs import replace

from foundry_git.base.errors import FoundryError, Usage
from foundry_git.plan.keys import Place
from foundry_git.plan.kinds.land import Land
from foundry_git.plan.kinds.test import Test
from foundry_git.plan.plan import PROFILES_PATH, CommandStep, Step
from foundry_git.profile.expansion import may_be_for, steps_of
from foundry_git.profile.resolve import read_profiles
from foundry_git.workspace.declared_secrets import SECRETS_VARIABLE

WORKFLOW_PATH = ".github/workflows/foundry.yml"
_CI_RUNNER = "ci"


def workflow_for(profiles: bytes, branch: str, *, is_team: bool) -> tuple[str, list[str]]:
    """Return the workflow for a file of profiles, and notes on what else it needs."""
    secrets: dict[str, list[str]] = {}  # for each profile that has a step for CI
    landing, tests_elsewhere, notes = list[str](), set[str](), []
    for name, found in read_profiles(profiles, Place(PROFILES_PATH)).items():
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
    return github_workflow(branch=branch, secrets=secrets, landing=landing, is_team=is_team), notes


def _queues_in_ci(step: Step) -> bool:
    """Tell whether CI's queue lands this step. A pull request is the forge's to queue."""
    return isinstance(step, Land) and step.runner == _CI_RUNNER and not step.owns_branch


def github_workflow(
    *,
    branch: str,
    secrets: Mapping[str, Collection[str]],
    landing: Collection[str] = (),
    is_team: bool = False,
) -> str:
    """Return the workflow for a repository's default `branch`.

    `secrets` has the names for each profile. It works the queue for the profiles in `landing`.
    """
    # Jinja's usual marks are GitHub's too.
    jinja = jinja2.Environment("<%", "%>", "<<", ">>", "<#", "#>", trim_blocks=True)
    template = jinja.from_string((files(__package__) / "workflow.yml.jinja").read_text())
    # These two are the only pattern characters that a branch name may hold.
    pattern = re.sub(r"[+!]", r"\\\g<0>", branch)
    text = template.render(
        branch=json.dumps(pattern, ensure_ascii=False),
        is_team=is_team,
        lands=bool(landing),
        land_secrets={name: _value(name) for one in landing for name in secrets.get(one, ())},
        resume_secrets=_for_the_runs_profile(secrets),
        secrets_variable=SECRETS_VARIABLE,
    )
    return text + "\n"


def repository_secret(name: str) -> str | None:
    """Name the secret for a step's variable; None for the token that every job is given.

    GitHub refuses a secret whose name starts with GITHUB_, in any case.
    """
    if name.upper() == "GITHUB_TOKEN":
        return None
    return f"FOUNDRY_{name}" if name.upper().startswith("GITHUB_") else name


def _for_the_runs_profile(secrets: Mapping[str, Collection[str]]) -> dict[str, str]:
    """Return expressions that are empty in the job of a run of any other profile."""
    conditions: dict[str, list[str]] = {}
    for profile, names in secrets.items():
        for name in set(names):
            conditions.setdefault(name, []).append(f"matrix.run.profile == '{profile}'")
    return {
        name: f"({' || '.join(any_of)}) && {_value(name)} || ''"
        for name, any_of in conditions.items()
    }


def _value(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise Usage(f"{name!r} cannot be the name of a secret", "use letters, digits and _")
    return f"secrets.{stored}" if (stored := repository_secret(name)) else "github.token"
