"""Warnings about the files that a run has changed."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

import msgspec

from foundry_git.base import limits
from foundry_git.base.ids import Oid
from foundry_git.engine.outputs import left_out_as_ignored
from foundry_git.git.repo import Repo
from foundry_git.lineage.protected_paths import profile_changes_between, protected_changes
from foundry_git.plan.state import State
from foundry_git.review.diffs import ABSENT, LINK, SUBMODULE, File
from foundry_git.review.text import HIDDEN
from foundry_git.review.values import ReviewWarning


def _paths(pattern: str) -> Callable[[str], object]:
    return re.compile(f"(?:^|/)(?:{pattern})\\Z", re.DOTALL).search


_is_test = _paths(
    r"(?i:(?:tests?|specs?|__tests__|__snapshots__|testdata|e2e)/.*|(?:test_|tests?\.|conftest\.)"
    r"[^/]*|[^/]*[._-](?:test|spec)s?\.\w+)|[^/]*[a-z]Tests?\.\w+"
)
_is_ci = _paths(
    r"(?:\.(?:github|gitea|forgejo)/(?:workflows|actions)|\.ci|\.circleci|\.buildkite|\.gitlab/ci"
    r"|\.woodpecker|\.husky|\.githooks)/.*|Jenkinsfile|CODEOWNERS|(?:\.gitlab-ci|\.travis|\.drone"
    r"|\.woodpecker|azure-pipelines|bitbucket-pipelines|\.pre-commit-config|lefthook)\.ya?ml"
)
_is_lock = _paths(
    r"[^/]*\.lock(?:b|file)?|[^/]*[-.]lock\.(?:json|ya?ml|hcl)|npm-shrinkwrap\.json|go\.(?:sum|mod)"
    r"|pylock[^/]*\.toml|(?:requirements|constraints)[^/]*\.txt|Package\.resolved"
)
_is_setting = _paths(
    r"\.gitattributes|\.gitmodules|\.lfsconfig|\.worktreeinclude|\.envrc|\.mcp\.json|\.cursorrules"
    r"|(?:AGENTS|CLAUDE|GEMINI)\.md|\.aider\.conf\.yml|opencode\.jsonc?"
    r"|\.(?:claude|codex|cursor|gemini|opencode)/.*"
)


_PYTHON_BUILD = "pyproject.toml setup.py setup.cfg"
_READ_BY = {
    "make gmake": "Makefile makefile GNUmakefile *.mk",
    "just": "justfile Justfile .justfile",
    "task": "Taskfile.yml Taskfile.yaml",
    "npm npx pnpm yarn bun": "package.json .npmrc .yarnrc .yarnrc.yml .pnpmfile.cjs",
    "pip pip3 uv poetry pdm hatch build": _PYTHON_BUILD,
    "pytest": f"conftest.py pytest.ini pytest.toml tox.ini {_PYTHON_BUILD}",
    "tox nox": f"tox.ini noxfile.py {_PYTHON_BUILD}",
    "jest vitest mocha": "jest.config.* vitest.config.* vite.config.* .mocharc.*",
    "cargo": "Cargo.toml build.rs .cargo/config.toml",
    "gradle gradlew": "*.gradle *.gradle.kts",
    "mvn mvnw": "pom.xml",
    "rake bundle": "Rakefile Gemfile",
    "cmake ctest": "CMakeLists.txt *.cmake",
    "docker podman": "Dockerfile Containerfile compose.y*ml docker-compose.y*ml",
    "goreleaser": ".goreleaser.y*ml",
}
_CONVENTIONS = {tool: read.split() for tools, read in _READ_BY.items() for tool in tools.split()}
_SHELL = ("", ".sh", ".bash", ".zsh", ".mk")
_SCRIPT = (*_SHELL, ".py", ".js", ".mjs", ".cjs", ".ts", ".rb", ".pl", ".php", ".ps1", ".go")
_WORD = re.compile(r"""'([^'\n]+ [^'\n]+)'|"([^"$\n]+ [^"$\n]+)\"""")
_BARE = re.compile(r"""[^\s'"`;&|<>(){}=:,@]+""")
_COMMENT = re.compile(r"^\s*#.*", re.MULTILINE)
# These only read the files that they are given.
_READER = re.compile(
    r"(?:^|(?<=[;&|]))[ \t]*(?:grep|cp|cmp|diff|wc|ls|test|\[|ruff|mypy|flake8|eslint|shellcheck)"
    r"[ \t][^;&|\n`(]*+(?!\|[^|])",
    re.MULTILINE,
)
_MOST_SCRIPTS = 50


class _Command(NamedTuple):
    who: str
    text: str
    acts_outside: bool


def about_files(repo: Repo, state: State, files: list[File]) -> Iterator[ReviewWarning]:
    def named(test: Callable[[str], object]) -> list[str]:
        return [file.name for file in files if any(map(test, file.paths))]

    tests = [file for file in files if file.change != "added" and _is_test(file.paths[0])]
    # A test that is renamed may no longer be collected, so that counts as a change.
    gone = {file.name for file in tests if file.change == "deleted" or not _is_test(file.path)}
    changed = [
        f"{file.name} (+{file.added} -{file.removed})" for file in tests if file.name not in gone
    ]
    runs_outside, runs_in_tests = _scripts(repo, state, files)
    found = (
        ("protected-paths", "Protected paths changed", protected_changes(repo, state)),
        (
            "profile-changes",
            "Profiles or signers changed",
            profile_changes_between(repo, state.head.base, state.head.candidate)
            if state.plan.allow_profile_changes is True
            else [],
        ),
        (
            "ignored-files",
            "New files left out because Git ignores them",
            left_out_as_ignored(repo, state.head),
        ),
        ("conflict-marks", "Conflict marks added", [f.name for f in files if f.conflict_marks]),
        (
            "hidden-characters",
            "Invisible or control characters added (spelled out in the diff)",
            [file.name for file in files if file.hidden_characters or HIDDEN.search(file.path)],
        ),
        ("tests-deleted", "Tests deleted", sorted(gone)),
        ("tests-changed", "Tests changed", changed),
        ("effect-scripts", "Files that later steps run changed", runs_outside),
        ("test-scripts", "Files that the tests run changed", runs_in_tests),
        ("ci-files", "CI or hook files changed", named(_is_ci)),
        ("lock-files", "Lock files changed", named(_is_lock)),
        ("tool-settings", "Settings for Git or coding agents changed", named(_is_setting)),
        (
            "links",
            "Symbolic links or submodules changed",
            [file.name for file in files if file.mode in (LINK, SUBMODULE)],
        ),
        (
            "not-shown",
            "Binary or very large files changed (not in the diff)",
            [file.name for file in files if file.omitted and file.change != "deleted"],
        ),
    )
    return (ReviewWarning(code, message, tuple(items)) for code, message, items in found if items)


def _scripts(repo: Repo, state: State, files: list[File]) -> tuple[list[str], list[str]]:
    """Return the changed files that run in an effect step, and those that run only for tests."""
    plan, scripts = state.plan, Scripts(repo, state.head.candidate, files)
    has_effect = any(step.acts_outside and step.commands() for step in plan.steps)
    commands = [_Command("setup", plan.setup or "", has_effect)]
    for step in plan.steps:
        if not step.changes_candidate:
            text = "\n".join(step.commands().values())
            commands.append(_Command(step.name, text, step.acts_outside))
    users: dict[str, list[_Command]] = {}
    for command in commands:
        for path in scripts.run_by(command.text) if command.text else ():
            users.setdefault(path, []).append(command)
    outside: list[str] = []
    inside: list[str] = []
    for path, by in users.items():
        item = f"{path} ({', '.join(command.who for command in by)})"
        if any(command.acts_outside for command in by):
            outside.append(item)
        elif not _is_test(path) or path.endswith("conftest.py"):  # tests have their own warning
            inside.append(item)
    return outside, inside


class _Package(msgspec.Struct):
    scripts: dict[str, str] = {}


class Scripts:
    """Finds the changed files that a command would run or obey.

    It reads words, not shell: it finds files that a command names, that its tools read by
    convention, and that those scripts name in turn. It cannot find a path that is computed.
    """

    def __init__(self, repo: Repo, candidate: Oid, changed: Iterable[File]) -> None:
        self._repo, self._candidate = repo, candidate
        self._changed = {path: file for file in changed for path in file.paths}
        self._by_name: dict[str, list[str]] = {}
        for path in self._changed:
            self._by_name.setdefault(posixpath.basename(path), []).append(path)

    def run_by(self, command: str) -> list[str]:
        """List the changed paths that `command` leads to."""
        found: set[str] = set()
        todo, seen = [("", command)], set[str]()
        while todo and self._changed:
            folder, text = todo.pop()
            words = set(_words(text))
            read = {name for w in words for name in _CONVENTIONS.get(posixpath.basename(w), ())}
            found.update(path for name in read for path in self._matching(name))
            # A pattern with no folder, as in `find -name '*.py'`, says too little.
            named = (word for word in words if not word.startswith("*"))
            found.update(p for word in named for p in self._matching(word) if self._is_script(p))
            near = {posixpath.join(start, w) for w in words | read for start in ("", folder)}
            for path in sorted({*map(posixpath.normpath, near)} & self._followed.keys() - seen):
                if len(seen) < _MOST_SCRIPTS:
                    seen.add(path)
                    todo.append((posixpath.dirname(path), self._commands_in(path)))
        return sorted(found)

    def _matching(self, word: str) -> list[str]:
        """List the changed paths that end in `word`, since a command may first change folder."""
        if "*" in word:
            return [path for path in self._changed if fnmatchcase(f"/{path}", f"*/{word}")]
        named = self._by_name.get(posixpath.basename(word), ())
        return [path for path in named if f"/{path}".endswith(f"/{word}")]

    def _is_script(self, path: str) -> bool:
        file = self._changed[path]
        is_plain = {file.mode, file.old_mode} <= {"100644", ABSENT}
        return not is_plain or posixpath.splitext(path)[1] in _SCRIPT

    @cached_property
    def _followed(self) -> dict[str, str]:
        """Map each of the candidate's files that may hold further commands to its blob."""
        found = {}
        for row in self._repo.git.fields("ls-tree", "-rz", "--full-tree", self._candidate):
            facts, _, path = row.partition("\t")
            wanted = posixpath.splitext(path)[1] in _SHELL or path == "package.json"
            if wanted and facts.startswith("1") and " blob " in facts:
                found[path] = facts.rpartition(" ")[2]
        return found

    def _commands_in(self, path: str) -> str:
        objects, blob = self._repo.objects, Oid(self._followed[path])
        if objects.header(blob)[1] > limits.CONFIG_BYTES:
            return ""
        text = objects.read(blob).decode("utf-8-sig", errors="replace")
        if path != "package.json":
            return _COMMENT.sub("", text)
        try:
            return "\n".join(msgspec.json.decode(text, type=_Package).scripts.values())
        except (msgspec.MsgspecError, RecursionError):
            return ""


def _words(text: str) -> Iterator[str]:
    """Yield everything in `text` that could be the end of a path."""
    previous, text = "", _READER.sub("", text)
    quoted = [single or double for single, double in _WORD.findall(text)]
    for word in _BARE.findall(text) + quoted:
        if previous == "-m":  # python -m package.module
            yield from (word.replace(".", "/") + end for end in (".py", "/__main__.py"))
        previous = word
        if trimmed := re.sub(r"^(?:\$\w*/|\.{0,2}/)+", "", word):
            yield trimmed
