"""Stale clones, races, the server's hook, and a move to another host."""

import shlex
from itertools import product

import pytest

from foundry_git.archive.host import Addition, Host
from foundry_git.archive.shards import Row, shard_ref
from foundry_git.git.bulk import Move
from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo
from foundry_git.lineage.run_index import entry_for
from foundry_git.plan.fold import FOLD
from foundry_git.store.journal import local_journal
from tests.engine.support import refusal
from tests.helpers import FULL, Project, step
from tests.retention.support import (
    LAND,
    SECRET,
    TEST,
    WORK,
    finish,
    job,
    neighbour,
    objects_hold,
    refs,
    set_up,
    verdict,
)
from tests.sharing.support import NOTE, REVIEW, Clone
from tests.sharing.test_team import commit_key
from tests.web.support import serving

RACES = list(product(["archive", "forget"], ["archive", "forget"], [False, True]))
ON_THE_SERVER = {"env": {"GIT_DIR": "."}}


def command(clone, *words):
    return f"cd {shlex.quote(str(clone.path))} && git-foundry {shlex.join(words)}"


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["archive", "forget"])
def test_a_stale_clone_cannot_bring_a_run_back(world, verb):
    world.profile(TEST)
    world.laptop.call("create_run", "A job", run_id="job", remote="origin")
    stale, restoring = world.clone(), world.clone()
    stale.call("fetch"), restoring.call("fetch")
    job(world.laptop)
    world.laptop.call(verb, ["job"] if verb == "archive" else "job")
    before = world.server.git("for-each-ref")
    assert not world.tip("refs/foundry/runs/job")

    refusal("NOT_FOUND", stale.call, "control", "job")
    refusal("NOT_FOUND", restoring.call, "share", "job", restore=True)

    assert world.server.git("for-each-ref") == before
    assert stale.call("list_runs") == [] and stale.call("fsck").problems == []


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["archive", "forget"])
def test_the_inbox_leaves_out_a_stale_copy_when_it_asks_the_remote(world, verb):
    laptop = world.laptop
    world.profile(WORK, REVIEW)
    for run in ("fix", "lost", "open"):
        world.shared(run=run)
    other, stale = world.clone(), world.clone()
    stale.call("fetch")
    other.call("cancel", "fix", remote="origin")
    other.call(verb, ["fix"] if verb == "archive" else "fix")
    world.server.git("update-ref", "-d", "refs/foundry/runs/lost")

    assert [run.id for run in laptop.call("inbox", remote="origin")] == ["lost", "open"]
    with serving(laptop, "origin") as served:
        front, found = served.get().text, served.get(q="Fix it").text
    assert "/runs/open" in front and "/runs/fix" not in front
    assert "/runs/open" in found
    assert ("/runs/fix" in found) == (">archived<" in found) == (verb == "archive")

    assert "refs/foundry/runs/fix" not in refs(laptop)

    git = world.server.git
    index = git("hash-object", "-w", "--stdin", input='{"format":99}')
    tree = git("mktree", input=f"100644 blob {index}\tindex.json\n")
    git("update-ref", shard_ref("fix"), git("commit-tree", "-m", "Newer", tree))
    done = stale.foundry("inbox", "--remote", "origin")
    assert "cannot tell whether run fix is archived" in done.stderr and "open" in done.stdout


@pytest.mark.slow
def test_a_stale_copy_of_a_forgotten_run_supports_no_commit(world):
    set_up(world)
    finish(world)
    laptop = world.laptop
    squashed = laptop.git("commit-tree", "-p", "HEAD~", "-m", "No trailers", "HEAD^{tree}")
    assert verdict(laptop, squashed, remote="origin") == "verified"
    world.clone().call("forget", "fix")
    assert verdict(laptop, squashed, remote="origin") == "unclaimed"
    assert verdict(laptop, remote="origin") == "unknown"


@pytest.mark.slow
def test_fetch_hides_a_forgotten_run_that_was_archived_here_or_pushed_back(world):
    world.profile(TEST)
    laptop, stale = world.laptop, world.clone()
    job(laptop)
    stale.call("fetch")
    laptop.call("archive", ["job"])
    world.clone().call("forget", "job")
    assert laptop.call("fetch") == []
    assert refusal("NOT_FOUND", laptop.call, "get_run", "job").is_forgotten
    stale.git("push", "-q", "origin", "refs/foundry/runs/job")
    for clone in (world.clone(), stale):
        assert clone.call("list_runs", remote="origin") == clone.call("fetch") == []
        assert clone.call("list_runs") == []


@pytest.mark.slow
def test_a_team_maintains_its_runs_from_any_clone_with_no_flag(world):
    commit_key(world, step("work", "work", run="touch new"), LAND)
    laptop, bob = world.laptop, world.clone()
    bob.git("config", "user.email", "bob@example.com")
    bob.git("remote", "rename", "origin", "team")
    bob.git("remote", "add", "origin", "../no-such-fork.git")
    laptop.call("seal", "Fix it", run_id="fix")
    landed = laptop.call("resume", "fix").candidate
    job(laptop, "leak", result=SECRET)
    bob.git("fetch", "-q", "team")

    assert verdict(bob, landed) == "verified"
    assert bob.call("forget", "leak").remotes == ["team"]
    assert not objects_hold(world.server, SECRET)
    assert [run.id for run in bob.call("list_runs")] == ["fix"]
    assert bob.call("archive", older_than_s=0).left_alone["fix"].endswith("--remote team")
    assert bob.call("prune").kept == []
    report = bob.call("fsck")
    assert (report.runs, report.problems, report.notes) == (1, [], [])
    assert laptop.call("archive", older_than_s=0).archived == ["fix", "leak"]
    assert verdict(world.ci()) == "verified"


@pytest.mark.slow
def test_a_forks_archive_does_not_speak_for_the_home_remote(world):
    world.profile(TEST)
    fork = Project(world.path / "fork.git")
    world.laptop.git("init", "-q", "--bare", fork.path)
    stranger, clone = world.clone(), world.clone()
    stranger.git("remote", "set-url", "origin", fork.path)
    for where in (stranger, world.laptop):
        job(where)
    stranger.call("forget", "job")
    world.laptop.call("archive", ["job"])
    clone.git("remote", "add", "fork", fork.path)
    refusal("NOT_FOUND", clone.call, "fetch", "job", remote="fork")
    assert clone.call("get_run", "job", remote="origin").status == "succeeded"


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [False, True])
def test_whoever_wins_a_freed_ref_looks_in_the_archive_again(world, network, is_killed):
    world.profile(step("mail", "effect", run=NOTE))
    slow, call = world.clone(), ("run", "Mail", "--id", "mail", "--remote", "origin")
    rival = command(world.laptop, *call) + " && git-foundry archive mail"
    with network.before_push(1, rival):
        if is_killed:
            slow.foundry(*call, status=-9, env={"GIT_FOUNDRY_FAILPOINT": "push.after:1:kill"})
        else:
            assert slow.json(*call)["archived"]
    if is_killed:
        assert world.tip("refs/foundry/runs/mail")
        world.ci().foundry("resume", "--all", "--remote", "origin")
        assert slow.json(*call)["archived"]
    assert len(world.effects()) == 1 and slow.call("list_runs", remote="origin") == []


@pytest.mark.slow
def test_a_failed_run_that_goes_on_meanwhile_keeps_its_journal(world, network):
    set_up(world, step("test", "test", run='test -e "$EFFECTS.mended"'))
    refusal("STEP_FAILED", finish, world)
    other = world.clone()
    rival = 'touch "$EFFECTS.mended"; ' + command(other, "resume", "fix", "--remote", "origin")
    with network.before_push(2, rival):
        assert "went on" in world.laptop.call("archive", ["fix"]).left_alone["fix"]
    assert not world.clone().call("get_run", "fix", remote="origin").archived
    world.server.foundry("hooks", "install", "--server", **ON_THE_SERVER)
    assert world.laptop.call("archive", ["fix"]).archived == ["fix"]
    assert world.clone().call("get_run", "fix", remote="origin").status == "succeeded"


@pytest.mark.slow
@pytest.mark.parametrize(("ours", "theirs", "is_same"), RACES if FULL else RACES[2:5])
def test_two_clones_race_for_one_shard(world, network, ours, theirs, is_same):
    world.profile(TEST)
    near = "job" if is_same else neighbour("job")
    for name in {"job", near}:
        job(world.laptop, name, result=f"{name} {SECRET}")
    rival = command(world.clone(), theirs, near, *["--yes"] * (theirs == "forget"))
    with network.before_push(1, rival):
        world.laptop.call(ours, ["job"] if ours == "archive" else "job")
    assert network.fired()
    clone = world.clone()
    for name in {"job", near}:
        if "forget" in [verb for verb, of in ((ours, "job"), (theirs, near)) if of == name]:
            assert refusal("NOT_FOUND", clone.call, "get_run", name, remote="origin").is_forgotten
            assert not objects_hold(world.server, f"{name} {SECRET}")
        else:
            assert clone.call("get_run", name, remote="origin").archived
    assert clone.call("list_runs", remote="origin") == []


@pytest.mark.slow
def test_the_server_hook_guards_the_archive(world):
    laptop, server = world.laptop, world.server
    set_up(world, WORK, TEST, verify={"require": "all"})
    server.foundry("hooks", "install", "--server", **ON_THE_SERVER)
    candidate = finish(world).candidate
    job(laptop, result=SECRET)
    job(laptop, "open", status=None)
    repo = Repo(laptop.path)
    host, journal = Host(repo, Remote(repo, "origin")), local_journal(repo, "fix")

    def declined(call, *args, **options):
        return refusal("REMOTE_DECLINED", call, *args, **options).message

    assert "evidence" in declined(host.remove_journals, {"fix": journal.tip.oid})
    state, entry = entry_for(journal.history(FOLD))
    story = {name: one for name, one in entry.files.items() if name == "story.md"}
    assert "just what its events name" in declined(host.add, [entry._replace(files=story)])
    unfinished = local_journal(repo, "open")
    assert "not finished" in declined(host.add, [entry_for(unfinished.history(FOLD))[1]])
    stranger = world.clone()
    job(stranger, "open", None)
    forged = local_journal(theirs := Repo(stranger.path), "open")
    additions = [entry_for(forged.history(FOLD))[1]]
    assert "journal holds" in declined(Host(theirs, Remote(theirs, "origin")).add, additions)
    assert "administrator" in declined(host.add, [Addition("fix", Row(state.head.origin))])

    assert laptop.call("archive", ["fix", "job"]).archived == ["fix", "job"]
    laptop.git("push", "-q", "origin", f"{candidate}:refs/heads/main")
    back = {"refs/foundry/runs/fix": Move(None, journal.tip.oid)}
    assert "stays taken" in declined(host.remote.push_many, back)
    gone = {shard_ref("fix"): Move(world.tip(shard_ref("fix")), None)}
    assert "evidence" in declined(host.remote.push_many, gone)
    said = declined(laptop.call, "forget", "job")
    assert "administrator" in said and "git foundry share" not in said
    assert laptop.call("get_run", "job").archived

    server.foundry("forget", "job", "--yes", **ON_THE_SERVER)
    assert not objects_hold(server, SECRET)
    laptop.call("forget", "job")
    assert not objects_hold(laptop, SECRET)
    repo.close(), theirs.close()


@pytest.mark.slow
def test_an_administrator_archives_and_forgets_on_the_server(world):
    laptop, server = world.laptop, world.server
    set_up(world)
    finish(world)
    job(laptop, result="pw-" + SECRET[::-1])
    server.foundry("forget", "job", "--yes", **ON_THE_SERVER)
    server.git("config", "user.email", "administrator@example.com")
    assert server.json("archive", "--older-than", "0s", **ON_THE_SERVER)["archived"] == ["fix"]
    assert not objects_hold(server, SECRET) and not objects_hold(server, SECRET[::-1])
    assert refs(server, "refs/foundry/runs") == []
    for maintenance in ("fsck", "rebuild", "prune", "list"):
        assert "warning" not in server.foundry(maintenance, **ON_THE_SERVER).stderr
    assert laptop.call("fetch") == laptop.call("list_runs") == []
    assert verdict(laptop) == "verified"


@pytest.mark.slow
@pytest.mark.parametrize("is_gone", [False, True])
def test_a_move_takes_the_archive_along(world, is_gone):
    laptop, new = world.laptop, Project(world.path / "new.git")
    set_up(world)
    finish(world)
    job(laptop, "secret")
    job(laptop, "open", status=None)
    mover, stale = world.clone(), world.clone()
    mover.call("fetch"), stale.call("fetch")
    laptop.call("archive", ["fix"])
    laptop.call("forget", "secret")
    laptop.git("init", "-q", "--bare", new.path)
    laptop.git("push", "-q", new.path, "main")
    new.foundry("hooks", "install", "--server", **ON_THE_SERVER)
    mover.git("remote", "add", "new", new.path.as_uri())
    if is_gone:
        mover.call("fetch")
        world.server.path.rename(world.path / "gone")

    moved = mover.json("share", "--moved-from", "origin", "--remote", "new", *["--gone"] * is_gone)

    assert [run["id"] for run in moved] == ["open"]
    assert refs(new, "refs/foundry/runs") == ["refs/foundry/runs/open"]
    fresh = Clone(new.clone("fresh", "--depth=1").path)
    assert verdict(fresh, remote="origin") == "verified"
    refusal("RUN_EXISTS", job, fresh, "secret")
    stale.git("remote", "set-url", "origin", new.path.as_uri())
    assert stale.call("resume", "fix").archived and len(world.effects()) == 1
    if not is_gone:
        (new.path / "hooks/pre-receive").unlink()
        assert mover.call("forget", "fix").remotes == ["origin", "new"]
