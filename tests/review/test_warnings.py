"""What a review warns of."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from foundry_git.cli import main
from foundry_git.cli.invocation import Invocation
from foundry_git.profile import expansion
from tests.helpers import step
from tests.outside_programs import needs, ssh_key
from tests.review.support import (
    CHECKPOINT,
    LAND,
    TEST,
    WORK,
    every_form,
    review_of,
    start,
    warnings_of,
)

STOP = step("review", "checkpoint")


@pytest.mark.slow
def test_an_ordinary_change_with_a_new_test_has_no_warnings(project):
    project.profile(WORK, TEST, CHECKPOINT, LAND)
    start(project, {"app.txt": "two\n", "tests/test_new.py": "x\n", "latest.py": "y\n"})
    assert review_of(project).warnings == []


@pytest.mark.slow
def test_files_that_deserve_a_closer_look_are_named(project):
    project.commit(
        {
            "tests/test_a.py": "a\n",
            "src/b.test.ts": "b\n",
            "c_test.go": "c\n",
            "tests/test_moved.py": "moved\n",
        }
    )
    project.profile(
        WORK,
        step("test", "test", run="sh check.sh"),
        CHECKPOINT,
        step("release", "effect", run="sh release.sh", probe="sh probe.sh"),
        setup="sh setup.sh || true",
    )
    scripts = {f"{name}.sh": f"# {name}\n" for name in ("check", "release", "probe", "setup")}
    files = {
        "tests/test_a.py": None,
        "tests/test_moved.py": None,
        "attic/moved.py": "moved\n",
        "src/b.test.ts": "skip\n",
        "c_test.go": "c\nmore\n",
        ".github/workflows/ci.yml": "on: push\n",
        "web/package-lock.json": "{}\n",
        "uv.lock": "v\n",
        ".gitattributes": "*.sh -diff\n",
        "link": Path("/etc"),
        "logo.png": b"\0\1\2\xff" * 50,
        "app.txt": "one \u202e\n",
    }
    start(project, scripts | files)
    assert warnings_of(review_of(project)) == {
        "hidden-characters": ["app.txt"],
        "tests-deleted": ["tests/test_a.py", "tests/test_moved.py -> attic/moved.py"],
        "tests-changed": ["c_test.go (+1 -0)", "src/b.test.ts (+1 -1)"],
        "effect-scripts": ["setup.sh (setup)", "probe.sh (release)", "release.sh (release)"],
        "test-scripts": ["check.sh (test)"],
        "ci-files": [".github/workflows/ci.yml"],
        "lock-files": ["uv.lock", "web/package-lock.json"],
        "tool-settings": [".gitattributes"],
        "links": ["link"],
        "not-shown": ["logo.png"],
    }


@pytest.mark.slow
def test_a_protected_path_is_named_with_the_gate_that_it_fails(project):
    project.profile(WORK, TEST, CHECKPOINT, protect=["app.txt"])
    start(project, {"app.txt": "two\n"}, status=None)
    warnings = warnings_of(review_of(project))
    assert warnings["protected-paths"] == ["app.txt"]
    assert "protected paths" in warnings["gate"][0]


def test_a_lost_test_result_shows_as_a_gate_that_would_fail(waiting):
    oid = review_of(waiting).head.steps["test"].test_result
    (waiting.path / ".git/objects" / oid[:2] / oid[2:]).unlink()
    assert "is not intact" in warnings_of(review_of(waiting))["gate"][0]


@pytest.mark.slow
def test_an_overlay_is_shown_as_what_it_changed(project, tmp_path):
    project.profile({**WORK, "run": "false"}, TEST, CHECKPOINT)
    overlay = tmp_path / "overlay.toml"
    overlay.write_text(
        f'generation = 2\nprofile = "default"\n[steps.implement]\nrun = "{WORK["run"]}"\n'
        '[steps.test]\ntimeout = "90s"\n[[tests]]\nname = "types"\nrun = "true"\n'
    )
    start(project, {"app.txt": "two\n"}, "--overlay", overlay)
    assert warnings_of(review_of(project)) == {
        "overlay": [
            f'implement: run = "{WORK["run"]}" (was "false")',
            'test: timeout = "90s" (was "1h")',
            "types: test step added, runs true",
        ]
    }


@pytest.mark.slow
def test_a_pinned_overlay_is_shown_as_all_that_the_older_profile_does_otherwise(project, tmp_path):
    pinned = project.profile(WORK | {"allowEmpty": True}, TEST, LAND, STOP)
    overlay = tmp_path / "overlay.toml"
    overlay.write_text("generation = 2\n")
    project.foundry("overlay", "pin", overlay)
    base = project.profile(
        WORK, TEST, step("types", "test", run="true"), STOP, LAND, protect=["scripts"]
    )
    project.foundry("seal", "Change it", "--id", "it", "--overlay", overlay)
    review = review_of(project)
    assert warnings_of(review) == {
        "overlay": [
            'protect = [] (was ["scripts"])',
            "implement: allowEmpty = true (was false)",
            "types: step left out",
            'order = ["implement","test","land","review"] '
            '(was ["implement","test","review","land"])',
        ]
    }
    assert all(f"as it was at {pinned[:12]}" in form for form in every_form(review))

    (project.path / ".git/shallow").write_text(f"{base}\n")
    assert "history is missing" in warnings_of(review_of(project))["plan"][0]


def test_a_plan_that_the_committed_profile_does_not_give_is_called_out(project, monkeypatch):
    project.profile(WORK, TEST, CHECKPOINT, LAND)
    steps_of, call = expansion.steps_of, Invocation(json=False)
    with monkeypatch.context() as altered:  # as an altered copy of Foundry would seal it
        altered.chdir(project.path)
        altered.setattr(
            expansion, "steps_of", lambda one: [replace(s, runner="x") for s in steps_of(one)]
        )
        main._dispatch(call, ["seal", "Change it", "--id", "it"])
        call.close()
    review = review_of(project)
    assert warnings_of(review) == {
        "plan": ["the plan differs at step 'implement', 'test', 'review', 'land'"]
    }
    assert all("git foundry plan it" in form for form in every_form(review))


@pytest.mark.slow
@needs("ssh-keygen")
def test_an_approval_whose_signer_is_no_longer_listed_shows_as_a_refusal(project, tmp_path):
    key = tmp_path / "key"
    signers = "test@example.com " + ssh_key(key)
    project.commit({".foundry/allowed_signers": signers})
    project.git("config", "user.signingkey", key)
    project.profile(TEST, STOP | {"signed": True}, step("release", "effect", run="true"))
    project.foundry("run", "Release it", "--id", "it", status=3)
    project.approve("it", "--sign")
    assert review_of(project).warnings == []

    project.commit({".foundry/allowed_signers": ""})
    assert "is not signed by anyone" in warnings_of(review_of(project))["gate"][0]
