"""What a protected branch has accepted keeps its verdict. What is about to land is judged now."""

from datetime import UTC, datetime, timedelta

import pytest

from foundry_git import FoundryError, Store
from foundry_git.git.repo import Repo
from foundry_git.lineage import protected_branches
from foundry_git.lineage.gate import check_approvals
from foundry_git.lineage.push_check import Push, Update
from foundry_git.lineage.signatures import SignatureRefused
from foundry_git.plan.fold import FOLD
from foundry_git.store.journal import Journal
from tests.helpers import step
from tests.lineage.support import LAND, RUNS, SIGNED, TEST, WORK

SIGNERS = ".foundry/allowed_signers"
UNSIGNED = "is not signed by anyone in the trusted branch's"
BRANCHES = {"branches": ["main", "stable"]}
DEPLOY = step("deploy", "effect", run="true", runner="deployer")
NOW = datetime.now(UTC)
TOMORROW = f"{NOW + timedelta(days=1):%Y%m%d%H%M%S}"


@pytest.fixture
def next_week(monkeypatch):
    """Call this to move the clock of the checks that run in the test's own process."""

    class Later(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(days=7)

    return lambda: monkeypatch.setattr(protected_branches, "datetime", Later)


def limited(world, option):
    return world.signer_line("listed").replace(" ", f" {option} ", 1)


def replace_signer(world):
    return world.commit({SIGNERS: world.signer_line("stranger")}, "The signer has left")


def only(world, revisions, commit):
    return next(found.verdict for found in world.verdicts(revisions) if found.oid == commit)


def hotfix_on(world, branch, **policy):
    """Land a hotfix on the server's `branch`. Then its signer leaves main."""
    world.profile(WORK, TEST, SIGNED, LAND, verify=BRANCHES | policy)
    world.administer()
    world.git("switch", "-qc", branch)
    hotfix = world.land("hotfix", approving=["--sign"])["candidate"]
    world.accepted(branch, RUNS)
    world.git("switch", "-q", "main")
    replace_signer(world)
    world.administer()
    return hotfix


@pytest.mark.slow
def test_a_range_gives_the_verdict_that_the_commit_has_alone(signed):
    root = signed.git("rev-list", "--max-parents=0", "main")
    replace_signer(signed)
    signed.accepted("main", RUNS)
    assert only(signed, f"{root}..main", signed.oid("fixed")) == "verified"
    clone = signed.clone("ci", "--depth=1")
    found = clone.json("verify", "HEAD~3..HEAD", "--remote", "origin")["commits"]
    assert [commit["verdict"] for commit in found] == ["unclaimed", "verified", "unclaimed"]


def test_a_range_asks_of_each_commit_what_the_policy_asked_then(world):
    world.profile(WORK, LAND, verify={"require": "all"})
    world.commit({"by-hand.txt": "x"})
    assert [found.refused for found in world.verdicts("weak..main")] == [True] + [False] * 3


@pytest.mark.slow
def test_a_hotfix_is_merged_onward_after_its_signer_has_left(signed):
    hotfix = hotfix_on(signed, "stable")
    signed.git("merge", "-q", "--no-edit", "stable")
    assert only(signed, "origin/main..main", hotfix) == "verified"
    signed.guard().accepted("main")
    assert signed.verdict(hotfix).verdict == only(signed, "base..main", hotfix) == "verified"
    assert signed.clone("ci", "--depth=1").json("verify", "HEAD^..HEAD", "--remote", "origin")
    signed.accepted("stable:master")  # a protected branch that is new
    assert signed.json("attest", "hotfix") and signed.json("gate", "hotfix")


@pytest.mark.slow
@pytest.mark.parametrize("branch", ["wip", "master"])
def test_a_push_to_an_unprotected_branch_does_not_keep_a_removed_key(signed, branch):
    hotfix = hotfix_on(signed, branch, branches=["main", "master", "stable"])
    signed.git("merge", "-q", "--no-edit", branch)
    assert only(signed, "origin/main..main", hotfix) == "broken"
    signed.guard().refused("main", saying=UNSIGNED)
    signed.administer()
    assert signed.verdict(hotfix).verdict == "broken"


@pytest.mark.slow
def test_a_default_branch_that_is_not_protected_accepts_nothing_for_another(signed):
    signed.profile(WORK, TEST, SIGNED, LAND, verify={"branches": ["stable"]})
    signed.git("branch", "stable")
    signed.land("next", approving=["--sign"])
    signed.accepted("main", RUNS)
    signed.git("switch", "-q", "stable")
    replace_signer(signed)
    signed.administer("stable", "stable")
    signed.git("merge", "-q", "--no-edit", "main")
    assert only(signed, "origin/stable..stable", signed.oid("main")) == "broken"
    signed.guard().refused("stable", saying=UNSIGNED)


@pytest.mark.slow
def test_a_merge_into_a_stale_branch_does_not_get_a_removed_key_onto_mains_own_line(signed):
    stale = signed.profile(WORK, TEST, SIGNED, LAND, verify=BRANCHES | {"require": "all"})
    tip = replace_signer(signed)
    signed.git("switch", "-qc", "side")
    signed.git("branch", "-f", "main", stale)
    request = signed.ask("late")["request"]["digest"]
    signed.json("approve", "late", "--request", request, "--sign")
    signed.json("resume", "late", status=None)
    late = signed.json("status", "late", status=None)["candidate"]
    signed.administer(tip)
    signed.administer(signed.craft(stale, stale, late), "stable")
    signed.accepted(RUNS)
    assert signed.verdicts(f"{tip}..{late}")[0].refused
    signed.guard().refused(f"{late}:main", saying="is broken")


@pytest.mark.slow
def test_a_pull_does_not_change_a_verdict_though_the_signers_changed_after_it(signed):
    stale = signed.craft("base", "base")
    replace_signer(signed)
    signed.git("config", "user.signingkey", "../stranger")
    landed = signed.land("next", approving=["--sign"])["candidate"]
    later = signed.commit({SIGNERS: "# nobody\n"})
    signed.administer(signed.craft(later, stale, later))
    assert signed.verdict(landed).verdict == "verified"


@pytest.mark.slow
def test_commits_that_upstream_accepted_may_be_pushed_to_a_fork(signed):
    root = signed.git("rev-list", "--max-parents=0", "main")
    signed.accepted("main", RUNS)
    signed.git("init", "-q", "--bare", "../fork.git")
    signed.git("remote", "add", "fork", "../fork.git")
    signed.git("push", "-q", "fork", f"{root}:refs/heads/main")
    signed.git("branch", "-q", "--set-upstream-to=origin/main")
    signed.guard().git("push", "-q", "fork", "main")


def expiring(world, kind):
    """List a key, or an authority for a certificate, that is valid until tomorrow."""
    line = limited(world, f'valid-before="{TOMORROW}"')
    if kind == "certificate":
        flags = ("-I", "id", "-n", "listed@example.com", "-V", "-1d:+1d", "../listed.pub")
        world.execute("ssh-keygen", "-qs", "../stranger", *flags, check=True)
        world.git("config", "user.signingkey", "../listed-cert.pub")
        line = f"*@example.com cert-authority {world.key('stranger.pub').read_text()}"
    world.commit({SIGNERS: line})
    world.administer()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["key", "certificate"])
def test_an_expiry_ends_no_approval_that_had_landed(signed, next_week, kind):
    expiring(signed, kind)
    landed = signed.land("next", approving=["--sign"])["candidate"]
    signed.accepted("main", RUNS)
    next_week()
    with Store.open(signed.path) as store:
        for _ in ("live", "archived"):
            assert signed.verdict(landed).verdict == only(signed, "base..", landed) == "verified"
            assert store.attest("next") and store.gate("next")
            signed.json("archive", "next")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["key", "certificate"])
def test_an_expired_key_lands_nothing_though_it_approved_in_time(signed, next_week, kind):
    expiring(signed, kind)
    tip = signed.oid("main")
    landed = signed.land("unpushed", approving=["--sign"])["candidate"]
    request = signed.ask("next")["request"]["digest"]
    signed.json("approve", "next", "--request", request, "--sign")
    signed.accepted("main:wip", RUNS)
    next_week()
    with Store.open(signed.path) as store, pytest.raises(FoundryError, match="does not count"):
        store.resume("next")
    assert signed.oid("main") == landed
    assert signed.verdict("origin/main..main").verdict == "broken"
    for repo, remote in ((signed, "origin"), (signed.server, None)):
        update = Update("refs/heads/main", tip, landed)
        (refusal,) = Push(Repo(repo.path, is_git_dir=not remote), [update], remote).refusals()
        assert UNSIGNED in refusal.reason


def test_an_event_cannot_be_dated_back_past_the_commits_parent(signed, monkeypatch):
    repo, long_ago = Repo(signed.path), datetime(2001, 1, 1, tzinfo=UTC)
    assert protected_branches.Standing(None).time_for(repo, long_ago) >= NOW
    for year, counts in ((2010, 2010), (2000, 2001), (2099, 2001)):
        monkeypatch.setenv("GIT_COMMITTER_DATE", f"{year}-06-01T00:00:00Z")
        parent = signed.craft("base", "base")
        assert protected_branches.Standing(parent, parent).time_for(repo, long_ago).year == counts


@pytest.mark.slow
def test_the_steps_after_a_landing_go_on_when_its_signer_has_left(signed):
    signed.profile(WORK, SIGNED, LAND, DEPLOY)
    request = signed.ask("next")["request"]["digest"]
    signed.json("approve", "next", "--request", request, "--sign", "--resume", status=3)
    replace_signer(signed)
    assert signed.json("resume", "next", "--runner", "deployer")["status"] == "succeeded"


@pytest.mark.slow
@pytest.mark.parametrize("case", ["after landing", "no change", "unprotected"])
def test_an_approval_that_did_not_land_needs_a_key_that_is_listed_now(signed, case):
    steps = {
        "after landing": (WORK, LAND, SIGNED),
        "no change": (SIGNED,),
        "unprotected": (WORK, SIGNED, LAND | {"branch": "wip"}),
    }
    signed.profile(*steps[case], DEPLOY)
    signed.git("branch", "wip")
    request = signed.ask("next")["request"]["digest"]
    signed.json("approve", "next", "--request", request, "--sign", "--resume", status=3)
    replace_signer(signed)
    assert UNSIGNED in signed.error("resume", "next", "--runner", "deployer")["message"]


@pytest.mark.slow
def test_a_journal_cannot_claim_a_commit_that_does_not_name_its_run(signed):
    repo = Repo(signed.path)
    state = Journal(repo.objects, "fix", signed.oid("refs/foundry/runs/fix")).replay(FOLD)
    tip = replace_signer(signed)
    check_approvals(repo, None, state, None, lambda: tip)
    state.head.id = "another"
    with pytest.raises(SignatureRefused):
        check_approvals(repo, None, state, None, lambda: tip)


@pytest.mark.slow
def test_gate_and_attest_take_a_release_whose_signer_came_later_and_has_left(signed, monkeypatch):
    signed.profile(SIGNED)
    request = signed.ask("release")["request"]["digest"]
    replace_signer(signed)
    signed.git("config", "user.signingkey", "../stranger")
    signed.json("approve", "release", "--request", request, "--sign", "--resume")
    monkeypatch.setenv("GIT_COMMITTER_DATE", f"{NOW + timedelta(days=1):%Y-%m-%dT%H:%M:%SZ}")
    signed.commit({SIGNERS: "# nobody\n"})
    assert signed.json("gate", "release") and signed.json("attest", "release")


@pytest.mark.slow
def test_gits_revocation_file_ends_approvals_everywhere(signed):
    request = signed.ask("next")["request"]["digest"]
    for repo in (signed, signed.server):
        repo.git("config", "gpg.ssh.revocationFile", signed.key("revoked"))
    assert "does not exist" in signed.foundry("verify", "fixed").stderr
    for text in ("", signed.key("stranger.pub").read_text()):
        signed.key("revoked").write_text(text)
        assert signed.verdict("fixed").verdict == "verified"
    signed.execute("ssh-keygen", "-kf", "../revoked", "../listed.pub", check=True)
    approve = ("approve", "next", "--request", request, "--sign")
    for command in (("verify", "fixed"), ("gate", "fix"), ("attest", "fix"), approve):
        assert "gpg.ssh.revocationFile" in signed.error(*command)["message"]
    signed.guard().refused("main", RUNS, saying="gpg.ssh.revocationFile")


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ('namespaces="git"', "git-foundry-approval"),
        ('valid-before="20200101"', "valid-before"),
        ('valid-after="20990101"', "valid-after"),
    ],
)
def test_a_refusal_names_the_limit_on_a_listed_key(signed, option, cause):
    request = signed.ask("next")["request"]["digest"]
    signed.commit({SIGNERS: limited(signed, option)})
    assert cause in signed.error("approve", "next", "--request", request, "--sign")["message"]


def test_a_date_in_the_signers_file_means_the_same_in_every_time_zone(signed, monkeypatch):
    soon = f"{datetime.now(UTC) + timedelta(hours=2):%Y%m%d%H%M}"
    signed.commit({SIGNERS: limited(signed, f'valid-before="{soon}"')})
    monkeypatch.setenv("TZ", "JST-9")
    assert signed.land("next", approving=["--sign"])["status"] == "succeeded"
