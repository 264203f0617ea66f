import pytest

from foundry_git.base.errors import ConfigInvalid
from foundry_git.base.ids import digest_of
from foundry_git.plan.keys import Place
from foundry_git.profile.overlay import read_overlay
from tests.profile.sources import (
    LAND,
    STORY,
    WORK,
    History,
    as_bytes,
    overlay_file,
    pin,
    profiles,
    upgrade,
)

PROFILES = profiles(*STORY)
MINE = """\
# Für die Nacht

  "generation"  = 2   # follows main
profile = 'default'
steps.implement.run = '''
generation = 2
baselineRef = "in a string"
'''

[steps.implement.env] # also in a table
generation = "2"
"""


@pytest.fixture
def history():
    return History(PROFILES)


def edit(change, history, content):
    return change(history, overlay_file(content), history.tip)


def pins(history):
    digest = digest_of(PROFILES.encode())
    return f'baselineRef = "{history.tip}"\nbaselineDigest = "{digest}"\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_pin_and_upgrade_touch_only_their_own_lines(history, newline, encoding):
    def saved(text):
        return text.replace("\n", newline).encode(encoding)

    pinned = edit(pin, history, saved(MINE))
    expected = MINE.replace("2   # follows main\n", "1   # follows main\n" + pins(history))
    assert pinned == saved(expected) == edit(pin, history, pinned)
    assert edit(upgrade, history, pinned) == saved(MINE) == edit(upgrade, history, saved(MINE))


def test_mixed_line_endings_are_kept(history):
    mixed = b"# a\r\ngeneration = 2\n\r\n[steps.test]\nattempts = 2"
    assert edit(upgrade, history, edit(pin, history, mixed)) == mixed


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("profile = 'default'", "{}profile = 'default'"),
        ("generation = 2", "{}"),
        ("#:schema x\n[steps.test]\n", "#:schema x\n{}[steps.test]\n"),
    ],
)
def test_a_sparse_overlay_can_be_pinned(history, before, after):
    assert edit(pin, history, before).decode() == after.format("generation = 1\n" + pins(history))


def test_comments_on_the_pin_outlive_it(history):
    text = "generation = 1\n# why\n" + pins(history).replace('"\n', '" # v1.2\n', 1)
    assert edit(upgrade, history, text) == b"generation = 2\n# why\n# v1.2\n"


def test_pinning_again_moves_the_pin(history):
    pinned = edit(pin, history, MINE)
    history.commit(profiles(WORK))
    plan = history.resolve(edit(pin, history, pinned)).plan
    assert (plan.baseline_ref, len(plan.steps)) == (history.tip, 1)


@pytest.mark.parametrize("change", [pin, upgrade])
def test_an_overlay_that_no_longer_fits_is_refused(history, change):
    pinned = edit(pin, history, MINE)
    history.commit(profiles(WORK | {"name": "renamed"}))
    with pytest.raises(ConfigInvalid, match="step 'implement': the profile has no such step"):
        edit(change, history, pinned)


def test_pinning_assumes_no_start_branch():
    history = History(profiles(LAND | {"mergedInto": "main"}))
    assert edit(pin, history, "generation = 2").startswith(b"generation = 1\n")


def test_an_overlay_is_checked_without_a_profile():
    read_overlay(as_bytes({"steps": {"anything": {"run": "x"}}}), Place("mine.toml"))
    with pytest.raises(ConfigInvalid, match="unknown key 'rnu'"):
        read_overlay(as_bytes({"steps": {"anything": {"rnu": "x"}}}), Place("mine.toml"))
