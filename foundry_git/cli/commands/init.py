"""`init` and `schema`: help with writing a profile."""

import json
import sys
from typing import Literal

import click

from foundry_git.cli.invocation import Invocation, command, say
from foundry_git.plan.plan import PROFILES_PATH
from foundry_git.profile.json_schema import json_schema
from foundry_git.setup.agents import AGENTS
from foundry_git.setup.init import init


@command("init", example='git foundry init --agent claude --test "make check"')
@click.option(
    "--agent",
    metavar="NAME",
    help=f"One of {', '.join(AGENTS)} (default: the first on PATH).",
)
@click.option("--test", metavar="CMD", help="The test command (default: the project's usual one).")
@click.option("--ci", type=click.Choice(["github"]), help="Write a workflow that finishes runs.")
def init_command(call: Invocation, agent: str | None, test: str | None, ci: str | None) -> None:
    """Write a first profile for this repository.

    It recognises the project and writes .foundry/profiles.toml, for you to commit. It never
    overwrites a file; beside an existing profile, --ci writes only the workflow.
    """
    done = init(call.repo, agent=agent, test=test, ci=bool(ci))
    for note in () if call.json else done.notes:
        say(f"note: {note}", to=sys.stderr)
    kind = {PROFILES_PATH: f" ({done.project})"} if done.project != "unknown" else {}
    lines = [f"wrote {name}{kind.get(name, '')}" for name in done.files] + [f"next: {done.next}"]
    lines += ['then: git foundry run "what to do"'] if done.project else []
    call.result({"files": done.files, "notes": done.notes, "next": done.next}, "\n".join(lines))


@command("schema", example="git foundry schema profiles > .foundry/schema.json")
@click.argument("kind", type=click.Choice(["profiles", "overlay"]), default="profiles")
def schema_command(call: Invocation, kind: Literal["profiles", "overlay"]) -> None:
    """Print a JSON Schema, for completion in an editor."""
    schema = json_schema(kind)
    call.result(schema, json.dumps(schema, indent=2))
