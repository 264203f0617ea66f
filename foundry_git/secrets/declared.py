"""The old name of `workspace.declared_secrets`."""

from foundry_git.workspace.declared_secrets import declared_secrets

__all__ = ["declared_secrets"]
