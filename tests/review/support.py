"""Runs to look at, and the views of them."""

import shutil
from pathlib import Path

from foundry_git.git.repo import Repo
from foundry_git.review import report
from foundry_git.review.review import RunReview
from foundry_git.review.terminal import Screen
from foundry_git.runs.runs import Runs
from tests.helpers import step

#: Stands in for an agent: it takes the tree of the branch `proposal`.
WORK = step("implement", "work", run="git read-tree -u --reset proposal")
TEST = step("test", "test", run="echo 3 passed")
CHECKPOINT = step("review", "checkpoint", repair="implement")
LAND = step("land", "land")

#: Text that means something to a terminal, a browser or a forge.
MARKUP = (
    "</pre></title></svg><script>document.title='ran'</script><img src=/seen> \"'&amp; "
    "``` ~~~ [link](/seen) ![](/seen) @someone #1 GH-2 www.example.com :tada: | $x$ **b** "
    "\x1b[2J\x1b]0;title\x07 \x9b1m \u202eturned \u200b {{ 7 * 7 }}"
)
STEERING = "\x1b\x07\x9b\u202e\u200b\r\0"


def propose(project, files, *, start="main"):
    """Make the branch `proposal`. None deletes a file, and a Path makes a link."""
    project.git("checkout", "-q", "-B", "proposal", start)
    for name, content in files.items():
        path = project.path / name
        if path.is_dir():
            shutil.rmtree(path)
        elif content is None or isinstance(content, Path):
            path.unlink(missing_ok=True)
        if isinstance(content, Path):
            path.symlink_to(content)
        elif content is not None:
            project.write({name: content})
    project.git("add", "-A")
    project.git("commit", "-q", "-m", "Propose")
    project.git("checkout", "-q", "main")
    return project.git("rev-parse", "proposal")


def start(project, files, *flags, story="Change it", status=3):
    propose(project, files)
    return project.json("run", story, "--id", "it", *flags, status=status)


def review_of(project, run="it"):
    runs = Runs(Repo(project.path))
    try:
        state = runs.get(run)
        review = RunReview(runs, state, fetch=False)
        review.summary()  # read while the ledger is open
        return review
    finally:
        runs.close()


def warnings_of(review):
    return {warning.code: list(warning.items) for warning in review.warnings}


def screen(review, width=100, colour=False):
    return "\n".join(Screen(review, width=width, colour=colour).lines())


def every_form(review):
    return screen(review), report.as_markdown(review), report.render_report(review, "html")
