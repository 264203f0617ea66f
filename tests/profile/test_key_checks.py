import subprocess

import pytest

from foundry_git.base.errors import LimitExceeded
from foundry_git.plan.keys import COMMAND_BYTES, is_branch
from tests.profile.sources import LAND, PUBLISH, WORK, plan_of, profiles, refusal


@pytest.mark.parametrize(
    ("step", "key", "wrong"),
    [
        (WORK, "name", ["", "Test", "a/b", "..", ".git", "a.lock", "a\n", "тест", "a" * 101]),
        (WORK, "runner", ["C I"]),
        (WORK, "run", ["", " \n", "a\0b"]),
        (WORK, "timeout", ["", "90", "0s", "-1s", "1e9s", "999w", "soon"]),
        (WORK, "env", [{"GIT_FOUNDRY_RUN": "x"}, {"A=B": "x"}, {"": "x"}, {"A": "\0"}]),
        (WORK, "secrets", [["GIT_FOUNDRY_X"], ["$TOKEN"], ["A\0"], ["A\n"]]),
        (WORK, "prompt", ["", ".", "/etc/p", "../p", "a/../../p", "~/p", ".GIT/config", "a\nb"]),
        (LAND, "branch", ["", "-f", "a b", "refs/heads/main", "x/{id}", "x/${run}", "é" * 126]),
        (LAND, "mergedInto", ["x/{run}", "a..b"]),
        (PUBLISH, "artifact", ["Wheel"]),
        (PUBLISH, "from", ["test", "test/", "test/../x", "/test/x"]),
    ],
)
def test_a_wrong_value_is_refused_by_its_key(step, key, wrong):
    for value in wrong:
        assert f"key '{key}" in refusal(profiles(step | {key: value})), value


def test_a_secret_written_with_its_value_is_not_echoed():
    assert "hunter2" not in refusal(profiles(WORK | {"secrets": ["TOKEN=hunter2"]}))


@pytest.mark.parametrize("path", ["", ".", "..", "/tmp", ".git"])
def test_kept_paths_are_in_the_working_tree(path):
    assert "key 'keep'" in refusal(profiles(WORK, keep=[path]))


def test_a_pathspec_that_would_protect_nothing_is_refused():
    wrong = ["", ":", ":/", ":(glob)", "../x", "/x", ":!../x", ":!.foundry", ":(exclude).foundry/a"]
    wrong += ["!x", ":(glob", ":(attr:a)x", ":(glob,literal)x", ":#x", ":/./x"]
    for spec in wrong:
        assert "key 'protect'" in refusal(profiles(WORK, protect=[spec])), spec


def test_git_matches_with_the_pathspecs_that_are_accepted(project):
    specs = [".", "./app.txt", "*.txt", ":/app.txt", ":!x", ":^x", ":(glob,icase)**/APP.*"]
    assert plan_of(profiles(WORK, protect=specs)).protect == tuple(specs)
    for spec in specs:
        assert project.git("ls-files", "--", spec) == "app.txt", spec


def test_branch_names_are_judged_as_git_judges_them(tmp_path):
    names = "main é/ü a.b a@b a-{x} a/-b -a .a a/.b a. a/ /a a//b a..b a.lock a.lock/b HEAD a@{1}"
    for name in [*names.split(), *(f"a{sign}b" for sign in " ~^:?*[\\\x7f\t")]:
        command = ["git", "check-ref-format", "--branch", name]
        by_git = subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0
        assert is_branch(name) == by_git, name


def test_the_longest_command_can_be_started():
    command = ": " + "é" * (COMMAND_BYTES // 2 - 1)
    text = "[[profiles.default.steps]]\nname = 'a'\nkind = 'work'\nrun = '{}'"
    subprocess.run(["sh", "-c", plan_of(text.format(command)).steps[0].run], check=True)
    assert "key 'run'" in refusal(text.format(command + "x"), error=LimitExceeded)
