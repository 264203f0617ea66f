"""What every command shares: `--json`, an example in its help, the store, and how it prints."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any

import click
import msgspec

from foundry_git.base.errors import FoundryError
from foundry_git.base.text import printable
from foundry_git.cli.progress import Progress, in_foreground
from foundry_git.git.repo import Repo
from foundry_git.plan.state import State
from foundry_git.sharing.team import drop_remote_flags

if TYPE_CHECKING:
    from foundry_git.runs.runs import Runs


class Invocation:
    def __init__(self, *, json: bool) -> None:
        self.json = json
        self.detach = False
        #: The run that the command is about, so that an error can show its fields too.
        self.run_id: str | None = None
        #: More JSON fields to go beside an error.
        self.fields: dict[str, Any] = {}

    @cached_property
    def repo(self) -> Repo:
        repo = Repo()
        repo.warn = lambda text: self.reporter.warning(text)
        return repo

    @cached_property
    def runs(self) -> "Runs":
        from foundry_git.review import notify
        from foundry_git.runs.runs import Runs

        return notify.attach(Runs(self.repo))

    @cached_property
    def reporter(self) -> Progress:
        capable = os.environ.get("TERM", "dumb").lower() not in ("", "dumb", "unknown")
        if capable and os.isatty(2) and not os.environ.get("CI"):
            from foundry_git.cli.live_progress import LiveProgress

            return LiveProgress()
        return Progress()

    @property
    def can_ask(self) -> bool:
        """Whether a person is there to answer a question."""
        attended = all(map(os.isatty, (0, 1, 2))) and in_foreground()
        return attended and not self.json and not os.environ.get("CI")

    def ask(self, question: str) -> str:
        """Return a line that the person types; an empty one if that is no text, or Ctrl-D."""
        try:
            return input(question).strip()
        except UnicodeDecodeError:
            return ""
        except EOFError:
            say("", to=sys.stdout)  # the terminal has not ended the question's line
            return ""

    def changing(self, run_id: str | None, remote: str | None, *, local: bool) -> str | None:
        """Return the remote that was named for a change to a run. `local` refuses a shared one."""
        if local:
            from foundry_git.sharing.open_run import keep_local

            keep_local(self.runs, run_id or self.runs.get(None).head.id, remote)
        return remote

    def result(self, data: object, *lines: str | None) -> None:
        """Print the result on stdout: `data` as JSON, or else those lines that are not empty."""
        self._end_progress()
        if self.json:
            write(to_json(data) + b"\n")
        elif text := "\n".join(filter(None, lines)):
            say(text)

    def show_run(self, state: State, lead: str = "") -> None:
        from foundry_git.cli.display import run_text
        from foundry_git.review.situation import situation
        from foundry_git.review.status import summary_of

        now = situation(self.runs, state)
        self.result(summary_of(now), lead, run_text(now))

    def run_json(self, state: State, **more: object) -> dict[str, Any]:
        """Return the run's fields, as `status --json` has them, and `more`."""
        from foundry_git.review.status import summarise

        return dict(msgspec.to_builtins(summarise(self.runs, state))) | more

    def fail(self, error: FoundryError) -> None:
        self._end_progress()
        about_error = self.error_fields(error)
        with suppress(OSError):
            sys.stdout.flush()
            say(error_text(error), to=sys.stderr)
        if self.json:
            self.result(self.run_fields(self.run_id) | self.fields | about_error)

    def error_fields(self, error: FoundryError) -> dict[str, Any]:
        """Return the error as JSON. From here on, its hints do not name the team's remote."""
        if "repo" in self.__dict__:
            drop_remote_flags(self.repo, error)
        return {"error": {"code": error.code, "message": error.message, "hint": error.hint}}

    def find(self, run_id: str | None) -> State | None:
        """Return the run, live or archived, if it can be read. The store may be what has failed."""
        with suppress(FoundryError, OSError):
            if run_id and self.runs.ledger_path.exists():
                return self.runs.locate(run_id).state()
        return None

    def run_fields(self, run_id: str | None) -> dict[str, Any]:
        with suppress(FoundryError, OSError):
            if state := self.find(run_id):
                return self.run_json(state)
        return {}

    def close(self) -> None:
        self._end_progress()
        if "runs" in self.__dict__:
            self.runs.close()
        if "repo" in self.__dict__:
            self.repo.close()

    def _end_progress(self) -> None:
        if "reporter" in self.__dict__:
            self.reporter.close()


def error_text(error: FoundryError) -> str:
    lines = [f"error[{error.code}]: " + error.message.replace("\n", "\n  ")]
    return "\n".join(lines + [f"hint: {line}" for line in error.hint.splitlines()])


def to_json(data: object) -> bytes:
    try:
        return msgspec.json.encode(data)
    except UnicodeEncodeError:  # a file name that is not UTF-8
        import json

        return json.dumps(msgspec.to_builtins(data)).encode()


def write(data: bytes) -> None:
    sys.stdout.buffer.write(data)


def say(text: str, *, to: Any = None) -> None:
    """Print text that may hold anything a user or a step wrote."""
    stream = (to or sys.stdout).buffer
    stream.write(printable(text).encode() + b"\n")
    if to:
        stream.flush()


def command(
    name: str, *examples: str, group: click.Group | None = None
) -> Callable[[Callable[..., int | None]], click.Command]:
    """Declare a command with `--json`, whose function takes the `Invocation` first.

    The function may return an exit status. An example is what follows the command's name, or else
    a whole line with the command in it. A group shows the example of its first command.
    """
    words = f"git foundry {group.name} {name}" if group else f"git foundry {name}"
    lines = (line if words in line else f"{words} {line}".rstrip() for line in examples)
    epilog = "\n  ".join(["\b\nExample:", *lines])

    def decorate(function: Callable[..., int | None]) -> click.Command:
        @wraps(function)
        def run(*, json: bool, **arguments: Any) -> int | None:
            call: Invocation = click.get_current_context().obj
            call.json, call.run_id = json, arguments.get("run") or arguments.get("run_id")
            return function(call, **arguments)

        made = click.command(name, epilog=epilog)(run)
        made.params.append(click.Option(["--json"], is_flag=True, help="Print JSON on stdout."))
        if group:
            group.add_command(made)
            group.epilog = group.epilog or epilog
        return made

    return decorate


def command_group(name: str, help: str) -> click.Group:
    return click.Group(name, help=help, no_args_is_help=False)
