"""`demo`: stories in a scratch repository, through the real commands."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from foundry_git.base.errors import StepFailed, Usage
from foundry_git.base.ids import short
from foundry_git.cli.invocation import Invocation, command, say
from foundry_git.cli.options import option
from foundry_git.git.command import no_git
from foundry_git.plan.plan import PROFILES_PATH

_FIRST, _FIRST_STORY = "last-page", "Include the last page of a range"
_SECOND, _SECOND_STORY = "commas", "Print commas between the pages"
_RELEASES = "releases.log"
_MIDWAY = f"{_SECOND} release | uploaded; waiting"
#: Where each file of demo_files/ goes.
_PROGRAM = {"pages.py.in": "pages.py", "test_pages.py.in": "test_pages.py"}
_PROJECT = {
    "profiles.toml": PROFILES_PATH,
    **{name: f"scripts/{name}" for name in ("stand-in-agent.sh", "release.sh", "is-released.sh")},
}
_INBOX_PROJECT = {
    "inbox-profiles.toml": PROFILES_PATH,
    "inbox-agent.sh": "scripts/stand-in-agent.sh",
    "upload.sh": "scripts/upload.sh",
}
_LONG_STORY = f"""{_FIRST_STORY}

Asking for 1-3 prints pages 1 and 2. A range should include both of its ends, as it does in every \
print dialog, and no page should be printed twice."""


@command("demo", "--dir /tmp/foundry-demo")
@option("--dir DIR", "A new or empty folder (default: a temporary one).", to="folder")
@option("--web", "Open the inbox page, with runs in several states.")
@option("--no-open", "With --web: only print the address.")
def demo_command(call: Invocation, folder: str | None, web: bool, no_open: bool) -> None:
    """Watch a story go from failing test to release, offline.

    It makes a scratch repository, and leaves it for you to look at. A script stands in for the
    coding agent, so no account or key is needed.
    """
    if no_open and not web:
        raise Usage("--no-open goes with --web", "git foundry demo --web --no-open")
    root = _empty_folder(folder)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        demo = _Demo(root, Path(scratch), quiet=call.json)
        demo.make_repository(_INBOX_PROJECT if web else _PROJECT)
        if web:
            _fill_inbox(demo)
            _serve(call, demo, root, open_browser=not no_open)
            return
        _play(demo)
        run = demo.status(_FIRST)
    releases = len((root / _RELEASES).read_text().splitlines())
    call.result(
        run | {"dir": str(root)},
        f"\n# Uploads in {_RELEASES}: {releases}. Look around, then try your own repository.\n"
        f"look: cd {shlex.quote(str(root))} && git foundry events {_SECOND}\n"
        "next: git foundry init",
    )


def _play(demo: "_Demo") -> None:
    demo.tell("A small program needs two changes. A script stands in for the coding agent.")
    demo.show("run", _FIRST_STORY, "--id", _FIRST, status=3)
    demo.tell("Its first fix broke a test, so it was sent back. Now it is your turn.")
    demo.show("review", _FIRST)
    demo.approve(_FIRST)
    demo.tell("The second story starts from the same commit, and changes the same file.")
    demo.show("run", _SECOND_STORY, "--id", _SECOND, status=3)
    demo.approve(_SECOND)
    demo.tell("Land both. The second is tested again on the first. We will kill its release.")
    demo.show("land", status=-9, kill_at=_MIDWAY)
    demo.tell("Did the release go out? Foundry does not guess: it asks the step's probe.")
    demo.show("resume", _SECOND)
    demo.tell("Each commit was tested on its own tree, and each change was approved once.")
    demo.show("verify", "main~2..main")


def _fill_inbox(demo: "_Demo") -> None:
    demo.tell("Starting some runs. A script stands in for the coding agent.")
    show = partial(demo.show, output=False)
    show("run", "Write a README", "--id", "readme", status=3)
    demo.approve("readme", "--resume", output=False)
    show("run", _LONG_STORY, "--id", _FIRST, status=3)
    why = "Refuse a range that runs backwards."
    show("reject", _FIRST, "--request", demo.request(_FIRST), "-m", why, "--resume", status=3)
    show("run", 'Accept open ranges, such as "7-"', "--id", "open-range", status=3)
    show("run", "Release 1.0", "--profile", "release", "--id", "release-1.0", status=4)
    for run_id, story in ((_SECOND, _SECOND_STORY), ("changelog", "Start a change log")):
        show("run", story, "--id", run_id, status=3)
        demo.approve(run_id, output=False)


def _serve(call: Invocation, demo: "_Demo", root: Path, *, open_browser: bool) -> None:
    from foundry_git.scheduler.detach import detach
    from foundry_git.scheduler.resume import Drive
    from foundry_git.web.server import serve

    def announce(url: str) -> None:
        text = f"\n# The repository is {root}. Ctrl-C stops the page.\n{url}"
        call.result({"url": url, "dir": str(root)}, text)
        sys.stdout.flush()

    # The page's buttons start commands with this process's environment.
    users = dict(os.environ)
    os.environ.clear()
    os.environ.update(demo.env)
    os.chdir(root)
    try:
        demo.show("seal", "Try the parser on odd input", "--id", "fuzz", output=False)
        detach(call.runs, "fuzz", Drive(), call.reporter)
        serve(call.runs, open_browser=open_browser, announce=announce, browser_env=users)
    finally:
        demo.cancel_running()  # their workspaces are about to be removed


def _empty_folder(name: str | None) -> Path:
    if name is None:
        return Path(tempfile.mkdtemp(prefix="foundry-demo-")).resolve()
    root = Path(name).resolve()
    hint = "name a new folder, or leave out --dir"
    try:
        root.mkdir(parents=True, exist_ok=True)
        if any(root.iterdir()):
            raise Usage(f"{root} is not empty; nothing was written", hint)
    except OSError as cause:
        raise Usage(f"cannot make the folder {root}: {cause.strerror}", hint) from None
    return root


class _Demo:
    def __init__(self, root: Path, scratch: Path, *, quiet: bool) -> None:
        self._root, self._gap = root, ""
        self._out = sys.stderr if quiet else sys.stdout
        (scratch / "python3").symlink_to(sys.executable)
        # None of the user's identity, signing, hooks, ignore rules or cache has a part in this.
        kept = (name for name in os.environ if name[:4] != "GIT_" or name[:12] == "GIT_DEFAULT_")
        self.env = {name: os.environ[name] for name in kept} | {
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_ATTR_NOSYSTEM": "1",
            "XDG_CONFIG_HOME": str(scratch / "config"),
            "XDG_CACHE_HOME": str(scratch / "cache"),
            "PATH": os.pathsep.join([str(scratch), *os.get_exec_path()]),
        }
        self.env.pop("PYTHONSAFEPATH", None)  # the test imports the program beside it

    def make_repository(self, project: dict[str, str]) -> None:
        for source, name in (_PROGRAM | project).items():
            (self._root / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(Path(__file__).with_name("demo_files") / source, self._root / name)
        (self._root / ".gitignore").write_text(f"__pycache__/\n{_RELEASES}\n")
        for args in (
            ["init", "-q", "--template=", "--initial-branch=main"],
            ["config", "user.name", "Demo"],
            ["config", "user.email", "demo@example.com"],
            ["add", "."],
            ["commit", "-q", "-m", "Parse page ranges"],
        ):
            try:
                with self._start(["git", *args]) as process:
                    output = process.communicate()[0]
            except FileNotFoundError:
                raise no_git() from None
            if process.returncode:
                raise Usage(f"git {args[0]} failed: {output.strip()}", "try another --dir")

    def tell(self, text: str) -> None:
        say(f"{self._gap}# {text}", to=self._out)
        self._gap = "\n"

    def show(
        self, *args: str, status: int = 0, kill_at: str | None = None, output: bool = True
    ) -> None:
        """Run a command, and show it with all that it prints."""
        words = (word.partition("\n")[0] + "..." if "\n" in word else word for word in args)
        say(f"$ git foundry {shlex.join(words)}", to=self._out)
        held_back = []
        with self._foundry(*args) as process:
            assert process.stdout is not None
            try:
                for line in process.stdout:
                    if output:
                        say(line.rstrip("\n"), to=self._out)
                    else:
                        held_back.append(line)
                    if kill_at and line.startswith(kill_at):
                        process.kill()
                        say("(killed with SIGKILL)", to=self._out)
            except BaseException:
                process.terminate()
                raise
        if process.returncode != status:
            if held_back:
                say("".join(held_back).rstrip("\n"), to=self._out)
            raise StepFailed(
                f"the demo stopped: git foundry {args[0]} exited with {process.returncode}",
                f"cd {shlex.quote(str(self._root))} && git foundry doctor",
            )

    def approve(self, run_id: str, *flags: str, output: bool = True) -> None:
        self.show("approve", run_id, "--request", self.request(run_id), *flags, output=output)

    def request(self, run_id: str) -> str:
        return short(self.status(run_id)["request"]["digest"])

    def status(self, run_id: str) -> dict[str, Any]:
        return dict(self._json("status", run_id))

    def cancel_running(self) -> None:
        for run in self._json("list", "--status", "running"):
            self._json("cancel", run["id"])

    def _json(self, *args: str) -> Any:
        with self._foundry(*args, "--json", stderr=subprocess.DEVNULL) as process:
            return json.loads(process.communicate()[0])

    def _foundry(self, *args: str, stderr: int = subprocess.STDOUT) -> subprocess.Popen[str]:
        # Not `git foundry`: this copy may not be the one on the PATH, if any is.
        return self._start([sys.executable, "-P", "-m", "foundry_git", *args], stderr)

    def _start(self, argv: list[str], stderr: int = subprocess.STDOUT) -> subprocess.Popen[str]:
        return subprocess.Popen(
            argv,
            cwd=self._root,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            encoding="utf-8",
            errors="replace",
        )
