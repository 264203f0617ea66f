"""Arguments and options that several commands take."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import click

from foundry_git.base.errors import Usage
from foundry_git.base.text import parse_duration
from foundry_git.cli.invocation import Invocation
from foundry_git.plan.keys import DEFAULT_RUNNER, quoted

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


def remote(
    help: str = "Fetch it from this Git remote first.",
    local: str = "Show what this clone has, and ask no remote.",
) -> Callable[[F], F]:
    """Return --remote and --local. With neither, a run's own remote is meant, or the team's."""
    return together(
        click.option("--remote", metavar="R", help=help),
        click.option("--local", is_flag=True, help=local),
    )


def remote_only(help: str) -> Callable[[F], F]:
    """Return --remote, for a command that is of no use without one, and so refuses --local."""

    def refuse(context: click.Context, _: click.Parameter, value: bool) -> None:
        if value and not context.resilient_parsing:
            raise Usage(f"{context.info_name} always talks to a remote", "leave out --local")

    local = click.option("--local", is_flag=True, hidden=True, expose_value=False, callback=refuse)
    return together(click.option("--remote", metavar="R", help=help), local)


def changing(help: str = "Fetch it from this Git remote first.") -> Callable[[F], F]:
    """Return --remote and --local, for a command that changes RUN. It is given only `remote`."""

    def decorate(function: F) -> F:
        @wraps(function)
        def checked(call: Invocation, *, remote: str | None, local: bool, **given: Any) -> Any:
            return function(call, remote=call.changing(given["run"], remote, local=local), **given)

        return remote(help, "Ask no remote, and so refuse a shared run.")(cast(F, checked))

    return decorate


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
starting = remote(
    "Share the run through this Git remote (default: the team's).",
    "Keep the run in this clone, and start its effects whatever a remote has.",
)
overlay = click.option(
    "--overlay", metavar="FILE|NAME", help="Adjust the profile with this overlay."
)

sealing = together(
    click.argument("story", required=False),
    click.option("--story-file", metavar="F", help="Read the story from a file; - for stdin."),
    run_id,
    click.option("--profile", metavar="P", help="The profile to follow (default: default)."),
    overlay,
    click.option(
        "--base",
        metavar="REV",
        help="The commit to start from, in place of HEAD or the remote's tip.",
    ),
    click.option(
        "--from", "source", metavar="REV", help="Take your own commits, up to REV, as the change."
    ),
    click.option("--after", metavar="RUN", help="Build on this run, before it has landed."),
    click.option("-m", "--message", metavar="TEXT", help="The commit message."),
    starting,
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
