"""The `git-foundry` executable: the table of commands, and the one place that handles errors."""

import os
import re
import signal
import sys
from contextlib import suppress
from importlib import import_module
from itertools import takewhile
from typing import NoReturn

import click

from foundry_git.base import interrupts
from foundry_git.base.errors import FoundryError, Interrupted, Usage
from foundry_git.base.reporter import as_foundry_error
from foundry_git.base.text import did_you_mean
from foundry_git.cli.invocation import Invocation

#: The commands, as `help --all` and the manual list them.
SECTIONS = {
    "Every day": ("run", "inbox", "review", "approve", "land"),
    "Getting started": ("demo", "init"),
    "Looking at runs": ("status", "list", "environments", "logs", "outputs", "report"),
    "Steering a run": (
        "resume",
        "reject",
        "reply",
        "checkout",
        "amend",
        "fork",
        "rebase",
        "cancel",
    ),
    "With no profile": ("once",),
    "When something is stuck": ("resolve", "doctor", "fsck", "rebuild"),
    "Keeping the store small": ("prune", "archive", "forget"),
    "Other machines, and lineage": ("seal", "share", "fetch", "verify", "attest", "hooks"),
    "The store": ("events", "plan", "gate", "artifact", "overlay"),
    "Shells and editors": ("completion", "schema"),
    "Plumbing, for your own controllers": ("create", "lease", "effect", "record", "ref", "finish"),
}
_NAMES = [name for section in SECTIONS.values() for name in section]
#: Those that most people use. `-h` lists only these.
_COMMON = {
    *SECTIONS["Every day"],
    *SECTIONS["Getting started"],
    *("status", "list", "logs", "environments"),
    *("resume", "reject", "reply", "checkout", "amend", "rebase", "cancel"),
    *("once", "resolve", "doctor", "verify"),
}
#: The modules of `commands/` that hold several commands. Any other command has a module of its
#: own name. Only the module of the command that is called gets imported.
_MODULES = {
    "status": ("status", "list", "inbox"),
    "review": ("review", "report", "outputs", "attest", "logs", "events", "plan"),
    "run": ("run", "seal", "fork", "resume", "land"),
    "steer": ("approve", "reject", "reply", "resolve", "checkout", "amend", "rebase", "cancel"),
    "programs": ("once", "create", "lease", "effect", "record", "ref", "finish"),
    "revisions": ("artifact", "overlay"),
    "verify": ("verify", "gate"),
    "share": ("share", "fetch"),
    "maintenance": ("doctor", "fsck", "rebuild", "prune", "archive", "forget"),
    "init": ("init", "schema", "completion"),
}
_ECHO_S = 0.5  # a Ctrl-C comes twice, since Git passes it on to us as well
_CLOSED_PIPE = 128 + signal.SIGPIPE


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return _NAMES

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _NAMES:
            if ctx.resilient_parsing:
                return None
            hint = f"{did_you_mean(cmd_name, _NAMES)}see git foundry help --all"
            raise Usage(f"{cmd_name!r} is not a git foundry command", hint)
        home = next((name for name, held in _MODULES.items() if cmd_name in held), cmd_name)
        module = import_module(f"foundry_git.cli.commands.{home}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        shows_all = ctx.meta.get("shows_all")
        for title, section in SECTIONS.items():
            commands = {n: self.get_command(ctx, n) for n in section if shows_all or n in _COMMON}
            if rows := [(n, c.get_short_help_str(66)) for n, c in commands.items() if c]:
                with formatter.section(title):
                    formatter.write_dl(rows)
        if not shows_all:
            formatter.write_paragraph()
            formatter.write_text("For every command: git foundry help --all")


def _help_all(context: click.Context, _: click.Parameter, is_asked: bool) -> None:
    if is_asked and not context.resilient_parsing:
        context.meta["shows_all"] = True
        click.echo(context.get_help())
        context.exit()


@click.group(
    "git foundry",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="\b\nExample:\n"
    '  git foundry run "Fix the overflow in the parser" --id fix\n'
    "  git foundry inbox\n"
    "  git foundry review fix\n"
    "  git foundry approve fix --request 3fa9c2e1\n"
    "  git foundry land",
)
@click.version_option(package_name="foundry-git", message="git foundry %(version)s")
@click.option(
    "-a", "--all", is_flag=True, is_eager=True, hidden=True, expose_value=False, callback=_help_all
)
def foundry() -> None:
    """Run multi-step work on a repository: through crashes, across machines, with proof.

    A story says what you want done. A profile, in .foundry/profiles.toml, lists the steps that do
    it. A run takes one story through those steps. Start with `git foundry demo` or `init`.

    Every command takes -h, for its options and an example, and --json.
    """


def main() -> NoReturn:
    _fill_closed_streams()
    args = sys.argv[1:] or ["help"]
    if args[0] == "help":  # as in `git help commit`
        # After an option, or after `--`, "-h" could pass for a value, and the command would run.
        names = [n for n in takewhile(lambda word: not word.startswith("-"), args) if n != "help"]
        args = ["--all"] if not names and {"-a", "--all"} & {*args} else [*names, "-h"]
    # Known before parsing, so that a wrong call is reported as JSON too.
    call = Invocation(json="--json" in args)
    heeded = [one for one in interrupts.STOPS if signal.getsignal(one) is not signal.SIG_IGN]
    interrupts.raise_on(heeded, quiet_s=_ECHO_S)  # under nohup, SIGHUP stays ignored
    try:
        status = _dispatch(call, args)
        sys.stdout.flush()
    except BrokenPipeError:
        status = _CLOSED_PIPE
    except (Exception, KeyboardInterrupt) as raised:
        interrupts.ignore()
        error = _error_to_show(raised, call)
        status = error.exit_status
        with suppress(OSError):
            call.fail(error)
            sys.stdout.flush()
    call.close()
    # Skip the interpreter's teardown: it takes longer than `status`, and complains of closed pipes.
    os._exit(status)


def _fill_closed_streams() -> None:
    """Open /dev/null for each closed standard stream, or the ledger could get its number."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


def _dispatch(call: Invocation, args: list[str]) -> int:
    try:
        with foundry.make_context("git foundry", args, obj=call) as context:
            return foundry.invoke(context) or 0
    except click.exceptions.Exit as done:
        return done.exit_code


def _wrong_call(error: click.UsageError) -> Usage:
    """Turn Click's complaint into an error with a hint."""
    context, message, near = error.ctx, error.format_message(), ""
    typed = re.search("'([^']*)'", error.message)
    if isinstance(error, click.NoSuchOption):
        message = f"there is no option {error.option_name!r}"
        near = did_you_mean(error.option_name, error.possibilities or ())
    elif isinstance(error, click.MissingParameter) and context and error.param:
        if error.param.name == "request":
            near = f"git foundry review {context.params.get('run') or 'RUN'} shows the request; "
        elif error.param.name in ("run", "run_ids"):
            near = "git foundry list shows the runs; "
    elif isinstance(error, click.BadParameter):
        if typed and error.param and isinstance(error.param.type, click.Choice):
            near = did_you_mean(typed[1], map(str, error.param.type.choices))
    elif context and isinstance(context.command, click.Group) and context.command.commands:
        names = list(context.command.commands)
        message = f"{context.command_path} needs one of these commands: {', '.join(names)}"
        near = did_you_mean(typed[1], names) if typed else ""
    elif context and "extra argument" in message and "story" in context.params:
        near = "put the story in quotes; "
    path = context.command_path if context else "git foundry"
    return Usage(message[:1].lower() + message[1:].removesuffix("."), f"{near}see {path} -h")


def _error_to_show(raised: BaseException, call: Invocation) -> FoundryError:
    if isinstance(raised, KeyboardInterrupt | click.Abort):
        hint = f"git foundry status {call.run_id}" if call.run_id else "run the command again"
        return Interrupted("interrupted; what was recorded is kept", hint)
    if isinstance(raised, click.UsageError):
        return _wrong_call(raised)
    return as_foundry_error(raised)
