import json

from foundry_git.cli import options
from foundry_git.cli.invocation import Invocation, command, warn
from foundry_git.review.attestation import statement


@command("attest", example="git foundry attest fix-overflow > provenance.json")
@options.run
@options.remote("Fetch the runs and history that it needs from this remote.")
def attest_command(call: Invocation, run: str, remote: str | None) -> None:
    """Print SLSA provenance for a run's commit and artifacts."""
    made = statement(call.runs, run, remote, warn)
    call.result(made, json.dumps(made, indent=2))
