"""A bare remote, a laptop, fresh CI clones, and a network that fails on cue."""

import json
import shlex
import shutil
from contextlib import closing, contextmanager
from pathlib import Path

from foundry_git import Store
from foundry_git.git.repo import Repo
from foundry_git.runs.runs import Runs
from foundry_git.steering import decide
from tests.helpers import Project, step
from tests.outside_programs import script
from tests.store.support import as_original

RUN_REF = "refs/foundry/runs/fix"
CI = ("--remote", "origin", "--runner", "ci")

WORK = step("work", "work", run="echo two >> app.txt")
TEST = step("test", "test", run='grep -q two app.txt && cp app.txt "$GIT_FOUNDRY_OUT/app"')
REVIEW = step("review", "checkpoint")
LAND = step("land", "land", runner="ci")
PUBLISH = step("publish", "publish", artifact="app", runner="ci", **{"from": "test/app"})
NOTE = 'echo "$GIT_FOUNDRY_RUN $GIT_FOUNDRY_COMMIT" >> "$EFFECTS"'
RELEASE = step("release", "effect", run=NOTE, runner="ci")
PROBE = 'grep -q "^$GIT_FOUNDRY_RUN " "$EFFECTS" || exit 10'
STORY = (WORK, TEST, REVIEW, LAND, RELEASE)


class Clone(Project):
    """A project that can also be driven in this process, where a process adds nothing."""

    def runs(self):
        return closing(Runs(Repo(self.path)))

    def call(self, method, *args, **options):
        with Store.open(self.path) as store:
            result = getattr(store, method)(*args, **options)
            return list(result) if method == "events" else result

    def resume_ci(self, run="fix", **options):
        return self.call("resume", run, remote="origin", runners=["ci"], **options)

    def accept(self, run="fix", request=None):
        request = request or self.call("fetch", run)[0].request.digest
        with self.runs() as runs:
            decide.approve(runs, run, request, sign=False, remote=None)

    def follow(self, hint, **options):
        """Run the last command that a hint names, as it is printed."""
        return self.json(*shlex.split(hint.rpartition("git foundry ")[2]), **options)

    def orphans(self):
        return self.git("for-each-ref", "--format=%(refname)", "refs/foundry/orphans").split()


class World:
    def __init__(self, path):
        self.path, self._clones = Path(path), 0
        self.laptop = Clone.create(self.path / "laptop")
        self.server = Project(self.path / "server.git")
        self.url = self.server.path.as_uri()
        self.laptop.git("init", "-q", "--bare", "--template=", self.server.path)
        self.laptop.git("remote", "add", "origin", self.url)
        self.effects_file = self.path / "effects"
        self.effects_file.touch()

    def profile(self, *steps, **keys):
        base = self.laptop.profile(*steps, **keys)
        self.laptop.git("push", "-q", "origin", "main")
        return base

    def shared(self, *steps, run="fix", **options):
        """A run of `steps`, shared, and driven on the laptop as far as the laptop goes."""
        if steps:
            self.profile(*steps)
        self.laptop.call("seal", "Fix it", run_id=run, remote="origin", **options)
        return self.laptop.call("resume", run)

    def approved(self, *steps):
        run = self.shared(*(steps or STORY))
        self.laptop.accept(request=run.request.digest)
        return run

    def clone(self, *flags):
        self._clones += 1
        clone = Clone(self.path / f"clone-{self._clones}")
        self.laptop.git("clone", "-q", "--template=", *flags, self.url, clone.path)
        return clone

    def ci(self, *flags):
        """What a CI job gets: depth 1, detached, and no ledger."""
        clone = self.clone("--depth=1", *flags)
        clone.git("checkout", "-q", "--detach")
        return clone

    def push_to_main(self, files):
        """Someone else's commit, which the laptop has not fetched."""
        other = self.clone()
        tip = other.commit(files, "Another change")
        other.git("push", "-q", "origin", "main")
        return tip

    def tip(self, ref=RUN_REF):
        return self.server.git("rev-parse", "-q", "--verify", ref, check=False)

    def effects(self):
        return self.effects_file.read_text().splitlines()

    def events(self, run="fix"):
        """The server's events, read with Git alone."""
        ref = f"refs/foundry/runs/{run}"
        commits = self.server.git("rev-list", "--first-parent", "--reverse", ref).split()
        text = self.server.git("show", *(f"{oid}:events.jsonl" for oid in commits))
        return [json.loads(line) for line in text.splitlines()]

    def hook(self, name, text):
        return script(self.server.path / "hooks" / name, text)

    def count_pushes(self):
        """Returns a function that lists the refs of the pushes accepted from now on."""
        log = self.path / "pushes"
        log.write_text("")
        self.hook("post-receive", f"cut -d' ' -f3 >> {shlex.quote(str(log))}")
        return lambda: log.read_text().split()

    def save(self, name="saved"):
        """Returns a function that puts every repository back as it is now."""
        saved = self.path.with_name(name)
        shutil.rmtree(saved, ignore_errors=True)
        shutil.copytree(self.path, saved, symlinks=True)

        def restore():
            shutil.rmtree(self.path)
            shutil.copytree(saved, self.path, symlinks=True)
            as_original(self.path)

        return restore


_SHIM = """
case " $* " in
*" push --porcelain "*) kind=push ;;
*" fetch "*) kind=fetch ;;
*" ls-remote "*) kind=ls-remote ;;
*) exec "$git" "$@" ;;
esac
read -r kinds nth when lasts < "$here/fault" || exec "$git" "$@"
fail() {
    echo "$kind" >> "$here/fired"
    echo "fatal: the remote end hung up unexpectedly" >&2
    exit 128
}
[ "$lasts" = outage ] && [ -s "$here/fired" ] && fail
case $kinds in *$kind*) ;; *) exec "$git" "$@" ;; esac
echo "$kind" >> "$here/seen"
[ $(wc -l < "$here/seen") -eq "$nth" ] || exec "$git" "$@"
case $when in
after) "$git" "$@" >/dev/null 2>&1 ;;
meanwhile) : > "$here/fault"; echo "$kind" > "$here/fired"; "$here/meanwhile" </dev/null >&2
    exec "$git" "$@" ;;
esac
fail
"""


class Network:
    """A `git` for the PATH whose Nth transfer fails, before or after the real one has run."""

    def __init__(self, path):
        self.path = path
        places = f"git={shlex.quote(shutil.which('git'))} here={shlex.quote(str(path))}"
        script(path / "git", places + _SHIM)
        (path / "fault").touch()

    @contextmanager
    def failing(self, kinds, nth, when="before", lasts="outage"):
        for name in ("seen", "fired"):
            (self.path / name).write_text("")
        (self.path / "fault").write_text(f"{kinds} {nth} {when} {lasts}\n")
        try:
            yield
        finally:
            (self.path / "fault").write_text("")

    def before_push(self, nth, command):
        """Run a shell command just before the Nth push, as a rival would."""
        script(self.path / "meanwhile", command)
        return self.failing("push", nth, "meanwhile", "once")

    def fired(self):
        return (self.path / "fired").read_text().split()
