"""A module for each kind of step, and what the driver calls there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from foundry_git.engine.context import Context
from foundry_git.engine.steps import checkpoint, effect, land, publish, test, work
from foundry_git.plan.kinds.checkpoint import Checkpoint
from foundry_git.plan.kinds.effect import Effect
from foundry_git.plan.kinds.land import Land
from foundry_git.plan.kinds.publish import Publish
from foundry_git.plan.kinds.test import Test
from foundry_git.plan.kinds.work import Work
from foundry_git.plan.plan import Step

S = TypeVar("S", bound=Step)


@dataclass(frozen=True)
class Executor(Generic[S]):
    kind: type[S]
    #: Makes one attempt and records its result. Raises `StepFailed` to fail the run.
    run: Callable[[Context, S], None]
    #: Records that the step need not run, if that is so. A controller of any runner may do this.
    record_if_needless: Callable[[Context, S], bool] = lambda context, step: False
    #: Runs several steps at once. A kind needs this only if `Step.runs_beside` can be true.
    run_together: Callable[[Context, tuple[S, ...]], None] | None = None


EXECUTORS: tuple[Executor[Any], ...] = (
    Executor[Work](Work, work.run),
    Executor[Test](Test, test.run, test.skip_if_untouched, test.run_together),
    Executor[Checkpoint](Checkpoint, checkpoint.run, checkpoint.carry_if_unchanged),
    Executor[Land](Land, land.run),
    Executor[Publish](Publish, publish.run),
    Executor[Effect](Effect, effect.run),
)


def executor_of(step: S) -> Executor[S]:
    return next(one for one in EXECUTORS if isinstance(step, one.kind))
