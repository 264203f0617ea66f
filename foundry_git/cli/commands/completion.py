"""`completion`: shell scripts that ask this program what may come next."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.resources import files
from itertools import islice
from typing import Any

import click
from click.shell_completion import CompletionItem, ShellComplete

from foundry_git.base.errors import FoundryError, Usage
from foundry_git.base.text import did_you_mean, one_line
from foundry_git.cli.invocation import Invocation, command, say
from foundry_git.plan.state import State

_SHELLS = ("bash", "zsh")
_MOST_RUNS = 200

Choices = Iterable[tuple[str, str]]  # each with a description
Source = Callable[[Invocation, click.Context], Choices]


@command(
    "completion",
    example='eval "$(git foundry completion bash)"\n'
    "git foundry completion zsh > ~/.zfunc/_git-foundry",
)
@click.argument("words", metavar="bash|zsh", nargs=-1, required=True)
@click.option("--complete", is_flag=True, hidden=True)
def completion_command(call: Invocation, words: tuple[str, ...], complete: bool) -> None:
    """Print the completion script for a shell.

    It completes commands, options, run ids and step names, after both `git foundry` and
    `git-foundry`.
    """
    if complete:
        for item in _completions(call, list(words[:-1]), words[-1]):
            if item.type == "plain":
                say(f"{one_line(item.value)}\t{one_line(item.help or '')}")
        return
    shell = " ".join(words)
    if shell not in _SHELLS:
        hint = f"{did_you_mean(shell, _SHELLS)}choose bash or zsh"
        raise Usage(f"there is no completion script for {shell!r}", hint)
    script = (files(__package__) / f"completion.{shell}").read_text()
    call.result({"shell": shell, "script": script}, script.rstrip("\n"))


def _completions(call: Invocation, before: list[str], word: str) -> list[CompletionItem]:
    root = found = click.get_current_context().find_root().command
    for name in before:
        if isinstance(found, click.Group):
            found = found.get_command(click.Context(found, resilient_parsing=True), name) or found
    # By name, so that every command which takes a run or a remote completes it.
    for parameter in found.params:
        if source := _SOURCES.get(parameter.name or ""):
            parameter.type = _Names(call, source)
    return ShellComplete(root, {}, "git foundry", "").get_completions(before, word)


class _Names(click.types.StringParamType):
    def __init__(self, call: Invocation, source: Source) -> None:
        self._call, self._source = call, source

    def shell_complete(self, ctx: click.Context, param: Any, incomplete: str) -> list[Any]:
        with suppress(FoundryError, OSError):  # outside a repository there is nothing to offer
            choices = self._source(self._call, ctx)
            fitting = (choice for choice in choices if choice[0].startswith(incomplete))
            return [CompletionItem(name, help=about) for name, about in islice(fitting, _MOST_RUNS)]
        return []


def _state(call: Invocation, context: click.Context) -> State:
    return call.runs.get(context.params.get("run") or None)


_SOURCES: dict[str, Source] = {
    "run": lambda call, _: ((head.id, head.title) for head in call.runs.heads()),
    "step": lambda call, at: ((step.name, step.kind) for step in _state(call, at).plan.steps),
    "key": lambda call, at: ((key, "in doubt") for key in _state(call, at).head.reserved),
    "remote": lambda call, _: ((name, "") for name in call.repo.remote_names()),
}
