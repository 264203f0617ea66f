import msgspec
import pytest

from foundry_git.base.codec import encode
from foundry_git.base.errors import BaselineMismatch, LimitExceeded, NotFound, Usage
from foundry_git.base.ids import digest_of
from foundry_git.git.repo import Repo
from foundry_git.plan import fold
from foundry_git.plan.fold import check_plan
from foundry_git.plan.kinds import KINDS
from foundry_git.profile.resolve import resolve
from foundry_git.store.events import RunSealed
from tests.profile.sources import (
    LAND,
    STORY,
    TEST,
    WORK,
    History,
    overlay_file,
    plan_of,
    profiles,
    refusal,
)


def test_every_default_is_filled_in():
    text = profiles(*STORY, setup="make", keep=["./build/"], protect=["ship"])
    plan, blob, _ = History(text).resolve()
    assert plan.steps == (
        KINDS["work"](name="implement", kind="work", run="agent", log="none", timeout_s=3600),
        KINDS["test"](
            name="test", kind="test", run="check", log="tail", repair="implement", attempts=3
        ),
        KINDS["checkpoint"](name="review", kind="checkpoint"),
        KINDS["land"](name="land", kind="land", branch="main"),
        KINDS["publish"](name="publish", kind="publish", artifact="wheel", source="test/app.whl"),
        KINDS["effect"](name="release", kind="effect", run="ship", log="tail", secrets=("TOKEN",)),
    )
    assert (plan.setup, plan.keep, plan.protect) == ("make", ("build",), ("ship",))
    assert (blob, plan.profiles_digest) == (text.encode(), digest_of(text.encode()))
    assert (plan.profile, plan.overlay_digest, plan.baseline_ref) == ("default", None, None)


def test_a_verifier_recomputes_the_stored_plan():
    history = History(profiles(*STORY).replace("default", "other"))
    overlay = {"profile": "other", "steps": {"implement": {"env": {"A": "é"}, "timeout": "1.5m"}}}
    data = encode(history.resolve(overlay).plan)
    stored = fold.plan_of(RunSealed(1, "r", "", "", msgspec.Raw(data), digest_of(data), {}, None))
    check_plan(stored)
    assert history.resolve(overlay, profile=stored.profile).plan == stored
    assert stored.steps[0].timeout_s == 90


def test_the_base_decides_and_not_a_later_commit():
    history = History(profiles(WORK))
    base = history.tip
    history.commit(profiles(WORK, TEST))
    assert len(history.resolve(base=base).plan.steps) == 1


def test_a_repository_is_a_source(project):
    base = project.profile(WORK | {"prompt": "app.txt"})
    project.write({".foundry/profiles.toml": "not committed ["})
    options = {"story_digest": digest_of(b""), "base": base, "start_branch": None, "profile": None}
    repo = Repo(project.path)
    plan, blob, _ = resolve(repo, overlay=None, **options)
    assert plan.steps[0].prompt == "app.txt"
    for commit in ("f" * 40, project.git("rev-parse", "HEAD^{tree}")):
        with pytest.raises(BaselineMismatch):
            resolve(repo, overlay=overlay_file(pinned(commit, blob.decode())), **options)
    own = overlay_file(pinned(base, blob.decode()))
    assert resolve(repo, overlay=own, **options).plan.baseline_ref == base


def test_a_commit_without_profiles_points_to_init():
    assert "git foundry init" in refusal(None, error=NotFound)


def test_a_mistyped_profile_name_gets_a_suggestion():
    assert "did you mean 'default'" in refusal(profiles(WORK), error=NotFound, profile="defualt")


def test_the_flag_and_the_overlay_must_agree_on_the_profile():
    said = refusal(profiles(WORK), {"profile": "other"}, Usage, profile="default")
    assert "mine.toml is for profile 'other', not 'default'" in said


@pytest.mark.parametrize("start", [None, "x/{run}", "-f"])
def test_landing_needs_a_branch(start):
    said = refusal(profiles(LAND), error=Usage, start_branch=start)
    assert "--base BRANCH" in said and "`branch` key" in said
    assert plan_of(profiles(LAND | {"branch": "dev"}), start_branch=start).steps[0].branch == "dev"


def test_a_prompt_is_a_text_file_at_the_base():
    text = profiles(WORK | {"prompt": "./p.md"})
    assert History(text, {"p.md": b""}).resolve().plan.steps[0].prompt == "p.md"
    assert "step 'implement', key 'prompt': commit" in refusal(text)
    assert "p.md, line 2: not UTF-8" in refusal(History(text, {"p.md": b"a\n\xff"}))
    huge = History(text, {"p.md": b"a" * (2**20 + 1)})
    assert "key 'prompt'" in refusal(huge, error=LimitExceeded)


def test_a_missing_prompt_is_blamed_on_the_overlay_that_names_it():
    said = refusal(profiles(WORK), {"steps": {"implement": {"prompt": "p.md"}}})
    assert said.startswith("mine.toml, step 'implement', key 'prompt'")


def pinned(commit, text):
    return {"generation": 1, "baselineRef": commit, "baselineDigest": digest_of(text.encode())}


@pytest.mark.parametrize("since", [profiles(WORK, TEST), "broken [", None])
def test_a_pin_holds_whatever_was_committed_since(since):
    text = profiles(WORK)
    history = History(text)
    baseline, base = history.tip, history.commit(since)
    plan, blob, _ = history.resolve(pinned(baseline, text))
    assert (plan.baseline_ref, plan.sealed_base, blob) == (baseline, base, text.encode())
    assert [step.name for step in plan.steps] == ["implement"]


def test_a_pin_that_does_not_hold_is_refused():
    text = profiles(WORK)
    history = History(None)
    empty, first, second = history.tip, history.commit(text), history.commit(text)
    for overlay, words in [
        (pinned(first, text + "\n"), f"has the digest {digest_of(text.encode())}"),
        (pinned(second, text), "is not an ancestor"),
        (pinned("f" * 40, text), "fetch more history"),
        (pinned(empty, text), "has no file"),
    ]:
        assert words in refusal(history, overlay, BaselineMismatch, base=first)
