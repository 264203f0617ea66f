"""The old name of `lineage.archive_entries`."""

from foundry_git.lineage.archive_entries import entry_for

__all__ = ["entry_for"]
