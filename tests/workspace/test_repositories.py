"""Runs in the repositories that people really have."""

import os
import shutil
import sys

import pytest

from tests.engine.support import LAND, Driver, check, effect, lines, work
from tests.helpers import Project
from tests.outside_programs import needs
from tests.steering.test_start import listing

STORY = work("echo more >> app.txt; echo more >> far/file"), check("grep -q deep far/file"), LAND


@pytest.fixture
def origin(project):
    project.commit({"near/file": "near\n", "far/file": "deep\n"})
    project.profile(*STORY)
    project.git("config", "uploadpack.allowFilter", "true")
    return project


def clone(origin, *flags, name="clone"):
    origin.git("clone", "-q", *flags, origin.path.as_uri(), origin.path.parent / name)
    return Project(origin.path.parent / name)


def lands(project, branch="main", cwd=None):
    driver = Driver(project, cwd=cwd)
    run = driver.run()
    assert (run.status, project.git("rev-parse", branch)) == ("succeeded", run.candidate)
    assert driver.changes() == ["app.txt", "far/file"]
    if project.git("rev-parse", "--is-bare-repository") == "false":
        assert project.git("status", "--porcelain") == ""
    project.git("fsck", "--strict")


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--bare"],
        ["--depth=1"],
        ["--filter=blob:none", "--sparse"],
        ["--filter=tree:0", "--bare"],
        ["--config=core.splitIndex=true"],
        ["--config=feature.manyFiles=true"],
        ["--config=core.autocrlf=true", "--config=status.showUntrackedFiles=no"],
        ["--separate-git-dir=../elsewhere.git"],
    ],
    ids=" ".join,
)
def test_a_story_lands_in_every_kind_of_clone(origin, flags):
    project = clone(origin, *flags)
    config = project.git("config", "--local", "--list")
    lands(project)
    assert project.git("config", "--local", "--list") == config


def test_a_shallow_partial_clone_can_rebase(origin):
    project = clone(origin, "--depth=1", "--filter=blob:none", "--sparse")
    driver = Driver(project)
    driver.seal()
    project.commit({"app.txt": "theirs\none\n"})

    assert driver.resume_with_a_late_rebase().status == "succeeded"
    assert driver.show("app.txt") == "theirs\none\nmore"


@pytest.mark.parametrize("flag", ["--sparse-index", "--no-cone"])
def test_steps_see_the_whole_tree_and_a_sparse_checkout_stays_sparse(origin, flag):
    origin.git("sparse-checkout", "set", flag, "near")
    lands(origin)
    assert not (origin.path / "far").exists()


def test_a_linked_worktree_lands_on_its_own_branch(origin, tmp_path):
    main = origin.git("rev-parse", "main")
    origin.git("worktree", "add", "-q", "-b", "side", tmp_path / "linked")
    lands(Project(tmp_path / "linked"), "side")

    assert (origin.git("rev-parse", "HEAD"), origin.git("status", "--porcelain")) == (main, "")
    assert Driver(origin).status().status == "succeeded"


def test_from_a_subfolder_steps_still_run_at_the_top(origin, monkeypatch):
    monkeypatch.chdir(origin.path / "near")
    lands(origin, cwd=".")


def test_a_path_with_spaces_and_quotes_does_not_reach_the_workspaces_path(origin, world):
    project = clone(origin, name="my: 'répo' $1")
    project.profile(*STORY, effect("touch $GIT_FOUNDRY_OUT/x $PWD/x; pwd > $WORLD/pwd"))
    lands(project)
    assert not set(lines(world / "pwd")[0]) & set(" :'$")


def test_a_cache_folder_with_spaces_works(origin, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))
    lands(origin)


def test_a_cache_folder_that_cannot_be_made_is_named(origin, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(origin.path / "app.txt"))
    assert "XDG_CACHE_HOME" in Driver(origin).stops("STORE_IO").hint


def test_a_wiped_cache_or_a_moved_repository_loses_nothing(project, driver, tmp_path):
    driver.run(work(), check(runner="a"), check(name="second", runner="b"), LAND)
    shutil.rmtree(driver.workspaces)
    driver.resume(runners=("a",))
    moved = Project(project.path.rename(tmp_path / "moved"))

    assert Driver(moved).resume(runners=("b", "default")).status == "succeeded"
    assert (moved.path / "app.txt").read_text() == "one\nmore\n"


def test_a_detached_head_needs_a_named_branch_and_is_left_alone(origin):
    origin.git("switch", "-q", "--detach")
    assert "branch" in Driver(origin).stops("USAGE").hint

    head = origin.profile(*STORY[:2], {**LAND, "branch": "main"})
    origin.git("branch", "-f", "main")
    lands(origin)
    assert origin.git("rev-parse", "HEAD") == head


def test_no_git_identity_is_needed(origin, isolated):
    (isolated / ".gitconfig").write_text("[user]\nuseConfigOnly = true\n")
    lands(origin)
    assert origin.git("log", "-1", "--format=%an <%ae>") == "git foundry <foundry@invalid>"


def test_symlinks_modes_and_any_file_name_survive(project, driver):
    names = ["-rf", "new\nline", "sp ace", ":(glob)*", 'q"uo\\te', "日本語"]
    names += [os.fsdecode(b"latin\xe9")] * (sys.platform == "linux")
    project.write(dict.fromkeys(names, "old\n"))
    (project.path / "link").symlink_to("app.txt")
    project.git("add", "-A")
    project.git("commit", "-qm", "Odd names")
    edit = """test -L link && rm link && for f in ./*; do echo new >> "$f"; done
        cp ./* "$GIT_FOUNDRY_OUT"; chmod +x app.txt; ln -s /no/where link"""
    same = 'for f in "$GIT_FOUNDRY_IN"/work/*; do cmp "$f" "./${f##*/}" || exit; done'
    driver.run(work(edit), check(f"test -x app.txt -a -L link && {same}"), LAND)

    assert sorted(driver.changes()) == sorted([*names, "app.txt", "link"])
    assert {(project.path / name).read_text() for name in names} == {"old\nnew\n"}
    assert os.readlink(project.path / "link") == "/no/where"
    assert os.access(project.path / "app.txt", os.X_OK)
    project.git("fsck", "--strict")
    spoiler = check('for f in ./*; do test -L "$f" || echo x > "$f"; done')
    assert "changed tracked" in Driver(project, "two").stops("STEP_FAILED", spoiler).message


def test_worktreeinclude_copies_ignored_files_that_never_reach_the_candidate(project, driver):
    project.commit({".gitignore": "*.env\n", ".worktreeinclude": "local.env\r\n:odd.env\nloose\n"})
    files = ["conf/local.env", ":odd.env", "unlisted.env", "loose"]
    project.write(dict.fromkeys(files, "mine\n"))
    present = "test -f conf/local.env -a -f :odd.env -a ! -e unlisted.env -a ! -e loose"
    edit = "echo x > conf/local.env; touch conf/new; rm .gitignore"
    driver.run(work(f"{present} && {{ {edit}; }}"), check(f"{present} && grep mine conf/local.env"))

    assert driver.changes() == [".gitignore", "conf/new"]
    assert (project.path / "conf/local.env").read_text() == "mine\n"


def test_included_files_are_not_copied_through_a_link(project, driver, world):
    project.commit({".gitignore": "*.env\n", ".worktreeinclude": "*.env\n"})
    project.write({"conf/local.env": "mine\n"})
    driver.run(work('rm -r conf; ln -s "$WORLD" conf'), check())

    assert (driver.changes(), list(world.iterdir())) == (["conf"], [])


def stores(project, text):
    oid = project.git("hash-object", "--no-filters", "--stdin", input=text)
    return project.git("cat-file", "-t", oid, check=False) == "blob"


def test_filters_run_and_no_unfiltered_blob_is_stored(project, driver):
    for way in ("clean", "smudge"):
        project.git("config", f"filter.rot.{way}", "tr a-z n-za-m")
    project.commit({".gitattributes": "*.rot filter=rot\n", "x.rot": "plain\n"})
    driver.run(work("grep plain x.rot && echo more >> x.rot"), check("grep more x.rot"), LAND)

    assert (driver.show("x.rot"), stores(project, "plain\nmore\n")) == ("cynva\nzber", False)
    assert (project.path / "x.rot").read_text() == "plain\nmore\n"


def test_a_required_filter_that_fails_stops_the_run_until_it_is_mended(project, driver):
    project.commit({".gitattributes": "*.big filter=gone\n"})
    for key, value in {"clean": "false", "smudge": "cat", "required": "true"}.items():
        project.git("config", f"filter.gone.{key}", value)

    assert "filter" in driver.stops("STORE_IO", work("echo raw > x.big")).hint
    assert not stores(project, "raw\n")
    project.git("config", "filter.gone.clean", "cat")
    assert driver.resume().status == "succeeded"


@pytest.mark.slow
@needs("git-lfs")
def test_lfs_files_are_real_in_workspaces_and_pointers_in_the_candidate(project, driver):
    project.git("lfs", "install", "--local")
    project.commit({".gitattributes": "*.bin filter=lfs -text\n", "x.bin": "large\n"})
    driver.run(work("grep large x.bin && echo more >> x.bin"), check("grep more x.bin"), LAND)

    assert driver.changes() == ["x.bin"]
    assert "oid sha256:" in driver.show("x.bin") and not stores(project, "large\nmore\n")
    assert (project.path / "x.bin").read_text() == "large\nmore\n"
    project.git("lfs", "fsck")


def test_the_users_hooks_do_not_run_in_workspaces(origin, world):
    for name in ("post-checkout", "pre-commit", "post-index-change"):
        origin.write({f".git/hooks/{name}": '#!/bin/sh\npwd >> "$WORLD/hooks"\n'})
        (origin.path / ".git/hooks" / name).chmod(0o755)
    Driver(origin).run()
    assert set(lines(world / "hooks")) <= {str(origin.path)}


@pytest.mark.slow
def test_a_run_started_by_a_hook_leaves_the_outer_repository_alone(project, world, tmp_path):
    inner = 'mkdir "$WORLD/x"; cd "$WORLD/x"; git init -q; touch f; git add f; git commit -qm inner'
    project.profile(work(f"touch new; {inner}; git branch inner; git config inner.key 1"))
    project.git("worktree", "add", "-q", "-b", "side", tmp_path / "linked")
    project.write({".git/hooks/pre-commit": "#!/bin/sh\nexec git foundry run x --id r\n"})
    (project.path / ".git/hooks/pre-commit").chmod(0o755)
    config = (project.path / ".git/config").read_text()
    linked = Project(tmp_path / "linked")
    linked.commit({"outer.txt": ""}, "Outer")

    assert Driver(project).changes() == ["new"]
    assert (project.path / ".git/config").read_text() == config
    assert project.git("branch", "--format=%(refname:short)").split() == ["main", "side"]
    assert linked.git("diff", "--name-only", "main", "side") == "outer.txt"
    assert linked.git("status", "--porcelain") == ""
    assert Project(world / "x").git("log", "--format=%s") == "inner"


def test_a_repository_that_git_cannot_read_is_refused_before_any_write(project):
    project.profile(work())
    project.git("config", "core.repositoryFormatVersion", "1")
    project.git("config", "extensions.fromTheFuture", "true")
    before = listing(project.path)

    error = project.error("run", "Do it", status=5)
    assert error["code"] == "REPO_FORMAT" and "put that Git first on the PATH" in error["hint"]
    assert listing(project.path) == before


def test_a_repository_whose_path_has_a_line_break_is_refused(tmp_path):
    Driver(Project.create(tmp_path / "two\nlines")).stops("REPO_FORMAT")
