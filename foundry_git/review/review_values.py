"""What a review gives to programs. Each field is public for good, so these hold no others."""

from foundry_git.base.values import Value
from foundry_git.plan.isolation import Isolated
from foundry_git.review.remaining_steps import Upcoming
from foundry_git.review.values import OutputFile, Run
from foundry_git.review.warnings import ReviewWarning


class ChangedFile(Value, frozen=True):
    path: str
    old_path: str | None
    change: str
    old_mode: str
    mode: str
    added: int
    removed: int
    omitted: str | None


class TestOutcome(Value, frozen=True):
    step: str
    command: str
    outcome: str
    tree: str | None
    test_result_digest: str | None


class Output(OutputFile, frozen=True):
    text: str | None  # None if it is large, is not text, or is a build's


class LeftOutStep(Value, frozen=True):
    step: str
    kind: str
    when: dict[str, tuple[str, ...]]


class SinceRequest(Value, frozen=True):
    request: str
    tree: str
    files: tuple[ChangedFile, ...] | None


class Review(Value, frozen=True):
    run: Run
    warnings: tuple[ReviewWarning, ...]
    story: str
    tests: tuple[TestOutcome, ...]
    upcoming: tuple[Upcoming, ...]
    files: tuple[ChangedFile, ...]
    since_last_request: SinceRequest | None
    outputs: tuple[Output, ...]
    message: str | None  # of the commit, without Foundry's trailers
    isolation: tuple[Isolated, ...]
    left_out: tuple[LeftOutStep, ...]
