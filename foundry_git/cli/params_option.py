"""`--param NAME=VALUE`, for the commands that seal a plan."""

import click

from foundry_git.model.config_place import quoted
from foundry_git.model.errors import Usage


def _by_name(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    values: dict[str, str] = {}
    for text in given:
        name, equals, value = text.partition("=")
        if not equals:
            raise Usage(f"--param {quoted(text)} has no value", "write --param NAME=VALUE")
        if values.setdefault(name, value) != value:
            raise Usage(f"--param {quoted(name)} is given two values", "keep one of them")
    return values


params = click.option(
    "--param",
    "params",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_by_name,
    help="A value for one of the profile's parameters.",
)
