"""`--detach`: driving runs in a process of their own, which outlives whoever started it.

That process is `detached_controller`. It reads one `Job`, and answers with `Message`s until it
holds a lease or has nothing to do. From then on it writes only to the runs and their logs.
"""

import os
import pickle
import subprocess
import tempfile
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from foundry_git.base import processes
from foundry_git.base.errors import FoundryError, Hint, Interrupted, Usage
from foundry_git.base.reporter import Reporter
from foundry_git.runs.runs import Runs
from foundry_git.scheduler.agenda import Task
from foundry_git.scheduler.resume import Drive

_CONTROLLER = "foundry_git.scheduler.detached_controller"


class Job(NamedTuple):
    what: str | Task  # one run's id, or a task for the scheduler
    how: Drive

    @property
    def run_ids(self) -> tuple[str, ...]:
        return (self.what,) if isinstance(self.what, str) else self.what.run_ids


class Detached(NamedTuple):
    run_ids: list[str]  # those that it has taken or lined up, so far
    is_running: bool  # False: none of them needed a controller, and it has gone


class Message(NamedTuple):
    kind: Literal["note", "warning", "error", "answer"]
    value: Any


def check_stoppable(*, watch: bool, detached: bool) -> None:
    if watch and detached:
        raise Usage(
            "--watch goes on until it is stopped, so it does not go with --detach",
            "run it in a terminal of its own, or under a service manager",
        )


def detach(runs: Runs, what: str | Task, how: Drive, reporter: Reporter) -> Detached:
    """Return once the first lease is held, and a remote that decides for its run knows of it.

    If none can be, the first run's error is raised.
    """
    job = Job(what, how)
    repo, env, path = runs.repo, dict(os.environ), runs.repo.git.cwd.absolute()
    if repo.checkout and repo.git.options:  # it was found through these, which may be relative
        env |= {"GIT_DIR": str(repo.git_dir), "GIT_WORK_TREE": str(repo.checkout)}
        path = Path()
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as complaints:
        pickle.dump((path, job), given)
        given.seek(0)
        streams = {"stdin": given, "stdout": subprocess.PIPE, "stderr": complaints}
        process = processes.start_python(["-m", _CONTROLLER], cwd=repo.git.cwd, env=env, **streams)
        assert process.stdout is not None
        with process.stdout:
            try:
                answer = _listen(process.stdout, reporter)
            except BaseException:  # such as Ctrl-C during --wait: nothing may start afterwards
                process.terminate()
                raise
        if isinstance(answer, Detached):
            return answer
        raise answer or _died(job, process.wait(), complaints)


def _listen(answers: IO[bytes], reporter: Reporter) -> Detached | FoundryError | None:
    while True:
        try:
            kind, value = pickle.load(answers)
        except (EOFError, pickle.UnpicklingError):
            return None
        if kind not in ("note", "warning"):
            answer: Detached | FoundryError = value
            return answer
        (reporter.note if kind == "note" else reporter.warning)(value)


def _died(job: Job, status: int, complaints: IO[bytes]) -> FoundryError:
    complaints.seek(0)
    said = complaints.read().decode(errors="replace").strip().rpartition("\n")[2]
    how = f"signal {-status}" if status < 0 else f"exit status {status}"
    said = f": {said}" if said else ""
    command = f"git foundry status {job.run_ids[0]}" if job.run_ids else "git foundry inbox"
    return Interrupted(
        f"the detached controller ended as it started ({how}){said}; what was recorded is kept",
        Hint(command=command),
    )
