"""A run's ref updates and publications, and what they rely on in Git."""

import pytest

from foundry_git.git.objects import Unreadable
from foundry_git.programs import plumbing
from foundry_git.store.events import EffectReserved
from tests.store.support import CREATES_EACH_REF, RUN, acquire, race, refused

BRANCH = "refs/heads/deployed"


@pytest.fixture
def commits(project):
    return [project.commit({"app.txt": str(number)}) for number in range(3)]


def after_a_crash(runs, expected, new):
    """A session that finds this update reserved by an earlier one."""
    acquire(runs).append(EffectReserved(*plumbing.ref_update_key(BRANCH, expected, new)))
    return acquire(runs, takeover=True)


@pytest.mark.slow
def test_each_race_of_runs_for_a_ref_has_one_winner(spawn, project, commits):
    code = """
        with Store.open() as store, store.control(store.create_run("Race").id) as controller:
            while ref := hear():
                try:
                    controller.update_ref(ref, os.environ["NEW"], expected=None)
                    say(os.environ["NEW"])
                except FoundryError as error:
                    say(error.code)
    """
    children = [spawn(code, env={"NEW": commit}) for commit in commits]
    for number in range(15):
        answers = race(children, f"refs/tags/v{number}")
        answers.remove(project.git("rev-parse", f"refs/tags/v{number}"))
        assert answers == ["REF_CONFLICT"] * 2


@pytest.mark.slow
def test_racing_moves_lose_no_update_while_refs_are_packed(spawn, runs, project):
    children = [spawn(CREATES_EACH_REF) for _ in range(4)]
    for number in range(100):
        ref = f"refs/foundry/pins/race-{number}"
        for child in children:
            child.tell(ref)
        if number % 10 == 0:
            project.git("pack-refs", "--all", check=False)
        assert list(filter(None, [c.hear() for c in children])) == [runs.repo.refs.read(ref)]


@pytest.mark.parametrize(
    ("expected", "new", "found", "done"),
    [(0, 1, 0, True), (0, 1, 1, True), (0, 1, 2, True), (1, 2, 0, False), (1, 0, 2, False)],
)
def test_an_update_in_doubt_is_judged_by_history(
    runs, project, commits, expected, new, found, done
):
    session = after_a_crash(runs, commits[expected], commits[new])
    project.git("update-ref", BRANCH, commits[found])
    if done:
        plumbing.move_ref(session, BRANCH, expected=commits[expected], new=commits[new])
    else:
        with refused("REF_CONFLICT"):
            plumbing.move_ref(session, BRANCH, expected=commits[expected], new=commits[new])
    assert project.git("rev-parse", BRANCH) == commits[max(new, found) if done else found]
    assert not session.head.reserved


def test_missing_history_leaves_an_update_in_doubt(runs, project, commits):
    session = after_a_crash(runs, commits[0], commits[1])
    project.git("update-ref", BRANCH, commits[2])
    (project.path / ".git/shallow").write_text(commits[2] + "\n")
    with refused("EFFECT_IN_DOUBT", "history"):
        plumbing.move_ref(session, BRANCH, expected=commits[0], new=commits[1])


@pytest.mark.parametrize(
    ("ref", "new", "code"),
    [
        ("main", "HEAD", "USAGE"),
        ("refs/foundry/runs/x", "HEAD", "USAGE"),
        ("refs/Foundry", "HEAD", "USAGE"),
        ("refs/heads/\udcff", "HEAD", "USAGE"),
        ("refs/heads/alias", "HEAD", "USAGE"),
        ("refs/heads/tree", "HEAD^{tree}", "USAGE"),
        ("refs/heads/new", "a\0b", "USAGE"),
        ("refs/heads/new", "1" * 40, "NOT_FOUND"),
        ("refs/heads/main/below", "HEAD", "REF_CONFLICT"),
    ],
    ids=ascii,
)
def test_an_update_that_git_could_not_read_leaves_no_doubt(store, project, ref, new, code):
    project.git("symbolic-ref", "refs/heads/alias", "refs/heads/main")
    project.git("pack-refs", "--all")
    with store.control(RUN) as controller:
        with refused(code):
            controller.update_ref(ref, new, expected=None)
        controller.finish()
    project.git("fsck", "--strict")


def test_a_checkout_follows_its_branch(store, project, commits):
    with store.control(RUN) as controller:
        controller.update_ref("refs/heads/main", commits[0], expected=commits[2])
    assert (project.path / "app.txt").read_text() == "0"
    assert project.git("status", "--porcelain") == ""


def test_a_pruned_object_is_missing_whatever_libgit2_remembers(runs, project):
    blob = runs.repo.objects.write_blob(b"unreferenced")
    runs.repo.objects.read(blob)
    project.git("gc", "-q", "--prune=now")
    with pytest.raises(Unreadable):
        runs.repo.refs.move("refs/foundry/pins/x", expected=None, new=blob)


@pytest.mark.parametrize("kept_bytes", [0, 10])
def test_a_loose_object_that_was_cut_short_is_set_aside_and_written_again(runs, kept_bytes):
    objects, data = runs.repo.objects, bytes(range(256))
    blob = objects.write_blob(data)
    path = runs.repo.common_dir / "objects" / blob[:2] / blob[2:]
    path.chmod(0o644)
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(Unreadable):
        objects.read(blob)
    assert objects.read(objects.write_blob(data)) == data
    assert [kept.stat().st_size for kept in objects.damaged_dir.iterdir()] == [kept_bytes]
