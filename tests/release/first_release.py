"""The first release, installed from this repository's history."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import TIMEOUT_S

COMMIT = "3d63b50"


class FirstRelease:
    """It is built as a wheel, and takes its dependencies from this environment."""

    def __init__(self, folder):
        git = ["git", "-c", "safe.directory=*", "-C", Path(__file__).parents[2]]
        archive = subprocess.run([*git, "archive", COMMIT], capture_output=True)
        if archive.returncode:
            pytest.skip(f"needs {COMMIT} in this checkout's history")
        source, self.site = folder / "source", folder / "site"
        source.mkdir()
        subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
        offline = ["--no-index", "--no-deps", "--no-build-isolation"]
        install = [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", self.site]
        subprocess.run([*install, source], check=True, capture_output=True)

    def __call__(self, project, *args, status=0):
        done = subprocess.run(
            ["env", f"PYTHONPATH={self.site}", self.site / "bin/git-foundry", *args],
            cwd=project.path,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
        )
        assert "Traceback" not in done.stderr
        assert status in (None, done.returncode), done.stderr
        return done
