"""Whether a fork could repeat an effect of the runs that it comes from."""

from collections.abc import Iterator

from foundry_git.archive.host import Host
from foundry_git.archive.shards import known_shards
from foundry_git.base.errors import Hint, Integrity, RunRemoved, SchemaTooNew, Usage
from foundry_git.git.remote import Remote
from foundry_git.plan import events as ev
from foundry_git.plan.fold import FOLD
from foundry_git.plan.head import fork_command
from foundry_git.plan.kinds.land import outside_steps_but_landing
from foundry_git.plan.plan import Plan
from foundry_git.plan.state import ArchivedState, State
from foundry_git.runs.runs import Runs
from foundry_git.sharing.open_run import open_run
from foundry_git.sharing.remotes import deciding_remote, fetch_journal
from foundry_git.store.events import Fact, RunCopied
from foundry_git.store.witness import Witness

_AGAIN = Hint("if doing it again is what you want, add --repeat-effects")


def check_no_repeat(
    runs: Runs,
    parent: State,
    plan: Plan,
    remote: Remote | None,
    *,
    replacing: bool,
    but: str | None = None,
) -> None:
    """Raise if a run of the family, other than `but`, has done such a step or still can.

    Steps are matched by kind and not by name, since the profile may have renamed them.
    """
    # A landing is left out: the branch takes a change only once.
    kinds = {type(step) for step in outside_steps_but_landing(plan)}
    for state in _family(runs, parent, remote, but) if kinds else ():
        head = state.head
        alike = [step for step in outside_steps_but_landing(state.plan) if type(step) in kinds]
        for step in alike:
            what = f"the fork could repeat step {step.name!r} of run {head.id}"
            if head.has_succeeded(step.name) or step.name in head.reserved:
                how = "is done" if head.has_succeeded(step.name) else "may have happened"
                raise Usage(f"{what}, which {how}; nothing was started", _AGAIN)
        is_replaced = replacing and head.id == parent.head.id
        if alike and head.can_go_on and not (is_replaced or isinstance(state, ArchivedState)):
            end = Hint("to end that run first", f"git foundry cancel {head.id}")
            if head.id == parent.head.id:
                end = Hint("to end that run first", fork_command(head))
            raise Usage(
                f"the fork could repeat step {alike[0].name!r} of run {head.id}, which can "
                "still reach it; nothing was started",
                end,
                _AGAIN,
            )


def inherited_doubt(runs: Runs, parent: State) -> list[Fact]:
    """Return the event that makes a fork ask before its effects, if its store is a copy."""
    head = parent.head
    is_copy = head.outcome != "succeeded" and Witness(runs.repo, runs.ledger, head.id).is_copy(head)
    return [RunCopied()] if is_copy else []


def _family(runs: Runs, parent: State, remote: Remote | None, but: str | None) -> Iterator[State]:
    """Yield the parent and its ancestors, then their other forks, here and on their remotes."""
    seen, state = {parent.head.id, but}, parent
    remotes = {remote.name: remote} if remote else {}
    yield parent
    while (name := state.head.start.fork_of) and name not in seen:
        seen.add(name)
        yield (state := _relative(runs, name, None))
        is_known = any(one.is_at(state.head.remote) for one in remotes.values())
        if state.head.remote and not is_known and not isinstance(state, ArchivedState):
            other = deciding_remote(runs.repo, state.head, None)
            remotes[other.name] = other
    forks = {head.id: head.start.fork_of for head in runs.heads() if head.start.fork_of}
    fetch_from = {}
    for one in remotes.values():
        for name, of in _forks_on(runs, one):
            forks[name], fetch_from[name] = of, one.name
    shards = known_shards(runs.repo).values()
    forks |= {name: row.parent for shard in shards for _, name, row in shard if row.parent}
    while children := [name for name, of in forks.items() if of in seen and name not in seen]:
        seen.update(children)
        yield from (_relative(runs, name, fetch_from.get(name)) for name in children)


def _forks_on(runs: Runs, remote: Remote) -> Iterator[tuple[str, str]]:
    """Yield each fork there that this clone lacks, with its parent. This reads its archive too."""
    host, here = Host(runs.repo, remote), set(runs.ledger.ids())
    tips = host.fetch_journals()
    host.read()  # second, since a run goes into the archive before its journal is removed
    for name in tips.keys() - here:
        try:
            journal = fetch_journal(remote, name, tip=tips[name])
            for line in journal.lines() if journal else ():
                event = FOLD.parse(line, f"an event of {name}")
                if isinstance(event.fact, ev.RunForked):
                    yield name, event.fact.parent
                if event.token:  # a run gets its parent as it is sealed
                    break
        except (Integrity, SchemaTooNew) as fault:  # one bad run must not stop every fork
            runs.repo.warn(f"cannot tell whether run {name} is a fork too: {fault.message}")


def _relative(runs: Runs, run_id: str, remote_name: str | None) -> State:
    try:
        return open_run(runs, run_id, remote_name).state
    except RunRemoved as gone:
        if gone.is_forgotten:
            message = f"the fork could repeat an effect of run {run_id}, which was forgotten"
            raise Usage(f"{message}; nothing was started", _AGAIN) from None
        return runs.locate(run_id).state()
