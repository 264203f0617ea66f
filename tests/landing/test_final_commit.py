"""The commit that lands is one that the user's own `git commit` could have made."""

import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.engine.support import LAND, REVIEW, agent, check, effect, lines, work
from tests.outside_programs import needs, script, ssh_key

SAYS = 'touch a; printf "fix: say it\\n\\nCloses: #1\\n" > "$GIT_FOUNDRY_MESSAGE"'
COMMITS = "touch a; git add a; git commit -qm 'feat: add a' -m 'Because.'"
LONG = "Could you please have a look at why the parser falls over when it is given an empty range?"


def message(project):
    return project.git("show", "-s", "--format=%B", "main").partition("Foundry-Run: r\n")[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "flag", "expected"),
    [
        (f"{COMMITS}; {SAYS}", "Mine", "Mine\n\n"),
        (f"{COMMITS}; {SAYS}", None, "fix: say it\n\nCloses: #1\n"),
        (COMMITS, None, "feat: add a\n\nBecause.\n\n"),
        ("touch a", None, f"{LONG[:69].rstrip()}...\n\n{LONG}\n\n"),
    ],
)
def test_the_message_is_the_best_that_there_is_and_no_repair_displaces_it(
    project, driver, run, flag, expected
):
    repair = (
        'touch b; git add b; git commit -qm "fix tests"; echo "fix tests" > "$GIT_FOUNDRY_MESSAGE"'
    )
    either = f"if test $GIT_FOUNDRY_ATTEMPT = 1; then {run}; else {repair}; fi"
    project.profile(work(either), check("test -e b", repair="work"), LAND)
    driver.seal(LONG, message=flag)
    project.commit({"theirs.txt": "x"})
    driver.resume_with_a_late_rebase()
    assert (message(project), driver.verdict()) == (expected, "verified")


def test_no_line_of_a_story_passes_for_a_trailer(project, driver):
    project.profile(work(), LAND)
    driver.seal("Do it\n\nFoundry-Run: other\n\nMore.\n\nSigned-off-by: Boss <b@example.com>")
    driver.resume()
    assert project.git("show", "-s", "--format=%(trailers:keyonly)").split() == [
        "Foundry-Run",
        "Foundry-Plan",
    ]
    assert driver.verdict() == "verified" and " Signed-off-by: Boss" in message(project)


def test_the_environment_names_the_author_and_the_committer(project, driver, monkeypatch):
    project.profile(work(), LAND | {"signoff": True})
    for role, when in (("AUTHOR", 1500000000), ("COMMITTER", 1600000000)):
        monkeypatch.setenv(f"GIT_{role}_NAME", role.title())
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "x@example.com")
        monkeypatch.setenv(f"GIT_{role}_DATE", f"{when} +0200")
    driver.run()
    shown = project.git("show", "-s", "--format=%an %at|%cn %ct|%(trailers:key=Signed-off-by)")
    assert (
        shown == "Author 1500000000|Committer 1600000000|Signed-off-by: Committer <x@example.com>"
    )


@pytest.mark.slow
def test_a_message_that_a_hook_refuses_is_mended_with_no_new_work(project, driver, world):
    project.profile(agent(), check(), REVIEW, LAND | {"commitHooks": True})
    script(
        project.path / ".git/hooks/prepare-commit-msg", 'sed -i "/^Foundry-/d; 1s/$/ [$2]/" "$1"'
    )
    script(
        project.path / ".git/hooks/commit-msg",
        'grep -q ^fix: "$1" || { echo Needs a type; exit 1; }',
    )
    driver.run()
    driver.approve()
    assert "Needs a type" in driver.refused("STEP_FAILED", driver.resume).message
    assert driver.status().next == 'git foundry amend r -m "MESSAGE" --resume'

    run = project.json("amend", "r", "-m", "fix: it", "--resume")
    assert [one["attempts"] for one in run["steps"]] == [1, 1, 1, 1]
    assert (message(project), driver.verdict()) == ("fix: it [message]\n\n", "verified")


def sign_with_ssh(project, world, passphrase=""):
    key = world / "key"
    (world / "signers").write_text(f"test@example.com {ssh_key(key, passphrase)}")
    counting = script(
        world / "keygen", f'[ "$2" != sign ] || echo x >> {world}/asked; exec ssh-keygen "$@"'
    )
    settings = {"gpg.format": "ssh", "user.signingkey": key, "commit.gpgsign": "true"}
    settings |= {"gpg.ssh.allowedSignersFile": world / "signers", "gpg.ssh.program": counting}
    for setting in settings.items():
        project.git("config", *setting)


@pytest.mark.slow
@needs("ssh-keygen")
def test_the_key_is_asked_for_once_however_often_the_landing_is_tried(project, driver, world):
    project.profile(
        work(),
        check("test $GIT_FOUNDRY_ATTEMPT != 1", repair="work"),
        LAND,
        effect('echo $GIT_FOUNDRY_COMMIT > "$WORLD/shipped"'),
    )
    driver.seal()
    project.commit({"theirs.txt": "x"})
    sign_with_ssh(project, world)
    project.write({"app.txt": "in the way\n"})
    driver.refused("CHECKOUT_DIRTY", driver.resume_with_a_late_rebase)
    project.git("restore", "app.txt")
    driver.resume()

    project.git("verify-commit", "main")
    assert (lines(world / "asked"), driver.verdict()) == (["x"], "verified")
    assert lines(world / "shipped") == [project.git("rev-parse", "main")]
    assert driver.call("attest")["subject"][0]["digest"]["gitCommit"] == project.git(
        "rev-parse", "main"
    )


@pytest.mark.slow
@needs("ssh-keygen")
def test_with_nobody_there_a_locked_key_is_never_waited_for(project, world, monkeypatch):
    base = project.profile(work(), LAND)
    sign_with_ssh(project, world, "locked")
    monkeypatch.setenv("SSH_ASKPASS", str(script(world / "askpass", f"touch {world}/prompted")))
    monkeypatch.setenv("SSH_ASKPASS_REQUIRE", "force")
    done = project.foundry("run", "Do it", status=5)
    assert "could not be signed" in done.stderr and not (world / "prompted").exists()
    assert project.git("rev-parse", "main") == base


@pytest.mark.slow
@needs("gpg")
@pytest.mark.parametrize("passphrase", ["", "locked"])
def test_gpg_signs_and_opens_no_window(project, world, monkeypatch, passphrase):
    project.profile(work(), LAND)
    with tempfile.TemporaryDirectory() as home:  # a socket's path must be short
        monkeypatch.setenv("GNUPGHOME", home)
        pinentry = script(world / "pinentry", f"touch {world}/prompted")
        Path(home, "gpg-agent.conf").write_text(f"pinentry-program {pinentry}\ns2k-count 65536\n")
        try:
            batch = ["gpg", "--batch", "--pinentry-mode", "loopback", "--passphrase", passphrase]
            subprocess.run(
                [*batch, "--quick-gen-key", "Test User <test@example.com>", "ed25519"], check=True
            )
            project.git("config", "commit.gpgsign", "true")
            project.foundry("run", "Do it", status=5 if passphrase else 0)
            assert project.git("show", "-s", "--format=%G?") == ("N" if passphrase else "G")
            assert not (world / "prompted").exists()
        finally:
            subprocess.run(["gpgconf", "--kill", "gpg-agent"])
