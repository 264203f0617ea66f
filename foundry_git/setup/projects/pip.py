"""A Python project that pip installs."""

import configparser
import re
import shlex
from contextlib import suppress

from foundry_git.setup.projects import python
from foundry_git.setup.projects.project import Folder, Project, table


def recognise(folder: Folder) -> Project | None:
    if not python.is_used(folder):
        return None
    pyproject = folder.toml("pyproject.toml")
    extras = python.needed(folder, table(pyproject, "project", "optional-dependencies"))
    groups = python.needed(folder, table(pyproject, "dependency-groups"))
    files, wanted = _requirements(folder), list(python.tools_of(folder))
    if "pytest" in python.lacking(folder, extras, groups, *map(folder.text, files)):
        wanted += _tox_requirements(folder)
    if is_package := folder.has("setup.py") or bool({"project", "build-system"} & {*pyproject}):
        names = ",".join(extras or _setuptools_extra(folder))
        wanted += ["-e", f".[{names}]" if names else "."]
    installs = (
        python.flags("-r", files),  # alone, since pip cannot mix those that have hashes with others
        ["pip>=25.1"] if groups else [],  # the first with --group
        [*dict.fromkeys(wanted), *python.flags("--group", groups)],
    )
    commands = [
        "test -x .venv/bin/pip || python3 -m venv .venv",
        "test -f .venv/.gitignore || echo '*' > .venv/.gitignore",
        *(f".venv/bin/python -m pip install {shlex.join(args)}" for args in installs if args),
    ]
    project = Project(
        "pytest with pip",
        "python3",
        keep=("*.egg-info", "src/*.egg-info") if is_package else (),
        builds_in=python.copies_files(pyproject, None),
        writable=("~/.cache/pip",),
    )
    return python.completed(folder, project, commands)


def _requirements(folder: Folder) -> list[str]:
    """Choose the files that the tests need. A `dev` file adds linters and minutes."""
    found = [name for name in python.REQUIREMENTS if folder.has(name)]
    for_tests = [name for name in found if "dev" not in name]
    has_pytest = any("pytest" in folder.text(name) for name in for_tests if "test" in name)
    return for_tests if has_pytest else found


def _setuptools_extra(folder: Folder) -> list[str]:
    # By sight, since setup.py is not to be run. pip only warns about an extra that does not exist.
    extras = (folder.text("setup.py") + folder.text("setup.cfg")).partition("extras_require")[2]
    return [name for name in python.TEST_NAMES if re.search(rf"\b{name}['\"]? *[:=]", extras)][:1]


def _tox_requirements(folder: Folder) -> list[str]:
    """List what tox installs in every environment: no line with a condition or a variable."""
    settings = configparser.RawConfigParser(inline_comment_prefixes="#")
    with suppress(configparser.Error):
        settings.read_string(folder.text("tox.ini"))
    lines = settings.get("testenv", "deps", fallback="").splitlines()
    return [line for line in lines if re.fullmatch(r"\w[^:{}/]*", line)]
