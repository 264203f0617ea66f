"""The scheduler: one loop under `resume --all`, `run --each` and `land`.

It looks at the runs, drives those that are due, `jobs` at a time, and looks again as they end. It
stores nothing: after a kill, the same command finds the same work.
"""

import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial

from foundry_git.base import errors
from foundry_git.base.errors import FoundryError, Interrupted, RemoteUnavailable
from foundry_git.base.files import disk_errors
from foundry_git.base.reporter import Reporter, ReporterOfOne, WithoutRepeats
from foundry_git.git.remote_refs import forget_remotes, remembering, start_afresh
from foundry_git.plan.kinds.land import is_unmerged
from foundry_git.plan.kinds.test import Test
from foundry_git.plan.state import State
from foundry_git.review.situation import RETRIED_BY_LAND, situation
from foundry_git.runs.runs import Runs, refuse_inside_step
from foundry_git.scheduler.agenda import MOST_JOBS, Agenda, Job, Task
from foundry_git.scheduler.land import named_for_landing, open_states
from foundry_git.scheduler.queue import go_alone, take_turn
from foundry_git.scheduler.queue_line import QueueLine
from foundry_git.scheduler.resume import (
    Drive,
    carry_on,
    check_outcome,
    has_no_news,
    shared_if_asked,
)
from foundry_git.sharing import sync
from foundry_git.sharing.fetch import refresh
from foundry_git.sharing.open_run import Opened, send_ended
from foundry_git.sharing.remotes import deciding_remote
from foundry_git.store import leases, ledger

#: Python acts on a signal only when the main thread runs, so that wakes this often.
_WAKE_S = 0.2
#: While runs wait for a free job, looking takes at most this share of the time.
_LOOKING_SHARE = 0.02
#: With --watch, the pause doubles from the first of these, for as long as nothing happens.
_FIRST_PAUSE_S, _LONGEST_LOCAL_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 5.0, 60.0
#: After these, the run is another worker's.
_TAKEN = (errors.LeaseHeld, errors.Fenced, errors.FormatTooNew, errors.RunRemoved)

#: By run: the error that stopped it, if one did. Those that the queue landed come first, in order.
Outcomes = dict[str, FoundryError | None]


class Scheduler:
    def __init__(self, runs: Runs, task: Task, how: Drive, reporter: Reporter) -> None:
        if task.only_landing:
            refuse_inside_step(runs.repo, "land runs")
        how.check_allowed(runs.repo)
        self._runs, self._task, self._how, self._reporter = runs, task, how, reporter
        self._jobs = task.jobs or (min(os.cpu_count() or 1, MOST_JOBS) if task.only_landing else 1)
        self._agenda, self._of_looks = Agenda(runs, task, how), WithoutRepeats(reporter)
        #: Told of the runs that have joined a line, and of each run that has stopped for now.
        self.on_lined_up: Callable[[list[str]], None] = lambda run_ids: None
        self.on_stop: Callable[[str, FoundryError | None], None] = lambda run_id, error: None
        self._outcomes: Outcomes = dict.fromkeys(() if task.only_landing else task.run_ids)
        self._landed: list[str] = []
        self._watch: threading.Event | None = None
        self._running: dict[Future[tuple[bool, FoundryError | None]], Job] = {}
        self._in_line: deque[Job] = deque()  # these get a free job first
        self._worth_a_retry: set[str] = set()  # with --watch, after a pause
        self._skip = 0
        self._is_cut_off = self._is_shared = self._has_news = self._has_worked = False
        self._may_be_unsent = not how.local  # a kill or an outage may have kept events back

    @remembering()
    def run(self, watch: threading.Event | None = None) -> Outcomes:
        """Drive runs until none is due; with `watch`, until that is set."""
        self._watch, lines = watch, set[QueueLine]()
        try:
            with ThreadPoolExecutor(self._jobs) as pool:
                try:
                    self._loop(pool)
                finally:
                    for line in (lines := {job.line for job in self._under_way()}):
                        line.stop()
        finally:
            self._reporter.line([])
            for line in lines:
                with suppress(FoundryError):  # the next command sends them
                    self._send_ended(line)
        if not self._task.only_landing:
            self._ask_after_taken_runs()
            self._note_failures_elsewhere()
        # A run that landed in a line has no outcome here if it proved to be another worker's.
        return {name: None for name in self._landed if name in self._outcomes} | self._outcomes

    def _ask_after_taken_runs(self) -> None:
        """Fetch the named runs that another worker had when last seen, perhaps hours ago."""
        named = filter(None, map(self._runs.find, self._task.run_ids))
        taken = [state for state in named if state.head.remote and state.head.lease]
        if taken and not (self._is_cut_off or self._how.local):
            forget_remotes()
            refresh(self._runs, self._reporter, taken)

    def _note_failures_elsewhere(self) -> None:
        """Give its error to each named run that has ended badly under another worker."""
        for state in filter(None, map(self._runs.find, self._task.run_ids)):
            try:
                if state.head.outcome and not self._outcomes[state.head.id]:
                    check_outcome(self._runs.repo, state)
            except FoundryError as error:
                self._outcomes[state.head.id] = error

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
                    self._end(future)
            elif self._watch is None:
                if not (self._has_news or self._agenda.expects_more):
                    return
                time.sleep(0 if self._has_news else _WAKE_S)
            elif self._watch.wait(0 if self._has_news else _WAKE_S):
                return
            now = time.monotonic()
            if (self._watch or self._agenda.expects_more) and now >= watch_at:
                longest_s = _LONGEST_PAUSE_S if self._is_shared else _LONGEST_LOCAL_PAUSE_S
                pause_s = _FIRST_PAUSE_S if self._has_worked else min(2 * pause_s, longest_s)
                watch_at = now + pause_s
                self._start_afresh()
            elif not self._has_news or (now < look_at and (self._agenda.due or self._in_line)):
                continue
            self._has_news = False
            self._plan(self._look())
            took_s = time.monotonic() - now
            look_at, watch_at = now + took_s / _LOOKING_SHARE, watch_at + took_s
            if due_at := self._agenda.next_due_at:
                watch_at = min(watch_at, time.monotonic() + (due_at - ledger.now()).total_seconds())

    def _start_afresh(self) -> None:
        """Forget what may have changed unseen: the remote, and whatever runs were waiting for."""
        start_afresh()
        while self._worth_a_retry:
            self._agenda.left.pop(self._worth_a_retry.pop(), None)
        self._is_cut_off = self._has_worked = False

    def _first_look(self) -> list[State]:
        runs, task, how = self._runs, self._task, self._how
        if task.is_named_landing:
            self._agenda.regardless.update(task.run_ids)
            return named_for_landing(runs, task.run_ids, how)
        if task.run_ids:  # as `run` does, try a failed run again, and report one that has ended
            states = list(filter(None, map(runs.find, task.run_ids)))
            stopped = (s.head for s in states if s.head.outcome or s.head.blocked_by)
            self._agenda.regardless.update(head.id for head in stopped if not head.awaits_edit)
            return states
        if self._watch:
            return self._look()
        states, unreachable, _ = open_states(runs, how, self._of_looks)
        self._is_cut_off = bool(unreachable)
        if unreachable and not any(map(self._agenda.way_for, states)):
            raise unreachable
        if not (how.local or self._is_cut_off):
            send_ended(runs, self._reporter)
        return states

    def _look(self) -> list[State]:
        runs, named = self._runs, self._task.run_ids
        if named and not (self._watch or self._how.wait_s):
            return list(filter(None, map(runs.find, named)))
        self._of_looks.next_round()
        how = replace(self._how, remote=None, local=True) if self._is_cut_off else self._how
        try:
            states, unreachable, self._is_shared = open_states(runs, how, self._of_looks)
        except RemoteUnavailable as error:
            self._of_looks.warning(error.message)
            states, unreachable = [], error
        self._is_cut_off |= bool(unreachable)
        if unreachable and not self._watch:  # the command must not seem to have done them
            self._outcomes |= {s.head.id: unreachable for _, s in self._agenda.due if s.head.remote}
            if self._agenda.expects_more and not self._under_way():
                raise unreachable
        self._is_shared |= self._is_cut_off
        if self._is_cut_off and self._how.remote is not None:
            return []
        if self._watch and self._may_be_unsent and not self._is_cut_off:
            self._may_be_unsent = not send_ended(runs, self._of_looks)
        return [state for state in states if not named or state.head.id in named]

    def _plan(self, states: list[State], *, is_all: bool = True) -> None:
        agenda = self._agenda
        states = [state for state in states if not (self._is_cut_off and state.head.remote)]
        for queue in agenda.plan(states, self._under_way(), is_all=is_all):
            line = QueueLine([state.head.id for state in queue], self._show)
            # A test with secrets must not see a change whose approval has just been withdrawn.
            line.is_tentative = not any(t.secrets for s in queue for t in s.plan.steps_of(Test))
            for state, position in zip(queue, line.positions, strict=True):
                self._in_line.append(
                    Job(take_turn, line, position, state, agenda.awaited(state), ledger.now())
                )
            self.on_lined_up([state.head.id for state in queue])
        while agenda.held:
            self._outcomes.setdefault(agenda.held.pop(0), None)
        self._show()

    def _next_job(self) -> Job | None:
        due = self._agenda.due
        if self._in_line:
            return self._in_line.popleft()
        while due and not (self._watch and self._watch.is_set()):
            due.rotate(-self._skip)
            (way, state), self._skip = due.popleft(), 0
            if not (self._is_cut_off and state.head.remote):
                line = QueueLine([state.head.id], self._show)
                return Job(
                    way, line, line.positions[0], state, self._agenda.awaited(state), ledger.now()
                )
        return None

    def _under_way(self) -> list[Job]:
        return [*list(self._running.values()), *list(self._in_line)]  # any thread may ask

    def _show(self) -> None:
        places = [(job.position.run_id, job.position.doing) for job in self._under_way()]
        self._reporter.line(places + [(s.head.id, "waiting") for _, s in list(self._agenda.due)])

    def _drive(self, job: Job) -> tuple[bool, FoundryError | None]:
        """Do the job, in a thread. Return whether it recorded anything, and its run's error."""
        run_id, how = job.position.run_id, replace(self._how, in_queue=job.way is not go_alone)
        opened: Opened | None = None
        error: FoundryError | None = None
        try:
            job.line.check_going()
            with disk_errors():
                opened = shared_if_asked(how.open(self._runs, run_id), how)
                leases.check_free(self._runs.repo, opened.state.head)
                is_named, due = (
                    run_id in self._agenda.regardless,
                    self._agenda.way_for(opened.state),
                )
                if due is go_alone and not is_named and has_no_news(opened, how):
                    due = None
                # Another worker may have had it meanwhile.
                if due not in (None, go_alone) or (job.way is go_alone and (due or is_named)):
                    strategy = partial(job.way, job.line, job.position)
                    carry_on(opened, how, ReporterOfOne(run_id, self._reporter), strategy)
                else:
                    self._pass_over(opened, is_named=is_named)
        except (Interrupted, RemoteUnavailable) as raised:
            error = None if job.line.is_stopped else raised  # or it was stopped for another's sake
            job.line.stop()  # each of the others in the line would meet it too
        except FoundryError as raised:
            error = raised
        finally:
            job.line.end(job.position)
            if job.way is take_turn and run_id not in job.line.landed_ids():
                forget_remotes()  # no landing's push has shown what happened during its tests
        if opened is None or isinstance(error, _TAKEN):
            return False, error
        return self._runs.ledger.last_digest(run_id) != opened.state.head.digest, error

    def _pass_over(self, opened: Opened, *, is_named: bool) -> None:
        """Leave a run that is not due. If it was named, raise what it is stuck with."""
        opened.flush()  # a kill may have kept its end from the remote
        if is_named:
            check_outcome(self._runs.repo, opened.state)
            problem = opened.state.head.blocked_by
            if problem and problem.code not in RETRIED_BY_LAND:
                kind = errors.error_types().get(problem.code, errors.GateFailed)
                raise kind(problem.message, problem.hint)

    def _end(self, future: Future[tuple[bool, FoundryError | None]]) -> None:
        """Note how a job has ended, in the main thread."""
        has_recorded, error = future.result()
        is_outage = isinstance(error, RemoteUnavailable) and not isinstance(
            error, errors.ForgeUnavailable
        )
        stops_all = is_outage and self._task.only_landing and not self._watch
        if error and (stops_all or isinstance(error, Interrupted)):
            raise error
        job = self._running.pop(future)
        run_id = job.position.run_id
        self._agenda.regardless.discard(run_id)
        self._has_worked |= has_recorded and not error
        self._is_cut_off |= is_outage
        self._may_be_unsent |= job.line.is_stopped and not self._how.local
        state = None if isinstance(error, errors.FormatTooNew) else self._runs.ledger.find(run_id)
        # What a landed run waits for, such as a merge, changes with no event of its own.
        waits_outside = state and state.head.landed and not (error or self._task.only_landing)
        was_cut_short = job.line.is_stopped or isinstance(error, errors.StoreBusy)
        waits_outside = waits_outside or (state and is_unmerged(state.head))
        if waits_outside or was_cut_short or not has_recorded:
            self._worth_a_retry.add(run_id)
        has_failed = bool(error) or job.line.is_stopped
        goes_on = state and self._agenda.note_end(job, state, has_failed=has_failed)
        if isinstance(error, _TAKEN):
            self._lose(run_id, state, error)
        elif error or has_recorded or self._task.only_landing:
            before, self._outcomes[run_id] = self._outcomes.get(run_id), error
            if not goes_on and (has_recorded or str(error) != str(before)):
                self.on_stop(run_id, error)
        if all(other.line is not job.line for other in self._under_way()):
            self._close(job.line)
        if state and goes_on and job.way is go_alone:  # so that the next story starts on it
            self._plan([state], is_all=False)
        self._show()

    def _lose(self, run_id: str, state: State | None, lost: FoundryError) -> None:
        """Leave a run to whoever has it, and skip ahead so as not to meet that worker again."""
        self._skip = random.randint(1, 2 * self._jobs + 1)
        if state and not (state.head.lease or state.head.landed) and self._task.only_landing:
            why = situation(self._runs, state).why
            lost.message = f"run {run_id} was not landed, as another clone got there first; {why}"
        self._reporter.note(f"{run_id}: skipped: {lost.message}")
        if self._task.is_named_landing:
            self._outcomes[run_id] = lost

    def _close(self, line: QueueLine) -> None:
        self._has_news = True
        self._landed += line.landed_ids()
        try:
            self._send_ended(line)
        except RemoteUnavailable as error:
            if not self._watch:
                raise
            self._may_be_unsent = True
            self._reporter.warning(error.message)

    def _send_ended(self, line: QueueLine) -> None:
        """Push the ends of the last runs that landed. A run that lost is another's to finish."""
        for head in line.ended:
            if sync.accepted_seq(self._runs, head.id) < head.seq:
                remote = deciding_remote(self._runs.repo, head, self._how.remote)
                others = [one for one in line.ended if one.remote == head.remote]
                sync.push(self._runs, remote, head, others=others)
