"""`land`: landing the approved runs in order, each on the tree that it was tested on."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial

from foundry_git.base.errors import (
    Fenced,
    FormatTooNew,
    FoundryError,
    GateFailed,
    Hint,
    Interrupted,
    LeaseHeld,
    RemoteUnavailable,
    Usage,
    error_types,
)
from foundry_git.base.files import disk_errors
from foundry_git.base.processes import wait_for_all
from foundry_git.base.reporter import Reporter, ReporterOfOne
from foundry_git.engine.context import Context
from foundry_git.git.remote import Remote
from foundry_git.git.remote_refs import remembering
from foundry_git.plan.kinds.land import target_branch
from foundry_git.plan.kinds.test import Test
from foundry_git.plan.queue import in_landing_order, is_queued, queue_step
from foundry_git.plan.state import State, next_action
from foundry_git.review.situation import RETRIED_BY_LAND, Surroundings, situation_of
from foundry_git.runs.runs import Runs, refuse_inside_step
from foundry_git.scheduler.queue import repair, take_turn
from foundry_git.scheduler.queue_line import Position, QueueLine
from foundry_git.scheduler.resume import Drive, carry_on, check_outcome, due_runs, shared_if_asked
from foundry_git.sharing import sync
from foundry_git.sharing.remotes import (
    branches_of,
    deciding_remote,
    default_remote,
    look_ahead,
    recorded_remote,
)
from foundry_git.sharing.team import team_remote
from foundry_git.store import leases
from foundry_git.store.events import Fact

MOST_JOBS = 64
#: How often one command takes a run through a repair, if the target keeps setting it back.
_MOST_REPAIRS = 5

#: By run: the error that stopped it, if one did. Those that landed come first, in that order.
Landings = dict[str, FoundryError | None]
_LineStrategy = Callable[[QueueLine, Position, Context], Fact]


@remembering()
def land(
    runs: Runs,
    run_ids: Sequence[str],
    how: Drive,
    reporter: Reporter,
    *,
    jobs: int | None,
    on_lined_up: Callable[[list[str]], None] = lambda run_ids: None,
) -> Landings:
    """Drive the named runs, or all that are queued, until each has landed or needs someone."""
    refuse_inside_step(runs.repo, "land runs")
    how.check_allowed(runs.repo)
    lined_up = queues(runs, run_ids, how, reporter)
    on_lined_up([state.head.id for queue in lined_up for state in queue])
    jobs = min(os.cpu_count() or 1, MOST_JOBS) if jobs is None else jobs
    if not 1 <= jobs <= MOST_JOBS:
        raise Usage(f"jobs cannot be {jobs}", f"choose from 1 to {MOST_JOBS}")
    landings: Landings = {}
    for queue in lined_up:
        landings |= _TargetQueue(runs, how, reporter, jobs, named=bool(run_ids)).land(queue)
    return landings


def queues(runs: Runs, run_ids: Sequence[str], how: Drive, reporter: Reporter) -> list[list[State]]:
    """Return the runs to land, in order, in one list for each target."""
    if run_ids:
        if not how.local:
            _look_ahead(runs, run_ids, how)
        states = [how.open(runs, name).state for name in dict.fromkeys(run_ids)]
        for state in states:
            if queue_step(state.plan) is None:
                raise Usage(
                    f"run {state.head.id} has no land step that moves its target; nothing was done",
                    Hint(command=f"git foundry status {state.head.id}"),
                )
    else:
        states = due_runs(runs, how, reporter, lambda state: is_due(runs, state, how))
    by_target: dict[object, list[State]] = {}
    for state in in_landing_order(states):
        where = None if how.remote else state.head.remote
        by_target.setdefault((where, target_branch(state.plan)), []).append(state)
    return list(by_target.values())


def _look_ahead(runs: Runs, run_ids: Sequence[str], how: Drive) -> None:
    """Fetch the named runs together, if one remote has them. Opening each then asks nothing."""
    found = {name: runs.find(name) for name in run_ids}
    known = [state for state in found.values() if state]
    if how.remote or (len(known) < len(found) and team_remote(runs.repo)):
        remote: Remote | None = default_remote(runs.repo, how.remote)
    else:
        remote = next((recorded_remote(runs.repo, s.head) for s in known if s.head.remote), None)
    if remote:
        look_ahead(remote, list(found), *branches_of(remote, known))


def is_due(runs: Runs, state: State, how: Drive) -> bool:
    return situation_of(state, Surroundings.leases_only(runs.repo)).is_ready_to_land(how.runners)


def still_queued(runs: Runs, how: Drive) -> list[State]:
    """Return the queued runs whose next step is another runner's, or under another's lease."""
    states = map(runs.ledger.state_of, runs.open_heads())
    return [s for s in states if is_queued(s) and next_action(s.plan, s.head).verb == "run"]


def _may_test_early(state: State) -> bool:
    """Tell whether its tests may run although its approval may just have been withdrawn."""
    return not any(step.secrets for step in state.plan.steps_of(Test))


class _TargetQueue:
    """The runs of one target. They land in a line; those that step out are repaired, and rejoin."""

    def __init__(
        self, runs: Runs, how: Drive, reporter: Reporter, jobs: int, *, named: bool
    ) -> None:
        self._runs, self._how, self._reporter = runs, how, reporter
        self._jobs, self._named = jobs, named
        self._landings: Landings = {}
        self._states: dict[str, State] = {}
        self._fatal: BaseException | None = None

    def land(self, queue: list[State]) -> Landings:
        self._states = {state.head.id: state for state in queue}
        self._landings = dict.fromkeys(self._states)
        repairs, deferred = Counter[str](), list[str]()
        lining_up = list(self._states)
        landed: list[str] = []  # a run that steps out lands after those that were behind it
        while lining_up or deferred:
            self._drive_together(lining_up, take_turn)
            heads = filter(None, map(self._runs.ledger.find_head, lining_up))
            landed += [head.id for head in heads if head.landed]
            stepped_out = [
                name
                for name in self._states
                if name in {*lining_up, *deferred} and self._is_open(name)
            ]
            repairing, deferred = self._split_by_overlap(
                [n for n in stepped_out if repairs[n] < _MOST_REPAIRS]
            )
            repairs.update(repairing)
            self._drive_together(repairing, repair)
            lining_up = self._able_to_land(repairing)
        return {
            name: self._landings[name] for name in landed if name in self._landings
        } | self._landings

    def _is_open(self, run_id: str) -> bool:
        state = self._states[run_id]
        is_sound = run_id in self._landings and self._landings[run_id] is None
        return is_sound and not state.head.landed and is_due(self._runs, state, self._how)

    def _split_by_overlap(self, run_ids: list[str]) -> tuple[list[str], list[str]]:
        """Split runs into those to repair now, and those that one of these would set back again."""
        now: list[str] = []
        later: list[str] = []
        taken: set[str] = set()
        for run_id in run_ids:
            head = self._states[run_id].head
            paths = self._runs.repo.changed_paths(head.base, head.candidate)
            if not taken.isdisjoint(paths) or (
                head.waits.parent and head.waits.parent.run in now + later
            ):
                later.append(run_id)
            else:
                now.append(run_id)
                taken.update(paths)
        return now, later

    def _able_to_land(self, run_ids: list[str]) -> list[str]:
        """Leave out the runs that are still on a parent, which is not in the next line."""
        return [n for n in run_ids if self._is_open(n) and not self._states[n].head.waits.parent]

    def _drive_together(self, run_ids: list[str], strategy: _LineStrategy) -> None:
        """Drive each run in a thread of its own, `jobs` at a time."""
        line = QueueLine(run_ids, self._reporter)
        line.is_tentative = all(_may_test_early(self._states[name]) for name in run_ids)
        try:
            with ThreadPoolExecutor(self._jobs) as pool:
                try:
                    drive_one = partial(self._drive, line, strategy)
                    # Each thread shares what this command remembers of the remote.
                    drives = (partial(copy_context().run, drive_one, p) for p in line.positions)
                    wait_for_all(list(map(pool.submit, drives)))
                except BaseException:
                    line.stop()
                    raise
            if self._fatal:
                raise self._fatal
        except BaseException:
            with suppress(FoundryError):  # the next `land` sends them
                self._send_ended(line)
            raise
        self._send_ended(line)

    def _send_ended(self, line: QueueLine) -> None:
        """Push the ends of the last runs that landed. A run that lost is another's to finish."""
        for head in line.ended:
            if sync.accepted_seq(self._runs, head.id) < head.seq:
                remote = deciding_remote(self._runs.repo, head, self._how.remote)
                sync.push(self._runs, remote, head)

    def _drive(self, line: QueueLine, strategy: _LineStrategy, position: Position) -> None:
        run_id, how = position.run_id, self._how
        reporter = ReporterOfOne(run_id, self._reporter)
        try:
            line.check_going()
            opened = shared_if_asked(how.open(self._runs, run_id), how)
            self._states[run_id] = opened.state
            if is_due(self._runs, opened.state, how):  # another worker may have had it meanwhile
                with disk_errors():
                    self._states[run_id] = carry_on(
                        opened, how, reporter, partial(strategy, line, position)
                    )
                return
            if not leases.is_live(self._runs.repo, opened.state.head.lease):
                opened.flush()  # a kill may have kept its end from the remote
            if self._named:
                check_outcome(self._runs.repo, opened.state)
                problem = opened.state.head.blocked_by
                if problem and problem.code not in RETRIED_BY_LAND:
                    raise error_types().get(problem.code, GateFailed)(problem.message, problem.hint)
        except (LeaseHeld, Fenced, FormatTooNew) as taken:
            self._add_what_happened(run_id, taken)
            reporter.note(f"skipped: {taken.message}")
            if self._named:
                self._landings[run_id] = taken
            else:
                del self._landings[run_id]
        except (Interrupted, RemoteUnavailable) as error:  # each of the others would meet it too
            self._stop(line, error)
        except FoundryError as error:
            self._landings[run_id] = error
        except BaseException as error:
            self._stop(line, error)
        finally:
            line.end(position)

    def _add_what_happened(self, run_id: str, lost: FoundryError) -> None:
        """Say what another clone has done, if that was to withdraw the approval or end the run."""
        state = None if isinstance(lost, FormatTooNew) else self._runs.find(run_id)
        if state and not (state.head.lease or state.head.landed):
            why = situation_of(state, Surroundings.leases_only(self._runs.repo)).why
            lost.message = f"run {run_id} was not landed, as another clone got there first; {why}"

    def _stop(self, line: QueueLine, error: BaseException) -> None:
        self._fatal = self._fatal or error
        line.stop()
