"""`checkout`: giving a person the candidate, to edit by hand."""

import os
import shlex
from pathlib import Path

from foundry_git.base.errors import Hint, Usage
from foundry_git.base.ids import Oid
from foundry_git.base.reporter import Reporter
from foundry_git.base.text import some_of
from foundry_git.git.merge import replay
from foundry_git.git.repo import Repo
from foundry_git.landing.pull_request import check_not_merged
from foundry_git.plan.candidate import check_takes_a_change, edit_refusal
from foundry_git.plan.head import Head
from foundry_git.plan.state import State
from foundry_git.runs.local_data import CHECKOUT, UNFINISHED
from foundry_git.runs.runs import Runs
from foundry_git.sharing.open_run import Opened, open_run
from foundry_git.store import leases
from foundry_git.workspace.edit_checkout import EditCheckout


def checkout(
    runs: Runs, run_id: str, folder: Path | None, *, remote: str | None, reporter: Reporter
) -> tuple[State, Path]:
    repo, state = runs.repo, check_can_change(open_run(runs, run_id, remote))
    head = state.head
    check_can_edit(runs, state)
    path = (folder or last_checkout(runs, run_id) or _usual_folder(repo, run_id)).resolve()
    files_of = _unfinished(runs, head)
    edits = EditCheckout.at(repo, path)
    if edits is None:
        EditCheckout(repo, path).create(run_id, head.candidate, files_of or head.candidate)
    elif edits.record[0] != run_id:
        hint = Hint("name a new folder", f"git foundry checkout {run_id} DIR")
        raise Usage(f"{path} is a checkout of run {edits.record[0]}", hint)
    elif edits.snapshot() == repo.objects.commit(edits.record[1]).tree:
        edits.show(run_id, head.candidate, files_of or head.candidate)
    elif edits.record[1] == head.candidate:
        files_of = None  # the person's edits stay as they are
    else:
        raise Usage(
            f"{path} has edits of an older candidate; nothing was written",
            Hint(
                "to take them first", f"git foundry amend {run_id} --from {shlex.quote(str(path))}"
            ),
            "or name a new folder",
        )
    runs.ledger.set_flag(run_id, CHECKOUT, os.fsencode(path).hex())
    if files_of:
        reporter.note("what the failed step had written is there too, as uncommitted changes")
    if head.work.conflict:
        reporter.note(f"settle the conflict in {some_of(head.work.conflict.paths, 20)}")
    return state, path


def check_can_edit(runs: Runs, state: State) -> None:
    head = state.head
    has_work = head.candidate != head.base or runs.ledger.flag(head.id, UNFINISHED)
    check_takes_a_change(state.plan, is_own_work=bool(has_work))


def last_checkout(runs: Runs, run_id: str) -> Path | None:
    flag = runs.ledger.flag(run_id, CHECKOUT)
    return Path(os.fsdecode(bytes.fromhex(flag))) if flag else None


def _usual_folder(repo: Repo, run_id: str) -> Path:
    """Beside the repository. The cache is no place for what a person has typed."""
    top = (
        repo.common_dir.parent
        if repo.common_dir.name == ".git"
        else repo.checkout or repo.common_dir
    )
    return top.with_name(f"{top.name.removesuffix('.git')}-{run_id}")


def _unfinished(runs: Runs, head: Head) -> Oid | None:
    """What a failed work step had written, on today's candidate, if it ran in this clone."""
    oid, repo = Oid(runs.ledger.flag(head.id, UNFINISHED)), runs.repo
    if not (oid and repo.objects.exists(oid)):
        return None
    if (on := repo.objects.commit(oid).parents[0]) == head.candidate:
        return oid
    merge = replay(repo, base=on, candidate=oid, onto=head.candidate)
    return None if merge.conflicts else merge.tree


def check_can_change(opened: Opened) -> State:
    """Return the run with its own candidate, if a person may change that now."""
    repo, state = opened.runs.repo, opened.state.without_prediction()
    if refusal := edit_refusal(state):
        raise refusal
    leases.check_free(repo, state.head)
    check_not_merged(repo, opened.remote, state)
    return state
