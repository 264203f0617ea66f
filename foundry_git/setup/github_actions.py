"""The GitHub Actions workflow that finishes shared runs."""

import json
import re
from collections.abc import Collection, Mapping

from foundry_git.base.errors import Usage
from foundry_git.workspace.declared_secrets import SECRETS_VARIABLE

WORKFLOW_PATH = ".github/workflows/foundry.yml"

_HEAD = """\
# Carries on the shared runs whose next step has runner = "ci".
#
# Set the repository variable GIT_FOUNDRY_REQUIREMENT to what pip should install, for example
#   foundry-git @ git+https://HOST/OWNER/REPOSITORY@COMMIT
name: Foundry

# A push to refs/foundry/* starts no workflow. After approving: gh workflow run foundry.yml
on:
  workflow_dispatch:
  # For what nobody dispatched. With nothing to do, each time costs one job: a minute or so.
  schedule:
    - cron: "17 5 * * *"
  push:
    branches: [{branch}]

permissions: {{}}

defaults:
  run:
    shell: bash

jobs:
"""

_CHECKOUT = """\
      - uses: actions/checkout@v6
"""

_WHOLE_CHECKOUT = f"""\
{_CHECKOUT}\
        with:
          fetch-depth: 0 # all tags and history, from which build tools work out a version
"""

# Only git-foundry joins the PATH: its virtual environment must not shadow the project's Python.
_INSTALL = """\
      - name: Install git foundry
        id: install
        env:
          REQUIREMENT: ${{ vars.GIT_FOUNDRY_REQUIREMENT }}
        run: |
          if [ -z "$REQUIREMENT" ]; then
            echo "::error::Set the repository variable GIT_FOUNDRY_REQUIREMENT to a pip" \\
              "requirement for foundry-git (Settings > Secrets and variables > Actions)."
            exit 1
          fi
          python3 -m venv "$RUNNER_TEMP/foundry"
          "$RUNNER_TEMP/foundry/bin/pip" install --quiet -- "$REQUIREMENT"
          mkdir -p "$RUNNER_TEMP/foundry-bin"
          ln -sf "$RUNNER_TEMP/foundry/bin/git-foundry" "$RUNNER_TEMP/foundry-bin/"
          echo "$RUNNER_TEMP/foundry-bin" >> "$GITHUB_PATH"
"""

_READING_JOB = """\
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: read
"""

_LIST_OUTPUTS = """\
    outputs:
      runs: ${{ steps.ready.outputs.runs }}
      busy: ${{ steps.busy.outputs.busy }}
"""

_WAIT_STEP = """\
      - name: Wait out the lease of any job that was killed
        # Until then its run looks alive, and would be neither resumed nor reported.
        run: git foundry list --remote origin --runner ci --wait 15m > /dev/null
"""

_READY_STEP = """\
      - name: List the runs that are ready
        id: ready
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        # A matrix holds 256 jobs at most. The next workflow run takes the rest.
        run: |
          git foundry list --remote origin --runner ci --limit 256 --json > "$RUNNER_TEMP/runs.json"
          runs=$(jq -c 'map({id, profile})' "$RUNNER_TEMP/runs.json")
          echo "runs=$runs" >> "$GITHUB_OUTPUT"
"""

_BUSY_STEP = """\
      - name: See whether any other job is needed
        id: busy
        if: ${{{{ !cancelled() && steps.ready.outcome == 'success' }}}}
        run: |
          busy=$(jq 'length > 0' "$RUNNER_TEMP/runs.json")
          git foundry list --remote origin --runner ci --stuck > /dev/null || busy=true
{queued}\
          echo "busy=$busy" >> "$GITHUB_OUTPUT"
"""

_IF_QUEUED = """\
          queue=$(git foundry land --remote origin --runner ci --dry-run --json) || busy=true
          [ "$queue" = "[]" ] || busy=true
"""

_LAND_JOB = """\

  # The queue goes first, or the resume jobs would race to land its runs one by one.
  land:
    needs: list
    if: ${{ !cancelled() && needs.list.outputs.busy == 'true' }}
    runs-on: ubuntu-latest
    permissions:
      contents: write # the runs' journals, and what they land or publish
    # One queue at a time. A newer job replaces one that is waiting, and lands its runs too.
    concurrency:
      group: foundry-land
      cancel-in-progress: false # a cancelled job would leave its effect in doubt
    outputs:
      runs: ${{ steps.ready.outputs.runs }}
    steps:
"""

_LAND_STEP = """\
      # Install here whatever your ci steps need.
      - name: Land
        id: land
        # With exec, cancelling the job signals git-foundry itself, which records where it stopped.
        run: >-
          exec git-foundry land --remote origin --runner ci --waiting-ok
          > "$RUNNER_TEMP/landed.txt"
"""

_SUMMARY_OF_FILE = """\
      - name: Write the job summary
        if: always() && steps.{step}.outcome != 'skipped'
        # The margins keep a story's words from being read as workflow commands or as Markdown.
        run: |
          sed 's/^/| /' "$RUNNER_TEMP/{file}"
          sed 's/^/    /' "$RUNNER_TEMP/{file}" >> "$GITHUB_STEP_SUMMARY"
"""

_READY = "needs.list.outputs.runs || '[]'"
# A job that was skipped has no outputs.
_READY_AFTER_LANDING = "needs.land.result != 'skipped' && needs.land.outputs.runs || '[]'"

# Without a status function, a failure of the land job would skip this one too.
_RESUME_JOB = """\

  resume:
    needs: {after}
    if: >-
      !cancelled() && needs.{after}.result != 'cancelled' &&
      ({ready}) != '[]'
    runs-on: ubuntu-latest
    permissions:
      contents: write # the run's journal, and what it lands or publishes
    strategy:
      fail-fast: false # a cancelled job would leave its effect in doubt
      max-parallel: 4 # forges limit pushes
      matrix:
        run: ${{{{ fromJSON({ready}) }}}}
    env:
      GIT_FOUNDRY_RUN: ${{{{ matrix.run.id }}}}
    steps:
"""

_RESUME_STEP = """\
      # Install here whatever your ci steps need.
      - name: Resume
        id: resume
        # With exec, cancelling the job signals git-foundry itself, which records where it stopped.
        run: >-
          exec git-foundry resume "$GIT_FOUNDRY_RUN" --remote origin --runner ci
          --wait 15m --waiting-ok
"""

_RESUME_SUMMARY_STEP = """\
      - name: Write the job summary
        if: always() && steps.resume.outcome != 'skipped'
        run: git foundry report "$GIT_FOUNDRY_RUN" --format markdown >> "$GITHUB_STEP_SUMMARY"
"""

_CHECK_JOB = """\

  # The other jobs pass over a run that needs a person. This one stays red until it has had one.
  check:
    needs: [list, {land}resume]
    if: ${{{{ !cancelled() && needs.list.outputs.busy == 'true' }}}}
"""

_CHECK_STEP = """\
      - name: Fail if a run is failed, blocked or in doubt
        id: check
        run: git foundry list --remote origin --runner ci --stuck > "$RUNNER_TEMP/stuck.txt"
"""


def github_workflow(
    *, branch: str, secrets: Mapping[str, Collection[str]], landing: Collection[str] = ()
) -> str:
    """Return the workflow for a repository's default `branch`.

    `secrets` has the names for each profile. It works the queue for the profiles in `landing`.
    """
    # These two are the only pattern characters that a branch name may hold.
    pattern = re.sub(r"[+!]", r"\\\g<0>", branch)
    lands, reading_steps = bool(landing), "    steps:\n" + _CHECKOUT + _INSTALL
    parts = [_HEAD.format(branch=json.dumps(pattern, ensure_ascii=False))]
    parts += ["  list:\n", _READING_JOB, _LIST_OUTPUTS, reading_steps, _WAIT_STEP, _READY_STEP]
    parts += [_BUSY_STEP.format(queued=_IF_QUEUED if lands else "")]
    if lands:
        env = _env_block({name: _value(name) for one in landing for name in secrets.get(one, ())})
        parts += [_LAND_JOB, _WHOLE_CHECKOUT, _INSTALL, _LAND_STEP, env]
        parts += [_SUMMARY_OF_FILE.format(step="land", file="landed.txt"), _READY_STEP]
        parts += [_RESUME_JOB.format(after="land", ready=_READY_AFTER_LANDING)]
    else:
        parts += [_RESUME_JOB.format(after="list", ready=_READY)]
    env = _env_block(_for_the_runs_profile(secrets))
    parts += [_WHOLE_CHECKOUT, _INSTALL, _RESUME_STEP, env, _RESUME_SUMMARY_STEP]
    parts += [_CHECK_JOB.format(land="land, " if lands else ""), _READING_JOB, reading_steps]
    return "".join([*parts, _CHECK_STEP, _SUMMARY_OF_FILE.format(step="check", file="stuck.txt")])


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


def _env_block(expressions: Mapping[str, str]) -> str:
    if not (names := sorted(expressions)):
        return ""
    lines = [f'"{name}": ${{{{ {expressions[name]} }}}}' for name in names]
    lines.append(f'{SECRETS_VARIABLE}: "{" ".join(names)}" # each reaches only steps that list it')
    return "        env:\n" + "".join(f"          {line}\n" for line in lines)
