"""The gate believes Git's objects, not what the events say of them."""

import msgspec
import pytest
from msgspec.structs import replace

from foundry_git.base import codec
from foundry_git.base.errors import GateFailed
from foundry_git.base.ids import digest_of
from foundry_git.git.repo import Repo
from foundry_git.lineage.evidence import check_evidence, read_test_result
from foundry_git.lineage.protected_paths import protected_changes
from foundry_git.plan.fold import FOLD
from foundry_git.store.journal import Journal


@pytest.fixture
def passing(world):
    repo = Repo(world.path)
    state = Journal(repo.objects, "fix", world.oid("refs/foundry/runs/fix")).replay(FOLD)
    state.head.landing = msgspec.structs.replace(state.head.landing, is_done=False)
    check_evidence(repo, state, "land")
    return repo, state


@pytest.mark.parametrize(
    "change",
    [
        {"exit_code": 1},
        {"failure": "it changed a tracked file"},
        {"command": "true"},
        {"tree": "1" * 40},
        {"step": "another"},
        {"plan_digest": digest_of(b"another")},
        {"outputs": None},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_intact_result_must_be_a_pass_of_this_test_on_this_tree(passing, change):
    repo, state = passing
    data = codec.encode(replace(read_test_result(repo, state, "test"), **change))
    done = state.head.steps["test"]
    done.test_result, done.test_result_digest = repo.objects.write_blob(data), digest_of(data)
    with pytest.raises(GateFailed, match="is not a pass"):
        check_evidence(repo, state, "land")


@pytest.mark.parametrize(
    "made_of", [("base", "base"), ("fixed", "weak"), ("fixed", "base", "weak")]
)
def test_the_candidate_must_be_the_recorded_tree_on_the_base_alone(world, passing, made_of):
    repo, state = passing
    state.head.candidate = world.craft(*made_of)
    with pytest.raises(GateFailed, match="not the recorded tree on the recorded base"):
        check_evidence(repo, state, "land")


def test_no_exclusion_or_spelling_unprotects_the_foundry_folder(world, passing):
    repo, state = passing
    state.head.candidate = world.commit({".Foundry/allowed_signers": "x", "app.txt": "two\n"})
    state.plan = replace(state.plan, protect=("app.txt", ":(exclude,icase).foundry"))
    assert protected_changes(repo, state) == [".Foundry/allowed_signers", "app.txt"]
