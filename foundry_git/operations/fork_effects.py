"""Whether a fork could repeat an effect of the runs that it comes from."""

from collections.abc import Iterator

from foundry_git.model.archived import ArchivedState, RunArchived
from foundry_git.model.errors import Hint, Usage
from foundry_git.model.kinds.land import outside_steps_but_landing
from foundry_git.model.plan import Plan
from foundry_git.model.schedule import fork_command
from foundry_git.model.state import State
from foundry_git.model.step import Step
from foundry_git.operations.open_run import open_run
from foundry_git.store.archive import known_shards
from foundry_git.store.archive_host import Host
from foundry_git.store.remote_choice import deciding_remote
from foundry_git.store.runs import Runs

_AGAIN = Hint("if doing it again is what you want, add --repeat-effects")


def check_no_repeat(runs: Runs, parent: State, plan: Plan, *, replacing: bool) -> None:
    """Steps are matched by kind and not by name, since the profile may have renamed them."""
    kinds = {type(step) for step in _effects(plan)}
    for state in _family(runs, parent) if kinds else ():
        head = state.head
        for step in (step for step in _effects(state.plan) if type(step) in kinds):
            what = f"the fork could repeat step {step.name!r} of run {head.id}"
            if head.has_succeeded(step.name) or step.name in head.reserved:
                how = "is done" if head.has_succeeded(step.name) else "may have happened"
                raise Usage(f"{what}, which {how}; nothing was started", _AGAIN)
        is_replaced = replacing and head.id == parent.head.id
        ahead = [step.name for step in _effects(state.plan) if type(step) in kinds]
        if ahead and head.can_go_on and not (is_replaced or isinstance(state, ArchivedState)):
            end = Hint("to end that run first", f"git foundry cancel {head.id}")
            if head.id == parent.head.id:
                end = Hint("to end that run first", fork_command(head))
            raise Usage(
                f"the fork could repeat step {ahead[0]!r} of run {head.id}, which can still "
                "reach it; nothing was started",
                end,
                _AGAIN,
            )


def _effects(plan: Plan) -> list[Step]:
    """A landing is left out: the branch takes a change only once."""
    return outside_steps_but_landing(plan)


def _family(runs: Runs, parent: State) -> Iterator[State]:
    """The parent and its ancestors, then their other forks that this clone has. All are fetched."""
    seen, state = {parent.head.id}, parent
    yield parent
    while (name := state.head.parent) and name not in seen:
        seen.add(name)
        yield (state := _relative(runs, name))
    if parent.head.remote:  # an archived fork has no journal that `fetch` would have brought
        Host(runs.repo, deciding_remote(runs.repo, parent.head, None)).read()
    shards = known_shards(runs.repo).values()
    forks = {name: row.parent for shard in shards for _, name, row in shard if row.parent}
    forks |= {head.id: head.parent for head in runs.heads() if head.parent}
    while children := [name for name, of in forks.items() if of in seen and name not in seen]:
        seen.update(children)
        yield from (_relative(runs, name) for name in children)


def _relative(runs: Runs, run_id: str) -> State:
    try:
        return open_run(runs, run_id, None).state
    except RunArchived as gone:
        if gone.is_forgotten:
            message = f"the fork could repeat an effect of run {run_id}, which was forgotten"
            raise Usage(f"{message}; nothing was started", _AGAIN) from None
        return runs.get_or_archived(run_id)
