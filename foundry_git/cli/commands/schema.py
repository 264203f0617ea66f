import json
from typing import Literal

import click

from foundry_git.cli.invocation import Invocation, command
from foundry_git.profile.json_schema import json_schema


@command("schema", example="git foundry schema profiles > .foundry/schema.json")
@click.argument("kind", type=click.Choice(["profiles", "overlay"]), default="profiles")
def schema_command(call: Invocation, kind: Literal["profiles", "overlay"]) -> None:
    """Print a JSON Schema, for completion in an editor."""
    schema = json_schema(kind)
    call.result(schema, json.dumps(schema, indent=2))
