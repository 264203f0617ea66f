"""A real coding agent with an empty home, a made-up key, and no network but the stub model."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.agents.dialects import DIALECTS, PORT
from tests.helpers import TIMEOUT_S, Project

# Never the PATH: an agent found there is somebody's own, at any version.
INSTALLED = os.environ.get("FOUNDRY_TEST_AGENTS")
NEW_NETWORK = ["unshare", "--map-root-user", "--net"]


def as_user(uid):
    """Only the stub has to be root, to bring loopback up."""
    return ["unshare", f"--map-user={uid}", f"--map-group={uid}"]


def skip_unless_possible(*command):
    if not shutil.which(command[0]) or subprocess.run(command, capture_output=True).returncode:
        pytest.skip(f"this system cannot run: {' '.join(command)}")


class Rig:
    def __init__(self, name, project, home, folder, uid):
        if not INSTALLED:
            pytest.skip("set FOUNDRY_TEST_AGENTS to DIR/agents/bin, after .ci/install-tools DIR")
        programs = Path(INSTALLED).absolute()
        assert os.access(programs / name, os.X_OK), f"{name} is not in {programs}"
        skip_unless_possible(*NEW_NETWORK, "ip", "link", "set", "lo", "up")
        skip_unless_possible(*NEW_NETWORK, *as_user(uid), "node", "--version")
        self._user = as_user(uid)
        self.tools, self._project = DIALECTS[name], project
        self._script, self._log = folder / "script.json", folder / "results.jsonl"
        Project(home).write(self.tools.files)
        needed = (Path(shutil.which(each)).parent for each in ("git-foundry", "git", "node", "ip"))
        path = dict.fromkeys(map(str, (programs, *needed, "/usr/bin", "/bin")))
        # Built from nothing, so that no key or proxy of the user's is within the agent's reach.
        self._env = self.tools.env | {
            "PATH": os.pathsep.join(path),
            "HOME": str(home),
            "XDG_CACHE_HOME": str(home / ".cache"),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GITHUB_SHA": "0" * 40,  # as in GitHub Actions
        }

    def script(self, calls_by_cue):
        self._script.write_text(json.dumps(list(calls_by_cue.items())))

    def results(self, cue):
        """What the tools told the model in the turn that `cue` began."""
        turns = dict(map(json.loads, self._log.read_text().splitlines()))
        return "\n".join(turns[cue])

    def foundry(self, *args, status=0):
        model = [sys.executable, Path(__file__).with_name("stub_model.py"), self._script, self._log]
        done = subprocess.run(
            [*NEW_NETWORK, *model, str(PORT), *self._user, "git-foundry", *args, "--json"],
            cwd=self._project.path,
            env=self._env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=2 * TIMEOUT_S,
        )
        told = self._log.read_text() if self._log.exists() else ""
        assert done.returncode == status, f"{done.stdout}\n{done.stderr}\n{told}"
        return json.loads(done.stdout)
