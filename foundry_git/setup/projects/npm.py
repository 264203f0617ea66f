"""A JavaScript project that npm installs."""

from foundry_git.setup.projects import node
from foundry_git.setup.projects.project import Folder, Project

TEST_WORKSPACES = "npm test --workspaces --if-present"


def recognise(folder: Folder) -> Project | None:
    if node.manager(folder)[0] != "npm":
        return None
    project = Project(
        "npm",
        "npm",
        # It follows a lock file without writing one, and unlike `npm ci` it reuses node_modules.
        setup="npm install --no-save --include=dev --no-audit --no-fund",
        setup_files=("*package-lock.json", "*npm-shrinkwrap.json", "yarn.lock"),
        writable=("~/.npm",),
    )
    return node.completed(folder, project, test_workspaces=TEST_WORKSPACES)
