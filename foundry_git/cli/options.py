"""Arguments and options that several commands take."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from foundry_git.base.errors import Usage
from foundry_git.base.text import parse_duration
from foundry_git.plan.key_checks import quoted
from foundry_git.plan.keys import DEFAULT_RUNNER

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(path_type=Path)


def duration(
    flag: str, name: str, help: str, *, metavar: str = "DURATION", absent: float | None = None
) -> Callable[[F], F]:
    """Return an option whose value reaches the command in seconds."""

    def seconds(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
        return absent if text is None else parse_duration(text)

    return click.option(flag, name, metavar=metavar, callback=seconds, help=help)


def wait(help: str) -> Callable[[F], F]:
    return duration("--wait", "wait_s", help, absent=0.0)


def or_none(_: click.Context, __: click.Parameter, text: str) -> str | None:
    return None if text.lower() == "none" else text


def remote(help: str = "Fetch the run from this Git remote first.") -> Callable[[F], F]:
    return click.option("--remote", metavar="R", help=help)


def ttl(help: str) -> Callable[[F], F]:
    return duration("--ttl", "ttl_s", help)


def _detach(help: str) -> Callable[[F], F]:
    """Return --detach. Like --json, its value is kept on the `Invocation`."""

    def keep(context: click.Context, _: click.Parameter, value: bool) -> None:
        if value and context.obj:
            context.obj.detach = True

    return click.option("--detach", is_flag=True, expose_value=False, callback=keep, help=help)


def together(*options: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


run = click.argument("run")
optional_run = click.argument("run", required=False)
token = click.option(
    "--token", type=int, required=True, metavar="N", help="The token from `lease acquire`."
)
request = click.option(
    "--request",
    required=True,
    metavar="DIGEST",
    help="The digest that `review` shows; 8 or more digits.",
)
run_id = click.option(
    "--id",
    "run_id",
    metavar="ID",
    help="Name the run. The same call again uses that run, and starts no other.",
)
detach = _detach("Carry on in the background, and return once it has started.")
resume = together(
    click.option("--resume", is_flag=True, help="Then carry the run on."),
    _detach("As --resume, in the background."),
)
share_through = remote("Share the run through this Git remote.")
overlay = click.option(
    "--overlay", metavar="FILE|NAME", help="Adjust the profile with this overlay."
)
local = click.option(
    "--local", is_flag=True, help="Start effects even if the remote has a run with this id."
)

name = click.argument("name")
file = click.argument("file", type=PATH)
revision = click.option("--revision", metavar="DIGEST", help="This revision, not the latest.")
revisions_remote = remote("Use the revisions on this Git remote.")
expected_revision = click.option(
    "--expect",
    required=True,
    metavar="DIGEST|none",
    callback=or_none,
    help="The revision that must be the latest.",
)

sealing = together(
    click.argument("story", required=False),
    click.option("--story-file", metavar="F", help="Read the story from a file; - for stdin."),
    run_id,
    click.option("--profile", metavar="P", help="The profile to follow (default: default)."),
    overlay,
    click.option("--base", metavar="REV", help="The commit to start from (default: HEAD)."),
    click.option(
        "--from", "source", metavar="REV", help="Take your own commits, up to REV, as the change."
    ),
    click.option("--after", metavar="RUN", help="Build on this run, before it has landed."),
    click.option("-m", "--message", metavar="TEXT", help="The commit message."),
    share_through,
    local,
)
runners = click.option(
    "--runner",
    "runners",
    metavar="NAME",
    multiple=True,
    default=[DEFAULT_RUNNER],
    help="Do the steps that have this runner (default: default). Repeatable.",
)
trust = click.option(
    "--trust",
    "trust_branches",
    metavar="BRANCH",
    multiple=True,
    help="Run fetched plans based on this branch, not on the default one.",
)
driving = together(
    runners,
    click.option("--rebase", is_flag=True, help="Rebase when the target branch has moved."),
    click.option("--waiting-ok", is_flag=True, help="Ask nothing, and exit 0 if the run waits."),
    ttl("How long the run's lease lasts unrenewed, such as 10m."),
    detach,
)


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
