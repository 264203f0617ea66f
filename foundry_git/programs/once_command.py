"""The command of `once`. It keeps the caller's folder, environment and terminal."""

import fcntl
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from foundry_git.base import failpoints, locks
from foundry_git.base.errors import FoundryError, NotFound, StepFailed
from foundry_git.base.ids import digest_of, short
from foundry_git.plan.kinds.effect import COMMAND_RESULT, NOT_DONE_EXIT_CODE
from foundry_git.plan.plan import EFFECT
from foundry_git.programs.once import OnceWork, doubt_while_running, is_running
from foundry_git.sharing.session import Session
from foundry_git.store import effects, leases
from foundry_git.store.events import EffectAbandoned, EffectCompleted, EffectExited
from foundry_git.store.state import in_doubt

_POLL_S = 0.1
_STDERR = 2
_HIGH_DESCRIPTOR = 100  # shell scripts use the low ones as they please
_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_PASSED_ON = (*_FROM_THE_KEYBOARD, signal.SIGTERM, signal.SIGHUP)


class Command(OnceWork):
    """A command, as what `once` does. It handles signals, so use it in the main thread."""

    noun = "command"
    spelling = {  # noqa: RUF012
        "remote": "--remote {}",
        "local": "--local",
        "wait": "--wait 10m",
        "request": "command",
    }

    def __init__(
        self, words: Sequence[str], *, probe: str | None, idempotent: bool, keep_stdout: bool
    ) -> None:
        self._words, self._probe, self._stdout = words, probe, None if keep_stdout else _STDERR
        # Only this digest is stored, since an argument may be a secret.
        self.request = digest_of(b"\0".join(map(os.fsencode, words)))
        self.has_probe, self.idempotent = probe is not None, idempotent

    def prepare(self) -> None:
        if not shutil.which(self._words[0]):
            raise self._cannot_start("there is no such program, or it may not be executed")

    def probe(self, session: Session) -> effects.Found | bool | None:
        assert self._probe is not None
        words, env = ["/bin/sh", "-c", self._probe], _environment(session)
        status = subprocess.call(words, stdin=subprocess.DEVNULL, stdout=_STDERR, env=env)
        if status == 0:
            return effects.Found(COMMAND_RESULT)
        return False if status == NOT_DONE_EXIT_CODE else None

    def act(self, session: Session) -> EffectCompleted:
        with _passing_signals_on() as caught, _lock_to_inherit(session) as lock:
            status = _wait(session, self._start(session), caught)
            if status == 0:
                fcntl.flock(lock, fcntl.LOCK_UN)  # what it has detached is no longer the run's
                return effects.completion(EFFECT, COMMAND_RESULT, by="controller")
        failure = f"exit code {status}" if status > 0 else f"it was killed by signal {-status}"
        # A recorded exit lets a probe's "not done" be believed, so it waits for every process.
        if is_running(session.repo, session.run_id):
            raise doubt_while_running(session.state, failure)
        session.append(EffectExited(EFFECT, failure))
        finding = self.probe(session) if self.has_probe else None
        if isinstance(finding, effects.Found):
            return effects.completion(EFFECT, finding.result, by="probe")
        if finding is False:
            session.append(EffectAbandoned(EFFECT, "its probe found it not done", "probe"))
            raise StepFailed(
                f"the command failed ({failure}), and its probe found it not done",
                "the key is free, so the same call will try again",
            )
        error = in_doubt(session.head, EFFECT)
        if self.idempotent:
            error.hint = "it is idempotent, so the same call will try again"
        raise error

    def _start(self, session: Session) -> subprocess.Popen[bytes]:
        try:
            # The caller's other descriptors stay open too, as `<(...)` needs.
            return subprocess.Popen(
                self._words, stdout=self._stdout, env=_environment(session), close_fds=False
            )
        except OSError as cause:
            if self.idempotent:  # it may have been started before
                session.append(EffectExited(EFFECT, "it could not be started"))
            else:
                effects.abandon(session, EFFECT, "it could not be started")
            raise self._cannot_start(f"{cause.strerror} (is its #! line right?)") from None

    def _cannot_start(self, why: str) -> NotFound:
        return NotFound(
            f"cannot run {self._words[0][:200]!r}: {why}; nothing was run",
            "COMMAND is not given to a shell; for pipes or several commands: -- sh -c '...'",
        )


@contextmanager
def _lock_to_inherit(session: Session) -> Iterator[int]:
    """Take a lock for the command to inherit, so that it shows as running if we are killed."""
    steps_file = leases.commands_file(session.repo, session.run_id)
    with open(locks.wait_for_lock(steps_file, "checking for commands", shared=True)) as file:
        lock = fcntl.fcntl(file, fcntl.F_DUPFD, _HIGH_DESCRIPTOR)
    try:
        yield lock
    finally:
        os.close(lock)


def _environment(session: Session) -> dict[str, str]:
    ours = {"GIT_FOUNDRY_EFFECT_KEY": f"{session.run_id}-{short(session.head.origin)}"}
    return {name: value for name, value in os.environ.items() if name != failpoints.VARIABLE} | ours


def _wait(session: Session, child: subprocess.Popen[bytes], caught: list[int]) -> int:
    """Wait for the command's exit status, passing on signals and `cancel`.

    A lapsed lease does not stop it, since a job that is cut short would be worse.
    """
    is_cancelled = False
    while True:
        with suppress(subprocess.TimeoutExpired):
            return child.wait(_POLL_S)
        while caught:
            child.send_signal(caught.pop(0))
        with suppress(FoundryError):
            if not is_cancelled and session.runs.ledger.head(session.run_id).outcome:
                is_cancelled = True
                child.terminate()


@contextmanager
def _passing_signals_on() -> Iterator[list[int]]:
    """Catch signals, and yield a list of those that the command has not had from the terminal."""
    caught: list[int] = []

    def catch(number: int, _: object) -> None:
        if number not in _FROM_THE_KEYBOARD or not _is_in_foreground():
            caught.append(number)

    numbers = [one for one in _PASSED_ON if signal.getsignal(one) is not signal.SIG_IGN]
    before = {number: signal.signal(number, catch) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
