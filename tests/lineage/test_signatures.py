import shutil
import subprocess
import tempfile

import pytest
from msgspec.structs import replace

from foundry_git.base.errors import Usage
from foundry_git.base.ids import digest_of
from foundry_git.git.repo import Repo
from foundry_git.lineage import signatures
from foundry_git.plan.kinds.checkpoint import CheckpointApproved
from tests.helpers import wait_for
from tests.lineage.support import LAND, RUNS, SIGNED, TEST, WORK
from tests.outside_programs import needs

REQUEST = digest_of(b"a request")
UNSIGNED = "is not signed by anyone in the trusted branch's"


def sign(world, request, key):
    world.git("config", "user.signingkey", key)
    return signatures.sign(Repo(world.path), request)


def signer(world, signature):
    found, _ = signatures.identify(Repo(world.path), signature, REQUEST, world.oid("HEAD"))
    return found and found.name


@pytest.mark.slow
def test_a_listed_signer_is_named_and_accepted(signed):
    assert signed.verdict("fixed").chain.approvals[0].signer == "listed@example.com"
    signed.guard().accepted("main", RUNS)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["unlisted key", "another request", "another namespace", "junk"])
def test_a_forged_approval_is_refused(signed, fault):
    def forge(fact):
        command = ["ssh-keygen", "-Y", "sign", "-n", "git", "-f", signed.key("listed")]
        forgeries = {
            "unlisted key": lambda: sign(signed, fact.request, "../stranger"),
            "another request": lambda: sign(signed, REQUEST, "../listed"),
            "another namespace": lambda: signed.execute(*command, input=fact.request).stdout,
            "junk": lambda: "Good signature",
        }
        return replace(fact, signature=forgeries[fault]())

    signed.alter("fix", CheckpointApproved, forge)
    signed.guard().refused("main", RUNS, saying=UNSIGNED)


@pytest.mark.slow
def test_a_push_cannot_add_its_own_signer(signed):
    signed.commit({".foundry/allowed_signers": signed.signer_line("stranger")})
    signed.git("config", "user.signingkey", "../stranger")
    signed.land("mine", approving=["--sign"])
    signed.guard().refused("main", RUNS, saying=UNSIGNED)
    assert UNSIGNED in signed.verdict("origin/main..main").reason


@pytest.mark.slow
def test_a_push_cannot_drop_the_signed_checkpoint_for_itself(signed):
    signed.profile(WORK, TEST, LAND)
    signed.json("run", "Mine")
    signed.guard().refused("main", RUNS, saying="must be pushed first")


@pytest.mark.slow
def test_a_changed_profile_may_arrive_with_a_run_that_a_listed_key_approved(signed):
    signed.profile(WORK, TEST | {"timeout": "5m"}, SIGNED, LAND)
    signed.land("next", approving=["--sign"])
    signed.guard().accepted("main", RUNS)


@pytest.mark.slow
def test_a_profile_that_was_never_signed_may_arrive_changed_but_not_renamed(signed):
    before = signed.profile(WORK, LAND)
    signed.administer()
    text = signed.git("show", "HEAD:.foundry/profiles.toml")
    signed.commit({".foundry/profiles.toml": f"{text}\n[profiles.default]\nkeep = ['x']\n"})
    signed.json("run", "Changed")
    assert signed.verdict(f"{before}..").verdict == "verified"
    signed.commit({".foundry/profiles.toml": text.replace("default", "mine")})
    signed.json("run", "Renamed", "--profile", "mine")
    assert "must be pushed first" in signed.verdict(f"{before}..").reason


@pytest.mark.slow
def test_a_later_pull_does_not_undo_a_new_signers_approval(signed):
    stale = signed.craft("base", "base")
    signed.commit({".foundry/allowed_signers": signed.signer_line("stranger")})
    signed.git("config", "user.signingkey", "../stranger")
    landed = signed.land("next", approving=["--sign"])["candidate"]
    signed.administer(signed.craft(landed, stale, landed))
    assert signed.verdict(landed).verdict == "verified"
    signed.administer(signed.craft("base", stale, landed))  # this branch never listed that key
    assert UNSIGNED in signed.verdict(landed).reason


def test_a_machine_without_ssh_keygen_gives_no_verdict(signed, monkeypatch, tmp_path):
    (tmp_path / "git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Usage, match="need ssh-keygen"):
        signed.verdict("fixed")


@pytest.mark.slow
def test_approve_and_the_gate_take_only_a_signer_who_is_listed_now(signed):
    approve = ("approve", "next", "--request", signed.ask("next")["request"]["digest"])
    assert "--sign" in signed.error(*approve)["hint"]
    signed.git("config", "user.signingkey", "../stranger")
    assert "your key is not in" in signed.error(*approve, "--sign")["message"]
    signed.git("config", "user.signingkey", "../listed.pub")
    signed.json(*approve, "--sign")
    revoked = signed.commit({".foundry/allowed_signers": signed.signer_line("stranger")})
    signed.administer()
    assert UNSIGNED in signed.error("resume", "next")["message"]
    assert signed.oid("main") == revoked
    assert signed.verdict("fixed").verdict == "verified"  # it landed while its signer was listed


def test_the_signers_file_may_be_saved_by_any_editor(signed):
    line = signed.signer_line("listed").strip()
    signed.commit({".foundry/allowed_signers": f"\ufeff{line}\r\n\r\n# Рецензенты\r\n"})
    assert signer(signed, sign(signed, REQUEST, "../listed")) == "listed@example.com"


@pytest.mark.parametrize("option", ['namespaces="git"', 'valid-before="20200101"'])
def test_the_limits_on_a_listed_key_hold(signed, option):
    line = signed.signer_line("listed").replace(" ", f" {option} ", 1)
    signed.commit({".foundry/allowed_signers": line})
    assert signer(signed, sign(signed, REQUEST, "../listed")) is None


@needs("ssh-agent", "ssh-add")
def test_a_key_that_only_an_agent_holds_can_sign(signed, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        monkeypatch.setenv("SSH_AUTH_SOCK", f"{folder}/agent")
        command = ["ssh-agent", "-D", "-a", f"{folder}/agent"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as agent:
            try:
                wait_for(lambda: not signed.execute("ssh-add", signed.key("listed")).returncode)
                signed.key("listed").unlink()
                literal = "key::" + signed.key("listed.pub").read_text().strip()
                assert signer(signed, sign(signed, REQUEST, literal)) == "listed@example.com"
            finally:
                agent.terminate()


@pytest.mark.parametrize(
    ("key", "cause"),
    [("", "not set"), ("3AA5C34371567BD2", "not an SSH key"), ("app.txt", "failed")],
)
def test_a_key_that_cannot_sign_is_a_wrong_call(signed, key, cause):
    with pytest.raises(Usage, match=cause) as refusal:
        sign(signed, REQUEST, key)
    assert "foundry.signingKey" in refusal.value.hint and "user." not in refusal.value.hint


def test_the_key_for_approvals_leaves_the_key_for_commits_alone(signed):
    signed.git("config", "foundry.signingKey", "../listed")
    assert signer(signed, sign(signed, REQUEST, "3AA5C34371567BD2")) == "listed@example.com"
