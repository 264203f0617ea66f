"""A Python project that Poetry installs."""

import os
import re
import shlex

from foundry_git.setup.projects import python
from foundry_git.setup.projects.project import Folder, Project, table

# Otherwise Poetry installs into an environment that is active, or makes one in the user's cache.
_IN_WORKSPACE = (
    "unset VIRTUAL_ENV CONDA_PREFIX",
    "export POETRY_VIRTUALENVS_CREATE=true POETRY_VIRTUALENVS_IN_PROJECT=true",
)


def recognise(folder: Folder) -> Project | None:
    pyproject = folder.toml("pyproject.toml")
    own, settings = table(pyproject, "project"), table(pyproject, "tool", "poetry")
    if not (settings or folder.has("poetry.lock")):
        return None
    extras = python.needed(folder, table(settings, "extras") | table(own, "optional-dependencies"))
    groups = python.needed(folder, table(pyproject, "dependency-groups") | table(settings, "group"))
    install = ["poetry", "install", "--no-interaction"]
    install += [*python.flags("--extras", extras), *python.flags("--with", groups)]
    name = re.sub(r"[-_.]+", "_", str(own.get("name") or settings.get("name"))).lower()
    places = (f"{at}{name}{end}" for at in ("", "src/") for end in ("", ".py"))
    if "packages" not in settings and not any(os.path.exists(folder.path / p) for p in places):
        install.append("--no-root")  # it is an application, which Poetry would fail to install
    commands = [*_IN_WORKSPACE, shlex.join(install)]
    always = own.get("dependencies"), settings.get("dependencies"), settings.get("dev-dependencies")
    if tools := python.lacking(folder, extras, groups, always):
        commands.append(f".venv/bin/python -m pip install {' '.join(tools)}")
    project = Project(
        "pytest with Poetry",
        "poetry",
        setup_files=("poetry.lock", "poetry.toml"),
        builds_in=python.copies_files(pyproject, (always, settings.get("group"))),
        use_tools=_IN_WORKSPACE[1:],
        writable=("~/.cache/pypoetry", "~/.cache/pip"),
    )
    return python.completed(folder, project, commands)
