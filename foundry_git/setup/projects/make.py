"""A project whose Makefile has a `test` target."""

import re

from foundry_git.setup.projects.project import Folder, Project


def recognise(folder: Folder) -> Project | None:
    text = "\n".join(map(folder.text, ("GNUmakefile", "makefile", "Makefile")))
    rules = re.findall(r"(?m)^(?!\t)([^:=#\n]*+):(?!:*=)(.*)", text.replace("\\\n", " "))
    if not any("test" in targets.split() for targets, _ in rules):
        return None
    is_phony = any(".PHONY" in targets and "test" in rest.split() for targets, rest in rules)
    # With a file or folder of that name, which the work may add, make would pass with nothing run.
    return Project("make", "make", "make test" if is_phony else "make -B test")
