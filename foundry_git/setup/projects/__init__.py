"""Recognising a project, and how to set it up and test it in a clean checkout.

Each kind has a file, with one function: `recognise(folder)` returns a `Project`, or None.
"""

import shutil
from collections.abc import Callable

from foundry_git.setup.projects import (
    bun,
    cargo,
    go,
    gradle,
    make,
    maven,
    npm,
    pip,
    pnpm,
    poetry,
    python,
    uv,
    yarn,
)
from foundry_git.setup.projects.project import Folder, Project

Kind = Callable[[Folder], Project | None]
#: The kinds in one row are rivals, and the first that fits counts.
_KINDS: tuple[tuple[Kind, ...], ...] = (
    (uv.recognise, poetry.recognise, pip.recognise),
    (pnpm.recognise, yarn.recognise, bun.recognise, npm.recognise),
    (cargo.recognise,),
    (go.recognise,),
    (gradle.recognise, maven.recognise),
    (make.recognise,),
)


def recognise(folder: Folder) -> Project:
    """Return the project, with its whole test command. Add to the folder's notes what to check."""
    project = _choose(folder)
    if project.needs and not shutil.which(project.needs):
        folder.notes.append(f"{project.needs} is not on PATH; install it before the first run")
    if name := project.builds_in:
        folder.notes.append(
            f"for warm starts, list in setupFiles all that an install reads; with {name} it may "
            "build or copy other files"
        )
        project = project._replace(setup_files=())
    lines = list(project.use_tools)
    if folder.test or not project.name.startswith("pytest"):
        lines += python.source_path(folder)
    command = folder.test or project.test
    return project._replace(test=command and "\n".join((*lines, command)))


def _choose(folder: Folder) -> Project:
    """Prefer a project that shows how it is tested to one that only shows its language."""
    firsts = (next(filter(None, (kind(folder) for kind in row)), None) for row in _KINDS)
    found = sorted(filter(None, firsts), key=lambda one: not one.shows_tests)
    found.sort(key=lambda one: one.needs not in folder.test.split())
    if not found:
        return Project("unknown")
    chosen, *others = found
    if chosen.name == "make" and others:  # its recipes need what the language's tool installs
        return others[0]._replace(name=chosen.name, test=chosen.test)
    for other in () if folder.test else others:
        if other.shows_tests and other.name != "make":
            folder.notes.append(f"the tests for {other.name} are left out; add a step for them")
    return chosen
