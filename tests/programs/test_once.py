import json
import os
import pty
import select
import signal
import sys
import threading
from asyncio import sleep
from concurrent.futures import ThreadPoolExecutor

import pytest

from foundry_git import Done, NotDone, Store
from foundry_git.base.errors import RemoteUnavailable
from foundry_git.base.reporter import Reporter
from foundry_git.plan.plan import run_id_of
from foundry_git.sharing.session import Session
from tests.cli.test_docs import follow
from tests.engine.support import Driver, check, effect, lines
from tests.helpers import TIMEOUT_S, Project
from tests.outside_programs import script
from tests.store.support import RUN, refused

ACT = 'echo "$GIT_FOUNDRY_EFFECT_KEY" >> "$WORLD/acts"'
PROBE = 'test -e "$WORLD/done" || exit 10'
ID = run_id_of("k")


def never():
    raise AssertionError("it was called")


def fail():
    raise ConnectionError("down")


def once(project, key, function, **options):
    with Store.open(project.path) as store:
        return store.once(key, function, **options)


def shell(text, *flags):
    return ("once", "k", *flags, "--", "sh", "-c", text)


def test_the_id_of_a_key_never_changes():
    assert run_id_of("Announce 2.0 / é") == "once-announce-2-0-08c798c62fc5ea5b"
    assert run_id_of("移行") == "once-76dafe4458b873f1"


@pytest.mark.slow
def test_any_text_is_a_key_even_with_no_commit(tmp_path):
    (empty := Project(tmp_path)).git("init", "-q")
    keys = ["a b", "a/b", "A b", "../x.lock", "$(x)\n\x1b[2J", "移行", "é", "x" * 999, "x" * 1000]
    with Store.open(empty.path) as store:
        assert [store.once(key, lambda key=key: key) for key in keys] == keys
        assert [store.once(key, never) for key in keys] == keys
        assert store.once("\ufeffe\u0301\r\n", never) == "é"
        for key in ("", " \n", "\0", "\udcff", 7):
            with refused("USAGE"):
                store.once(key, never)
        assert {run.status for run in store.list_runs()} == {"succeeded"}
        assert not store.fsck().problems


def test_a_key_is_done_once_across_clones_and_no_source_is_pushed(project):
    origin = project.add_origin()
    private = project.commit({"draft.txt": "not for the server"})
    for options in ({}, {"remote": "origin", "local": True}):
        with refused("USAGE"):
            once(project, "k", never, **options)
    assert once(project, "k", lambda: (1, 2), remote="origin", request=5) == [1, 2]
    tip, other = origin.git("rev-parse", f"foundry/runs/{ID}"), origin.clone("other", "--depth=1")

    assert once(other, "k", never, remote="origin", request=5, returns=tuple) == (1, 2)
    with refused("EFFECT_REQUEST_CONFLICT", "key 'k'"):
        once(other, "k", never, remote="origin", request=6)
    assert origin.git("rev-parse", f"foundry/runs/{ID}") == tip
    assert not origin.git("cat-file", "-t", private, check=False)


def test_a_local_key_can_be_shared_later_unless_the_remote_has_its_own(project):
    other = project.add_origin().clone("other")
    for clone in (project, other):
        assert once(clone, "k", lambda: 1, local=True) == 1
    assert once(project, "k", never, remote="origin") == 1
    with refused("RUN_EXISTS", "two histories"):
        once(other, "k", never, remote="origin")


def test_a_failure_is_in_doubt_until_a_person_a_probe_or_idempotence_settles_it(store):
    for key in ("k", "done", "not done", "idempotent", "cancelled"):
        with pytest.raises(ConnectionError):
            store.once(key, fail)
    with refused("EFFECT_IN_DOUBT", "ConnectionError") as doubt:
        store.once("k", never)
    assert f"git foundry resolve {ID} once --done" in doubt.value.hint
    assert store.get_run(ID).needs == "decision"
    with refused("EFFECT_REQUEST_CONFLICT"):
        store.once("k", never, request=1, idempotent=True)
    assert store.resolve(ID, "once", done=True, result=4).status == "succeeded"
    assert store.once("k", never) == 4
    with pytest.raises(ConnectionError):
        store.once("done", never, probe=fail)
    assert store.once("done", never, probe=lambda: Done(1)) == 1
    assert store.once("not done", lambda: 2, probe=NotDone) == 2
    assert store.once("idempotent", lambda: 3, idempotent=True) == 3
    store.cancel(run_id_of("cancelled"))
    with refused("RUN_CANCELLED"):
        store.once("cancelled", never, idempotent=True)


@pytest.mark.slow
def test_a_caller_that_comes_meanwhile_is_refused_or_waits(project, monkeypatch):
    other = project.add_origin().clone("other")
    started, is_waiting = threading.Event(), threading.Event()
    monkeypatch.setattr(Reporter, "note", lambda *_: is_waiting.set())

    def slow():
        started.set()
        return is_waiting.wait(TIMEOUT_S)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(once, project, "k", slow, remote="origin")
        assert started.wait(TIMEOUT_S)
        with refused("LEASE_HELD", "is being done"):
            once(other, "k", never, remote="origin", idempotent=True)
        assert once(other, "k", never, remote="origin", wait_s=TIMEOUT_S) is first.result() is True


def test_a_result_that_could_not_be_pushed_goes_with_the_next_call(project, monkeypatch):
    other = project.add_origin().clone("other")

    def down(_):
        raise RemoteUnavailable("the network is down")

    with monkeypatch.context() as patch, refused("REMOTE_UNAVAILABLE", "has run, and succeeded"):
        once(project, "k", lambda: patch.setattr(Session, "_send", down), remote="origin")
    for clone in (project, other):
        assert once(clone, "k", never, remote="origin") is None


def test_a_result_that_cannot_be_stored_says_that_the_function_was_called(store):
    for key, function, answer in (("k", object, "--done"), ("c", lambda: sleep(0), "--retry")):
        with refused("USAGE", "was called") as error:
            store.once(key, function)
        assert f"resolve {run_id_of(key)} once {answer}" in error.value.hint


@pytest.mark.slow
def test_a_step_whose_repository_is_thrown_away_keeps_no_key(driver, world):
    call = f"git-foundry once k --local -- sh -c '{ACT}'"
    driver.stops("STEP_FAILED", check(call), isolation="private")
    assert b"INSIDE_STEP" in driver.log("test") and not lines(world / "acts")
    for run_id in ("first", "second"):
        Driver(driver.project, run_id).run(effect(call), isolation="private", keep=[run_id])
    assert len(lines(world / "acts")) == 1


def test_the_command_keeps_its_folder_input_and_output(project):
    project.write({"sub/in": "typed\n"})
    call = shell('cat; basename "$PWD"; echo $0 >&2')
    with (project.path / "sub/in").open() as stdin:
        first = project.foundry(*call, "--json", cwd=project.path / "sub", stdin=stdin)
    again = project.foundry(*call, "--json")

    assert (first.stdout, first.stderr, again.stdout) == ("typed\nsub\n", "--json\n", "")
    assert "nothing was run" in again.stderr
    assert "error[EFFECT_REQUEST_CONFLICT]" in project.foundry(*call, status=4).stderr


@pytest.mark.slow
def test_a_wrong_call_runs_nothing_and_leaves_the_key_free(project):
    project.write({"no-shebang": "true\n"})
    (project.path / "no-shebang").chmod(0o755)
    for words in (
        ["--", "echo", "true"],
        ["k", "true"],
        ["k", "--"],
        ["k", "2", "--", "true"],
        ["k", "--probe", "", "--", "true"],
        ["k", "--", "echo hi"],
        ["k", "--", "./no-shebang"],
    ):
        assert project.foundry("once", *words, status=2).stdout == ""
        assert "./no-shebang" in words or not project.git("for-each-ref", "refs/foundry")
    done = project.foundry(*shell("echo hunter2", "--json"))
    assert (json.loads(done.stdout)["ran"], done.stderr) == (True, "hunter2\n")
    assert "hunter2" not in project.git("log", "-p", "--all")
    assert project.foundry("once", "--", "-k", "--", "echo", "dash").stdout == "dash\n"


@pytest.mark.slow
def test_a_command_that_fails(project, world):
    call = f'{ACT}; test -e "$WORLD/works" && touch "$WORLD/done"; exit 3'
    said = project.foundry(*shell(call), status=4).stderr
    assert "exit code 3" in said and f"resolve {ID} once --retry" in said
    project.foundry(*shell(call), status=4)
    assert len(lines(world / "acts")) == 1
    assert "not done" in project.foundry(*shell(call, "--probe", PROBE), status=1).stderr
    (world / "works").touch()
    assert project.foundry(*shell(call, "--probe", f"echo asked; {PROBE}")).stdout == ""
    assert (len(lines(world / "acts")), len(set(lines(world / "acts")))) == (3, 1)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["kill", "terminate"])
def test_nothing_is_repeated_beside_a_process_that_outlived_its_caller(project, world, how):
    call = shell(f"{ACT}; exec 7<&0; (read line <&7) & echo started; wait")
    reader, writer = os.pipe()
    process = project.start(*call, stdin=reader)
    try:
        assert process.stdout.readline() == "started\n"
        getattr(process, how)()
        assert process.wait(TIMEOUT_S) == (-signal.SIGKILL if how == "kill" else 4)
        said = project.foundry(*call, status=4).stderr
        assert "still running" in said and f"resolve {ID} once --done" in said
        project.foundry(*shell(call[-1], "--probe", PROBE), status=4)
        project.foundry("resolve", ID, "once", "--retry")
        assert "error[LEASE_HELD]" in project.foundry(*call, status=4).stderr
    finally:
        os.close(writer)
        os.close(reader)
        process.communicate(timeout=TIMEOUT_S)
    assert len(lines(world / "acts")) == 1
    project.foundry(*call)
    assert len(lines(world / "acts")) == 2


ON_A_TERMINAL = """
import os, signal
assert os.isatty(0) and os.isatty(1)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("ready")
signal.sigwait([signal.SIGINT])
print("caught")
print("hi", open("/dev/tty").readline())
assert not signal.sigtimedwait([signal.SIGINT], 0.3), "it came twice"
"""


@pytest.mark.slow
def test_the_command_has_the_terminal_and_decides_what_ctrl_c_means(project):
    ours, theirs = pty.openpty()
    call = ("once", "k", "--", sys.executable, "-c", ON_A_TERMINAL)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with project.start(*call, **streams, preexec_fn=lambda: os.login_tty(0)) as process:
        shown = b""
        for awaited, typed in ((b"ready", b"\x03"), (b"caught", b"you\n"), (b"hi you", b"")):
            while awaited not in shown:
                assert select.select([ours], [], [], TIMEOUT_S)[0], shown
                shown += os.read(ours, 1024)
            os.write(ours, typed)
        assert process.wait(TIMEOUT_S) == 0
    os.close(ours)
    os.close(theirs)


@pytest.mark.slow
def test_cancel_stops_the_command(project):
    with project.start(*shell("echo started; exec sleep 600")) as process:
        process.stdout.readline()
        assert project.json("cancel", ID)["inDoubt"] == ["once"]
        assert process.wait(TIMEOUT_S) == 4


@pytest.mark.slow
def test_of_callers_that_race_in_several_clones_one_acts_and_all_succeed(project, world):
    origin = project.add_origin()
    clones = [project, project, origin.clone("second"), origin.clone("third", "--depth=1")]
    racers = [clone.start(*shell(ACT, "--remote", "origin", "--wait", "2m")) for clone in clones]
    said = [racer.communicate(timeout=TIMEOUT_S)[1] for racer in racers]
    assert [racer.returncode for racer in racers] == [0] * 4, said
    assert len(lines(world / "acts")) == 1


@pytest.mark.slow
def test_a_reservation_that_was_never_pushed_gives_way_when_it_loses_the_race(project, world):
    other, words = project.add_origin().clone("other"), shell(ACT, "--remote", "origin")
    project.foundry(*words, env={"GIT_FOUNDRY_FAILPOINT": "push.before:1:kill"}, status=-9)
    with project.start(*words, env={"GIT_FOUNDRY_FAILPOINT": "push.before:1:stop"}) as again:
        assert os.WIFSTOPPED(os.waitpid(again.pid, os.WUNTRACED)[1])
        try:
            other.foundry(*words)
        finally:
            again.send_signal(signal.SIGCONT)
        said = again.communicate(timeout=TIMEOUT_S)[1]
    assert again.returncode == 0, said
    assert len(lines(world / "acts")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("command", ["fetch", "share --moved-from origin --remote new"])
def test_it_also_gives_way_to_a_command_that_takes_every_run(project, world, command):
    other, words = project.add_origin().clone("other"), shell(ACT, "--remote", "origin")
    project.git("init", "-q", "--bare", world / "new.git")
    project.git("remote", "add", "new", world / "new.git")
    project.foundry(*words, env={"GIT_FOUNDRY_FAILPOINT": "push.before:1:kill"}, status=-9)
    other.foundry(*words)
    project.foundry(*command.split())
    assert [run["status"] for run in project.json("list", "--local")] == ["succeeded"]
    assert len(lines(world / "acts")) == 1


@pytest.mark.slow
def test_lease_acquire_waits_for_the_holder(project, store):
    with store.control(RUN):
        assert project.error("lease", "acquire", RUN, "--wait", "10ms")["code"] == "LEASE_HELD"
        process = project.start("lease", "acquire", RUN, "--wait", "2m")
        assert "waiting" in process.stderr.readline()
    assert process.communicate(timeout=TIMEOUT_S)[0] == "2\n"


@pytest.mark.slow
def test_the_page(project):
    origin = project.add_origin()
    project.commit({".foundry/profiles.toml": f'shared = "{origin.path}"\n'})
    script(project.path / "migrate.sh", 'echo "migrated to $1"')
    script(project.path / "announce.sh", "echo the connection was lost; exit 1")
    follow("controllers.md", project)
    assert project.json("status")["needs"] == "decision"
