"""The process that stands between a controller and its commands.

It runs as a script in a session of its own, so that it outlives the controller, and uses only the
standard library, so that it starts fast. It ends a command's whole process tree when the command
exits, times out or loses its lease, and when the controller's socket closes: SIGKILL does that too.
Only what an effect that succeeded has left running is let go.
"""

import fcntl
import marshal
import os
import select
import signal
import socket
import sys
import time

_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.05
_GRACE_S = 0.5  # between SIGTERM and SIGKILL
_GIVE_UP_S = 10.0
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def main(channel: socket.socket) -> None:
    if sys.platform == "linux":
        import ctypes

        # Orphans then become our children, so a daemon cannot slip away with setsid.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, *_STOP_SIGNALS):
        signal.signal(number, lambda *_: None)
    while True:
        header, descriptors, _, _ = socket.recv_fds(channel, 8, 3)
        size = int.from_bytes(header, "big")
        body = channel.recv(size, socket.MSG_WAITALL) if size else b""
        if not size or len(body) < size:
            return
        how, code = _serve(channel, signals, descriptors, *marshal.loads(body))
        channel.sendall(marshal.dumps((how, code)))
        if how == "detached":  # those are our children, and the next command's end would be theirs
            return


def _serve(
    channel: socket.socket,
    signals: int,
    descriptors: list[int],
    words: list[bytes],
    cwd: bytes,
    env: dict[bytes, bytes],
    timeout_s: float,
    lease_file: bytes,
    lease_expires: bool,
    may_detach: bool,
) -> tuple[str, int]:
    """Run one command. Returns how it ended, and its exit status or an errno."""
    stdin, output, steps_lock = descriptors
    try:
        if _lease_is_lost(lease_file, lease_expires):
            return "refused", 0
        os.chdir(cwd)
        os.set_inheritable(stdin, False)
        os.set_inheritable(output, False)
        # The command holds the lock too, in case this process is killed and it is not.
        os.set_inheritable(steps_lock, True)
        redirects = [
            (os.POSIX_SPAWN_DUP2, *pair) for pair in ((stdin, 0), (output, 1), (output, 2))
        ]
        child = os.posix_spawn(
            words[0],
            [os.path.basename(words[0]), *words[1:]],
            env,
            file_actions=redirects,
            setpgroup=0,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )
        ending = _watch(channel, signals, child, timeout_s, lease_file, lease_expires)
        if may_detach and ending == ("exited", 0):
            fcntl.flock(steps_lock, fcntl.LOCK_UN)  # for every process that has inherited it
            return ("detached", 0) if _has_children() else ending
        return ending if _end_tree(child) else ("survivors", 0)
    except OSError as cause:
        return "unstartable", cause.errno or 0
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _watch(
    channel: socket.socket, signals: int, child: int, timeout_s: float, lease: bytes, expires: bool
) -> tuple[str, int]:
    deadline = time.monotonic() + timeout_s
    while True:
        ready, _, _ = select.select([channel.fileno(), signals], [], [], _POLL_S)
        caught = os.read(signals, 4096) if signals in ready else b""
        pid = -1
        while pid:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == child:
                return "exited", os.waitstatus_to_exitcode(status)
        if channel.fileno() in ready or any(number in caught for number in _STOP_SIGNALS):
            return "stopped", 0
        if _lease_is_lost(lease, expires):
            return "fenced", 0
        if time.monotonic() > deadline:
            return "timeout", 0


def _lease_is_lost(path: bytes, expires: bool) -> bool:
    """Return whether a successor wrote "fenced" in the file, or a shared lease has expired."""
    if not path:  # the command needs none
        return False
    try:
        with open(path, "rb", buffering=0) as file:
            fenced, expires_at = file.read(6) == b"fenced", os.fstat(file.fileno()).st_mtime
    except OSError:
        return True
    return fenced or (expires and expires_at < time.time())


def _has_children() -> bool:
    """Reap those that have ended, and return whether any is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _end_tree(group: int) -> bool:
    """End every descendant. Only our own unreaped children are signalled, so no pid is a guess."""
    start, warned = time.monotonic(), set[int]()
    while (waited_s := time.monotonic() - start) < _GIVE_UP_S:
        if not _has_children():
            if sys.platform == "linux":
                return True
            # With no subreaper, the group is all that we can reach. It gets the same grace.
            is_late = waited_s > _GRACE_S
            if not _signal(-group, signal.SIGKILL if is_late else 0) or is_late:
                return True
        children = {p.pid: p.group for p in processes() if p.parent == os.getpid()}
        in_use = sys.platform != "linux" or group in children.values()
        for target in [*([-group] if in_use else []), *children]:
            if waited_s > _GRACE_S:
                _signal(target, signal.SIGKILL)
            elif target not in warned and children.get(target) != group:
                warned.add(target)
                _signal(target, signal.SIGTERM)
        time.sleep(0.005)
    return False


def _signal(target: int, number: int) -> bool:
    """Send the signal, and return whether any process was there to take it."""
    try:
        os.kill(target, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


class ProcessStat:
    def __init__(self, pid: int, stat: bytes) -> None:
        state, *numbers = stat.rpartition(b")")[2].split()[:4]
        self.pid, self.dead = pid, state == b"Z"
        self.parent, self.group, self.session = map(int, numbers)


def processes() -> list[ProcessStat]:
    """List every process on Linux; elsewhere, none."""
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else []):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                found.append(ProcessStat(int(name), file.read()))
        except (OSError, ValueError):
            continue
    return found


if __name__ == "__main__":
    # It has the number that it had in the controller, and `select` takes none above 1023.
    with socket.socket(fileno=int(sys.argv[1])) as inherited:
        renumbered = inherited.dup()  # no command inherits this one
    main(renumbered)
