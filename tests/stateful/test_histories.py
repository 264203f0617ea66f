from collections import Counter

import pytest

from tests.stateful.machine import explore, replay
from tests.stateful.profiles import DEPLOYING, ON_A_FORGE, PLAIN, QUEUED, TEAM
from tests.stateful.repositories import scratch


def check(names, histories, seed, kind="plain", **options):
    ended = []
    with scratch(kind) as root:
        explore(
            root, histories=histories, seed=seed, report=ended.append, names=list(names), **options
        )
    if failed := [str(history) for history in ended if history.failure]:
        pytest.fail("\n\n".join(failed), pytrace=False)
    return sum((history.counts() for history in ended), Counter())


@pytest.mark.slow
def test_any_history_lands_only_checked_work_loses_none_and_can_be_finished():
    counts = check(PLAIN, histories=8, seed=2)
    assert counts["landings"] and counts["usages added up"]


@pytest.mark.slow
def test_any_history_of_the_queue_keeps_those_promises_and_the_order_of_effects():
    counts = check(QUEUED, histories=len(QUEUED), seed=2)
    for what in ("carried landings", "stacked landings", "step-outs", "entries in order", "merges"):
        assert counts[what], what


@pytest.mark.slow
def test_any_history_of_deploys_has_one_run_at_a_time_in_an_environment_and_none_older():
    counts = check(DEPLOYING, histories=len(DEPLOYING), seed=0, workers=True)
    for what in ("entries in order", "waits for an environment", "delays waited out"):
        assert counts[what], what


@pytest.mark.slow
def test_a_history_in_which_an_overtaken_run_is_sent_in_and_killed():
    actions = [
        ("set_profile", {"profile": "deployed-to-the-branch"}),
        ("start", START | {"verb": "seal", "place": "a shared"}),
        ("start", START | {"verb": "seal", "place": "a shared", "edits": "b.txt:end"}),
        ("overtake", {"one": "r1", "other": "r2", "clone": "b", "kill": "environment.after:1"}),
        ("go_out_of_order", IN_A),
    ]
    with scratch() as root:
        history = replay(root, actions)
    assert not history.failure, str(history)
    assert history.counts()["entries out of order"] and history.counts()["kills that fired"] == 2


@pytest.mark.slow
def test_any_history_keeps_parameters_sealed_needs_every_signer_and_does_each_key_once():
    counts = check(TEAM, histories=len(TEAM), seed=2)
    for what in ("landings signed by two", "landings with a parameter", "keys settled", "moves"):
        assert counts[what], what


@pytest.mark.slow
def test_any_history_keeps_archived_runs_verifying_and_brings_none_back():
    counts = check(["unattended"], histories=1, seed=2, tidy=True)
    assert counts["runs archived"]
    gone = {"gone": "r1", "clone": "b"}
    actions = [
        ("set_profile", {"profile": "unattended"}),
        ("start", START | {"place": "b shared"}),
        ("finish_what_is_open", {}),
        ("archive_old_runs", {"clones": "a", "kill": "archive.removed:1"}),
        ("come_back", gone | {"how": "start"}),
        ("forget_archived", gone | {"clone": "a"}),
        ("come_back", gone | {"how": "share --restore"}),
    ]
    with scratch() as root:
        history = replay(root, actions)
    assert not history.failure, str(history)
    assert history.counts()["runs forgotten"] and history.counts()["returns to a run that has gone"]


@pytest.mark.slow
def test_any_history_lands_nothing_on_a_withdrawn_approval():
    counts = check(["carried"], histories=1, seed=2, withdraw=True)
    assert counts["withdrawals"]


@pytest.mark.slow
def test_any_history_keeps_those_promises_with_two_workers():
    counts = check(["carried-signed", "rebased-then-ship"], histories=2, seed=2, workers=True)
    assert counts["drains by two workers"] and counts["landings"]


@pytest.mark.slow
def test_a_history_with_retried_work_that_is_signed_shared_rebased_and_stacked_on():
    crashing = START | {"mishap": "agent-crashes", "place": "a shared"}
    actions = [
        ("set_profile", {"profile": "signed"}),
        ("start", crashing),
        ("start", crashing | {"edits": "b.txt:end", "flags": ["--after", "r1"]}),
        ("commit", {"file": "c.txt", "where": "end"}),
    ]
    with scratch() as root:
        history = replay(root, actions)
    assert not history.failure, str(history)
    assert history.counts()["retries of work"] == history.counts()["usages added up"] == 2


@pytest.mark.slow
def test_a_history_in_a_reftable_sha256_repository():
    assert check(["two-sign"], histories=1, seed=2, kind="reftable-sha256")["landings"]


@pytest.mark.slow
def test_any_history_takes_each_review_once_and_keeps_what_teammates_push():
    counts = check(ON_A_FORGE, histories=2, seed=1)
    assert counts["merges"] and counts["pushes taken in"] + counts["reviews taken"]


@pytest.mark.slow
def test_a_history_in_which_teammates_push_while_a_revision_waits_for_its_signature():
    def pushing(what):
        return "push_to_pull_request", {"run": "r1", "what": what}

    follow, sign = ("follow_pull_request", IN_A), ("approve", IN_A | {"sign": True})
    actions = [
        ("set_profile", {"profile": "approved-and-followed"}),
        ("line_up", {"edits": "a.txt:end", "place": "a shared"}),
        ("open_or_update_pull_request", IN_A | {"flags": ""}),
        *(("ask_for_changes", {"run": "r1"}), follow),
        ("commit", {"file": "c.txt", "where": "end"}),
        *(pushing("a.txt"), pushing("main"), ("follow_pull_request", IN_A | {"clone": "b"})),
        *(follow, sign, follow, pushing("a file")),
        ("merge_pull_request", {"run": "r1", "way": "rebase"}),
    ]
    with scratch() as root:
        history = replay(root, actions)
    assert not history.failure, str(history)
    for what in ("conflicts", "pull requests updated", "pushes taken in", "landings"):
        assert history.counts()[what], what


START = {"edits": "a.txt:end", "verb": "run", "place": "a"}
IN_A = {"run": "r1", "clone": "a"}
#: By what went wrong: a profile, and a history that the machine found with it.
FOUND = {
    "run --from built nothing": ("pack-then-ship", [("start", START | {"source": "main"})]),
    "amend skipped an unfinished build": (
        "compile-then-publish",
        [
            ("start", START | {"verb": "seal", "source": "main"}),
            ("resume", IN_A | {"flags": "", "kill": "worktree.*:1"}),
            ("edit_by_hand", IN_A | {"edits": "b.txt:end", "mend": True}),
            ("amend_run", {"checkout": "r1 a", "flags": ""}),
        ],
    ),
    "a fork's conflict went to a build": (
        "pack-then-publish",
        [
            ("start", START | {"source": "main"}),
            ("commit", {"file": "a.txt", "where": "end"}),
            ("fork", IN_A | {"flags": "--replace", "step": None}),
        ],
    ),
    "a fork of a landed run shipped its old build": (
        "pack-then-ship",
        [
            ("start", START),
            ("resume", IN_A | {"flags": "--runner ci"}),
            ("commit", {"file": "c.txt", "where": "end"}),
            ("fork", IN_A | {"flags": "--repeat-effects", "step": 4}),
        ],
    ),
    "a merge onto a newer profile shipped under the old one": (
        "followed",
        [
            ("start", START | {"place": "a shared"}),
            ("change_test", {}),
            ("push_to_pull_request", {"run": "r1", "what": "main"}),
            ("merge_pull_request", {"run": "r1", "way": "rebase"}),
        ],
    ),
    "a merge after main dropped the base left no way on": (
        "followed",
        [
            ("start", START | {"place": "b shared"}),
            ("commit", {"file": "b.txt", "where": "title"}),
            ("rebase", IN_A),
            ("resume", IN_A | {"flags": ""}),
            ("reset", {}),
            ("merge_pull_request", {"run": "r1", "way": "squash"}),
        ],
    ),
    "going back lost a person's message": (
        "pack-then-ship",
        [("start", START), ("reword", IN_A), ("fork", IN_A | {"flags": "--replace", "step": 1})],
    ),
    **{
        f"a rebased fork shipped an old build ({file})": (
            "pack-then-ship",
            [
                ("start", START),
                ("fork", IN_A | {"flags": "--replace", "step": None}),
                ("commit", {"file": file, "where": "end"}),
            ],
        )
        for file in ("a.txt", "b.txt")
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FOUND)
def test_a_history_that_once_failed(fault):
    profile, actions = FOUND[fault]
    with scratch() as root:
        history = replay(root, [("set_profile", {"profile": profile}), *actions])
    assert not history.failure, str(history)
