"""Finished runs, and ways to look for what is left of them."""

import itertools
import subprocess

from foundry_git import Store
from foundry_git.archive.shards import shard_ref
from tests.helpers import step
from tests.sharing.support import NOTE

SECRET = "hunter2-Zq81"
#: The secret is in a log, an output and the story, and never in the profile or the landed files.
WORK = step(
    "work",
    "work",
    run='echo "$GIT_FOUNDRY_RUN" >> app.txt; echo "$GIT_FOUNDRY_RUN $(cat "$EFFECTS.secret")" '
    '| tee "$GIT_FOUNDRY_OUT/notes"',
)
TEST = step("test", "test", run='cp app.txt "$GIT_FOUNDRY_OUT/app"')
LAND = step("land", "land")
PUBLISH = step("publish", "publish", artifact="app", **{"from": "test/app"})
RELEASE = step("release", "effect", run=NOTE)
STORY = (WORK, TEST, LAND, RELEASE)


def set_up(world, *steps, **keys):
    world.effects_file.with_suffix(".secret").write_text(SECRET)
    world.profile(*(steps or STORY), **keys)


def finish(world, run="fix", remote="origin"):
    """Drive a run on the laptop as far as it goes."""
    laptop = world.laptop
    laptop.call("seal", f"Do {run}", run_id=run, remote=remote)
    done = laptop.call("resume", run)
    if remote:
        laptop.git("pull", "-q", "--ff-only", remote, "main")
    return done


def job(clone, run="job", remote="origin", result="receipt", status="succeeded"):
    """A program's run with one effect, which is quicker to make."""
    with Store.open(clone.path) as store:
        store.create_run("A job", run_id=run, remote=remote, local=remote is None)
        with store.control(run) as controller:
            controller.effect("charge", lambda: result)
            if status:
                controller.finish(failed=status == "failed")


def neighbour(run):
    """Another id of the same shard."""
    names = (f"near-{number}" for number in itertools.count())
    return next(name for name in names if shard_ref(name) == shard_ref(run))


def refs(project, prefix="refs/foundry/"):
    return project.git("for-each-ref", "--format=%(refname)", prefix).split()


def verdict(clone, revision="HEAD", **options):
    return clone.call("verify", revision, **options).commits[0].verdict


def objects_hold(project, text):
    """After Git has collected what nothing names."""
    project.git("gc", "-q", "--prune=now")
    every = ["git", "-c", "safe.bareRepository=all", "cat-file", "--batch-all-objects", "--batch"]
    dump = subprocess.run(every, cwd=project.path, capture_output=True, check=True).stdout
    return text.encode() in dump


def files_holding(folder, text):
    return [p for p in folder.rglob("*") if p.is_file() and text.encode() in p.read_bytes()]
