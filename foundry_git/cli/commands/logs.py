import codecs
import sys
from itertools import groupby

import click
import msgspec

from foundry_git.cli import options
from foundry_git.cli.display import run_text
from foundry_git.cli.invocation import Invocation, command, say, write
from foundry_git.cli.progress import log_text
from foundry_git.review.logs import controller_output, read_logs
from foundry_git.review.situation import situation
from foundry_git.review.status import read_run


@command("logs", example="git foundry logs fix-overflow --step test")
@options.optional_run
@click.option("--step", metavar="S", help="Only this step's attempts.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing while the run is running.")
@options.remote()
def logs_command(
    call: Invocation, run: str | None, step: str | None, follow: bool, remote: str | None
) -> None:
    """Print the output of a run's commands. In a pipe, stdout has the exact bytes."""
    state = read_run(call.runs, run, remote)
    chunks = read_logs(call.runs, state, step, follow=follow)
    opening, unfinished, is_empty = b"[", "", True
    for (name, attempt), parts in groupby(chunks, key=lambda chunk: chunk[:2]):
        data = (part.data for part in parts)
        texts = codecs.iterdecode(data, "utf-8", "replace")
        if call.json:  # written piece by piece: a log can be larger than memory
            write(opening + b'{"step":"%s","attempt":%d,"text":"' % (name.encode(), attempt))
            sys.stdout.buffer.writelines(msgspec.json.encode(text)[1:-1] for text in texts)
            write(b'"}')
            opening = b","
            continue
        say(f"{unfinished}--- {name}, attempt {attempt}", to=sys.stderr)
        for piece in (log_text(text).encode() for text in texts) if sys.stdout.isatty() else data:
            write(piece)
            sys.stdout.flush()
            unfinished, is_empty = "" if piece.endswith(b"\n") else "\n", False
    if call.json:
        write(b"]\n" if opening == b"," else b"[]\n")
    elif is_empty:
        say(f"no output is stored here for {step or state.head.id}", to=sys.stderr)
    elif unfinished and sys.stdout.isatty():
        write(b"\n")
    sys.stdout.flush()
    if step is None and (said := controller_output(call.repo.home, state.head.id)):
        say(f"--- the detached controller\n{said.rstrip()}", to=sys.stderr)
    if follow:
        state = call.runs.get(state.head.id)
        say(run_text(situation(call.runs, state)), to=sys.stderr)
