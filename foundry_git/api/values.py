"""The values that `Store` returns. `--json` prints the same ones, with camelCase keys."""

from foundry_git.operations.values import LogChunk, OutputFile, Revision, Run
from foundry_git.operations.verify import Verification
from foundry_git.views.values import Review

__all__ = ["LogChunk", "OutputFile", "Review", "Revision", "Run", "Verification"]
