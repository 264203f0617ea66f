"""Commits keep their meaning when they become one."""

import random

import pytest

from foundry_git.git.command import Git
from foundry_git.landing.squash import squashed_message
from foundry_git.lineage.commits import Original, commits_in, with_trailers

SIGNED = "Signed-off-by: Ada <ada@example.com>"
PICKED = f"(cherry picked from commit {'a' * 40})"


def squash(*messages):
    return squashed_message([Original(f"{n:040}", "", one) for n, one in enumerate(messages)])


def trailers(project, message):
    parsed = project.git("interpret-trailers", "--parse", "--no-divider", input=f"{message}\n")
    return parsed.split("\n")


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]
)
def test_markers_are_applied_as_by_gits_own_autosquash(project, monkeypatch, seed):
    monkeypatch.setenv("GIT_EDITOR", "true")
    chance, base, made = random.Random(seed), project.git("rev-parse", "@"), []
    for number in range(20):
        subject, body = f"Change {chance.randrange(12)} of many", f"Body {number}."
        if made and chance.random() < 0.7:
            oid, title = chance.choice(made)
            name = chance.choice([title, title, title[:8].strip(), oid[:9], "nothing here"])
            subject = f"{chance.choice(['fixup', 'squash', 'amend'])}! {name}"
            body = f"Title {number}\n\n{body}"
        made.append((project.commit({f"{number}": ""}, f"{subject}\n\n{body}"), subject))
    ours = squashed_message(commits_in(Git(project.path), base, "HEAD"))
    project.git("rebase", "-qi", "--autosquash", base)
    gits = project.git("log", "--reverse", "--format=%B", f"{base}..")
    assert ours == gits


def test_every_commits_trailers_are_trailers_of_the_one(project):
    message = squash(
        f"Add a\n\nBecause.\n\nCloses: #1\n{SIGNED}\n{PICKED}",
        f"Add b\n\n---\n\nNote-to-self: one that\n  goes on\n{SIGNED}",
        "fixup! Add a\n\nReviewed-by: Bo",
        "Add c",
    )
    assert message.startswith(f"Add a\n\nBecause.\n\n{PICKED}\n\nAdd b\n\n---\n\nAdd c\n\n")
    assert trailers(project, message) == [
        *("Closes: #1", SIGNED, "Reviewed-by: Bo", "Note-to-self: one that goes on")
    ]


@pytest.mark.parametrize(
    ("ending", "kept"),
    [
        (f"{SIGNED}\n{PICKED}", [SIGNED]),
        ("Refs:12", ["Refs: 12"]),
        ("https://example.com/a", []),
        ("fix: the title of another commit", []),
        ("#12 is the cause", []),
        ("BREAKING CHANGE: it is gone", []),
    ],
)
def test_a_trailer_is_added_without_losing_or_respelling_a_line(project, ending, kept):
    project.git("config", "--global", "trailer.mine.key", "Renamed")
    message = with_trailers(f"Title\n\n{ending}", ["Added: yes"])
    assert message.startswith(f"Title\n\n{ending}\n")
    assert trailers(project, message) == [*kept, "Added: yes"]


@pytest.mark.parametrize(
    ("messages", "title"),
    [
        (["chore: a", "fix: b", "fix: c"], "fix: b"),
        (["fix: a", "Feat(ui): b"], "Feat(ui): b"),
        (["feat: a", "refactor(api)!: b"], "refactor(api)!: b"),
        (["feat: a", "fix: b\n\nBREAKING-CHANGE: c"], "fix: b"),
        (["Add a", "docs: b"], "Add a"),
        (["fixup! what has landed", "Add a"], "Add a"),
        (["feat!: a", "fix: b", "amend! feat!: a\n\nchore: a"], "fix: b"),
    ],
)
def test_the_title_calls_for_the_release_that_the_commits_did(messages, title):
    assert squash(*messages).partition("\n")[0] == title


def test_a_breaking_change_stays_a_footer():
    first = f"fix: a\n\nWhy.\n\nBREAKING CHANGE: no more\nflags\n\n{SIGNED}"
    assert squash(first) == first
    assert squash(first, "docs: b") == first.replace("Why.", "Why.\n\ndocs: b")


def revert(title, number):
    return f"{title}\n\nThis reverts commit {number:040}."


@pytest.mark.parametrize("first", [0, 99], ids=["as made", "rebased"])
def test_a_commit_and_its_revert_cancel_out(first):
    feature = "feat!: drop v1\n\nCloses: #1"
    undo = revert('Revert "feat!: drop v1"', first)
    redo = revert('Reapply "feat!: drop v1"', first + 1)
    assert squash(feature, undo, "docs: typo") == "docs: typo"
    assert squash(feature, undo, redo) == feature
    assert squash("docs: typo", revert('Revert "Old"', 99)).count("Revert") == 1
    assert squash(feature, undo)  # if the tree has changed all the same, it needs a message
