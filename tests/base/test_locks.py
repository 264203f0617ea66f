import os
import subprocess

import pytest

from foundry_git.base import files, locks
from foundry_git.base.errors import StoreBusy


def test_a_lock_lasts_exactly_as_long_as_its_last_holder(tmp_path):
    path = tmp_path / "lock"
    assert locks.is_held(path) is None
    descriptor = locks.try_lock(path)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[descriptor]) as child:
        os.close(descriptor)
        assert locks.is_held(path) and not locks.remove_if_free(path)
        with pytest.raises(StoreBusy, match="has been resting"):
            locks.wait_for_lock(path, "resting", timeout_s=0)
        child.kill()
    assert locks.is_held(path) is False
    assert locks.remove_if_free(path) and not path.exists()


def test_a_write_that_fails_half_way_leaves_the_old_file_and_nothing_else(tmp_path):
    def chunks():
        yield b"half"
        raise OSError("no space")

    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(OSError, match="no space"):
        files.write_atomically(path, chunks())
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
