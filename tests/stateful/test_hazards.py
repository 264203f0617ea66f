"""Histories with hazards. Each fault is found when the guard against it is taken out."""

import pytest

from foundry_git.engine.supervisor_client import Supervisors
from foundry_git.plan.plan import Plan
from foundry_git.secrets import credentials, masking
from foundry_git.secrets.secrets import Secrets
from foundry_git.workspace import index, saved_work
from foundry_git.workspace.kept_paths import KeptPaths
from tests.stateful.machine import replay
from tests.stateful.repositories import scratch
from tests.stateful.test_histories import check

SUPERVISE = Supervisors.run


def without_sh_e(self, words, **options):
    return SUPERVISE(self, ["-c" if word == "-ec" else word for word in words], **options)


def slip(name, place="a"):
    return "start_with_a_slip", {"slip": name, "place": place}


def start(edits, place):
    return "start", {"edits": edits, "verb": "run", "place": place}


SHARED, LANDED = start("a.txt:end", "a shared"), ("land_a_change", {})
NO_SEARCH = Secrets, "in_change", lambda *_: []
ONE_RECIPE = KeptPaths, "_setup_files", lambda _: ["the same"]
NO_SH_E = Supervisors, "run", without_sh_e
#: By fault: the guard and what takes its place, a history that needs it, and what is then found.
FAULTS = {
    "a declared secret is printed": (
        (Secrets, "masker", lambda _, **__: masking.Masker([])),
        [SHARED],
        "secret pushed",
    ),
    "another profile's secret reaches a step": (
        (Secrets, "names", property(lambda self: self._plan.secrets)),
        [SHARED],
        "secret not withheld",
    ),
    "the shell's token is printed": (
        (credentials, "in_variables", lambda *_: []),
        [SHARED],
        "secret pushed: SERVICE_TOKEN",
    ),
    "a secret is printed in base64": (
        (masking, "_base64_forms", lambda _: []),
        [SHARED],
        "in base64",
    ),
    "a secret is printed in a URL": (
        (masking, "_forms", lambda value, _: [value]),
        [SHARED],
        "in a URL",
    ),
    **{
        name: (NO_SEARCH, [slip(name, "a shared")], "secret pushed")
        for name in ("agent-writes-secret", "agent-encodes-secret", "agent-tells-secret")
    },
    "a landing overwrites an ignored folder": (
        (index, "refuse_to_overwrite", lambda *_: None),
        [("start_with_a_folder_in_the_way", {"place": "a"})],
        "user's file lost",
    ),
    "an agent pops the user's stash": (
        (Plan, "isolation_of", lambda *_: "none"),
        [("start_with_a_stash", {})],
        "user's stash lost",
    ),
    "a workspace is reset over a person's file": (
        (saved_work, "save_files", lambda *_: {}),
        [LANDED, ("write_in_a_workspace", {"which": 0, "name": "mine.data/draft"}), LANDED],
        "user's file lost",
    ),
    "a test has another run's install": (
        ONE_RECIPE,
        [LANDED, slip("agent-drops-dependency")],
        "false pass",
    ),
    "a repair is tested on the old install": (
        ONE_RECIPE,
        [LANDED, slip("repair-drops-dependency")],
        "false pass",
    ),
    "the first line of a test fails": (NO_SH_E, [start("a.txt:bug", "a")], "false pass"),
    "the first line of setup fails": (
        NO_SH_E,
        [slip("agent-adds-unknown-dependency")],
        "false pass",
    ),
}


def history_of(actions):
    opening = [("add_hazards", {}), ("set_profile", {"profile": "unattended"})]
    with scratch() as root:
        return replay(root, [*opening, *actions])


@pytest.mark.slow
def test_any_history_pushes_no_secret_loses_no_file_and_has_no_false_pass():
    counts = check(["unattended", "reviewed", "carried"], histories=3, seed=2, hazards=True)
    for what in ("objects searched", "steps that had a secret", "passes repeated cold"):
        assert counts[what], what


@pytest.mark.slow
def test_the_histories_of_the_faults_pass_with_every_guard_in_place():
    for actions in {repr(actions): actions for _, actions, _ in FAULTS.values()}.values():
        history = history_of(actions)
        assert not history.failure, str(history)


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_when_its_guard_is_taken_out(fault, monkeypatch):
    mutation, actions, found = FAULTS[fault]
    monkeypatch.setattr(*mutation)
    history = history_of(actions)
    assert found in str(history.failure), str(history)
