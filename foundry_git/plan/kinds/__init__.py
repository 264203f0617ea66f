"""The kinds of step. Each is defined by a file here, and run by its twin in `engine/steps/`."""

from foundry_git.plan.kinds import checkpoint, effect, land, publish, test, work
from foundry_git.plan.plan import Step

KINDS: dict[str, type[Step]] = {
    "work": work.Work,
    "test": test.Test,
    "checkpoint": checkpoint.Checkpoint,
    "land": land.Land,
    "publish": publish.Publish,
    "effect": effect.Effect,
}
