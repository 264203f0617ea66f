from pathlib import Path

import click

from foundry_git.base.text import one_line
from foundry_git.cli.invocation import Invocation, command
from foundry_git.repair.doctor import diagnose
from foundry_git.repair.evidence_bundle import write_bundle


@command("doctor", example="git foundry doctor\ngit foundry doctor --bundle evidence.tar.gz")
@click.option(
    "--bundle",
    type=click.Path(path_type=Path),
    metavar="F",
    help="Also save the findings, the ledger and all events in a .tar.gz file.",
)
def doctor_command(call: Invocation, bundle: Path | None) -> None:
    """Check the installation, and name stuck runs.

    It exits 0 whenever it could look. A bundle holds no environment, Git configuration, logs or
    source files; it does hold plans and event data.
    """
    checks = diagnose(lambda: call.repo)
    width, lines = max(len(check.name) for check in checks), []
    for check in checks:
        lines += [f"{check.status:7}  {check.name:{width}}  {one_line(check.detail)}"]
        lines += [f"{'':7}  {'':{width}}  hint: {hint}" for hint in (check.hint or "").splitlines()]
    if bundle:
        write_bundle(bundle, checks, lambda: call.repo, call.reporter)
        lines += [f"the evidence is in {bundle}; it holds your plans and event data"]
    ok = all(check.status != "problem" for check in checks)
    call.result({"ok": ok, "checks": checks, "bundle": bundle and str(bundle)}, "\n".join(lines))
