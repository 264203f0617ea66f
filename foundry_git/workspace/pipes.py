"""Removing named pipes. Whoever opens one waits for ever."""

import os
import stat
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from foundry_git.base import files


def remove(top: Path, *, named: Collection[str] = (), but_in: Collection[str] = ()) -> None:
    """Remove the pipes below `top`: all, or only the `named`.

    `but_in` names folders of `top` to pass over.
    """
    waiting = [str(top)]
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    waiting += [] if entry.name in but_in else [entry.path]
                elif (not named or entry.name in named) and _is_pipe(entry):
                    files.open_up(Path(entry.path).parent)
                    os.unlink(entry.path)
        but_in = ()


def _is_pipe(entry: os.DirEntry[str]) -> bool:
    if entry.is_file(follow_symlinks=False):  # the listing tells that much
        return False
    return stat.S_ISFIFO(entry.stat(follow_symlinks=False).st_mode)
