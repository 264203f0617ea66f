"""A JavaScript project that pnpm installs."""

from foundry_git.setup.projects import node
from foundry_git.setup.projects.project import Folder, Project

# Nobody is there to answer a question. And an optimistic install skips the project's own scripts,
# whose files cleaning has removed.
_INSTALL = (
    "pnpm install --config.confirm-modules-purge=false --config.optimistic-repeat-install=false"
)


def recognise(folder: Folder) -> Project | None:
    if node.manager(folder)[0] != "pnpm":
        return None
    lock = "test -f pnpm-lock.yaml && lock=--frozen-lockfile || lock=--no-frozen-lockfile"
    project = Project(
        "pnpm",
        "pnpm",
        setup=f"{lock}\n{_INSTALL} $lock",
        setup_files=("*pnpm-lock.yaml", "pnpm-workspace.yaml", "*pnpmfile.*"),
        writable=("~/.local/share/pnpm/store", "~/.cache/pnpm"),
    )
    return node.completed(folder, project, test_workspaces="pnpm --recursive run test")
