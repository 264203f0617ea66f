"""Real repositories and real `git-foundry` processes, for tests."""

import json
import os
import re
import shlex
import subprocess
import time
from pathlib import Path

from foundry_git.base.ids import digest_of
from foundry_git.store.events import Event
from foundry_git.store.fold import encode_event
from tests import fork_server

TIMEOUT_S = 120  # only ever reached by a hang
FULL = os.environ.get("FOUNDRY_TEST_FULL") == "1"
#: A call in which a shell would expand nothing, so that `shlex` finds the same words.
_PLAIN_CALL = re.compile(r"""git foundry( [\w./:=@,-]+| '[^']*'| "[^"$`\\]*")+""")


def step(name, kind, **keys):
    """One step of a profile, as a dict for `Project.profile`."""
    return {"name": name, "kind": kind, **keys}


def make_event(seq, when, token, prev, fact):
    """An event that nothing has checked, as a forger would write it."""
    line = encode_event(seq, when, token, prev, fact)
    return Event(
        seq,
        getattr(fact, "name", None) or fact.type,
        when,
        token,
        prev,
        fact,
        digest_of(line),
        line,
    )


def wait_for(condition, what="the condition"):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


class Process(subprocess.Popen):
    """No wait for it is endless, and a test that fails or gives up does not leave it running."""

    def communicate(self, input=None, timeout=TIMEOUT_S):
        return super().communicate(input, timeout)

    def wait(self, timeout=None):
        try:
            return super().wait(TIMEOUT_S if timeout is None else timeout)
        except subprocess.TimeoutExpired:
            self.kill()
            raise

    def __exit__(self, kind, *rest):
        if kind:
            self.kill()
        super().__exit__(kind, *rest)


class Project:
    def __init__(self, path):
        self.path = Path(path)

    @classmethod
    def create(cls, path):
        project = cls(path)
        project.path.mkdir(parents=True)
        project.git("init", "-q")
        project.commit({"app.txt": "one\n"}, "Start")
        return project

    def git(self, *args, check=True, input=None):
        is_bare = (self.path / "objects").is_dir() and (self.path / "HEAD").is_file()
        done = subprocess.run(
            ["git", *["-c", "safe.bareRepository=all"] * is_bare, *map(str, args)],
            cwd=self.path,
            input=input,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=TIMEOUT_S,
        )
        assert not check or done.returncode == 0, done.stderr
        return done.stdout.strip()

    def write(self, files):
        for name, content in files.items():
            path = self.path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())

    def commit(self, files, message="Change"):
        self.write(files)
        self.git("add", "--", *files)
        self.git("commit", "-q", "-m", message)
        return self.git("rev-parse", "HEAD")

    def add_origin(self):
        """A bare copy beside this repository, as its remote `origin`."""
        origin = Project(self.path.parent / "origin.git")
        self.git("clone", "-q", "--bare", ".", origin.path)
        self.git("remote", "add", "origin", origin.path)
        self.git("fetch", "-q", "origin")
        return origin

    def clone(self, name, *flags):
        self.git("clone", "-q", *flags, f"file://{self.path}", self.path.parent / name)
        return Project(self.path.parent / name)

    def profile(self, *steps, verify=None, **keys):
        """Commit a default profile made of `step(...)` dicts."""
        import tomlkit

        document = {"generation": 2, "profiles": {"default": {**keys, "steps": list(steps)}}}
        if verify is not None:
            document["verify"] = verify
        return self.commit({".foundry/profiles.toml": tomlkit.dumps(document)}, "Set the profile")

    def start(self, *args, env=None, cwd=None, **options):
        """Start `git-foundry` and return the process."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return Process(
            ["git-foundry", *map(str, args)],
            cwd=cwd or self.path,
            env={**os.environ, **(env or {})},
            text=True,
            errors="replace",
            **{**pipes, **options},
        )

    def foundry(self, *args, status=0, **options):
        """Run `git-foundry` to its end. `status=None` accepts any exit status."""
        env = {**os.environ, **(options.get("env") or {})}
        if options.keys() <= {"env", "cwd"} and fork_server.can_run(env):
            cwd = options.get("cwd") or self.path
            code, stdout, stderr = fork_server.run([*map(str, args)], cwd, env, TIMEOUT_S)
        else:
            with self.start(*args, **options) as process:
                stdout, stderr = process.communicate()
            code = process.returncode
        assert "Traceback" not in stderr, stderr
        assert status in (None, code), f"exit {code}\n{stdout}{stderr}"
        return subprocess.CompletedProcess(args, code, stdout, stderr)

    def shell(self, line, *, joined=False):
        """Run a line as a shell would. With `joined`, stderr goes to stdout."""
        if _PLAIN_CALL.fullmatch(line) and fork_server.can_run(os.environ):
            args = shlex.split(line)[2:]
            ended = fork_server.run(args, self.path, os.environ, TIMEOUT_S, joined=joined)
            return subprocess.CompletedProcess(line, *ended)
        return subprocess.run(
            line,
            shell=True,
            cwd=self.path,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if joined else subprocess.PIPE,
            text=True,
            timeout=TIMEOUT_S,
        )

    def json(self, *args, **options):
        return json.loads(self.foundry(*args, "--json", **options).stdout)

    def error(self, *args, **options):
        """The `error` object of a command that must fail."""
        done = self.foundry(*args, "--json", **{"status": None, **options})
        assert done.returncode not in (0, 3), done.stdout
        return json.loads(done.stdout)["error"]

    def events(self, run):
        lines = self.foundry("events", run, "--json").stdout.split("\n")
        return [json.loads(line) for line in lines if line]

    def approve(self, run, *flags):
        request = self.json("status", run)["request"]["digest"]
        return self.json("approve", run, "--request", request, *flags)
