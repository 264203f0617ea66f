"""The sweeps and the power cut, in a reftable SHA-256 repository."""

import os
import shutil
from contextlib import contextmanager
from unittest import mock

import pytest

from tests.sweeps import test_power_cut, test_sweep
from tests.sweeps.story import Story

CURRENT_GIT = os.environ.get("FOUNDRY_TEST_CURRENT_GIT")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CURRENT_GIT, reason="set FOUNDRY_TEST_CURRENT_GIT to a current Git"),
]


class ReftableStory(Story):
    @contextmanager
    def environment(self):
        formats = {"GIT_DEFAULT_HASH": "sha256", "GIT_DEFAULT_REF_FORMAT": "reftable"}
        path = {"PATH": os.pathsep.join([CURRENT_GIT, os.environ["PATH"]])}
        with super().environment(), mock.patch.dict(os.environ, formats | path):
            yield self


@pytest.fixture(scope="session")
def rehearsed(tmp_path_factory):
    with ReftableStory(tmp_path_factory.mktemp("story")).environment() as story:
        story.failpoints = story.rehearse(story.points)
    assert (story.project.path / ".git/reftable").is_dir()
    return story


@pytest.mark.parametrize("name", [*test_sweep.NAMES, "ref.locked"])
def test_a_kill_at_any_write_loses_nothing_and_repeats_nothing(story, name):
    for command, _, number in test_sweep.chosen(story, 13 if name.startswith("ref.") else 99, name):
        with test_sweep.naming(command, name, number):
            acknowledged = story.restore(command).recorded()
            story.kill(command, name, number)
            acknowledged = story.check_crashed(acknowledged)
            story.finish()
            story.check(acknowledged)


@pytest.mark.parametrize("command", test_sweep.COMMANDS if test_sweep.FULL else ["approve"])
def test_gc_between_any_two_writes_loses_nothing(story, command, monkeypatch):
    # With the lock held, gc could only wait.
    points = [point for point in story.failpoints[command] if point[0] != "ref.locked"]
    monkeypatch.setitem(story.failpoints, command, points)
    test_sweep.test_gc_between_any_two_writes_loses_nothing(story, command)


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("mkfs.ext4"), reason="needs root, ext4")
def test_a_power_cut_after_any_acknowledged_command_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(test_power_cut, "Story", ReftableStory)
    test_power_cut.test_a_power_cut_after_any_acknowledged_command_loses_nothing(tmp_path)
