"""The commands of docs/inbox.md print what the page shows."""

import re

import pytest

from tests.cli import test_docs
from tests.cli.support import masked
from tests.engine.support import LAND, REVIEW, work

AGENT = """case $(cat) in
Ask*) echo "The index, or the pages too?" > "$GIT_FOUNDRY_QUESTION" ;;
*) echo quiet > flags.txt ;;
esac"""


@pytest.mark.slow
def test_the_page(project, monkeypatch):
    def without_ages(text):
        return re.sub(r"for \d+ (s|min):", "for AGE:", masked(text))

    monkeypatch.setattr(test_docs, "masked", without_ages)
    project.git("config", "user.name", "Ann Lee")
    project.profile(work(AGENT), REVIEW, LAND)
    test_docs.follow("inbox.md", project)
    assert [run["needs"] for run in project.json("inbox")] == ["approval", "answer"]
