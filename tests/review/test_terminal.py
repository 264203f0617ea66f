import re

import pytest

from tests.helpers import step
from tests.review.support import STEERING, review_of, screen


def test_the_whole_review_of_a_small_change(waiting):
    review = review_of(waiting)
    head = review.head
    shown = re.sub(r"\(\d[\dms. ]*s\)", "(TIME)", screen(review, width=80))
    names = {"BASE": head.base, "CANDIDATE": head.candidate, "TREE": head.tree}
    for name, value in (names | {"REQUEST": head.request.digest[7:]}).items():
        shown = shown.replace(value[:12], name)
    assert shown == (
        f"""\
it: waiting for approval at review
base BASE, candidate CANDIDATE, tree TREE
started by Test User <test@example.com>
isolation: private for implement, test

No warnings

Story
  | Change it

Tests
  test       passed on tree TREE
             $ echo 3 passed
             | 3 passed

Attempts
  implement  done with tree TREE (TIME)
  test       passed on tree TREE (TIME)

Approval sets off
  land       moves refs/heads/main from BASE to CANDIDATE

Changes: 1 file, +1 -1

=== app.txt {"=" * 68}
@@ -1 +1 @@
-one
+two

approve: git foundry approve it --request REQUEST
reject:  git foundry reject it --request REQUEST -m "what to change\""""
    )
    narrow = screen(review, width=32).split("\n")
    assert [line for line in narrow if len(line) > 32] == narrow[-2:], "only commands stay whole"


@pytest.mark.slow
def test_other_peoples_text_neither_steers_the_terminal_nor_passes_for_ours(marked_up):
    shown = screen(marked_up)
    assert not set(STEERING) & set(shown)
    assert "\\x1b[2J" in shown and "\\u202eturned" in shown
    starts = [line for line in shown.split("\n") if line.startswith(("approve:", "#", "`", "<"))]
    assert set(starts) == {f"approve: {marked_up.commands['approve']}"}
    assert re.sub(r"\x1b\[[\d;]*m", "", screen(marked_up, colour=True)) == shown


def test_a_padded_summary_keeps_its_counts_on_a_narrow_screen(project):
    summary = " 297 passed, 12 skipped, 3 warnings in 1.93s "
    project.profile(step("test", "test", run=f"echo '{summary.center(120, '=')}'"))
    project.foundry("run", "Check it", "--id", "it")
    assert f"| ==={summary}===\n" in screen(review_of(project), width=70)
