"""A JavaScript project that Bun installs."""

from foundry_git.setup.projects import node
from foundry_git.setup.projects.project import Folder, Project


def recognise(folder: Folder) -> Project | None:
    if node.manager(folder)[0] != "bun":
        return None
    project = Project(
        "Bun",
        "bun",
        "bun test",  # its own runner, which fails if it finds no test file
        setup="bun install --frozen-lockfile",
        setup_files=("bun.lock", "bun.lockb", "bunfig.toml"),
        writable=("~/.bun/install/cache",),
    )
    return node.completed(folder, project, test_workspaces="bun run --filter '*' test")
