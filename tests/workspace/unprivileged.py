"""Running `git-foundry` so that file modes bind it, even if the tests run as root."""

import os
import shutil
import subprocess

import pytest

from tests.helpers import TIMEOUT_S

_DROP = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner", "--inh-caps=-all"]


def foundry(project, *args, status=0):
    prefix = _DROP if os.geteuid() == 0 else []
    if prefix and (not shutil.which("setpriv") or subprocess.run([*prefix, "true"]).returncode):
        pytest.skip("root ignores file modes, and setpriv cannot change that here")
    command = [*prefix, "git-foundry", *args]
    done = subprocess.run(
        command, cwd=project.path, capture_output=True, text=True, timeout=TIMEOUT_S
    )
    assert done.returncode == status, done.stderr
    return done
