"""The scheduler: one loop under `resume --all`, `run --each` and `land`.

It looks at the runs, drives those that are due, `jobs` at a time, and looks again as they end. It
stores nothing: after a kill, the same command finds the same work.
"""

import os
import random
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from foundry_git.base import errors
from foundry_git.base.errors import FoundryError, RemoteUnavailable, Usage
from foundry_git.base.files import disk_errors
from foundry_git.base.reporter import Reporter, ReporterOfOne, WithoutRepeats
from foundry_git.engine.context import Context
from foundry_git.git.remote_refs import forget_remotes, remembering
from foundry_git.landing.overlap import Overlaps
from foundry_git.plan.kinds.test import Test
from foundry_git.plan.queue import stage_of
from foundry_git.plan.state import State, next_action
from foundry_git.review.situation import RETRIED_BY_LAND, Surroundings, situation_of
from foundry_git.runs.runs import Runs, refuse_inside_step
from foundry_git.scheduler.land import by_target, named_for_landing, open_states
from foundry_git.scheduler.queue import go_alone, is_for_the_queue, repair, take_turn
from foundry_git.scheduler.queue_line import Position, QueueLine
from foundry_git.scheduler.resume import Drive, carry_on, check_outcome, shared_if_asked
from foundry_git.sharing import sync
from foundry_git.sharing.open_run import Opened, send_ended
from foundry_git.sharing.remotes import deciding_remote
from foundry_git.store import leases
from foundry_git.store.events import Fact

MOST_JOBS = 64
#: How often one command takes a run through a repair, if the target keeps setting it back.
_MOST_REPAIRS = 5
#: Python acts on a signal only when the main thread runs, so that wakes this often.
_WAKE_S = 0.2
#: While runs wait for a free job, looking takes at most this share of the time.
_LOOKING_SHARE = 0.02
#: With --watch, the pause doubles from the first of these, for as long as nothing happens.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 60.0
_LONGEST_LOCAL_PAUSE_S = 5.0
_TAKEN = (errors.LeaseHeld, errors.Fenced, errors.FormatTooNew, errors.RunRemoved)

#: By run: the error that stopped it, if one did. Those that the queue landed come first, in order.
Outcomes = dict[str, FoundryError | None]
#: What a job does with its run: `take_turn` in a line, `repair`, or `go_alone`.
Way = Callable[[QueueLine, Position, Context], Fact]


@dataclass(frozen=True)
class Task:
    """Which runs to drive, and how many at once."""

    run_ids: tuple[str, ...] = ()  # none: all
    only_landing: bool = False
    jobs: int | None = None

    def __post_init__(self) -> None:
        if self.jobs is not None and not 1 <= self.jobs <= MOST_JOBS:
            raise Usage(f"jobs cannot be {self.jobs}", f"choose from 1 to {MOST_JOBS}")


class _Job(NamedTuple):
    way: Way
    line: QueueLine
    position: Position
    was: State  # when it was chosen
    awaited: Hashable  # how the run that it waits for stood then


class Scheduler:
    def __init__(self, runs: Runs, task: Task, how: Drive, reporter: Reporter) -> None:
        if task.only_landing:
            refuse_inside_step(runs.repo, "land runs")
        how.check_allowed(runs.repo)
        self._runs, self._task, self._how, self._reporter = runs, task, how, reporter
        self._jobs = task.jobs or (min(os.cpu_count() or 1, MOST_JOBS) if task.only_landing else 1)
        self._is_named_landing = task.only_landing and bool(task.run_ids)
        self._around, self._of_looks = Surroundings.leases_only(runs.repo), WithoutRepeats(reporter)
        #: Told of the runs that have joined a line, and of each run that has stopped for now.
        self.on_lined_up: Callable[[list[str]], None] = lambda run_ids: None
        self.on_stop: Callable[[str, FoundryError | None], None] = lambda run_id, error: None
        self._outcomes: Outcomes = dict.fromkeys(() if task.only_landing else task.run_ids)
        self._landed: list[str] = []
        self._watch: threading.Event | None = None
        self._lines: dict[Hashable, QueueLine] = {}  # by target: the one that is under way
        self._running: dict[Future[tuple[bool, FoundryError | None]], _Job] = {}
        self._in_line: deque[_Job] = deque()  # these get a free job first
        self._due: deque[tuple[Way, State]] = deque()
        #: How each run stood when a job left it. The same job is not tried on that again.
        self._left: dict[str, Hashable] = {}
        self._worth_a_retry: set[str] = set()  # with --watch, after a pause
        self._regardless: set[str] = set()  # named runs, which get one job even if not due
        self._stepped_out: set[str] = set()
        self._repairs = Counter[str]()
        self._skip = 0
        self._is_cut_off = self._is_shared = self._has_news = self._has_worked = False

    @remembering()
    def run(self, watch: threading.Event | None = None) -> Outcomes:
        """Drive runs until none is due; with `watch`, until that is set."""
        self._watch = watch
        try:
            with ThreadPoolExecutor(self._jobs) as pool:
                try:
                    self._loop(pool)
                except BaseException:
                    for job in (*self._running.values(), *self._in_line):
                        job.line.stop()
                    raise
        finally:
            self._reporter.line([])
            for line in self._lines.values():
                with suppress(FoundryError):  # the next command sends them
                    self._send_ended(line)
        return {name: self._outcomes.get(name) for name in self._landed} | self._outcomes

    def _loop(self, pool: ThreadPoolExecutor) -> None:
        self._plan(self._first_look())
        look_at, pause_s = 0.0, _FIRST_PAUSE_S
        watch_at = time.monotonic() + pause_s
        while True:
            while len(self._running) < self._jobs and (job := self._next_job()):
                # Each thread shares what this command remembers of the remote.
                self._running[pool.submit(copy_context().run, self._drive, job)] = job
                self._show()
            if self._running:
                for future in wait(self._running, _WAKE_S, FIRST_COMPLETED).done:
                    self._end(self._running.pop(future), *future.result())
            elif not self._has_news and (self._watch is None or self._watch.wait(_WAKE_S)):
                return
            now = time.monotonic()
            if self._watch and now >= watch_at:
                longest_s = _LONGEST_PAUSE_S if self._is_shared else _LONGEST_LOCAL_PAUSE_S
                pause_s = _FIRST_PAUSE_S if self._has_worked else min(2 * pause_s, longest_s)
                self._start_afresh()
                watch_at = now + pause_s
            elif not self._has_news or (now < look_at and (self._due or self._in_line)):
                continue
            self._has_news = False
            self._plan(self._look())
            took_s = time.monotonic() - now
            look_at, watch_at = now + took_s / _LOOKING_SHARE, watch_at + took_s

    def _start_afresh(self) -> None:
        """Forget what may have changed unseen: the remote, and whatever runs were waiting for."""
        forget_remotes()
        for run_id in self._worth_a_retry:
            self._left.pop(run_id, None)
        self._worth_a_retry.clear()
        self._is_cut_off = self._has_worked = False

    # Looking, and choosing what to do

    def _first_look(self) -> list[State]:
        runs, task, how = self._runs, self._task, self._how
        if self._is_named_landing:
            self._regardless = set(task.run_ids)
            return named_for_landing(runs, task.run_ids, how)
        if task.run_ids:
            states = list(filter(None, map(runs.find, task.run_ids)))
            self._regardless = {s.head.id for s in states if s.head.outcome or s.head.blocked_by}
            return states
        if self._watch:
            states = self._look()
        else:
            states, unreachable, _ = open_states(runs, how, self._of_looks)
            self._is_cut_off = bool(unreachable)
            if unreachable and not any(map(self._way_for, states)):
                raise unreachable
        if not (how.local or self._is_cut_off):
            send_ended(runs, self._reporter)
        return states

    def _look(self) -> list[State]:
        runs, named = self._runs, self._task.run_ids
        self._of_looks.next_round()
        if named and not self._watch:
            return list(filter(None, map(runs.find, named)))
        try:
            states, unreachable, self._is_shared = open_states(runs, self._how, self._of_looks)
        except RemoteUnavailable as error:
            self._of_looks.warning(error.message)
            states, unreachable, self._is_shared = [], error, True
        self._is_cut_off |= bool(unreachable)
        return [state for state in states if not named or state.head.id in named]

    def _way_for(self, state: State) -> Way | None:
        """Return what the run is due for, whether or not this command has tried that already."""
        now, how = situation_of(state, self._around), self._how
        if now.lease and not self._is_named_landing:
            return None
        is_ready = not self._task.only_landing and now.is_ready(how.runners, rebase=how.rebase)
        may_queue = self._task.only_landing or (is_ready and is_for_the_queue(state, how))
        if may_queue and now.is_ready_to_land(how.runners):
            return repair if state.head.id in self._stepped_out else take_turn
        return go_alone if is_ready else None

    def _plan(self, states: list[State]) -> None:
        """Line up the runs that can land, and list the others that are due, the oldest first."""
        busy = {job.was.head.id: job for job in (*self._running.values(), *self._in_line)}
        ways: dict[str, Way] = {}
        for state in states:
            head = state.head
            if head.id in busy or (head.remote and self._is_cut_off):
                continue
            way = self._way_for(state)
            if head.id in self._regardless:
                ways[head.id] = way or (take_turn if self._task.only_landing else go_alone)
            elif way and self._left.get(head.id) != (way, _standing(state), self._awaited(state)):
                ways[head.id] = way
        overlaps = Overlaps(self._runs, heeds_others=not self._is_named_landing)
        queued = [state for state in states if ways.get(state.head.id) in (take_turn, repair)]
        repairs = list[State]()
        for target, queue in by_target(queued, self._how).items():
            if target not in self._lines:
                repairs += self._plan_target(target, queue, ways, overlaps)
        alone = (state for state in states if ways.get(state.head.id) is go_alone)
        oldest_first = sorted(alone, key=lambda state: state.head.created_at)
        self._due = deque([*((repair, s) for s in repairs), *((go_alone, s) for s in oldest_first)])
        self._show()

    def _plan_target(
        self, target: Hashable, queue: list[State], ways: dict[str, Way], overlaps: Overlaps
    ) -> list[State]:
        """Start a line for the target. If no run can join one, return those to repair."""
        in_repair = [job.was for job in self._running.values() if job.way is repair]
        in_repair = by_target(in_repair, self._how).get(target, [])
        line: dict[str, State] = {}
        for state in (state for state in queue if ways[state.head.id] is take_turn):
            run_id, parent = state.head.id, state.head.waits.parent
            if parent and parent.run not in line and not self._task.only_landing:
                ways[run_id] = go_alone  # which takes no lease unless its parent has moved
                if self._left.get(run_id) == (go_alone, _standing(state), self._awaited(state)):
                    del ways[run_id]
            elif self._repairs[run_id] and (in_repair or self._has_repairs_due()):
                in_repair.append(state)  # those that were repaired together land together
            elif overlaps.holder_of(state):
                self._outcomes.setdefault(run_id, None)
            else:
                line[run_id] = state
        if line:
            self._line_up(target, list(line.values()))
            return []
        stepped_out = [state for state in queue if ways.get(state.head.id) is repair]
        return overlaps.to_repair(stepped_out, in_repair)

    def _has_repairs_due(self) -> bool:
        return any(way is repair for way, _ in self._due)

    def _line_up(self, target: Hashable, states: list[State]) -> None:
        line = self._lines[target] = QueueLine([state.head.id for state in states], self._show)
        # A test with secrets must not see a change whose approval has just been withdrawn.
        line.is_tentative = not any(t.secrets for s in states for t in s.plan.steps_of(Test))
        for state, position in zip(states, line.positions, strict=True):
            self._in_line.append(_Job(take_turn, line, position, state, self._awaited(state)))
        self.on_lined_up([state.head.id for state in states])

    def _next_job(self) -> _Job | None:
        if self._in_line:
            return self._in_line.popleft()
        if self._is_cut_off:
            self._due = deque(one for one in self._due if not one[1].head.remote)
        if not self._due or (self._watch and self._watch.is_set()):
            return None
        self._due.rotate(-self._skip)
        (way, state), self._skip = self._due.popleft(), 0
        line = QueueLine([state.head.id], self._show)
        return _Job(way, line, line.positions[0], state, self._awaited(state))

    def _awaited(self, state: State) -> Hashable:
        name = state.head.waits.run
        with suppress(errors.FormatTooNew):
            if other := self._runs.find(name) if name else None:
                return _standing(other), other.head.landed, stage_of(other)
        return None

    def _show(self) -> None:
        jobs = (*list(self._running.values()), *list(self._in_line))
        places = [(job.position.run_id, job.position.doing) for job in jobs]
        self._reporter.line(places + [(s.head.id, "waiting") for _, s in list(self._due)])

    # Driving

    def _drive(self, job: _Job) -> tuple[bool, FoundryError | None]:
        """Do the job, in a thread. Return whether it recorded anything, and its run's error."""
        run_id, how = job.position.run_id, replace(self._how, in_queue=job.way is not go_alone)
        seq = None
        try:
            job.line.check_going()
            with disk_errors():
                opened = shared_if_asked(how.open(self._runs, run_id), how)
                seq, is_named = opened.state.head.seq, run_id in self._regardless
                # Another worker may have had it meanwhile.
                if self._is_still_due(job, opened.state) or (is_named and job.way is go_alone):
                    strategy = partial(job.way, job.line, job.position)
                    carry_on(opened, how, ReporterOfOne(run_id, self._reporter), strategy)
                else:
                    self._pass_over(opened, is_named=is_named)
            error = None
        except FoundryError as raised:
            error = raised
            if isinstance(error, RemoteUnavailable | errors.Interrupted):
                if job.line.is_stopped:
                    error = None  # it was stopped for another run's sake
                job.line.stop()  # each of the others in it would meet that too
        finally:
            job.line.end(job.position)
        after = None if isinstance(error, _TAKEN) else self._runs.ledger.find_head(run_id)
        return bool(after and seq is not None and after.seq != seq), error

    def _is_still_due(self, job: _Job, state: State) -> bool:
        leases.check_free(self._runs.repo, state.head)
        way = self._way_for(state)
        return way is not None and (job.way is go_alone or way is not go_alone)

    def _pass_over(self, opened: Opened, *, is_named: bool) -> None:
        """Leave a run that is not due. If it was named, raise what it is stuck with."""
        opened.flush()  # a kill may have kept its end from the remote
        if is_named:
            check_outcome(self._runs.repo, opened.state)
            problem = opened.state.head.blocked_by
            if problem and problem.code not in RETRIED_BY_LAND:
                kind = errors.error_types().get(problem.code, errors.GateFailed)
                raise kind(problem.message, problem.hint)

    def _end(self, job: _Job, has_recorded: bool, error: FoundryError | None) -> None:
        """Note how a job has ended, in the main thread."""
        run_id = job.position.run_id
        stops_all = self._task.only_landing and not self._watch
        if isinstance(error, errors.Interrupted) or (
            isinstance(error, RemoteUnavailable) and stops_all
        ):
            raise error
        self._regardless.discard(run_id)
        self._has_worked |= has_recorded and not error
        self._is_cut_off |= isinstance(error, RemoteUnavailable)
        state = None if isinstance(error, errors.FormatTooNew) else self._runs.ledger.find(run_id)
        if not has_recorded or isinstance(error, RemoteUnavailable | errors.StoreBusy):
            self._worth_a_retry.add(run_id)
        goes_on = state and self._note_standing(job, state, error)
        if isinstance(error, _TAKEN):
            self._lose(run_id, state, error)
        elif error or has_recorded or self._task.only_landing:
            before = self._outcomes.get(run_id)
            is_news = has_recorded or (error and not (before and before.message == error.message))
            self._outcomes[run_id] = error
            if is_news and not goes_on:
                self.on_stop(run_id, error)
        if not any(other.line is job.line for other in (*self._running.values(), *self._in_line)):
            self._close(job.line)
        self._show()

    def _note_standing(self, job: _Job, state: State, error: FoundryError | None) -> bool:
        """Remember where the job has left its run. Return whether another job is to take it on."""
        run_id, way = state.head.id, job.way
        self._stepped_out.discard(run_id)
        self._repairs[run_id] += way is repair
        then = None if error or state.head.landed else self._way_for(state)
        goes_on = then is take_turn and not (way is not take_turn and state.head.waits.parent)
        if goes_on and way is take_turn:
            goes_on = self._repairs[run_id] < _MOST_REPAIRS and not job.line.is_stopped
            self._stepped_out |= {run_id} if goes_on else set()
        if goes_on:
            self._left.pop(run_id, None)
        else:
            left_for = way if way is go_alone else self._way_for(state) or way
            self._left[run_id] = (left_for, _standing(state), job.awaited)
        return goes_on

    def _lose(self, run_id: str, state: State | None, lost: FoundryError) -> None:
        """Leave a run to whoever has it, and skip ahead so as not to meet that worker again."""
        self._skip = random.randint(1, 2 * self._jobs + 1)
        if state and not (state.head.lease or state.head.landed) and self._task.only_landing:
            why = situation_of(state, self._around).why
            lost.message = f"run {run_id} was not landed, as another clone got there first; {why}"
        self._reporter.note(f"{run_id}: skipped: {lost.message}")
        if self._is_named_landing:
            self._outcomes[run_id] = lost

    def _close(self, line: QueueLine) -> None:
        self._has_news = True
        self._landed += line.landed_ids()
        self._lines = {target: other for target, other in self._lines.items() if other is not line}
        try:
            self._send_ended(line)
        except RemoteUnavailable as error:
            if not self._watch:
                raise
            self._reporter.warning(error.message)

    def _send_ended(self, line: QueueLine) -> None:
        """Push the ends of the last runs that landed. A run that lost is another's to finish."""
        for head in line.ended:
            if sync.accepted_seq(self._runs, head.id) < head.seq:
                remote = deciding_remote(self._runs.repo, head, self._how.remote)
                sync.push(self._runs, remote, head)


def _standing(state: State) -> Hashable:
    """Return what decides a run's next job. A lease or a repeated failure leaves it as it is."""
    head, (verb, steps) = state.head, next_action(state.plan, state.head)
    blocked = head.blocked_by.code if head.blocked_by else None
    return head.outcome, blocked, head.candidate, verb, tuple(step.name for step in steps)
