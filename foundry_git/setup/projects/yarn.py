"""A JavaScript project that Yarn installs: the classic one, or Berry, which is 2 and later."""

from foundry_git.setup.projects import node, npm
from foundry_git.setup.projects.project import Folder, Project

# Yarn 1 has no command that passes over the workspaces with no tests, so npm runs theirs.
_CLASSIC = Project(
    "Yarn",
    "yarn",
    setup="yarn install --frozen-lockfile --check-files --production=false --non-interactive",
    setup_files=("yarn.lock", "*.yarnrc*", ".yarn/"),
    writable=("~/.cache/yarn",),
)
# `.yarn/install-state.gz` is not kept, or Berry would not run a script whose files are gone.
_BERRY = _CLASSIC._replace(
    name="Yarn Berry",
    setup="test -f yarn.lock && lock=--immutable || lock=--no-immutable\nyarn install $lock",
    writable=("~/.yarn/berry",),
)


def recognise(folder: Folder) -> Project | None:
    name, version = node.manager(folder)
    if name != "yarn":
        return None
    has_berry_files = folder.has(".yarnrc.yml") or "__metadata:" in folder.text("yarn.lock")
    if not version.startswith("1.") and (version or has_berry_files):
        return node.completed(folder, _BERRY, test_workspaces="yarn workspaces foreach -A run test")
    return node.completed(folder, _CLASSIC, test_workspaces=npm.TEST_WORKSPACES)
