"""The lowest version of each dependency that `pyproject.toml` allows is good enough."""

import json
import os
import subprocess
import sys
import tomllib
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.engine.support import LAND, REVIEW, check, effect, work
from tests.helpers import TIMEOUT_S, step

ROOT = Path(__file__).parents[2]
#: From before HOME is isolated, since the user's pip settings may be there.
PIP_ENVIRONMENT = dict(os.environ)


def install(folder):
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert all(">=" in one for one in needs)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "-q"]
    flags = ["--no-compile", "--retries=0", "--timeout=20"]
    command = [*pip, *flags, *(one.replace(">=", "==") for one in needs), ROOT]
    done = subprocess.run(command, env=PIP_ENVIRONMENT, capture_output=True, text=True)
    if "(from versions: none)" in done.stderr or "No module named pip" in done.stderr:
        pytest.skip("this machine is offline, or has no pip")
    assert done.returncode == 0, done.stderr
    return folder / "bin/git-foundry"


@pytest.mark.slow
def test_a_story_runs_from_init_to_a_verified_commit(project, tmp_path, monkeypatch):
    program = install(tmp_path / "venv")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each command compiles it all

    def foundry(*args, status=0):
        done = subprocess.run(
            [program, *args], cwd=project.path, capture_output=True, text=True, timeout=TIMEOUT_S
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    foundry("init", "--agent", "claude", "--test", "true")
    build = check('cp app.txt "$GIT_FOUNDRY_OUT"')
    publish = step("publish", "publish", artifact="app", **{"from": "test/app.txt"})
    project.profile(work("echo 'x = 1' > app.py"), build, REVIEW, LAND, publish, effect("true"))
    foundry("run", "Add x", "--id", "r", status=3)
    assert "x = 1" in foundry("review", "r")

    serve = [program, "inbox", "--web", "--no-open"]
    with subprocess.Popen(serve, cwd=project.path, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = urlsplit(server.stdout.readline().split()[-1])
            with closing(HTTPConnection(url.netloc, timeout=TIMEOUT_S)) as page:
                page.request("GET", f"/runs/r?{url.query}")
                answer = page.getresponse()
                assert answer.status == 200 and b"app.py" in answer.read()
        finally:
            server.terminate()

    request = json.loads(foundry("status", "r", "--json"))["request"]["digest"]
    foundry("approve", "r", "--request", request, "--resume")
    assert "verified" in foundry("verify")
    for command in ("attest", "r"), ("schema",), ("list",), ("fsck",), ("archive", "r"), ("-h",):
        foundry(*command)
