"""A work or test step cannot say what only a person may say."""

import pytest

from foundry_git import Store
from tests.engine.support import REVIEW, Driver, check, effect, lines, quoted, work
from tests.helpers import Project
from tests.store.support import refused

DECISIONS = [
    "approve r --request 12345678",
    "reject r --request 12345678 -m No",
    "resolve r release --retry",
    "cancel r",
    "rebase r",
    "resume r --rebase",
    "resume r --takeover",
    "resume r --trust main",
    "resume r --trust-plan 12345678",
    "resume --all --trust main",
    "run Other --rebase",
    "share r --restore",
    "lease acquire r --takeover",
    "lease release r --token 1",
    "rebuild",
    "prune",
    "hooks uninstall",
]
# It notes the exit status of a decision about the run `waiting`.
CANCEL = 'status=0; git-foundry cancel waiting || status=$?; echo $status >> "$WORLD/statuses"'


@pytest.fixture
def waiting(project):
    driver = Driver(project, "waiting")
    driver.run(REVIEW)
    return driver


@pytest.mark.parametrize("every", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_decisions_are_refused_and_reading_is_not(driver, world, monkeypatch, every):
    driver.run(check('printf %s "$GIT_FOUNDRY_INSIDE" > "$WORLD/inside"'), REVIEW)
    before = driver.events()
    monkeypatch.setenv("GIT_FOUNDRY_INSIDE", (world / "inside").read_text())
    monkeypatch.chdir(driver.project.path)
    for call in DECISIONS if every else DECISIONS[:1]:
        assert driver.project.error(*call.split(), status=4)["code"] == "INSIDE_STEP", call
    with Store.open() as store:
        assert [run.id for run in store.list_runs()] == ["r"]
        store.review("r"), store.fsck(), store.gate("r"), store.prune(dry_run=True)
        with refused("INSIDE_STEP"):
            store.approve("r", request=store.get_run("r").request.digest)
        store.create_run("A job", run_id="job")
        with refused("INSIDE_STEP"):
            store.control("job", takeover=True)
    assert driver.events() == before


@pytest.mark.slow
def test_a_step_cannot_decide_from_any_folder_and_an_effect_can(driver, waiting, world, tmp_path):
    driver.project.git("worktree", "add", "--detach", tmp_path / "linked")
    (tmp_path / "link").symlink_to(driver.project.path)
    driver.run(
        work(f"touch new; {CANCEL}"),
        check(f"cd {quoted(tmp_path)}/linked; {CANCEL}; cd ../link/.foundry; {CANCEL}"),
        effect(CANCEL),
    )
    assert lines(world / "statuses") == ["4", "4", "4", "0"]
    assert waiting.status().status == "cancelled"


def test_the_setup_of_a_step_cannot_decide(driver, waiting, world):
    driver.run(check(), setup=CANCEL)
    assert lines(world / "statuses") == ["4"]


@pytest.mark.slow
def test_a_step_decides_in_a_scratch_repository_but_not_through_it(
    driver, waiting, world, tmp_path
):
    scratch = Project.create(tmp_path / "scratch")
    back = f"cd {quoted(driver.project.path)}; {CANCEL}"
    scratch.profile(check(back), effect(back), REVIEW)
    start = "git-foundry run It --id waiting --waiting-ok"
    driver.run(check(f"cd {quoted(scratch.path)}; {start}; {CANCEL}"))
    assert lines(world / "statuses") == ["4", "4", "0"]
    assert waiting.status().status == "waiting"
