"""Recognising a project, and how to set it up and test it in a clean checkout.

A setup command runs under `sh -e` after every cleaning, so it must be quick on an existing install
and leave tracked files alone. It asks in the checkout whether there is a lock file, since the one
in the user's folder may not be committed. Its files are named by pattern, so that those which the
project gains later count too.
"""

import json
import os
import re
import shlex
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from foundry_git.base import limits
from foundry_git.base.errors import FoundryError
from foundry_git.base.text import decode
from foundry_git.plan.keys import Place
from foundry_git.profile.toml_file import Table, parse
from foundry_git.workspace.kept_paths import with_included

_TEST_NAMES = ("test", "tests", "testing", "dev")
_REQUIREMENTS = (
    "requirements.txt",
    *(f"requirements{joint}{name}.txt" for name in _TEST_NAMES for joint in "-_/"),
    *(f"{name}{joint}requirements.txt" for name in _TEST_NAMES for joint in "-_"),
)
_PYTHON_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "tox.ini", *_REQUIREMENTS)
_PYTEST_FILES = ("pytest.ini", "pytest.toml", "conftest.py", "tests/conftest.py")
# In a Git pathspec, `*` matches a slash too.
_NPM_FILES = (
    *("*package.json", "*package-lock.json", "*npm-shrinkwrap.json", "yarn.lock", "*.npmrc"),
    *(".nvmrc", ".node-version", "*.tgz", "patches/"),
)
_PIP_FILES = ("*requirements*.txt", "*constraints*.txt", "*.whl")
_PACKAGING_FILES = ("*pyproject.toml", ":(glob)**/setup.py", "*setup.cfg", ".python-version")
_PACKAGE_FILES = ("pyproject.toml", "setup.py")
# Not `activate`, which holds the path at which the environment was made.
_USE_VENV = 'export VIRTUAL_ENV="$PWD/.venv" PATH="$PWD/.venv/bin:$PATH"'
# With this set, uv would use, and rewrite, the user's own environment.
_UV_IN_WORKSPACE = "unset UV_PROJECT_ENVIRONMENT"


class Project(NamedTuple):
    name: str
    test: str | None = None
    setup: str | None = None
    keep: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    #: Shell lines that keep the user's own Python environment out of the test command.
    before_test: tuple[str, ...] = ()
    setup_files: tuple[str, ...] = ()
    #: The caches without which its tools stop.
    writable: tuple[str, ...] = ()


def recognise(root: Path, test: str | None) -> Project:
    """Recognise the project in `root`. `test` is the user's own command, if there is one."""
    project = _recognise(root, test or "")
    if project.setup_files and (name := _builds_on_install(root)):
        note = f"for warm starts, list in setupFiles all that an install reads; {name} builds"
        project = project._replace(setup_files=(), notes=(*project.notes, note))
    lines = list(project.before_test)
    runs_our_python = test is None and project.name.startswith("pytest")
    if not runs_our_python and (folders := _python_sources(root)):
        # It may start a tool that only the user's environment has, beside an editable install.
        lines.append(f"export PYTHONPATH={':'.join(folders)}" + '"${PYTHONPATH:+:$PYTHONPATH}"')
    command = test or project.test
    return project._replace(test=command and "\n".join((*lines, command)))


def _recognise(root: Path, test: str) -> Project:
    """Choose a type.

    One that shows how it is tested comes before one that only shows its language.
    """
    python = {name: text for name in _PYTHON_FILES if (text := read_other(root / name)) is not None}
    package = read_other(root / "package.json")
    makefiles = (read_other(root / name) or "" for name in ("GNUmakefile", "makefile", "Makefile"))
    if _has(root, *_PYTEST_FILES) or any("pytest" in text for text in python.values()):
        return _python(root, python)
    if python and "pytest" in test:
        return _python(root, python)
    if package is not None and _has_test_script(package):
        return _npm(root, "npm test")
    if _has(root, "Cargo.toml"):
        setup = "test -f Cargo.lock || cargo generate-lockfile"
        return Project("cargo", "cargo test", setup, ("target",))._replace(
            setup_files=(":(glob)**/Cargo.toml", "Cargo.lock", "rust-toolchain*", "*.cargo/*"),
            writable=("~/.cargo/registry", "~/.cargo/git"),
        )
    if _has(root, "go.mod"):
        return Project("go", "go test ./...", writable=("~/.cache/go-build", "~/go/pkg"))
    if any(_has_test_target(text) for text in makefiles):
        if _has(root, *_PACKAGE_FILES):
            return _python(root, python)._replace(name="make", test="make test")
        return Project("make", "make test")
    if python:
        return _python(root, python)
    return Project("unknown") if package is None else _npm(root, None)


def _builds_on_install(root: Path) -> str | None:
    """Name a file which shows that an install builds, and so may read any file."""
    manifests = [root / "package.json", *_workspace_manifests(root)]
    signs = dict.fromkeys(manifests, r'"(pre|post)?install"\s*:')
    signs[root / "pyproject.toml"] = r"build-backend\s*=\s*.(maturin|scikit_build|mesonpy)"
    found = (path for path, sign in signs.items() if re.search(sign, read_other(path) or ""))
    return next((str(path.relative_to(root)) for path in found), None)


def _workspace_manifests(root: Path) -> list[Path]:
    try:
        listed = _table(json.loads(read_other(root / "package.json") or "{}")).get("workspaces")
        patterns = listed.get("packages") if isinstance(listed, dict) else listed
        found = {path for one in patterns or () for path in root.glob(f"{one}/package.json")}
    except (ValueError, TypeError, RecursionError, NotImplementedError, OSError):
        return []  # npm will say what is wrong with it
    return sorted(path for path in found if "node_modules" not in path.relative_to(root).parts)


def _python_sources(root: Path) -> list[str]:
    """List the source folders as shell words: of the package in `root`, or of those one below."""
    packages = [root] if _has(root, *_PACKAGE_FILES) else sorted(root.glob("[!.]*/"))
    words = []
    for package in packages:
        if _has(package, *_PACKAGE_FILES):
            src = package / "src"
            is_src_layout = not _has(src, "__init__.py") and any(src.rglob("*.py"))
            name = str((src if is_src_layout else package).relative_to(root))
            if name.isprintable() and ":" not in name:
                words.append('"$PWD"' if name == "." else f'"$PWD"/{shlex.quote(name)}')
    return words


def _has(root: Path, *names: str) -> bool:
    return any(os.path.isfile(root / name) for name in names)


def read_other(path: Path) -> str | None:
    """Read another tool's file; None if there is none. One that cannot be read counts as empty."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return decode(file.read(limits.CONFIG_BYTES), path.name)
    except (OSError, FoundryError):
        return ""


def _has_test_target(makefile: str) -> bool:
    rules = re.finditer(r"(?m)^(?!\t)([^:=#\n]*+):(?!:*=)", makefile)
    return any("test" in rule[1].split() for rule in rules)


def _has_test_script(package: str) -> bool:
    try:
        script = _table(json.loads(package), "scripts").get("test")
    except (ValueError, RecursionError):
        return False
    return isinstance(script, str) and "no test specified" not in script


def _npm(root: Path, test: str | None) -> Project:
    notes: tuple[str, ...] = ()
    if _has(root, "pnpm-lock.yaml", "yarn.lock", "bun.lock", "bun.lockb"):
        notes = ("setup uses npm, but the lock file is another tool's: put its command there",)
    # It follows a lock file without writing one, and unlike `npm ci` it reuses node_modules.
    setup = "npm install --no-save --no-audit --no-fund"
    return Project("npm", test, setup, ("node_modules",), notes)._replace(
        setup_files=_NPM_FILES, writable=("~/.npm",)
    )


def _table(value: Any, *keys: str) -> Table:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def _for_tests(lists: Table) -> str | None:
    """Return the extra or dependency group that the tests need."""
    usual = [name for name in _TEST_NAMES if name in lists]
    with_pytest = [name for name in (*usual, *lists) if "pytest" in str(lists[name])]
    return next(iter(with_pytest or usual), None)


def _python(root: Path, files: dict[str, str]) -> Project:
    notes = []
    try:
        pyproject = parse(files.get("pyproject.toml", "").encode(), Place("pyproject.toml"))
    except FoundryError as cause:
        pyproject = {}
        notes.append(f"check setup, which was written without reading {cause.message}")
    extra = _for_tests(_table(pyproject, "project", "optional-dependencies"))
    group = _for_tests(_table(pyproject, "dependency-groups"))
    tools = _table(pyproject, "tool")
    is_built = "setup.py" in files or "build-system" in pyproject
    if _has(root, "uv.lock") or ("uv" in tools and "project" in pyproject):
        project = _uv(pyproject, extra, group, is_built=is_built)
    else:
        project = _pip(files, pyproject, extra, group)
        if "poetry" in tools:
            notes.append("setup uses pip, which does not install Poetry's dependency groups")
    if _may_track_egg_info(root):
        restore = "git checkout -q -- '*.egg-info/*' 2>/dev/null || true"
        project = project._replace(setup=f"{project.setup}\n{restore}")
    read = (*_PACKAGING_FILES, *_PIP_FILES, *project.setup_files, *_other_lists(root, files, tools))
    return project._replace(notes=tuple(notes), setup_files=read)


def _other_lists(root: Path, files: dict[str, str], tools: Table) -> list[str]:
    """Return pathspecs for the lists of requirements that have no usual name."""
    dynamic = _table(tools, "setuptools", "dynamic")
    names = [name for name in _REQUIREMENTS if name in files]
    for table in (dynamic.get("dependencies"), *_table(dynamic, "optional-dependencies").values()):
        named = _table(table).get("file", [])
        names += map(str, named if isinstance(named, list) else [named])
    found = with_included(filter(str.isprintable, names), lambda name: read_other(root / name))
    others = sorted(name for name in found if not any(fnmatchcase(name, p) for p in _PIP_FILES))
    return [f":(literal){name}" if re.search(r"[][*?:\\]", name) else name for name in others]


def _may_track_egg_info(root: Path) -> bool:
    """Tell whether an `.egg-info` may be committed, as in a source release.

    An install rewrites it.
    """
    found = [*root.glob("*.egg-info"), *root.glob("src/*.egg-info")]
    return bool(found) and ".egg" not in (read_other(root / ".gitignore") or "")


def _uv(pyproject: Table, extra: str | None, group: str | None, *, is_built: bool) -> Project:
    sync = ["uv", "sync", "--frozen"]
    sync += ["--all-packages"] if _table(pyproject, "tool", "uv", "workspace") else []
    sync += ["--extra", extra] if extra else []
    sync += ["--group", group] if group else []
    installed = (
        _table(pyproject, "project").get("dependencies"),
        _table(pyproject, "project", "optional-dependencies").get(extra or ""),
        _table(pyproject, "dependency-groups").get(group or ""),
        _table(pyproject, "tool", "uv").get("dev-dependencies"),
    )
    if is_built and isinstance(name := _table(pyproject, "project").get("name"), str):
        sync += ["--reinstall-package", name]  # its build may write files that cleaning removes
    commands = [_UV_IN_WORKSPACE, "test -f uv.lock || uv lock", shlex.join(sync)]
    if "pytest" not in str(installed):  # or `pytest` would be the user's own, further along PATH
        commands[-1] += " --inexact"
        commands.append("uv pip install -q --python .venv pytest")
    test, setup = "uv run --no-sync python -m pytest", "\n".join(commands)
    before_test = (_UV_IN_WORKSPACE, _USE_VENV)
    return Project("pytest with uv", test, setup, (".venv",), before_test=before_test)._replace(
        setup_files=("uv.lock", "uv.toml"), writable=("~/.cache/uv",)
    )


def _pip(files: dict[str, str], pyproject: Table, extra: str | None, group: str | None) -> Project:
    installs = []
    # On their own, since pip cannot mix requirements that have hashes with others.
    if requirements := [word for name in _requirements(files) for word in ("-r", name)]:
        installs.append(requirements)
    wanted = ["pytest"]
    if "setup.py" in files or "project" in pyproject or "build-system" in pyproject:
        extra = extra or _setuptools_extra(files.get("setup.py", "") + files.get("setup.cfg", ""))
        wanted += ["-e", f".[{extra}]" if extra else "."]
    if group:
        installs.append(["pip>=25.1"])  # the first with --group
        wanted += ["--group", group]
    commands = [
        "test -x .venv/bin/pip || python3 -m venv .venv",
        "test -f .venv/.gitignore || echo '*' > .venv/.gitignore",
        *(f".venv/bin/python -m pip install -q {shlex.join(args)}" for args in (*installs, wanted)),
    ]
    setup = "\n".join(commands)
    test = ".venv/bin/python -m pytest"
    keep = (".venv", "*.egg-info", "src/*.egg-info") if "-e" in wanted else (".venv",)
    return Project("pytest with pip", test, setup, keep, before_test=(_USE_VENV,))._replace(
        writable=("~/.cache/pip",)
    )


def _requirements(files: dict[str, str]) -> list[str]:
    """Choose the files that the tests need.

    A `dev` file adds linters and documentation tools, and minutes.
    """
    found = [name for name in _REQUIREMENTS if name in files]
    for_tests = [name for name in found if "dev" not in name]
    return for_tests if any("pytest" in files[n] for n in for_tests if "test" in n) else found


def _setuptools_extra(text: str) -> str | None:
    # By sight, since setup.py is not to be run. pip only warns about an extra that does not exist.
    extras = text.partition("extras_require")[2]
    return next((name for name in _TEST_NAMES if re.search(rf"\b{name}['\"]? *[:=]", extras)), None)
