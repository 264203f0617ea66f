"""The process that `detach` starts."""

import math
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from foundry_git.base import files, interrupts, locks
from foundry_git.base.errors import FoundryError, Interrupted
from foundry_git.base.reporter import Reporter
from foundry_git.git.repo import Repo
from foundry_git.review import notify
from foundry_git.review.history import controller_log
from foundry_git.runs.runs import Runs
from foundry_git.scheduler.detach import Detached, Job, Message
from foundry_git.scheduler.loop import Outcomes, Scheduler
from foundry_git.scheduler.resume import follow


class _Caller(Reporter):
    """Reports to the caller until a lease is held. Warnings and errors then go to the runs' logs.

    A run's log stays locked for as long as this process may still drive the run.
    """

    def __init__(self) -> None:
        self._pipe = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._turn = threading.RLock()
        self._logs: dict[str, int] = {}
        self.home = Path()
        self.lined_up: list[str] = []

    @property
    def is_waiting(self) -> bool:
        return not self._pipe.closed

    def lease_held(self, run_id: str, push: Callable[[], None]) -> None:
        if self.is_waiting:
            push()  # on a shared run, the lease counts only then
        with self._turn:
            run_ids = list(dict.fromkeys([*self.lined_up, run_id]))
            for name in run_ids:
                if name not in self._logs:
                    path = controller_log(self.home, name)
                    self._logs[name] = locks.wait_for_lock(path, "reading a log", shared=True)
            self.answer(Message("answer", Detached(run_ids, is_running=True)))

    def note(self, text: str) -> None:
        self._send(Message("note", text))

    def warning(self, text: str) -> None:
        with self._turn:
            self._send(Message("warning", text))
            named = text.partition(": ")[0]  # as `ReporterOfOne` puts it
            for run_id in [named] if named in self._logs else self._logs:
                self._log(run_id, f"warning: {text}")

    def answer(self, message: Message) -> None:
        with self._turn, suppress(OSError):
            self._send(message)
            self._pipe.close()

    def finished(self, run_id: str, error: FoundryError | None) -> None:
        with self._turn:
            self.lined_up[:] = [name for name in self.lined_up if name != run_id]
            if error and run_id in self._logs:
                hints = "".join(f"\nhint: {line}" for line in error.hint.splitlines())
                self._log(run_id, f"error[{error.code}]: {error.message}{hints}")
            if run_id in self._logs:
                os.close(self._logs.pop(run_id))

    def failed(self, error: FoundryError) -> None:
        self.answer(Message("error", error))
        for run_id in list(self._logs):
            self.finished(run_id, error)

    def _send(self, message: Message) -> None:
        with self._turn, suppress(OSError):  # the caller has been killed
            if self.is_waiting:
                pickle.dump(message, self._pipe)
                self._pipe.flush()

    def _log(self, run_id: str, text: str) -> None:
        with suppress(OSError), controller_log(self.home, run_id).open("ab") as file:
            file.write(f"{time.strftime('%F %T')} {text}\n".encode(errors="backslashreplace"))


def _work(path: Path, job: Job, caller: _Caller) -> None:
    repo = Repo(path)
    repo.warn, caller.home = caller.warning, repo.home
    outcomes: Outcomes = dict.fromkeys(job.run_ids)
    with closing(notify.attach(Runs(repo))) as runs:
        if isinstance(job.what, str):
            follow(runs, job.what, job.how, caller)
        else:
            scheduler = Scheduler(runs, job.what, job.how, caller)
            scheduler.on_lined_up, scheduler.on_stop = caller.lined_up.extend, caller.finished
            outcomes = scheduler.run()
    errors = {run_id: error for run_id, error in outcomes.items() if error}
    for run_id, error in errors.items() if caller.is_waiting and len(job.run_ids) != 1 else ():
        caller.warning(f"{run_id}: {error.message}")
    done = Message("answer", Detached(list(outcomes), is_running=False))
    caller.answer(Message("error", next(iter(errors.values()))) if errors else done)


def main() -> None:
    path, job = pickle.load(sys.stdin.buffer)
    caller = _Caller()
    try:
        # A second signal must not cut the stopping short.
        interrupts.raise_on(interrupts.STOPS, quiet_s=math.inf)
        with files.disk_errors():
            _work(path, job, caller)
    except FoundryError as error:
        caller.failed(error)
    except KeyboardInterrupt:
        caller.failed(Interrupted("interrupted; what was recorded is kept", "git foundry inbox"))
    except Exception:
        hint = "what was recorded is kept; please report this"
        caller.failed(FoundryError(f"a bug in Foundry: {traceback.format_exc().strip()}", hint))


if __name__ == "__main__":
    main()
