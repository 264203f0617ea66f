"""Starting a process that outlives this one, its terminal and its process group."""

import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any


def start_python(arguments: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """Start this interpreter again. Give it streams of its own, or it holds the caller's open."""
    # -P: a file in the user's checkout must not stand in for a module.
    words = [sys.executable, "-P", *arguments]
    process = subprocess.Popen(words, start_new_session=True, **options)
    threading.Thread(target=process.wait, daemon=True).start()  # so that it leaves no zombie
    return process
