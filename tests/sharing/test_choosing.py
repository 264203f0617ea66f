"""Remotes, names and the default branch mean what they mean to Git."""

import subprocess

import pytest

from foundry_git.git.addresses import identities_of
from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo, default_branch_name
from foundry_git.sharing.remotes import default_remote
from tests.helpers import step
from tests.outside_programs import needs, script
from tests.sharing.support import RELEASE, RUN_REF, TEST, WORK, Clone

FORK = {"branch.main.pushRemote": "a", "remote.pushDefault": "b", "branch.main.remote": "c"}


def bare(world, name):
    world.laptop.git("init", "-q", "--bare", "--template=", path := world.path / f"{name}.git")
    return Clone(path)


@pytest.mark.parametrize("unset", range(4))
def test_the_remote_is_the_one_that_git_push_and_git_fetch_take(world, unset):
    laptop = world.laptop
    for name in FORK.values():
        laptop.git("remote", "add", name, bare(world, name).path)
    for key, name in list(FORK.items())[unset:]:
        laptop.git("config", key, name)
    laptop.git("-c", "push.default=current", "push", "-q")
    pushed_to = laptop.git("for-each-ref", "--format=%(refname:lstrip=2)", "refs/remotes")
    repo = Repo(laptop.path)
    assert f"{default_remote(repo, None, pushing=True).name}/main" == pushed_to
    fetched_from = laptop.git("remote", "get-url", default_remote(repo, None).name)
    assert fetched_from == laptop.git("ls-remote", "--get-url")


def test_a_run_is_shared_where_git_pushes_even_if_that_is_named_by_its_address(world):
    laptop, fork = world.laptop, bare(world, "fork")
    laptop.git("remote", "add", "fork", fork.path)
    laptop.git("config", "branch.main.pushRemote", fork.path.as_uri())
    laptop.git("push", "-q", "fork", "main")
    laptop.call("create_run", "Mine", run_id="fix")
    laptop.call("share", "fix")
    assert fork.git("rev-parse", RUN_REF) and not world.tip()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["pushurl", "pushInsteadOf"])
def test_the_address_that_pushes_go_to_decides_and_a_lagging_mirror_is_not_read(world, how):
    world.profile(RELEASE)
    laptop, mirror = world.laptop, bare(world, "mirror")
    if how == "pushurl":
        laptop.git("remote", "set-url", "origin", mirror.path)
        laptop.git("remote", "set-url", "--push", "origin", world.url)
    else:
        laptop.git("config", f"url.{mirror.path}.insteadOf", world.url)
        laptop.git("config", f"url.{world.url}.pushInsteadOf", world.url)
    world.shared()
    assert world.ci().resume_ci().status == "succeeded"
    assert laptop.resume_ci().status == "succeeded"
    assert len(world.effects()) == 1 and not mirror.git("for-each-ref")


def test_a_shorthand_is_the_address_that_it_stands_for(world):
    plain = Remote(Repo(world.laptop.path), "origin").identity
    world.laptop.git("config", f"url.{world.path}/.insteadOf", "here:")
    world.laptop.git("remote", "set-url", "origin", "here:server")
    assert Remote(Repo(world.laptop.path), "origin").identity == plain


@needs("ssh")
@pytest.mark.parametrize(
    ("url", "real", "recorded"),
    [
        ("git@Work:team/app.git", "forge.invalid", "forge.invalid"),
        ("ssh://git@Work:22/team/app", "ssh.github.com", "github.com"),
        ("forge.invalid:team/app", "ssh.forge.invalid", "forge.invalid"),
        ("forge.invalid:team/app", "192.0.2.1", "forge.invalid"),
        ("Work:team/app", "127.0.0.1", "work"),
        ("https://work/team/app", "forge.invalid", "work"),
    ],
)
def test_an_ssh_alias_stands_for_its_host(project, tmp_path, url, real, recorded):
    """`ssh -G` only reads its settings."""
    (config := tmp_path / "ssh_config").write_text(f"Host Work forge.invalid\n HostName {real}\n")
    project.git("config", "core.sshCommand", f"ssh -F {config}")
    assert identities_of(Repo(project.path), url)[0] == f"{recorded}/team/app"


@pytest.mark.slow
@pytest.mark.parametrize("recorded", ["forge.invalid", "work.invalid"])
def test_a_run_shared_through_an_alias_goes_on_under_the_real_name(world, monkeypatch, recorded):
    """An earlier release recorded the alias, and that goes on working where the alias is."""
    serve = f'for last; do :; done; cd {world.path}; eval "git ${{last#git-}}"'
    ssh = world.path / "ssh"
    script(ssh, f'[ "$1" = -G ] && exec echo hostname {recorded}\n{serve}')
    monkeypatch.setenv("GIT_SSH", str(ssh))
    world.laptop.git("remote", "set-url", "origin", "git@work.invalid:server.git")
    assert world.shared(RELEASE).shared_through == f"{recorded}/server"
    script(ssh, f'[ "$1" = -G ] && exec echo hostname forge.invalid\n{serve}')
    world.url = f"git@{recorded}:server.git"
    assert world.ci().resume_ci().status == "succeeded"


def test_the_default_branch_is_found_under_any_name_and_from_any_remote(world):
    laptop = world.laptop
    laptop.git("branch", "-m", "develop")
    assert default_branch_name(Repo(laptop.path)) == "develop"
    laptop.git("push", "-q", "origin", "develop", "develop:main")
    world.server.git("symbolic-ref", "HEAD", "refs/heads/develop")
    clone = world.clone("--origin=upstream")
    clone.git("remote", "add", "a-fork", world.path / "fork.git")
    clone.git("tag", "upstream/HEAD")
    clone.git("switch", "-q", "main")
    assert default_branch_name(Repo(clone.path)) == "develop"
    clone.git("update-ref", "-d", "refs/remotes/upstream/develop")
    assert default_branch_name(Repo(clone.path)) == "main"


@pytest.mark.slow
@pytest.mark.parametrize("side", ["clone", "address", "server"])
def test_the_hooks_guard_a_default_branch_that_is_not_main(world, side):
    world.laptop.profile(WORK, TEST, step("land", "land"))
    world.laptop.git("push", "-q", "origin", "main:develop", "main:other")
    world.server.git("symbolic-ref", "HEAD", "refs/heads/develop")
    clone = world.clone()
    if side == "server":
        installed = world.server.foundry("hooks", "install", "--server")
    else:
        installed = clone.foundry("hooks", "install")
    assert not installed.stderr
    clone.call("seal", "Fix it", run_id="fix")
    clone.call("resume", "fix")
    clone.write({"app.txt": "untested\n"})
    clone.git("commit", "-qa", "--amend", "--no-edit")
    push = ["git", "push", world.url if side == "address" else "origin", "develop"]
    done = subprocess.run(push, cwd=clone.path, capture_output=True, text=True)
    assert done.returncode and "LINEAGE_BROKEN" in done.stderr
    clone.git("push", "-q", "origin", "develop:other")


@pytest.mark.slow
def test_a_tag_named_like_the_branch_does_not_hide_it_and_the_user_is_told(project):
    project.profile(WORK, step("land", "land"))
    project.git("tag", "main")
    tip = project.commit({"newer.txt": "x"})
    done = project.foundry("run", "Fix it", "--base", "main")
    assert "main is ambiguous; taking the branch" in done.stderr
    assert project.git("rev-parse", "refs/heads/main^") == tip
    assert "taking the tag" in project.foundry("verify", "main").stderr


def test_a_hook_that_would_guard_nothing_says_so(project):
    project.profile(WORK, verify={"branches": ["release"]})
    assert "guards none of the branches" in project.foundry("hooks", "install").stderr


@pytest.mark.slow
def test_a_remote_with_other_object_ids_is_named_at_once(world):
    world.profile(RELEASE)
    laptop, other = world.laptop, world.path / "other.git"
    is_sha1 = laptop.git("rev-parse", "--show-object-format") == "sha1"
    laptop.git("init", "-q", "--bare", f"--object-format={'sha256' if is_sha1 else 'sha1'}", other)
    laptop.git("remote", "set-url", "origin", other)
    laptop.call("create_run", "Mine", run_id="fix")
    error = laptop.error("share", "fix")
    assert "origin has another kind" in error["message"] and "--object-format" in error["hint"]
    assert laptop.call("get_run", "fix").shared_through is None
