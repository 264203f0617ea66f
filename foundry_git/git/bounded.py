"""Running a `git` that may wait on a network, a hook or a key, for a bounded time."""

import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress

from foundry_git.git.command import Git

NO_ANSWER = b"fatal: no answer within"


def run_bounded(
    git: Git, args: Sequence[str], stdin: bytes, *, timeout_s: float | None, unattended: bool
) -> subprocess.CompletedProcess[bytes]:
    """Run a command, and end it after `timeout_s`.

    With `unattended`, it has no terminal to ask on.
    """
    # Files, not pipes: an SSH master or a credential daemon may keep them open after Git ends.
    with (
        tempfile.TemporaryFile() as source,
        tempfile.TemporaryFile() as out,
        tempfile.TemporaryFile() as err,
    ):
        source.write(stdin)
        source.seek(0)
        process = git.start(
            args, stdin=source, stdout=out, stderr=err, start_new_session=unattended
        )
        is_in_time = _ends_in_time(process, timeout_s, whole_group=unattended)
        git.sync_tables()
        if not is_in_time:
            return subprocess.CompletedProcess(
                args, 128, b"", NO_ANSWER + f" {timeout_s:g} s".encode()
            )
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(args, process.returncode, out.read(), err.read())


def has_terminal() -> bool:
    """Tell whether somebody is there to answer a question."""
    return os.isatty(0) and os.isatty(2) and not os.environ.get("CI")


def _ends_in_time(
    process: subprocess.Popen[bytes], timeout_s: float | None, *, whole_group: bool
) -> bool:
    """Wait for Git to end by itself. It has been ended either way on return."""
    # `wait(timeout)` polls, which would add up to 50 ms to every transfer.
    waiter = threading.Thread(target=process.wait, daemon=True)
    waiter.start()
    try:
        waiter.join(timeout_s)
        return process.returncode is not None
    finally:
        for number in (signal.SIGTERM, signal.SIGKILL):  # the first lets Git remove its lock files
            if process.returncode is None:
                with suppress(ProcessLookupError, PermissionError):
                    (os.killpg if whole_group else os.kill)(process.pid, number)
                waiter.join(5)
