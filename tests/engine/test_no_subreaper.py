"""Where there is no subreaper, as on macOS. Only the platform's name is pretended here."""

import fcntl
import subprocess
import sys

import pytest

from tests.helpers import TIMEOUT_S

SUPERVISOR = """
import os, sys
from foundry_git.engine import supervisor
sys.platform, supervisor._GRACE_S = "darwin", float(sys.argv[2])
reading, writing = os.pipe()
command = ["sh", "-c", 'python -S -c "$0" & exit', sys.argv[1]]
to_pipe = [(os.POSIX_SPAWN_DUP2, writing, 1)]
child = os.posix_spawnp("sh", command, os.environ, file_actions=to_pipe, setpgroup=0)
os.read(reading, 1)
assert supervisor._end_tree(child)
"""
GRANDCHILD = """
import fcntl, os, signal, time
def clean_up(*_):
    time.sleep(0.1)
    open("cleaned", "w").close()
signal.signal(signal.SIGTERM, clean_up)
fcntl.flock(lock := open("lock", "w"), fcntl.LOCK_EX)
os.write(1, b".")
time.sleep(100)
open("survived", "w").close()
"""


@pytest.mark.slow
def test_a_grandchild_has_time_to_clean_up_and_is_then_killed(tmp_path):
    command = [sys.executable, "-c", SUPERVISOR, GRANDCHILD, "2"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=TIMEOUT_S)
    with (tmp_path / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
    assert (tmp_path / "cleaned").exists() and not (tmp_path / "survived").exists()
