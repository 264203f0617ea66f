"""Freeing the locks that Python 3.11 keeps for each `cached_property`, in a forked process.

A thread that was computing one at the fork does not exist in the child, which would wait for ever.
"""

import os
import sys
import threading
from functools import cached_property


def _free_property_locks() -> None:
    modules = [one for name, one in list(sys.modules.items()) if name.startswith("foundry_git.")]
    classes = {one for module in modules for one in vars(module).values() if type(one) is type}
    for member in (member for one in classes for member in vars(one).values()):
        if isinstance(member, cached_property):
            vars(member)["lock"] = threading.RLock()


def prepare() -> None:
    if sys.version_info < (3, 12):
        os.register_at_fork(after_in_child=_free_property_locks)
