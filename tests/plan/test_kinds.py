"""A kind of step is two files, and an entry in the list beside each."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest

import foundry_git
from foundry_git.engine.steps import EXECUTORS
from foundry_git.plan.kinds import KINDS
from tests.engine.support import LAND, REVIEW, work
from tests.helpers import step

PACKAGE = Path(foundry_git.__file__).parent

MODEL = """
from typing import Annotated

from foundry_git.plan.keys import StepKeys, key
from foundry_git.plan.plan import Step


class TagKeys(StepKeys, frozen=True, kw_only=True, tag="tag"):
    signed_off: Annotated[bool, key("Whether it is final.", "true")] = False


class Tag(Step, frozen=True):
    signed_off: bool = False

    keys = TagKeys
    acts_outside = True

    def candidate_changed(self, head):
        pass

    def action(self, head, earlier):
        return "tags the candidate"
"""
RUNNER = """
from foundry_git.plan.fold import step_request_digest
from foundry_git.store import effects


def run(context, step):
    effects.begin(context.session, step.name, step_request_digest(context.head, step))
    name = "final" if step.signed_off else "draft"
    context.repo.git.output("tag", name, context.head.candidate)
    effects.complete(context.session, effects.completion(step.name, name, by="controller"))
"""
ENTRIES = {
    "plan/kinds/__init__.py": """
from foundry_git.plan.kinds.tag import Tag
KINDS["tag"] = Tag
""",
    "engine/steps/__init__.py": """
from foundry_git.engine.steps import tag
from foundry_git.plan.kinds.tag import Tag
EXECUTORS += (Executor(Tag, tag.run),)
""",
}


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_says_what_a_changed_candidate_means_for_it(name):
    assert vars(KINDS[name])["candidate_changed"].__doc__
    assert KINDS[name].keys.__struct_config__.tag == name
    (executor,) = (one for one in EXECUTORS if one.kind is KINDS[name])
    assert executor.run.__module__ == f"foundry_git.engine.steps.{name}"
    assert bool(executor.run_together) == ("runs_beside" in vars(KINDS[name]))


def test_no_code_compares_the_name_of_a_kind():
    comparison = re.compile(r"""(step|other|\bs)\.kind (==|!=|in|not in) """)
    assert [
        str(path) for path in PACKAGE.rglob("*.py") if comparison.search(path.read_text())
    ] == []


@pytest.mark.slow
def test_a_seventh_kind_needs_two_files_and_two_entries(project, tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "site/foundry_git")
    (copy / "plan/kinds/tag.py").write_text(MODEL)
    (copy / "engine/steps/tag.py").write_text(RUNNER)
    for path, entry in ENTRIES.items():
        (copy / path).write_text((copy / path).read_text() + entry)
    foundry = partial(project.foundry, env={"PYTHONPATH": str(copy.parent)})
    project.profile(work(), REVIEW, LAND, step("mark", "tag", signedOff=True))

    request = json.loads(foundry("run", "Do it", "--id", "r", "--json", status=3).stdout)["request"]
    assert "tags the candidate" in foundry("review").stdout
    foundry("approve", "r", "--request", request["digest"], "--resume")
    assert project.git("rev-parse", "final") == project.git("rev-parse", "main")
    assert "Tag mark" in foundry("report").stdout
    assert "signedOff" in foundry("plan").stdout and "signedOff" in foundry("schema").stdout
    assert " verified" in foundry("verify").stdout
    foundry("fsck")
