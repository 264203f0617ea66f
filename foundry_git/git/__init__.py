"""Objects and refs through pygit2; worktrees and transport through the `git` command."""
