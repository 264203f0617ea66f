"""`once` and the plumbing, with which a program in any language drives a run of its own."""

import sys
from typing import Any

import click

from foundry_git.base import codec, files, limits
from foundry_git.base.errors import Hint, Usage
from foundry_git.base.ids import digest_of
from foundry_git.cli import options
from foundry_git.cli.invocation import Invocation, command, command_group
from foundry_git.cli.options import option
from foundry_git.plan.plan import clean_key, run_id_of
from foundry_git.programs import plumbing
from foundry_git.programs.once import once
from foundry_git.programs.once_command import Command
from foundry_git.sharing.open_run import with_token
from foundry_git.steering.sealing import StartRequest

_EXAMPLE = "git foundry once migrate-0042 --wait 10m -- ./migrate.sh 0042"


@command("once", _EXAMPLE)
@click.argument("key")
@click.argument("words", metavar="-- COMMAND...", nargs=-1)
@options.remote(
    "Keep the key on this Git remote (default: the team's): once across all clones.",
    "Keep the key here: once in this clone.",
)
@option("--probe CMD", "Exits 0 if it is done, and 10 if not.")
@option("--idempotent", "Running it again after a failure is harmless.")
@options.wait("Wait this long for a caller who is running it.")
def once_command(call: Invocation, key: str, words: tuple[str, ...], **given: Any) -> None:
    """Run a command, unless one has succeeded under that KEY."""
    # Were `--` optional, an unset $KEY would make the command's first word the key.
    if key.startswith("-") and words[:1] == ("--",):
        words = words[1:]
    if not words or sys.argv[-len(words) - 1] != "--":
        raise Usage("give one KEY, then --, then the command", Hint("for example", _EXAMPLE))
    probe, idempotent = given.pop("probe"), given.pop("idempotent")
    if probe is not None and not probe.strip():
        raise Usage("the probe is empty, and would say that anything is done", "give a command")
    call.run_id = run_id_of(clean_key(key))
    work = Command(words, probe=probe, idempotent=idempotent, keep_stdout=not call.json)
    state, _, ran = once(call.runs, key, work, reporter=call.reporter, **given)
    if not ran:
        when = f"{state.head.updated_at:%Y-%m-%d %H:%M:%S} UTC"
        call.reporter.note(f"{state.head.title}: done, as of {when}; nothing was run")
    call.result(call.run_json(state, ran=ran))


@command("create", '"Nightly import" --id import-42')
@click.argument("story")
@options.run_id
@option("--plan F.json", "Your own plan, as JSON.", to="plan_file")
@options.remote(
    "Share the run through this Git remote.", "Start its effects whatever a remote has."
)
def create_command(call: Invocation, plan_file: str | None, **given: Any) -> None:
    """Create a run that your own program drives."""
    plan = None
    if plan_file is not None:
        plan = codec.parse_user_json(files.read_text(plan_file, limits.DATA_BYTES), plan_file)
    call.show_run(plumbing.create(call.runs, StartRequest(plan=plan, **given)))


lease_command = command_group("lease", "Take, renew and release a run's lease.")


@command("acquire", "import-42 --ttl 5m", group=lease_command)
@options.run
@options.ttl("How long it lasts unrenewed.")
@option("--takeover", "Take it even if another controller has it.")
@options.wait("Wait this long for another holder.")
@options.changing()
def _acquire(call: Invocation, run: str, **given: Any) -> None:
    """Take the lease, and print its token. It lasts 60s, or 10m on a shared run."""
    lease = plumbing.acquire_lease(call.runs, run, reporter=call.reporter, **given)
    call.result({"token": lease.token, "expiresAt": lease.expires_at}, str(lease.token))


@command("renew", "import-42 --token 1", group=lease_command)
@options.run
@options.token
@options.ttl("How long it lasts unrenewed.")
def _renew(call: Invocation, run: str, token: int, ttl_s: float | None) -> None:
    """Extend the lease by its length, from now."""
    until = plumbing.renew_lease(call.runs, run, token, ttl_s)
    call.result({"token": token, "expiresAt": until}, f"held until {until:%Y-%m-%d %H:%M:%S} UTC")


@command("release", "import-42 --token 1", group=lease_command)
@options.run
@options.token
def _release(call: Invocation, run: str, token: int) -> None:
    """Give up the lease. Its token is fenced from then on."""
    session = with_token(call.runs, run, token)
    session.release()
    call.show_run(session.state)


effect_command = command_group(
    "effect", "Reserve outside work before it starts, and complete it after."
)


@command("reserve", "import-42 charge --token 1", group=effect_command)
@options.run
@click.argument("key")
@options.token
@option("--request TEXT", "What the effect is for; it may not change.")
def _reserve(call: Invocation, run: str, key: str, token: int, request: str | None) -> None:
    """Print `reserved` if you should act now, or `completed` if it is done already."""
    _show_effect(call, key, plumbing.reserve_effect(call.runs, run, token, key, request))


@command("complete", "import-42 charge --token 1 --result-file receipt.json", group=effect_command)
@options.run
@click.argument("key")
@options.token
@option("--result-file F", "The result, as UTF-8 text.", required=True)
def _complete(call: Invocation, run: str, key: str, token: int, result_file: str) -> None:
    """Record a reserved effect's result."""
    result = files.read_text(result_file, limits.DATA_BYTES)
    plumbing.complete_effect(call.runs, run, token, key, result)
    _show_effect(call, key, result)


def _show_effect(call: Invocation, key: str, result: str | None) -> None:
    state = "reserved" if result is None else "completed"
    digest = None if result is None else digest_of(result.encode())
    call.result({"key": key, "state": state, "resultDigest": digest, "result": result}, state)


@command("record", "import-42 x.rows --token 1 --data '{\"count\": 120}'")
@options.run
@click.argument("type")
@options.token
@option("--data JSON", "The event's data.", default="null")
def record_command(call: Invocation, run: str, type: str, token: int, data: str) -> None:
    """Add an event of your own. TYPE starts with "x."."""
    fact = plumbing.custom_event(type, codec.parse_user_json(data, "--data"))
    with with_token(call.runs, run, token).flushing() as session:
        event = plumbing.record(session, fact)
    call.result({"seq": event.seq, "type": type, "digest": event.digest}, f"event {event.seq}")


ref_command = command_group("ref", "Move a ref on a run's behalf.")


@command("update", "import-42 refs/tags/v1 HEAD --expect none --token 1", group=ref_command)
@options.run
@click.argument("ref")
@click.argument("new")
@option("--expect OID|none", "Where the ref must be now.", required=True, callback=options.or_none)
@options.token
def _update(call: Invocation, run: str, ref: str, new: str, expect: str | None, token: int) -> None:
    """Move REF to NEW by compare-and-set. A checkout of it follows."""
    old, target = plumbing.update_ref(call.runs, run, token, ref, new, expect)
    call.result({"ref": ref, "oid": target, "expected": old}, f"{ref}: {target}")


@command("finish", "import-42 --token 1")
@options.run
@options.token
@option("--failed", "End it as failed.")
def finish_command(call: Invocation, run: str, token: int, failed: bool) -> None:
    """End a run of your own, and release its lease."""
    call.show_run(plumbing.finish_with_token(call.runs, run, token, failed=failed))
