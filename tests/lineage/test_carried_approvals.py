"""An approval survives a rebase only if the new tree is exactly the approved change."""

import json
import subprocess

import pytest

from foundry_git.engine.steps import checkpoint
from foundry_git.lineage import carried_approvals
from tests.engine.support import LAND, check, effect, statuses, work
from tests.outside_programs import ssh_key
from tests.scheduler.queue_support import CARRY, NUMBERS

BLOCK = "".join(f"same {n}\n" for n in range(7))
FIFTH = "sed -i 5s/.*/mine/ app.txt"
LAST = "sed -i 40s/.*/theirs/ app.txt"


def move_main(project, command):
    subprocess.run(
        f"{command}; git add -A; git commit -qm Theirs", shell=True, cwd=project.path, check=True
    )


def rebased(project, driver, mine, theirs, *more, review=CARRY):
    project.commit({"app.txt": NUMBERS, "blocks.txt": f"top\n{BLOCK}{NUMBERS}"})
    approved = driver.run(work(mine), check(), review, LAND, *more)
    driver.call("approve", request=approved.request.digest, sign=review.get("signed", False))
    move_main(project, theirs)
    return approved, driver.resume(rebase=True)


@pytest.fixture
def signer(project, tmp_path):
    ssh_key(tmp_path / "key")
    project.git("config", "user.signingkey", tmp_path / "key")
    project.commit({".foundry/allowed_signers": "me " + (tmp_path / "key.pub").read_text()})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        (FIFTH, "touch other"),
        (FIFTH, LAST),
        (FIFTH, "sed -i 7s/.*/theirs/ app.txt"),
        (f"{FIFTH}; touch b", FIFTH),
        ("chmod +x app.txt; mv blocks.txt moved; ln -s x link", "touch other"),
        (r"printf 'caf\351\r\n' >> app.txt", "sed -i 1d app.txt"),
        (FIFTH, "echo '# a comment' >> .foundry/profiles.toml"),
    ],
)
def test_the_same_change_on_a_new_base_is_tested_again_and_not_asked_again(
    project, driver, mine, theirs
):
    approved, run = rebased(project, driver, mine, theirs)
    assert statuses(run)["test"] == ("succeeded", 2) and statuses(run)["review"] == ("succeeded", 1)
    (finding,) = project.json("verify", "main")["commits"]
    assert finding["verdict"] == "verified"
    assert finding["chain"]["approvals"][0]["carriedFrom"] == approved.tree


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mine", "theirs", "why"),
    [
        (FIFTH, "chmod +x app.txt", "one mode"),
        ("chmod +x app.txt", LAST, "one mode"),
        (FIFTH, "mv app.txt moved.txt", "renamed"),
        ("mv app.txt moved.txt", LAST, "renamed"),
        (
            "sed -i 5s/.*/mine/ blocks.txt",
            "sed -n 2,8p blocks.txt > b; cat b >> blocks.txt",
            "two places",
        ),
        (f"{FIFTH}; touch b", f"echo 'app.txt merge=ours' > .gitattributes; {LAST}", "clean merge"),
        (
            FIFTH,
            "echo 'app.txt merge=union' > .gitattributes; sed -i 5s/.*/theirs/ app.txt",
            "clean merge",
        ),
        (FIFTH, "echo '# nobody' > .foundry/allowed_signers", "allowed_signers has changed"),
    ],
)
def test_any_other_difference_is_asked_again_and_named(project, driver, mine, theirs, why):
    project.git("config", "merge.ours.driver", "true")
    _, run = rebased(project, driver, mine, theirs)
    assert run.needs == "approval" and why in " ".join(driver.warnings()["not-carried"])


@pytest.mark.parametrize(("output", "carries"), [("cat app.txt", True), ("ls", False)])
def test_what_is_to_be_shipped_must_be_what_the_person_saw(project, driver, output, carries):
    driver.run(work(), check(f'{output} > "$GIT_FOUNDRY_OUT/x"'), CARRY, LAND, effect("true"))
    driver.approve()
    move_main(project, "touch other")
    assert (driver.resume(rebase=True).status == "succeeded") == carries
    assert carries or driver.warnings()["not-carried"] == ["the outputs of test differ"]


@pytest.mark.slow
def test_a_signature_still_counts_after_two_rebases_and_in_the_servers_hook(
    project, driver, signer
):
    project.profile(work(), check(), CARRY | {"signed": True}, LAND, verify={"require": "all"})
    origin = project.add_origin()
    driver.seal(remote="origin")
    approved = driver.resume()
    driver.call("approve", request=approved.request.digest, sign=True)
    for name in "ab":
        project.commit({name: ""})
        project.git("push", "-q", "origin", "main")
        driver.rebase()
    origin.foundry("hooks", "install", "--server")
    assert driver.resume().status == "succeeded"
    said = origin.clone("ci", "--depth=1").foundry("verify", "--remote", "origin").stdout
    assert "signed by me" in said and f"carried from tree {approved.tree[:12]}" in said
    assert approved.tree in json.dumps(driver.call("attest", remote="origin"))


@pytest.mark.slow
def test_a_forged_event_is_refused_by_the_gate_by_verify_and_by_the_server(
    project, driver, monkeypatch
):
    project.profile(work(), check(), CARRY, LAND)
    origin = project.add_origin()
    origin.foundry("hooks", "install", "--server")
    driver.run()
    driver.approve()
    (driver.call("checkout") / "smuggled").touch()
    driver.call("amend")
    monkeypatch.setattr(checkpoint, "why_not_carried", lambda *_: [])
    assert "smuggled" in driver.refused("GATE_FAILED", driver.resume).message
    with monkeypatch.context() as patch:  # a forger's own Foundry would not check
        patch.setattr(carried_approvals, "why_not_carried", lambda *_: [])
        driver.resume()
    assert driver.verdict() == "broken"
    driver.call("share")
    tip = origin.git("rev-parse", "main")
    project.git("push", "origin", "main", check=False)
    assert origin.git("rev-parse", "main") == tip


def test_a_rejection_ends_an_earlier_approval(project, driver):
    back = "if test -e edit; then rm edit; else touch a; fi"
    driver.run(work(back), CARRY, LAND)
    driver.approve()
    (driver.call("checkout") / "edit").touch()
    driver.call("amend")
    driver.resume()
    driver.reject("None of it")
    assert driver.resume().needs == "approval" and driver.changes() == ["a"]


@pytest.mark.slow
def test_an_open_request_stays_while_its_approval_would_carry(project, driver):
    asked = driver.run(work(), check(), CARRY, LAND | {"rebase": True})
    move_main(project, "touch other")
    assert driver.resume().request == asked.request and driver.warnings() == {}
    assert project.approve("r", "--resume")["status"] == "succeeded"


@pytest.mark.slow
@pytest.mark.parametrize("where", ["run", "approve"])
def test_rebase_is_remembered(project, driver, where):
    project.profile(work(), check(), CARRY | {"carry": False}, LAND)
    project.foundry("run", "Do it", "--id", "r", *["--rebase"] * (where == "run"), status=3)
    for name, flag in (("a", "--rebase" if where == "approve" else "--resume"), ("b", "--resume")):
        project.commit({name: ""})
        project.foundry("approve", "r", "--request", driver.status().request.digest, flag, status=3)
    assert project.approve("r", "--resume")["status"] == "succeeded"
    assert len(driver.events("rebase.chosen")) == 1


@pytest.mark.slow
def test_a_hunk_does_not_carry_into_a_function_that_took_its_place(project, driver):
    body = "  user()\n  require_login()\n  load()\n  log()\n  render()\n"
    public, admin, stats = (f"def {name}:\n{body}\n\n" for name in ("public", "admin", "stats"))
    project.commit({"views": public + admin + stats, "sorted": admin + public + stats})
    _, run = rebased(project, driver, "sed -i 3d views", "cp sorted views")
    assert run.request and "two places" in project.foundry("review", driver.id).stdout
