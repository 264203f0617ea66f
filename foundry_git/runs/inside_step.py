"""Keeping a work or test step from saying what only a person may say.

This stops accidents, such as an agent that follows a hint. A step that clears its environment
gets past it.
"""

import os
from contextlib import suppress

from foundry_git.base.errors import InsideStep
from foundry_git.git.repo import Repo
from foundry_git.plan.step import INSIDE_VARIABLE


def refuse_inside_step(repo: Repo, action: str) -> None:
    """Call this first in an operation that stands for a person's word.

    `action` completes "a step cannot ...", as "approve a run" does.
    """
    for common_dir in filter(None, os.environ.get(INSIDE_VARIABLE, "").split("\n")):
        with suppress(OSError):  # that repository is gone, so it is not this one
            if repo.common_dir.samefile(common_dir):
                raise InsideStep(
                    f"this command was started by a work or test step of this repository, and a "
                    f"step cannot {action}; nothing was done",
                    "finish the step, and leave this to a person outside the run",
                )
