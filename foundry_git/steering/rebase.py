"""`rebase`: moving a run onto its target's tip, without running a step."""

from foundry_git.base.reporter import Reporter
from foundry_git.landing.rebase import rebase_run
from foundry_git.landing.stack import follow_parent
from foundry_git.lineage.trust import Trust
from foundry_git.plan.candidate import rebase_refusal
from foundry_git.plan.kinds.land import target_branch
from foundry_git.plan.state import State
from foundry_git.runs.inside_step import refuse_inside_step
from foundry_git.runs.runs import Runs
from foundry_git.sharing.open_run import open_run
from foundry_git.store import leases


def rebase(runs: Runs, run_id: str, *, remote: str | None, reporter: Reporter) -> State:
    refuse_inside_step(runs.repo, "rebase a run")
    opened = open_run(runs, run_id, remote)
    leases.check_free(runs.repo, opened.state.head)
    if refusal := rebase_refusal(opened.state):
        raise refusal
    with opened.acquire_lease() as session:
        trust = Trust(runs, opened.remote)
        if parent := session.head.waits.parent:
            if not follow_parent(session, trust, reporter, leave_if_gone=True):
                reporter.note(f"the run follows run {parent.run}, which has nothing newer")
        elif not rebase_run(session, trust, reporter):
            reporter.note(f"the run is on the tip of {target_branch(session.state.plan)} already")
    return session.state
