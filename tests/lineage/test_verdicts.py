import pytest
from msgspec import Raw
from msgspec.structs import replace

from foundry_git.base import codec
from foundry_git.base.ids import digest_of
from foundry_git.git.repo import Repo
from foundry_git.plan.fold import plan_of
from foundry_git.plan.kinds.land import RunMerged
from foundry_git.plan.kinds.publish import PredecessorSet
from foundry_git.plan.kinds.work import WorkFinished
from foundry_git.store.events import EffectReserved, RunFinished
from tests.helpers import step
from tests.lineage.support import LAND, REVIEW, STEPS, TEST, WORK

PULL_REQUEST = step("land", "land", branch="foundry/{run}", mergedInto="main")


def moved_squash(world, candidate="fixed", *, message="Squashed"):
    """Main moves on from `base`, and then takes the candidate's change."""
    world.git("reset", "-q", "--hard", f"{candidate}^")
    world.commit({"later.txt": "later\n"})
    world.git("cherry-pick", "-n", candidate)
    world.git("commit", "-qm", message)
    return world.oid("HEAD")


def test_a_squash_that_kept_the_tree_and_lost_the_trailers_is_verified(world):
    finding = world.verdict(world.craft("fixed", "base"))
    assert (finding.verdict, finding.run) == ("verified", "fix")


@pytest.mark.parametrize("keeps_trailers", [False, True])
def test_a_squash_onto_a_moved_main_is_an_untested_merge(world, keeps_trailers):
    message = world.message("fixed") if keeps_trailers else "Squashed"
    finding = world.verdict(moved_squash(world, message=message))
    assert (finding.verdict, finding.run) == ("untested-merge", "fix")
    assert finding.refused == keeps_trailers


def test_one_changed_byte_breaks_a_commit_though_its_patch_id_is_the_same(world):
    world.write({"change.txt": "fix \n"})
    world.git("commit", "-qa", "--amend", "--no-edit")
    assert world.verdict("HEAD").verdict == "broken"


@pytest.mark.parametrize(
    ("message", "verdict"),
    [
        ("S\n\nfoundry-run : fix\r\n", "broken"),
        ("S\n\nFoundry-Run: fix\n\nAnd then more text\n", "broken"),
        ("S\n\nFoundry-Run: ../../heads/main\n", "broken"),
        ("S\n\nFoundry-Run:\n", "broken"),
        ("S\n\nFoundry-Run: absent\n", "unknown"),
        ("Foundry-Run: fix\n", "unclaimed"),
        ("S\n\nAn example:\n\n    Foundry-Run: fix\n", "unclaimed"),
    ],
)
def test_a_claim_is_a_trailer_line_anywhere_in_the_body(world, message, verdict):
    world.commit({"other.txt": "x"})
    assert world.verdict(world.craft("HEAD", "fixed", message=message)).verdict == verdict


def test_every_run_and_the_plan_that_a_commit_names_must_support_it(world):
    two = world.craft("fixed", "base", message="S\n\nFoundry-Run: fix\nFoundry-Run: absent\n")
    assert world.verdict(two).verdict == "unknown"
    plan = world.craft("fixed", "base", message="S\n\nFoundry-Run: fix\nFoundry-Plan: blake3:0\n")
    assert "names another plan" in world.verdict(plan).reason
    root = world.craft("fixed", message=world.message("fixed"))
    assert world.verdict(root).verdict == "broken"


@pytest.mark.slow
def test_of_two_runs_with_one_tree_only_the_approved_one_supports_a_commit(world):
    world.git("reset", "-q", "--hard", "base")
    world.write({"same.toml": 'generation = 2\n[steps.implement]\nrun = "echo fix > change.txt"\n'})
    twin = world.ask("a-twin", "--overlay", "same.toml")
    assert twin["tree"] == world.oid("fixed^{tree}")
    assert world.verdict(twin["candidate"]).verdict == "broken"
    assert world.verdict(world.craft("fixed", "base")).run == "fix"
    world.git("update-ref", "-d", "refs/foundry/runs/fix")
    finding = world.verdict(world.craft("fixed", "base"))
    assert finding.verdict == "unclaimed" and "not approved" in finding.reason


def test_a_false_lead_verifies_nothing_and_hides_nothing(world):
    tip, other = "refs/foundry/runs/fix", world.commit({"other.txt": "x"})
    position = world.message(tip).partition("Foundry-Candidate")[0]
    for name, commit in (("lie", other), ("a-hole", "1" * 40)):
        lead = f"Foundry-Candidate: {world.oid('fixed')} {commit} {world.oid('HEAD^{tree}')}\n"
        lying = world.craft(tip, f"{tip}^", message=position + lead)
        world.git("update-ref", f"refs/foundry/runs/{name}", lying)
    world.git("update-ref", "refs/foundry/runs/junk", world.oid("HEAD:other.txt"))
    assert world.verdict(other).verdict == "unclaimed"
    assert world.verdict(moved_squash(world)).verdict == "untested-merge"


@pytest.mark.slow
def test_a_run_without_a_profile_verifies_nothing(world):
    world.json("create", "Mine", "--id", "mine")
    world.json("finish", "mine", "--token", world.json("lease", "acquire", "mine")["token"])
    finding = world.verdict(world.craft("main", "main", message="S\n\nFoundry-Run: mine\n"))
    assert finding.verdict == "broken" and "verifies nothing" in finding.reason
    assert world.error("attest", "mine")["code"] == "GATE_FAILED"


def test_a_plan_that_drops_the_profiles_checks_is_broken(world):
    (_, sealed), *facts = world.facts("fix")
    plan = plan_of(sealed)
    data = codec.encode(replace(plan, steps=(plan.step("implement"), plan.step("land"))))
    files = sealed.files | {"plan.json": Repo(world.path).objects.write_blob(data)}
    sealed = replace(sealed, plan=Raw(data), plan_digest=digest_of(data), files=files)
    done = next(i for i, (_, fact) in enumerate(facts) if isinstance(fact, WorkFinished))
    kept = [pair for pair in facts[: done + 1] if not isinstance(pair[1], PredecessorSet)]
    request = digest_of(codec.encode([sealed.plan_digest, "land", facts[done][1].tree]))
    world.forge("fix", [(0, sealed), *kept, (1, EffectReserved("land", request))])
    finding = world.verdict(world.craft("fixed", "base", message="S\n\nFoundry-Run: fix\n"))
    assert finding.verdict == "broken" and "does not follow from the committed" in finding.reason


@pytest.mark.slow
def test_a_run_with_no_land_step_counts_once_it_has_succeeded(world):
    world.profile(WORK, TEST, REVIEW)
    run = world.ask("check")
    assert world.verdict(run["candidate"]).verdict == "broken"
    world.approve("check", "--resume")
    assert world.verdict(run["candidate"]).verdict == "verified"


@pytest.mark.slow
def test_a_merge_with_another_tree_is_verified_once_it_is_tested_and_approved_again(world):
    world.profile(WORK, TEST, REVIEW, PULL_REQUEST)
    run = world.ask("pr")
    world.json("approve", "pr", "--request", run["request"]["digest"], "--resume", status=3)
    merged = moved_squash(world, run["candidate"], message=world.message(run["candidate"]))
    assert world.verdict(merged).verdict == "untested-merge"
    request = world.json("resume", "pr", status=3)["request"]["digest"]
    assert world.verdict(merged).verdict == "untested-merge"
    world.json("approve", "pr", "--request", request, "--resume")
    assert world.verdict(merged).verdict == "verified"
    assert world.verdict(run["candidate"]).verdict == "verified"


@pytest.mark.slow
def test_a_recorded_merge_cannot_carry_an_approval_onto_later_work(world):
    world.profile(WORK, TEST, REVIEW, PULL_REQUEST)
    run = world.ask("pr")
    world.json("approve", "pr", "--request", run["request"]["digest"], "--resume", status=3)
    later = world.commit({"later.txt": "later\n"})
    revert = world.craft(run["candidate"], later, message=world.message(run["candidate"]))
    facts = world.facts("pr")[:-1]  # less the release of the lease
    token, merged = facts[-1][0], RunMerged(later, revert, run["tree"])
    world.forge("pr", [*facts, (token, merged), (token, RunFinished("succeeded"))])
    finding = world.verdict(revert)
    assert finding.verdict == "broken" and "approved this tree on" in finding.reason


def pinned_run(world, baseline):
    digest = digest_of(world.git("show", f"{baseline}:.foundry/profiles.toml").encode() + b"\n")
    pin = f'baselineRef = "{world.oid(baseline)}"\nbaselineDigest = "{digest}"\n'
    world.write({"pin.toml": f"generation = 1\n{pin}"})
    return world.json("run", "Pinned", "--overlay", "pin.toml")["candidate"]


@pytest.mark.slow
@pytest.mark.parametrize(("allowed", "verdict"), [(False, "broken"), (True, "verified")])
def test_an_overlay_may_pin_an_older_profile_only_if_the_policy_says_so(world, allowed, verdict):
    world.profile(*STEPS, verify={"pinnedOverlays": allowed})
    assert world.verdict(pinned_run(world, "weak")).verdict == verdict


@pytest.mark.slow
def test_a_pin_cannot_reach_a_profile_that_only_a_second_parent_had(world):
    main = world.profile(*STEPS, verify={"pinnedOverlays": True})
    smuggled = world.profile(WORK | {"name": "sneak"}, LAND)
    world.git("reset", "-q", "--hard", world.craft(main, main, smuggled))
    assert world.verdict(pinned_run(world, smuggled)).verdict == "broken"
