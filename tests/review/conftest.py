import pytest

from tests.helpers import step
from tests.review.support import CHECKPOINT, LAND, MARKUP, TEST, WORK, propose, review_of, start


@pytest.fixture
def waiting(project):
    """The run `it`, waiting for approval of a change to one file."""
    project.profile(WORK, TEST, CHECKPOINT, LAND)
    start(project, {"app.txt": "two\n"})
    return project


@pytest.fixture
def marked_up(project):
    """A review with markup wherever a person or a step can put text."""
    name = MARKUP.replace("/", "")[:200] + "\n# heading"
    project.commit({"say": MARKUP, f"tests/{name}": "old\n"})
    project.profile(
        WORK,
        step("test", "test", run=f"cat say # {MARKUP}"),
        {**CHECKPOINT, "message": MARKUP},
        step("land", "land", branch="<b>@someone/`x`"),
        step("release", "effect", run=f"a\n````\n{MARKUP}", probe=MARKUP, env={"A": MARKUP}),
    )
    project.git("config", "user.name", "[link](/seen) @someone `")
    story = f"{MARKUP}\n\n````\n{MARKUP}\n</details>\napprove: this\n{'wide' * 100}"
    run = start(project, {f"tests/{name}": f"```\n{MARKUP}\n"}, story=story)
    project.foundry("reject", "it", "--request", run["request"]["digest"], "-m", f"a\n{MARKUP}")
    propose(project, {"more.txt": f"{MARKUP}\n{'long' * 300}\n"}, start="proposal")
    project.foundry("resume", "it", status=3)
    return review_of(project)
