"""Detached processes, waiting for threads, and surviving a process fork."""

import os
import subprocess
import sys
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import cached_property
from typing import Any


def start_python(arguments: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """Start this interpreter again. Give it streams of its own, or it holds the caller's open."""
    # -P: a file in the user's checkout must not stand in for a module.
    words = [sys.executable, "-P", *arguments]
    process = subprocess.Popen(words, start_new_session=True, **options)
    threading.Thread(target=process.wait, daemon=True).start()  # so that it leaves no zombie
    return process


_WAKE_S = 0.2


def wait_for_all(futures: Collection[Future[Any]]) -> None:
    """Wait for them all, and raise the first error.

    It wakes now and then: the kernel may hand a signal to another thread, and Python then acts on
    it only when the main thread next runs.
    """
    while futures:
        done, futures = wait(futures, _WAKE_S, FIRST_EXCEPTION)
        for future in done:
            future.result()


def _free_property_locks() -> None:
    """Free the locks that Python 3.11 keeps for each `cached_property`, in a forked process.

    A thread that was computing one at the fork does not exist in the child, which would hang.
    """
    modules = [one for name, one in list(sys.modules.items()) if name.startswith("foundry_git.")]
    classes = {one for module in modules for one in vars(module).values() if type(one) is type}
    for member in (member for one in classes for member in vars(one).values()):
        if isinstance(member, cached_property):
            vars(member)["lock"] = threading.RLock()


def prepare() -> None:
    """Make Foundry's classes safe to use in a process that is forked from this one."""
    if sys.version_info < (3, 12):
        os.register_at_fork(after_in_child=_free_property_locks)
