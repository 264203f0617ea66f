"""Objects and refs through one of two back ends; worktrees and transport through `git`."""
