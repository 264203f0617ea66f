"""A `git` process that answers many questions, since starting one costs a hundred answers."""

import os
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from typing import IO, cast

from foundry_git.git.back_end import Failed
from foundry_git.git.command import Git, check_not_killed, git_environment, said

_STOP_S = 2.0


class Process:
    """One start of the command."""

    def __init__(self, git: Git, args: tuple[str, ...]) -> None:
        self._name = f"git {args[0]}"
        # Files with no name, so that a kill leaves nothing behind.
        self._errors, self._input = (tempfile.TemporaryFile(buffering=0) for _ in range(2))  # noqa: SIM115
        self._child = subprocess.Popen(
            git.argv(args),
            cwd=git.cwd,
            env=git_environment() | dict(git.env) | {"GIT_FLUSH": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            pass_fds=(self._input.fileno(),),
            # What kills Foundry's process group then spares it. It sees its input end, and gives
            # up its locks.
            start_new_session=True,
        )
        assert self._child.stdin is not None and self._child.stdout is not None
        self._requests, self._answers = self._child.stdin, self._child.stdout
        self.stop = weakref.finalize(self, _stop, self._child, self._errors, self._input)

    def is_running(self) -> bool:
        return self._child.poll() is None

    def leave_to_parent(self) -> None:
        """Close a forked process's copies of the pipes, and send nothing that they had buffered."""
        if self.stop.detach():
            for pipe in (self._requests, self._answers):
                cast("BufferedReader", pipe).raw.close()
            self._errors.close()
            self._input.close()
            self._child.returncode = 0  # it is not this process's to wait for

    def as_file(self, data: bytes) -> bytes:
        """A path at which the process finds `data`, until the next call."""
        self._input.seek(0)
        rest = memoryview(data)
        while rest:
            rest = rest[self._input.write(rest) :]
        self._input.truncate()
        self._input.seek(0)  # on macOS, opening the path shares this position
        return b"/dev/fd/%d" % self._input.fileno()

    def ask(self, request: bytes) -> bytes:
        """Send a line, and return the line that answers it."""
        self.send(request)
        return self.line()

    def send(self, request: bytes) -> None:
        with suppress(BrokenPipeError):  # reading the answer tells why
            self._requests.write(request + b"\n")
            self._requests.flush()

    def line(self) -> bytes:
        if not (line := self._answers.readline()).endswith(b"\n"):
            raise self._ended()
        return line[:-1]

    def block(self, size_bytes: int) -> bytes:
        """That many bytes, less the line break after them."""
        data = self._answers.read(size_bytes)
        if self._answers.read(1) != b"\n":
            raise self._ended()
        return data

    def _ended(self) -> Failed:
        check_not_killed(self._name, self._child.wait())
        self._errors.seek(0)
        return Failed(said(self._errors.read()) or f"{self._name} gave no reason")


def _stop(child: "subprocess.Popen[bytes]", *files: IO[bytes]) -> None:
    for file in (child.stdin, child.stdout, *files):
        with suppress(OSError):
            assert file is not None
            file.close()
    child.terminate()
    try:
        child.wait(_STOP_S)
    except subprocess.TimeoutExpired:  # it may have inherited an ignored SIGTERM
        child.kill()
        child.wait()


class LongLived:
    """The command, started when it is first needed and again when it has ended."""

    def __init__(self, git: Git, *args: str) -> None:
        self._git, self._args = git, args
        self._turn = threading.RLock()
        self._process: Process | None = None
        _all.add(self)

    @contextmanager
    def turn(self) -> Iterator[Process]:
        """One exchange, which no other thread interrupts."""
        with self._turn:
            if self._process is None or not self._process.is_running():
                self.close()
                self._process = Process(self._git, self._args)
            try:
                yield self._process
            except BaseException:  # an answer that was left unread would be taken for the next
                self.close()
                raise

    def close(self) -> None:
        with self._turn:
            if self._process:
                self._process.stop()
            self._process = None


_all: weakref.WeakSet[LongLived] = weakref.WeakSet()


def _start_afresh() -> None:
    """Give a forked process commands of its own. A thread that it lacks may hold a turn."""
    for command in _all:
        if command._process:
            command._process.leave_to_parent()
        command._turn, command._process = threading.RLock(), None


os.register_at_fork(after_in_child=_start_afresh)
