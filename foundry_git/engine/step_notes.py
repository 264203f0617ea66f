"""The two files in which a work step speaks to people: its question, and its commit message.

They are in the workspace, since coding agents may not write outside it. Neither becomes work.
"""

import os
from pathlib import Path
from typing import Literal

from foundry_git.base import files, limits
from foundry_git.base.errors import LimitExceeded, StepFailed, Usage
from foundry_git.base.text import decode
from foundry_git.engine.attempt import Attempt

_NAMES = {"QUESTION": "FOUNDRY_QUESTION.md", "MESSAGE": "FOUNDRY_MESSAGE.md"}
_BRIEFING = """\
If you cannot go on without a decision from a person, write your question into the new file \
{QUESTION} and stop. Your changes so far are kept, and you will be called again with the answer.
When you have made the change, write its commit message into the new file {MESSAGE}: a title of \
at most 72 characters, an empty line, and then why. Neither file becomes part of the change.
"""


class Notes:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, workspace = attempt, attempt.workspace
        # A project that has a file of that name keeps it.
        self._paths = {
            what: (workspace.scratch if os.path.lexists(workspace.path / name) else workspace.path)
            / name
            for what, name in _NAMES.items()
        }
        attempt.variables |= self._paths

    def briefing(self) -> bytes:
        top = self._attempt.workspace.path
        shown = {
            what: path.name if path.parent == top else path for what, path in self._paths.items()
        }
        return os.fsencode(_BRIEFING.format(**shown))

    def take(self, what: Literal["QUESTION", "MESSAGE"]) -> str | None:
        """Remove the file, and return its text if the step wrote any."""
        path = self._paths[what]
        if not os.path.lexists(path):
            return None
        try:
            if path.is_symlink() or not path.is_file():
                raise Usage(f"{path.name} is not a regular file")
            text = decode(files.read_input(path, limits.MESSAGE_BYTES), path.name)
        except (Usage, LimitExceeded) as error:
            raise StepFailed(f"its {what.lower()} cannot be read: {error.message}") from None
        path.unlink()
        return text.replace("\0", "").strip() or None

    def has_question(self) -> bool:
        path = self._paths["QUESTION"]
        return os.path.isfile(path) and path.stat().st_size > 0


def notes_in(attempt: Attempt) -> list[str]:
    """Name the question and message files that are in the workspace itself."""
    paths = (attempt.variables.get(what) for what in _NAMES)
    return [p.name for p in paths if isinstance(p, Path) and p.parent == attempt.workspace.path]
