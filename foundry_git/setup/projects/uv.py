"""A Python project, or a workspace of them, that uv installs."""

import shlex

from foundry_git.setup.projects import python
from foundry_git.setup.projects.project import Folder, Project, table

# With this set, uv would use, and rewrite, the user's own environment.
_IN_WORKSPACE = "unset UV_PROJECT_ENVIRONMENT"


def recognise(folder: Folder) -> Project | None:
    pyproject = folder.toml("pyproject.toml")
    own, settings = table(pyproject, "project"), table(pyproject, "tool", "uv")
    is_declared = "workspace" in settings or (own and "uv" in table(pyproject, "tool"))
    if not (folder.has("uv.lock") or (is_declared and not folder.has("poetry.lock"))):
        return None
    extras = python.needed(folder, table(own, "optional-dependencies"))
    groups = python.needed(folder, table(pyproject, "dependency-groups"))
    sync = ["uv", "sync", "--frozen", *(["--all-packages"] if "workspace" in settings else [])]
    sync += [*python.flags("--extra", extras), *python.flags("--group", groups)]
    if (folder.has("setup.py") or "build-system" in pyproject) and "name" in own:
        sync += ["--reinstall-package", str(own["name"])]  # cleaning removes what its build writes
    commands = [_IN_WORKSPACE, "test -f uv.lock || uv lock", shlex.join(sync)]
    always = own.get("dependencies"), settings.get("dev-dependencies")
    if tools := python.lacking(folder, extras, groups, always):
        commands[-1] += " --inexact"
        commands.append(f"uv pip install --python .venv {' '.join(tools)}")
    project = Project(
        "pytest with uv",
        "uv",
        setup_files=("uv.lock", "uv.toml"),
        builds_in=python.copies_files(pyproject, settings.get("sources")),
        use_tools=(_IN_WORKSPACE,),
        writable=("~/.cache/uv",),
    )
    return python.completed(folder, project, commands)
