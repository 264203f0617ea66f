"""What pip, uv and Poetry projects share: their manifests, the lists that tests need, `.venv`."""

import re
import shlex
from fnmatch import fnmatchcase

from foundry_git.profile.toml_file import Table
from foundry_git.setup.projects.project import Folder, Project, table
from foundry_git.workspace.kept_paths import with_included

TEST_NAMES = ("test", "tests", "testing", "dev")
REQUIREMENTS = (
    "requirements.txt",
    *(f"requirements{joint}{name}.txt" for name in TEST_NAMES for joint in "-_/"),
    *(f"{name}{joint}requirements.txt" for name in TEST_NAMES for joint in "-_/"),
)
_MANIFESTS = ("pyproject.toml", "setup.py", "setup.cfg", "tox.ini", *REQUIREMENTS)
_PYTEST_SETTINGS = ("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml")
_PYTEST_FILES = (*_PYTEST_SETTINGS, "conftest.py", "tests/conftest.py")
_PIP_FILES = ("*requirements*.txt", "*constraints*.txt", "*.whl")
_PACKAGING_FILES = ("*pyproject.toml", ":(glob)**/setup.py", "*setup.cfg", ".python-version")
# Not `activate`, which holds the path at which the environment was made.
_USE_VENV = 'export VIRTUAL_ENV="$PWD/.venv" PATH="$PWD/.venv/bin:$PATH"'


def is_used(folder: Folder) -> bool:
    return folder.has(*_MANIFESTS, *_PYTEST_FILES)


def tools_of(folder: Folder) -> tuple[str, ...]:
    """List what the profile's steps run. Were one not installed, PATH would give the user's own."""
    settings = [folder.text(name) for name in (*_PYTEST_SETTINGS, "setup.cfg", "tox.ini")]
    settings.append(str(table(folder.toml("pyproject.toml"), "tool", "pytest")))
    wanted = {
        "pytest": True,
        "pytest-cov": any("--cov" in text for text in settings),
        "pre-commit": folder.has(".pre-commit-config.yaml"),
    }
    return tuple(name for name, is_wanted in wanted.items() if is_wanted)


def needed(folder: Folder, lists: Table) -> Table:
    """Choose the extras or dependency groups that have those tools, or else the usual one."""
    usual, chosen = [name for name in TEST_NAMES if name in lists], Table()
    for tool in tools_of(folder):
        names = [name for name in (*usual, *lists) if tool in str(lists[name])]
        if tool not in str([*chosen.values()]):
            chosen |= {name: lists[name] for name in (names or ([] if chosen else usual))[:1]}
    return chosen


def lacking(folder: Folder, *installed: object) -> list[str]:
    """List the tools that none of those lists of requirements names."""
    return [tool for tool in tools_of(folder) if tool not in str(installed)]


def flags(flag: str, names: Table | list[str]) -> list[str]:
    return [word for name in names for word in (flag, name)]


def copies_files(pyproject: Table, sources: object) -> str | None:
    """Name the manifest if an install compiles, or takes one of `sources` from a path."""
    backend = str(table(pyproject, "build-system").get("build-backend"))
    builds = backend.startswith(("maturin", "scikit_build", "mesonpy"))
    return "pyproject.toml" if builds or "'path':" in str(sources) else None


def completed(folder: Folder, project: Project, commands: list[str]) -> Project:
    """Add what is the same for every installer. `commands` make `.venv`."""
    # An install rewrites an `.egg-info`, which a source release has committed.
    egg_infos = [*folder.path.glob("*.egg-info"), *folder.path.glob("src/*.egg-info")]
    if egg_infos and ".egg" not in folder.text(".gitignore"):
        commands = [*commands, "git checkout -q -- '*.egg-info/*' 2>/dev/null || true"]
    test, manifests = ".venv/bin/python -m pytest", "".join(map(folder.text, _MANIFESTS))
    has_settings = folder.has(*_PYTEST_SETTINGS) or "python_files" in manifests
    if folder.has("test.py", "tests.py") and not has_settings:  # pytest passes over those names
        test += " -o 'python_files=test*.py *_test.py'"
    return project._replace(
        test=test,
        shows_tests=folder.has(*_PYTEST_FILES) or "pytest" in manifests + folder.test,
        setup="\n".join(commands),
        keep=(".venv", *project.keep),
        setup_files=(*_PACKAGING_FILES, *_PIP_FILES, *project.setup_files, *_other_lists(folder)),
        tools=tools_of(folder),
        use_tools=(*project.use_tools, _USE_VENV),
    )


def _other_lists(folder: Folder) -> list[str]:
    """Return pathspecs for the lists of requirements that have no usual name."""
    dynamic = table(folder.toml("pyproject.toml"), "tool", "setuptools", "dynamic")
    names = list(REQUIREMENTS)
    for one in (dynamic.get("dependencies"), *table(dynamic, "optional-dependencies").values()):
        named = table(one).get("file", [])
        names += map(str, named if isinstance(named, list) else [named])
    found = with_included(
        filter(str.isprintable, names), lambda name: folder.text(name) if folder.has(name) else None
    )
    others = sorted(name for name in found if not any(fnmatchcase(name, p) for p in _PIP_FILES))
    return [f":(literal){name}" if re.search(r"[][*?:\\]", name) else name for name in others]


def source_path(folder: Folder) -> list[str]:
    """Return a line that puts the package at the top, or those one below, first on PYTHONPATH.

    A test may start a tool that only the user's environment has, beside an editable install.
    """
    root, files, words = folder.path, ("pyproject.toml", "setup.py"), []
    for package in [root] if folder.has(*files) else sorted(root.glob("[!.]*/")):
        if Folder(package).has(*files):
            src = package / "src"
            is_src_layout = not Folder(src).has("__init__.py") and any(src.rglob("*.py"))
            name = str((src if is_src_layout else package).relative_to(root))
            if name.isprintable() and ":" not in name:
                words.append('"$PWD"' if name == "." else f'"$PWD"/{shlex.quote(name)}')
    line = f"export PYTHONPATH={':'.join(words)}" + '"${PYTHONPATH:+:$PYTHONPATH}"'
    return [line] if words else []
