"""What `init` writes for pre-commit, husky and lefthook, and the real ones running it."""

import json
import subprocess
import tomllib

import pytest

from tests.outside_programs import needs, script

PROFILE = ".foundry/profiles.toml"
# Each file must have no "bad", and a "messy" one is rewritten.
LINT = """\
for f; do
  if grep -q bad "$f"; then echo "bad word in $f"; exit 1; fi
  if grep -q messy "$f"; then echo tidy > "$f"; fi
done
"""
MESSAGE = 'echo "Checked: yes" >> "$1"\n'
HOOK = {"name": "hook", "language": "system"}
HOOKS = [
    HOOK | {"id": "lint", "entry": "sh lint.sh", "files": "txt$", "stages": ["pre-commit"]},
    HOOK | {"id": "message", "entry": "sh message.sh", "stages": ["commit-msg"]},
]
FILES = {
    "pre-commit": {
        ".pre-commit-config.yaml": json.dumps({"repos": [{"repo": "local", "hooks": HOOKS}]})
    },
    "husky": {
        # As lint-staged does, it keeps a backup in the stash.
        ".husky/pre-commit": 'git stash store "$(git stash create)"\n'
        "sh lint.sh $(git diff --cached --name-only)\ngit add -u\n",
        ".husky/commit-msg": 'sh message.sh "$1"\n',
    },
    "lefthook": {
        "lefthook.yml": "pre-commit:\n  jobs:\n  - run: sh lint.sh {staged_files}\n"
        "    stage_fixed: true\ncommit-msg:\n  jobs:\n  - run: sh message.sh {1}\n"
    },
}
INSTALL = {
    "pre-commit": "pre-commit install -t commit-msg",
    "husky": "husky",
    "lefthook": "lefthook install",
}


@pytest.fixture(autouse=True)
def stand_in(tmp_path, monkeypatch):
    """A script by the name of an agent, ahead of any real one. Its third try is clean."""
    agent = 'set -- bad messy good; shift $((GIT_FOUNDRY_ATTEMPT - 1)); echo "$1" > "new.txt"'
    path = script(tmp_path / "bin/claude", f'cat >> "{tmp_path}/heard"; {agent}')
    monkeypatch.setenv("PATH", str(path.parent), prepend=":")
    monkeypatch.setenv("npm_config_offline", "true")


def written_steps(project):
    project.foundry("init", "--agent", "claude", "--test", "true")
    steps = tomllib.loads((project.path / PROFILE).read_text())["profiles"]["default"]["steps"]
    return {step["name"]: step for step in steps}


@pytest.mark.parametrize(
    ("files", "checks", "message_hooks"),
    [
        (FILES["husky"] | FILES["lefthook"], ["husky", "lefthook"], True),
        ({".pre-commit-config.yaml": "repos: []  # no commit-msg"}, ["pre-commit"], False),
        ({"lefthook.yml": "# pre-commit:\npre-push: {}"}, [], False),
        ({".lefthook.toml": "[[pre-commit.jobs]]"}, ["lefthook"], False),
    ],
)
def test_hook_managers_are_recognised(project, files, checks, message_hooks):
    project.write(files)
    steps = written_steps(project)
    assert list(steps) == ["implement", "test", *checks, "review", "land"]
    assert steps["land"].get("commitHooks", False) == message_hooks


@pytest.mark.parametrize(("folder", "runs"), [("my hooks", True), (".husky/_", False)])
def test_a_message_hook_in_the_hooks_folder_is_run_at_landing(project, folder, runs):
    project.git("config", "core.hooksPath", folder)
    (project.path / folder).mkdir(parents=True)
    script(project.path / folder / "prepare-commit-msg", "true")
    assert written_steps(project)["land"].get("commitHooks", False) == runs


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param(name, marks=needs(name, "npm")) for name in FILES])
def test_the_projects_checks_guard_a_run_and_leave_its_repository_alone(project, tmp_path, name):
    package = json.dumps({"scripts": {"prepare": INSTALL[name]} if name != "pre-commit" else {}})
    files = {"lint.sh": LINT, "message.sh": MESSAGE, "old.txt": "bad\n", "package.json": package}
    project.commit(FILES[name] | files)
    assert written_steps(project)[name]["repair"] == "implement"
    project.git("add", PROFILE)
    project.git("commit", "-qm", "Profile")
    project.write({"app.txt": "stashed\n"})
    project.git("stash", "-m", "lefthook auto backup")
    project.write({"app.txt": "staged\n"})
    project.git("add", "app.txt")

    def repository():
        git = project.path / ".git"
        paths = (git / "config", git / "index", git / "logs/refs/stash", *git.glob("hooks/*"))
        return {path: path.read_bytes() for path in paths}

    before = repository()
    project.foundry("run", "Write it", "--id", "r", status=3)
    assert repository() == before
    heard = (tmp_path / "heard").read_text()
    assert "bad word in new.txt" in heard and "+tidy" in heard and "FOUNDRY_QUESTION.md" in heard

    subprocess.run(INSTALL[name], shell=True, cwd=project.path, check=True)
    assert project.approve("r", "--resume")["status"] == "succeeded"
    assert (project.path / "new.txt").read_text() == "good\n"
    assert "Checked: yes" in project.git("log", "-1", "--format=%B")
