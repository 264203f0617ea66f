"""Running `git foundry` without the cost of a new interpreter."""

import ctypes
import io
import json
import os
import pickle
import signal
import sys
import traceback
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from typing import NamedTuple
from unittest import mock

from foundry_git.base import failpoints
from foundry_git.base.errors import FoundryError
from foundry_git.cli.invocation import Invocation
from foundry_git.cli.main import _dispatch

_PR_SET_CHILD_SUBREAPER = 36


class Outcome(NamedTuple):
    code: str  # "ok", "killed", or an error's code
    message: str = ""
    hint: str = ""
    result: object = None  # the JSON that it printed
    notes: str = ""  # its progress


def run(folder, args):
    call = Invocation(json=True)
    printed, notes = io.TextIOWrapper(io.BytesIO()), io.TextIOWrapper(io.BytesIO())
    end = args.index("--") if "--" in args else len(args)
    words = [*args[:end], "--json", *args[end:]]
    with (
        chdir(folder),
        redirect_stdout(printed),
        redirect_stderr(notes),
        mock.patch.object(sys, "argv", ["git-foundry", *words]),
    ):
        try:
            _dispatch(call, list(words))
        except FoundryError as error:
            return Outcome(error.code, error.message, error.hint)
        except Exception:
            return Outcome("INTERNAL", traceback.format_exc())
        finally:
            call.close()
    printed.seek(0)
    notes.seek(0)
    return Outcome("ok", result=json.loads(printed.read() or "null"), notes=notes.read())


def start(folder, args, failpoint=None):
    """The same in a child, which gets SIGKILL if it reaches the failpoint, given as PATTERN:N.

    Returns a function that waits for the outcome.
    """
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            if failpoint:
                _watch_a_child(writer)
                failpoints._setting, failpoints._passed = [*failpoint.split(":"), "kill"], 0
            with open(writer, "wb") as pipe:
                pickle.dump(run(folder, args), pipe)
        finally:
            os._exit(0)
    os.close(writer)

    def wait():
        with open(reader, "rb") as pipe:
            answer = pipe.read()
        os.waitpid(child, 0)
        return pickle.loads(answer) if answer else Outcome("INTERNAL", "it died with no answer")

    return wait


def _watch_a_child(writer):
    """Return in a child. The parent outlasts it and its orphans, such as another thread's push."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if (child := os.fork()) == 0:
        return
    if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL:
        os.write(writer, pickle.dumps(Outcome("killed")))
    with suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)
