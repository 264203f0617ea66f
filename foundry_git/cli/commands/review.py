import msgspec

from foundry_git.cli import options
from foundry_git.cli.invocation import Invocation, command
from foundry_git.cli.pager import page_review
from foundry_git.review.review import review_run


@command("review", example="git foundry review fix-overflow")
@options.optional_run
@options.remote()
def review_command(call: Invocation, run: str | None, remote: str | None) -> None:
    """Show a run's change, its tests, and what follows approval."""
    review = review_run(call.runs, run, remote)
    if call.json:
        fields = msgspec.to_builtins(review.summary())
        call.result(fields.pop("run") | fields, "")
    else:
        page_review(review, asking=False)
