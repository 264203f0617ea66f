"""The controller's side of running a command under a supervisor."""

import marshal
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from foundry_git.base import locks
from foundry_git.base.errors import Hint, Interrupted, StoreIo
from foundry_git.engine import supervisor
from foundry_git.plan.state import resume_command
from foundry_git.sharing.session import Session
from foundry_git.store import leases

NOT_RUNNABLE = (126, 127)  # exit codes, as the shell reports it
_PIPE_BYTES = 1024 * 1024  # the most that a pipe can be made to hold


class Ending(NamedTuple):
    """How a command ended. Every process that it started is gone, or was let go."""

    exit_code: int | None  # None if it did not end by itself
    failure: str | None


class NotStarted(Exception):
    """The lease was lost before the command began. Its cause says how."""


class Supervisors:
    """A controller's supervisors. One serves command after command; parallel tests add more."""

    def __init__(self, session: Session, *, is_leased: bool = True) -> None:
        """Without `is_leased`, commands go on after a takeover or a cancel, and delay neither."""
        self._session, self._is_leased, self._guard = session, is_leased, threading.Lock()
        self._all: dict[socket.socket, subprocess.Popen[bytes]] = {}
        self._idle: list[socket.socket] = []
        self._stopped = threading.Event()

    def warm_up(self) -> None:
        """Start one now, so that its interpreter loads while a workspace is made."""
        if not self._all:
            self._idle.append(self._take())

    def run(
        self,
        words: Sequence[str],
        *,
        cwd: Path,
        env: Mapping[str, str],
        stdin: Path | None,
        timeout_s: float,
        output: Callable[[bytes], None],
        may_detach: bool,
    ) -> Ending:
        """Run a command. With `may_detach`, what it leaves running after a success goes on."""
        session = self._session
        lease_file = self._is_leased and leases.lease_file(session.repo, session.lease.nonce)
        request = (
            [word.encode(errors="surrogateescape") for word in words],
            os.fsencode(cwd),
            {os.fsencode(name): os.fsencode(value) for name, value in env.items()},
            timeout_s,
            os.fsencode(lease_file or ""),
            session.remote is not None,
            may_detach,
        )
        channel = self._take()
        reader, writer = os.pipe()
        try:
            self._send(channel, marshal.dumps(request), stdin, writer)
            how, code = _relay(channel, reader, output)
            if may_detach and how in ("exited", "detached"):
                _discard_the_rest(reader)
        except BaseException:
            _stop(channel)
            raise
        finally:
            os.close(reader)
        if how in ("exited", "timeout", "unstartable"):
            self._idle.append(channel)
        elif how == "lost":
            _end_session(self._all[channel].pid)
        return self._ending(how, code, timeout_s)

    @property
    def is_stopped(self) -> bool:
        return self._stopped.is_set()

    def pause(self, seconds: float) -> None:
        """Wait between two commands. A stop or a cancellation ends the wait."""
        deadline = time.monotonic() + seconds
        while (left_s := deadline - time.monotonic()) > 0:
            if self._stopped.wait(min(left_s, 0.25)):
                raise Interrupted("the run is stopping")
            self._session.check()

    def interrupt(self) -> None:
        """Have every command ended, and start no other. Any thread may call this."""
        with self._guard:
            self._stopped.set()
            for channel in self._all:
                with suppress(OSError):
                    channel.shutdown(socket.SHUT_WR)

    def stop(self) -> None:
        """End every command, and wait until its processes are gone."""
        self.interrupt()
        for process in self._all.values():
            process.wait()

    def close(self) -> None:
        self.stop()
        with self._guard:
            for channel in self._all:
                channel.close()

    def _ending(self, how: str, code: int, timeout_s: float) -> Ending:
        if how in ("exited", "detached"):
            killed = f"it was killed by signal {-code}"
            return Ending(code, None if code == 0 else f"exit code {code}" if code > 0 else killed)
        if how == "timeout":
            return Ending(None, f"it timed out after {timeout_s:g} s")
        if how == "unstartable":
            return Ending(None, f"it could not be started: {os.strerror(code)}")
        resume = resume_command(self._session.state)
        if how == "stopped":
            raise Interrupted("the step was stopped by a signal", resume)
        if how == "refused":
            raise NotStarted from self._session.lapsed()
        if how == "fenced":
            raise self._session.lapsed()
        if how == "lost":
            raise Interrupted("the step was stopped, because its supervisor was killed", resume)
        raise StoreIo(
            "some of the step's processes could not be ended", Hint("end them, then", resume)
        )

    def _send(self, channel: socket.socket, body: bytes, stdin: Path | None, writer: int) -> None:
        with ExitStack() as ours:
            ours.callback(os.close, writer)
            source = ours.enter_context(open(stdin or os.devnull, "rb"))
            path = leases.commands_file(self._session.repo, self._session.run_id)
            steps_lock = (
                locks.wait_for_lock(path, "checking for commands", shared=True)
                if self._is_leased
                else os.dup(source.fileno())
            )
            ours.callback(os.close, steps_lock)
            header = len(body).to_bytes(8, "big")
            with suppress(ConnectionError):  # it has been killed, which the missing reply shows
                socket.send_fds(channel, [header], [source.fileno(), writer, steps_lock])
                channel.sendall(body)

    def _take(self) -> socket.socket:
        with self._guard:
            if self.is_stopped:
                raise Interrupted("the run is stopping")
            if self._idle:
                return self._idle.pop()
            ours, theirs = socket.socketpair()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-I", "-S", supervisor.__file__, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            self._all[ours] = process
            return ours


def _relay(channel: socket.socket, reader: int, output: Callable[[bytes], None]) -> tuple[str, int]:
    """Pass the command's output on until the supervisor answers, and return that answer."""
    with selectors.DefaultSelector() as selector:
        selector.register(channel, selectors.EVENT_READ)
        selector.register(reader, selectors.EVENT_READ)
        while all(key.fd == reader for key, _ in selector.select()):
            if chunk := os.read(reader, _PIPE_BYTES):
                output(chunk)
            else:
                selector.unregister(reader)
    reply = b""
    with suppress(ConnectionResetError):
        reply = channel.recv(4096)
    os.set_blocking(reader, False)
    with suppress(BlockingIOError):
        # One read takes all that is there. A detached process may never stop writing more.
        if reply and (chunk := os.read(reader, _PIPE_BYTES)):
            output(chunk)
    return marshal.loads(reply) if reply else ("lost", 0)


def _discard_the_rest(reader: int) -> None:
    """Give a detached process a reader for as long as it writes, or SIGPIPE would end it."""
    with suppress(BlockingIOError):
        if not os.read(reader, 1):
            return
    os.set_blocking(reader, True)
    # The shell exits at once, so that `cat` is nobody's child to wait for.
    words, nowhere = ["/bin/sh", "-c", "exec 3<&0; command -p cat <&3 &"], subprocess.DEVNULL
    subprocess.run(
        words, stdin=reader, stdout=nowhere, stderr=nowhere, cwd="/", env={}, start_new_session=True
    )


def _end_session(leader: int) -> None:
    """End what a killed supervisor left. It is not yet reaped, so no stranger has its session."""
    for _ in locks.retry_for(leases.CLEANUP_WAIT_S):
        members = [p.pid for p in supervisor.processes() if p.session == leader and not p.dead]
        if not members:
            return
        for pid in members:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)


def _stop(channel: socket.socket) -> None:
    with suppress(OSError):
        channel.shutdown(socket.SHUT_WR)
        while channel.recv(4096):  # it closes its end once the processes are gone
            pass
