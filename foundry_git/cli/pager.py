"""Long output, shown as Git would show it: through its pager, and in colour only where it fits."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain

from foundry_git.git.repo import Repo
from foundry_git.review.review import RunReview
from foundry_git.review.terminal import Screen

_NOT_RUNNABLE = (126, 127)  # as the shell reports it


def wants_colour(repo: Repo) -> bool:
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    answer = repo.git.attempt("config", "--get-colorbool", "color.diff", "true")
    return answer.stdout.strip() != b"false"


def show(repo: Repo, make_lines: Callable[[], Iterable[str]]) -> None:
    """Print lines that are already safe to show. They are made again if the pager cannot start."""
    sys.stdout.flush()
    if sys.stdout.isatty():
        command = os.fsdecode(repo.git.attempt("var", "GIT_PAGER").stdout).strip()
        if command not in ("", "cat") and _page(command, make_lines()) not in _NOT_RUNNABLE:
            return
    sys.stdout.buffer.writelines(f"{line}\n".encode() for line in make_lines())
    sys.stdout.flush()


def _page(command: str, lines: Iterable[str]) -> int:
    rest = (f"{line}\n".encode() for line in lines)
    first = next(rest, b"")  # an error before the first line needs no pager
    env = {"LESS": "FRX", "LV": "-c", **os.environ}
    # Ctrl-C belongs to the pager, which must not be left behind on the terminal. A handler,
    # unlike an ignored signal, is not inherited.
    before = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        argv = ["sh", "-c", f"trap : INT; {command}"]
        process = subprocess.Popen(argv, stdin=subprocess.PIPE, env=env)
        assert process.stdin is not None
        try:
            with suppress(BrokenPipeError):  # the reader has seen enough
                process.stdin.writelines(chain([first], rest))
        finally:
            with suppress(BrokenPipeError):
                process.stdin.close()
            process.wait()
        return process.returncode
    finally:
        signal.signal(signal.SIGINT, before)


def page_review(review: RunReview, *, asking: bool) -> None:
    """Show the review. With `asking`, leave out its commands, since a question follows."""
    width, colour = shutil.get_terminal_size().columns, wants_colour(review.repo)
    show(review.repo, Screen(review, width=width, colour=colour, asking=asking).lines)
