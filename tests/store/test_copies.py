"""A free lock proves a death only on the file that was locked, and a Home has one repository."""

import os
import shlex
import shutil
import subprocess

import pytest

from foundry_git import NotDone, Store
from foundry_git.base.files import FileIdentity, identify
from foundry_git.store import leases
from tests.engine.support import Driver, effect, lines
from tests.helpers import TIMEOUT_S, Project, wait_for
from tests.store.support import RUN, acquire, refused

ACTING = """
    with Store.open() as store, store.control("job", ttl_s=3600, batch=False) as controller:
        controller.effect("charge", lambda: (say("acting"), hear()))
"""
COPIES = {
    "cp": ("cp -a project copy", "copy"),
    "tar": ("mkdir copy && tar -C project -cf - . | tar -C copy -xf -", "copy"),
    "in place": ("tar -cf backup project && rm -rf project && tar -xf backup", "project"),
}


def shell(command, cwd):
    subprocess.run(command, shell=True, cwd=cwd, check=True)


def charge(path, **options):
    with Store.open(path) as store, store.control(RUN, **options) as controller:
        return controller.effect("charge", lambda: "again", probe=NotDone)


@pytest.fixture
def holder(runs, spawn):
    child = spawn(ACTING)
    child.hear()
    runs.close()
    return child


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_takes_no_live_lease_and_repeats_no_effect(holder, tmp_path, how):
    command, name = COPIES[how]
    shell(command, tmp_path)
    with refused("LEASE_HELD"):
        charge(tmp_path / name)
    with refused("EFFECT_IN_DOUBT", "may still be running"):
        charge(tmp_path / name, takeover=True)


def test_a_death_is_seen_at_once_after_a_move(holder, project, tmp_path):
    holder.kill()
    assert charge(project.path.rename(tmp_path / "moved")) == "again"


@pytest.mark.parametrize("content", [b"", b"fenced\n", b"\0" * 90])
def test_a_file_from_an_earlier_release_or_a_power_cut_is_still_proof(holder, runs, content):
    holder.kill()
    leases.lease_file(runs.repo, runs.ledger.head(RUN).lease.nonce).write_bytes(content)
    assert charge(runs.repo.checkout) == "again"


def test_a_fence_leaves_a_copy_without_proof(runs):
    with acquire(runs, locked=True) as session:
        path = leases.lease_file(runs.repo, session.lease.nonce)
        shutil.copy2(path, path.with_suffix(".copy")).replace(path)
        leases.fence(runs.repo, session.lease.nonce)
        assert not leases.is_dead(runs.repo, session.lease.nonce)


def test_a_file_is_itself_after_a_restart_but_not_on_another_disk():
    file = FileIdentity(inode=7, born_ns=1, file_system=2, boot="a")
    assert file.is_same_file(file._replace(boot="b", file_system=3))
    assert file.is_same_file(file._replace(born_ns=0))
    assert not file.is_same_file(file._replace(boot="b", born_ns=5))
    assert not file.is_same_file(file._replace(file_system=3))


def test_writing_to_a_file_or_changing_its_mode_leaves_it_the_same(tmp_path):
    with (tmp_path / "file").open("wb", buffering=0) as file:
        before = identify(file.fileno())
        file.write(b"x")
        os.utime(file.fileno(), (1, 1))
        os.fchmod(file.fileno(), 0o600)
        assert identify(file.fileno()) == before


@pytest.fixture
def releasing(project, world):
    """A run's controller, in the middle of an effect whose probe says that it is not done."""
    started = []

    def start(*flags):
        hold = 'echo x >> "$WORLD/started"; test $GIT_FOUNDRY_ATTEMPT != 1 || sleep 100'
        project.profile(effect(hold, probe="exit 10"))
        if "--remote" in flags:
            project.add_origin()
        started.append(project.start("run", "Do it", "--id", "r", *flags))
        wait_for(lambda: lines(world / "started"), "the effect")
        return started[0]

    yield start
    for process in started:
        process.kill()
        process.communicate(timeout=TIMEOUT_S)


@pytest.mark.slow
def test_a_copy_of_a_shared_run_waits_for_the_original(project, releasing, tmp_path, world):
    releasing("--remote", "origin")
    shell("cp -a project copy", tmp_path)
    copy = Driver(Project(tmp_path / "copy"))
    copy.refused("LEASE_HELD", copy.resume)
    copy.refused("EFFECT_IN_DOUBT", copy.resume, takeover=True)
    assert lines(world / "started") == ["x"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["rm r.steps", "cp -a r.steps new && mv new r.steps"])
def test_another_steps_file_does_not_prove_that_the_commands_ended(driver, releasing, command):
    controller = releasing()
    with driver.runs() as runs:
        shell(command, runs.repo.locks_dir)
    controller.kill()
    controller.wait()
    driver.refused("EFFECT_IN_DOUBT", driver.resume)


@pytest.fixture
def housed(project, tmp_path):
    """A project with a run, and a Home outside it."""
    project.git("config", "foundry.home", tmp_path / "home")
    project.foundry("create", "A job", "--id", RUN)
    shell("cp -a project copy", tmp_path)
    return project


@pytest.mark.slow
@pytest.mark.parametrize("hint", [0, 1])
def test_two_copies_cannot_use_one_home(housed, tmp_path, hint):
    copy = Project(tmp_path / "copy")
    with refused("USAGE", "belongs to the repository") as raised:
        charge(copy.path)
    assert copy.error("rebuild")["code"] == "USAGE"
    assert "belongs to the repository" in copy.foundry("doctor", status=None).stdout
    copy.git(*shlex.split(raised.value.hints[hint].command)[1:])
    assert charge(copy.path) == charge(housed.path) == "again"


def test_a_home_follows_its_repository_when_that_moves(housed, tmp_path):
    assert charge(housed.path.rename(tmp_path / "moved")) == "again"
    with refused("USAGE", "moved"):
        charge(tmp_path / "copy")
