import os
import shutil
import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from foundry_git.agents import AGENTS
from foundry_git.base.errors import ConfigInvalid, Usage
from foundry_git.setup.starter_profile import starter_profile
from tests.helpers import TIMEOUT_S, Project
from tests.profile.sources import plan_of

PYPROJECT = "[project]\nname = 'app'\nversion = '1'\n"
EXTRAS = PYPROJECT + "[project.optional-dependencies]\ndev = ['ruff']\nci = ['pytest']\n"
GROUPS = PYPROJECT + "[dependency-groups]\ntest = ['pytest']\n"
TEST_AND_DEV = {"requirements/tests.txt": "pytest", "requirements/dev.txt": "pytest\nsphinx"}
PACKAGE = '{"scripts": {"test": "node test.js"}, "dependencies": {"dep": "file:dep"}}'
CARGO = "[package]\nname = 'app'\nversion = '0.1.0'\nedition = '2021'\n"


# Read before the tests replace HOME, below which rustup looks for its toolchains.
TOOLS = {
    "RUSTUP_HOME": os.environ.get("RUSTUP_HOME", os.path.expanduser("~/.rustup")),
    "npm_config_offline": "true",
}


def start(root, files=None, agent="claude", test=None):
    Project(root).write(files or {})
    starter = starter_profile(root, agent=agent, test=test)
    return starter, plan_of(starter.text)


def shell(command, cwd, **options):
    return subprocess.run(
        ["/bin/sh", "-ec", command],
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
        **options,
    )


def stand_in(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


@pytest.mark.parametrize(
    ("files", "name", "words"),
    [
        ({"pyproject.toml": EXTRAS}, "pytest with pip", "pytest -e '.[ci]'"),
        ({"pyproject.toml": GROUPS}, "pytest with pip", "-e . --group test"),
        ({"pyproject.toml": "\ufeff" + GROUPS.replace("\n", "\r\n")}, "pytest with pip", "--group"),
        ({"pyproject.toml": "[tool.pytest]"}, "pytest with pip", "install pytest\n"),
        ({"pyproject.toml": "project = 1\ntool = 2"}, "pytest with pip", "-m pytest"),
        ({"requirements/test.txt": "pytest"}, "pytest with pip", "-r requirements/test.txt"),
        (TEST_AND_DEV, "pytest with pip", "install -r requirements/tests.txt\n"),
        (TEST_AND_DEV | {"requirements/tests.txt": "mock"}, "pytest with pip", "dev.txt"),
        ({"requirements.txt": "six".encode("utf-16")}, "pytest with pip", "-r requirements.txt"),
        ({"setup.py": "setup(extras_require={'tests': []})"}, "pytest with pip", "'.[tests]'"),
        ({"pyproject.toml": GROUPS, "uv.lock": ""}, "pytest with uv", "--frozen --group test"),
        ({"pyproject.toml": EXTRAS + "[tool.uv]"}, "pytest with uv", "--frozen --extra ci"),
        ({"pyproject.toml": PYPROJECT, "uv.lock": ""}, "pytest with uv", ".venv pytest"),
        ({"package.json": PACKAGE, "requirements.txt": "mkdocs"}, "npm", "npm run test"),
        ({"package.json": '{"scripts": {"test": "echo no test specified"}}'}, "npm", "edit line"),
        ({"package.json": "[" * 100_000}, "npm", "edit line"),
        ({"Cargo.toml": CARGO, "package.json": "{}"}, "cargo", "cargo test"),
        ({"go.mod": "module app"}, "go", "go test ./..."),
        ({"Makefile": "check test: all\n\ttrue\n"}, "make", "make -B test"),
        ({"Makefile": ".PHONY: test\ntest := 1\nall:\n\techo test: x\n"}, "unknown", "edit line"),
    ],
)
def test_a_project_is_recognised(tmp_path, files, name, words):
    starter, plan = start(tmp_path, files)
    assert starter.project == name
    assert words in f"{plan.setup}\n{plan.step('test').run}"
    assert [step.kind for step in plan.steps] == ["work", "test", "checkpoint", "land"]
    assert plan.step("test").repair == plan.step("review").repair == "implement"
    assert plan.step("implement").briefing and not plan.step("land").commit_hooks


@pytest.mark.parametrize(
    ("files", "read"),
    [
        (
            {"requirements.txt": "-r deps/a.pip", "deps/a.pip": "-c pins", "deps/pins": ""},
            ["deps/a.pip", "deps/pins", "requirements/later.txt", "lib/setup.py", "w/a.whl"],
        ),
        (
            {"pyproject.toml": "[tool.setuptools.dynamic]\ndependencies.file = 'a*'", "a*": ""},
            ["a*", "setup.cfg", ".python-version", "constraints.txt"],
        ),
        ({"pyproject.toml": GROUPS, "uv.lock": ""}, ["uv.toml", "packages/a/pyproject.toml"]),
        ({"package.json": PACKAGE}, ["a/b/package.json", "a/.npmrc", "patches/a", "v/a.tgz"]),
        ({"Cargo.toml": CARGO}, ["a/Cargo.toml", ".cargo/config.toml", "rust-toolchain.toml"]),
    ],
)
def test_setup_files_match_what_an_install_reads_even_if_it_comes_later(project, files, read):
    _, plan = start(project.path, files)
    project.commit(dict.fromkeys([*read, "about.txt", "src/main.py"], ""))
    matched = set(project.git("ls-files", "--", *plan.setup_files).splitlines())
    assert matched - set(files) == set(read) - set(files)
    assert matched >= set(read)


@pytest.mark.parametrize("workspaces", ['["packages/*"]', '{"packages": ["/", 1]}', "7"])
def test_a_workspace_that_builds_on_install_leaves_setup_files_out(tmp_path, workspaces):
    files = {"package.json": f'{{"workspaces": {workspaces}}}'}
    files["packages/a/package.json"] = '{"scripts": {"postinstall": "make"}}'
    assert bool(start(tmp_path, files)[1].setup_files) == ("packages/*" not in workspaces)


def test_setup_leaves_the_egg_info_of_a_committed_source_release_as_it_was(project):
    listing = "src/app.egg-info/SOURCES.txt"
    project.commit({"pyproject.toml": PYPROJECT, listing: "as released"})
    _, plan = start(project.path)
    (project.path / ".venv/bin").mkdir(parents=True)
    for name in ("pip", "python"):
        stand_in(project.path / ".venv/bin", name, f"echo rewritten > {listing}")
    assert shell(plan.setup, project.path).returncode == 0
    assert project.git("status", "--porcelain") == ""


def test_a_name_from_the_project_stays_one_word_in_the_shell(tmp_path):
    pyproject = PYPROJECT + "[dependency-groups]\n'a; touch b' = ['pytest']\n"
    _, plan = start(tmp_path, {"pyproject.toml": pyproject, "uv.lock": ""})
    stand_in(tmp_path, "uv", 'test "$1" = pip || echo "$4"')
    assert shell(plan.setup, tmp_path, env={"PATH": str(tmp_path)}).stdout == "a; touch b\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tool", "files"),
    [
        ("make", {"Makefile": "test:\n\ttest -f app.txt\n"}),
        ("cargo", {"Cargo.toml": CARGO, "src/lib.rs": "#[test] fn works() {}"}),
        (
            "npm",
            {
                "package.json": PACKAGE,
                "test.js": "require('dep')",
                "dep/package.json": '{"name": "dep", "version": "1.0.0"}',
                "dep/index.js": "",
            },
        ),
    ],
)
def test_the_commands_work_in_a_clean_checkout_and_after_cleaning(project, tmp_path, tool, files):
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")
    project.commit(files)
    _, plan = start(project.path)
    checkout = Project(tmp_path / "checkout")
    project.git("worktree", "add", "--detach", checkout.path)
    for _ in range(2):
        checkout.git("clean", "-ffdx", *(f"--exclude=/{path}" for path in plan.keep))
        for command in filter(None, (plan.setup, plan.step("test").run)):
            done = shell(command, checkout.path, env=os.environ | TOOLS)
            assert done.returncode == 0, done.stderr
        assert checkout.git("diff", "--stat") == ""
        assert all((checkout.path / path).exists() for path in plan.keep)


def test_the_first_agent_on_the_path_is_chosen_and_not_started(tmp_path, monkeypatch):
    for name in ("aider", "codex"):
        stand_in(tmp_path, name, f": > '{tmp_path}/started'")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert start(tmp_path, agent=None)[1].steps[0].run == AGENTS["codex"].run
    assert not (tmp_path / "started").exists()
    assert "gemini is not on PATH" in start(tmp_path, agent="gemini")[0].notes[0]


def test_a_command_that_is_not_known_fails_and_names_its_own_line(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    starter, plan = start(tmp_path, agent=None)
    for step in plan.steps[:2]:
        done = shell(step.run, tmp_path)
        line = int(done.stderr.removeprefix("edit line ").split()[0])
        assert done.returncode == 1 and done.stderr.strip() in starter.notes
        assert step.run in starter.text.split("\n")[line - 1]
    assert plan.step("test").attempts == 1


@pytest.mark.parametrize("status", [0, 3])
def test_aider_gets_the_story_as_text_and_its_cache_is_removed(tmp_path, status):
    programs, workspace = tmp_path / "programs", tmp_path / "workspace"
    programs.mkdir()
    workspace.mkdir()
    for name in ("cat", "mkdir", "rm"):
        (programs / name).symlink_to(shutil.which(name))
    stand_in(programs, "aider", f'mkdir .aider.tags.cache.v4; cat "$2"; exit {status}')
    command = start(workspace, agent="aider")[1].steps[0].run
    done = shell(command, workspace, input="!touch $(x)", env={"PATH": str(programs)})
    assert done.returncode == status and done.stdout[0].isalpha()
    assert done.stdout.endswith("\nMake this change:\n!touch $(x)")
    assert not list(workspace.iterdir())


@pytest.mark.slow
@given(test=st.text(st.sampled_from("a \"'\\\n\r\t#[]=\x1b\x7f\x85é😀")).filter(str.strip))
@example(test="\na\n''")
@example(test="x'''\n[verify]\n'''")
def test_the_test_command_stays_text(tmp_path, test):
    assert start(tmp_path, test=test)[1].step("test").run == test


def test_wrong_arguments_are_refused(tmp_path):
    with pytest.raises(Usage) as caught:
        start(tmp_path, agent="cluade")
    assert "did you mean 'claude'" in caught.value.hint
    for test in (" ", "\udcff"):
        with pytest.raises((Usage, ConfigInvalid), match="--test"):
            start(tmp_path, test=test)
