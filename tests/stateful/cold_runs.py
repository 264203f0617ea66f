"""Whether a test that Foundry says has passed also passes in a fresh clone, after a cold setup."""

import os
import subprocess
import tempfile
import tomllib
from pathlib import Path

from tests.helpers import TIMEOUT_S, Project
from tests.stateful import profiles
from tests.stateful.violation import require


class ColdRuns:
    def __init__(self, folder):
        self._folder, self._seen, self._held = folder, set(), set()

    def check(self, repo, run):
        """Repeat the run's passes that are new, and return how many they are."""
        before = len(self._held)
        for step in run.steps:
            digest = step.test_result_digest  # a test that was skipped has none
            if step.status == "succeeded" and digest and (digest, run.tree) not in self._seen:
                self._seen.add((digest, run.tree))
                self._repeat(repo, run, step.name)
        return len(self._held) - before

    def _repeat(self, repo, run, name):
        text = repo.git("show", f"{run.sealed_base}:{profiles.PATH}")
        profile = tomllib.loads(text)["profiles"]["default"]
        (command,) = (step["run"] for step in profile["steps"] if step["name"] == name)
        lines = (*profile.get("setup", "").splitlines(), *command.splitlines())
        if (run.tree, lines) in self._held:
            return
        with tempfile.TemporaryDirectory(dir=self._folder.parent) as top:
            clone = Project(Path(top, "clone"))
            repo.git("clone", "-q", "--shared", "--no-checkout", "--template=", ".", clone.path)
            clone.git("checkout", "-q", "--detach", run.candidate)
            # A world of its own: it has no trouble in store, and nobody reads its log.
            Path(top, "story").write_text("s0\n")
            Path(top, "hazards").touch()
            given = {"RUN": run.id, "STEP": name, "STORY": f"{top}/story", "OUT": top}
            env = os.environ | {"WORLD": top} | {f"GIT_FOUNDRY_{k}": v for k, v in given.items()}
            for line in lines:  # one at a time, so that no shell decides which failures count
                done = subprocess.run(
                    ["sh", "-c", line],
                    cwd=clone.path,
                    env=env,
                    capture_output=True,
                    timeout=TIMEOUT_S,
                )
                said = done.stdout.decode().strip().rpartition("\n")[2]
                require(not done.returncode, "false pass", f"{name} of {run.id}: {line}: {said}")
        self._held.add((run.tree, lines))
