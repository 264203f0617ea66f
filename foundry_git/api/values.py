"""The values that `Store` returns. `--json` prints the same ones, with camelCase keys."""

from foundry_git.lineage.verify_command import Verification
from foundry_git.review.values import LogChunk, OutputFile, Review, Revision, Run

__all__ = ["LogChunk", "OutputFile", "Review", "Revision", "Run", "Verification"]
