"""Commits as dictionaries, since resolution needs only their bytes and their order."""

from functools import partial

import pytest
import tomlkit

from foundry_git.base import limits
from foundry_git.base.errors import ConfigInvalid, NotFound
from foundry_git.base.ids import digest_of
from foundry_git.plan.plan import PROFILES_PATH
from foundry_git.profile.resolve import OverlayFile, resolve, with_generation
from tests.helpers import step

WORK = step("implement", "work", run="agent")
TEST = step("test", "test", run="check", repair="implement")
REVIEW = step("review", "checkpoint")
LAND = step("land", "land")
PUBLISH = step("publish", "publish", artifact="wheel", **{"from": "test/app.whl"})
EFFECT = step("release", "effect", run="ship", secrets=["TOKEN"])
STORY = (WORK, TEST, REVIEW, LAND, PUBLISH, EFFECT)


def profiles(*steps, **keys):
    return tomlkit.dumps({"generation": 2, "profiles": {"default": {**keys, "steps": [*steps]}}})


def as_bytes(content):
    if isinstance(content, dict):
        content = tomlkit.dumps(content)
    return content.encode() if isinstance(content, str) else content


class History:
    """One line of commits."""

    def __init__(self, content=None, files=None):
        self.commits = {}
        self.commit(content, files)

    def commit(self, content, files=None):
        self.tip = f"{len(self.commits) + 1:x}".ljust(40, "a")
        self.commits[self.tip] = {PROFILES_PATH: as_bytes(content), **(files or {})}
        return self.tip

    def read_file(self, commit, path, limit_bytes):
        if commit not in self.commits:
            raise NotFound("no such commit")
        data = self.commits[commit].get(path)
        limits.check_size(path, len(data or b""), limit_bytes, "shorten it")
        return data

    def is_ancestor(self, ancestor, descendant):
        return ancestor <= descendant if ancestor in self.commits else None

    def resolve(self, overlay=None, **options):
        defaults = {"base": self.tip, "start_branch": "main", "profile": None}
        file = None if overlay is None else overlay_file(overlay)
        return resolve(self, story_digest=digest_of(b"story"), overlay=file, **defaults | options)


def overlay_file(content):
    return OverlayFile("mine.toml", as_bytes(content))


pin, upgrade = partial(with_generation, generation=1), partial(with_generation, generation=2)


def plan_of(content, overlay=None, **options):
    return History(content).resolve(overlay, **options).plan


def refusal(content, overlay=None, error=ConfigInvalid, **options):
    """The message and hint of the error that resolving must raise."""
    history = content if isinstance(content, History) else History(content)
    with pytest.raises(error) as caught:
        history.resolve(overlay, **options)
    assert caught.value.hint
    return f"{caught.value.message}\n{caught.value.hint}"
