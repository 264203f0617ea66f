"""Whatever a crash leaves behind, `resume` alone finishes the run."""

import os
import shutil

import pytest

from foundry_git.base.errors import CheckoutDirty, Integrity
from foundry_git.git.repo import Repo
from foundry_git.lineage.evidence import read_story
from foundry_git.store.revisions import RevisionLog, content_of
from foundry_git.workspace.pool import slots_in
from tests.engine.support import LAND, REVIEW, check, work
from tests.helpers import TIMEOUT_S, step
from tests.sweeps.damage import DAMAGES, loose, remove_ledger
from tests.sweeps.story import LANDED, RUN

JOURNAL = f"refs/foundry/runs/{RUN}"


def finish(story):
    acknowledged = story.recorded()
    story.finish()
    story.check(acknowledged)


@pytest.mark.slow
def test_stale_locks_on_the_journal_the_artifact_and_the_target_are_cleared(story):
    story.restore("resume").kill("resume", "checkout.locked", 1)
    candidate = story.head().candidate
    for ref in (JOURNAL, "refs/foundry/artifacts/report", "refs/heads/main"):
        story.project.write({f".git/{ref}.lock": candidate})
        os.utime(story.project.path / f".git/{ref}.lock", (0, 0))
    finish(story)
    assert list((story.project.path / ".git/refs").rglob("*.lock")) == []


@pytest.fixture
def half_landed(story):
    """The branch has moved, and its checkout has not."""
    story.restore("resume").kill("resume", "checkout.locked", 1)
    story.project.git("update-ref", "refs/heads/main", story.head().candidate)
    return story


@pytest.mark.parametrize("lock_removed", [False, True])
@pytest.mark.parametrize("written", [{}, {"app.txt": "one\nfir", "lib/new.txt": ""}])
def test_a_checkout_that_was_left_behind_its_branch_catches_up(half_landed, written, lock_removed):
    half_landed.project.write(written)
    if lock_removed:
        (half_landed.project.path / ".git/index.lock").unlink()
    finish(half_landed)


def test_nobody_can_commit_the_reversal_of_a_half_done_landing(half_landed):
    half_landed.project.git("commit", "-m", "Undo it by accident", check=False)
    assert half_landed.project.git("rev-parse", "main") == half_landed.head().candidate


def test_an_edit_made_after_a_half_done_landing_is_never_overwritten(half_landed):
    story, file = half_landed, half_landed.project.path / "app.txt"
    file.write_text("my own\n")
    with pytest.raises(CheckoutDirty, match=r"app\.txt"):
        story.resume()
    assert file.read_text() == "my own\n"
    file.unlink()  # "move that file aside", as the hint says
    finish(story)


@pytest.mark.parametrize("isolation", ["private", pytest.param("none", marks=pytest.mark.slow)])
@pytest.mark.parametrize("loss", ["cache", "registration", "link", "index", "index.lock"])
def test_a_half_made_workspace_is_made_again(driver, loss, isolation):
    project, review = driver.project, REVIEW | {"repair": "work"}
    driver.run(work(), check("grep more app.txt"), review, LAND, isolation=isolation)
    folders = [slot.path for slot in slots_in(driver.workspaces)]
    admins = "foundry/pool" if isolation == "private" else "worktrees"
    admins = [path.parent for path in (project.path / ".git" / admins).glob("*/commondir")]
    assert len(admins) == len(folders) > 0
    for folder, admin in zip(folders, admins, strict=True):
        if loss in ("cache", "registration"):
            shutil.rmtree(folder if loss == "cache" else admin)
        elif loss != "link":
            (admin / loss).write_text("")
        else:
            shutil.rmtree(folder / ".git", ignore_errors=True)  # a private one's is a folder
            (folder / ".git").write_text("")
    driver.reject("Again")
    driver.resume()
    driver.approve()
    assert driver.resume().status == "succeeded" and driver.verdict() == "verified"
    assert (project.path / "app.txt").read_text() == "one\nmore\nmore\n"
    assert driver.changes() == ["app.txt"]
    project.foundry("fsck")


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("part", ["", "^{tree}", ":events.jsonl", "~2"])
def test_a_damaged_journal_object_is_written_again_from_the_ledger(story, part, damage):
    DAMAGES[damage](loose(story.restore("resume").project, JOURNAL + part))
    assert story.fsck().problems
    finish(story)
    assert list((story.home / "damaged").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_object_that_nothing_names_does_not_poison_the_next_snapshot(story, damage):
    git = story.restore("run").project.git
    oid = git("hash-object", "-w", "--stdin", input=LANDED["app.txt"])
    DAMAGES[damage](loose(story.project, oid))
    finish(story)


@pytest.mark.parametrize("content", ["", "1234", "1" * 40 + "\n"])
def test_a_broken_journal_ref_is_written_again_from_the_ledger(story, content):
    story.restore("resume").project.write({f".git/{JOURNAL}": content})
    assert story.fsck().problems
    finish(story)


@pytest.mark.slow
def test_an_emptied_pin_does_not_stop_a_run(story):
    story.restore("run").project.write({f".git/refs/foundry/pins/{RUN}.{story.base}": ""})
    finish(story)


def test_a_missing_ledger_is_made_again_from_the_journal(story):
    acknowledged = story.restore("resume").recorded()
    remove_ledger(story)
    story.finish()
    story.check(acknowledged)


def test_a_ledger_restored_from_a_backup_repeats_no_effect(story):
    acknowledged = story.recorded()
    remove_ledger(story)
    shutil.copy(story.folder / "before-resume/project/.git/foundry/ledger.sqlite3", story.home)
    story.finish()
    story.check(acknowledged)


def test_a_damaged_journal_is_not_replaced_by_a_ledger_that_is_behind_it(story):
    remove_ledger(story)
    shutil.copy(story.folder / "before-resume/project/.git/foundry/ledger.sqlite3", story.home)
    DAMAGES["empty"](loose(story.project, f"{JOURNAL}~1"))
    with pytest.raises(Integrity):
        story.resume()
    assert story.outside.read_text() == "release\nannounce\n"


@pytest.mark.slow
def test_a_waiting_run_outlives_its_branch_the_reflogs_the_cache_and_gc(story):
    git, head = story.restore("approve").project.git, story.head()
    story.project.foundry("artifact", "publish", "notes", "notes.txt", "--expect", "none")
    git("checkout", "-qf", "--orphan", "other")
    git("rm", "-qrf", ".")
    git("branch", "-D", "main")
    shutil.rmtree(story.root / "home" / (".cache" if os.uname().sysname == "Linux" else "Library"))
    git("worktree", "prune")
    git("reflog", "expire", "--expire=now", "--all")
    git("gc", "-q", "--prune=now")
    remove_ledger(story)
    assert story.fsck().problems == []
    assert git("show", f"{head.base}:old.txt", f"{head.candidate}:lib/new.txt") == "old\nnew"
    story.project.foundry("gate", RUN)
    with story.runs() as runs:
        assert read_story(runs.repo, runs.get(RUN)).strip() == "Tell the story"
    shelf = RevisionLog(Repo(story.project.path), "artifact", "notes")
    assert b"not committed" in b"".join(content_of(shelf.repo.objects, shelf.get()))


@pytest.mark.slow
def test_twenty_runs_proceed_at_once_with_gc_beside_them(project, tmp_path):
    outside = tmp_path / "outside"
    project.profile(
        step("implement", "work", run='echo "$GIT_FOUNDRY_RUN" > mine.txt'),
        step("test", "test", run='grep "$GIT_FOUNDRY_RUN" mine.txt'),
        step("land", "land", branch="runs/{run}"),
        step("release", "effect", run=f'cat mine.txt >> "{outside}"'),
    )
    ids = [f"r{number:02}" for number in range(20)]
    processes = [project.start("run", "Go", "--id", run_id) for run_id in ids]
    try:
        collections = 0
        while not collections or any(process.poll() is None for process in processes):
            project.git("gc", "-q", check=False)  # it gives up on a ref that is in use
            collections += 1
        for process in processes:
            _, stderr = process.communicate(timeout=TIMEOUT_S)
            assert process.returncode == 0, stderr
    finally:
        for process in processes:
            process.kill()
    assert sorted(outside.read_text().split()) == ids
    assert project.git("show", *(f"runs/{run_id}:mine.txt" for run_id in ids)).split() == ids
    assert project.json("fsck")["runs"] == 20
    project.git("fsck", "--strict", "--no-dangling")
