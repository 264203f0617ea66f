"""The old name of `lineage.verify`."""

from foundry_git.lineage.verify import Verification, verify

__all__ = ["Verification", "verify"]
