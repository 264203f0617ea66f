"""Running a command under bubblewrap: everything read-only, but for the mounts that are named."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from foundry_git.base.errors import SandboxUnavailable

_ALWAYS = (
    *("--unshare-user", "--unshare-pid", "--unshare-ipc", "--cap-drop", "ALL"),
    *("--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"),
)
#: A kernel setting, the value with which it forbids a sandbox, and one that allows it.
_SWITCHES = (
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("user.max_user_namespaces", "0", "15000"),
)
_WITHOUT = 'or use isolation = "private" in the profile, and fork the run'


class Mount(NamedTuple):
    #: A hidden folder is empty and read-only. A scratch one is empty, and lasts for one command.
    how: Literal["read", "write", "hide", "scratch"]
    source: Path | None = None  # by default, the same path outside


def command(mounts: Mapping[Path, Mount], cwd: Path, *, has_network: bool) -> list[str]:
    """Return the words to put before a command. Of two mounts, the deeper one holds."""
    words, last = [program(), *_ALWAYS, *(() if has_network else ("--unshare-net",))], []
    for path in sorted(mounts, key=lambda path: len(path.parts)):
        how, source = mounts[path]
        if how in ("read", "write"):
            words += ["--bind" if how == "write" else "--ro-bind", str(source or path), str(path)]
        elif path.is_dir():
            words += ["--tmpfs", str(path)]
            if how == "hide":
                last += ["--remount-ro", str(path)]
        else:
            words += ["--ro-bind", os.devnull, str(path)]
    return [*words, *last, "--chdir", str(cwd), "--"]


@cache
def program() -> str:
    """Return the path of bubblewrap. Raise unless it can make a sandbox here."""
    if sys.platform != "linux":
        raise SandboxUnavailable("a sandbox needs Linux", f"resume the run on Linux, {_WITHOUT}")
    if not (found := shutil.which("bwrap")):
        raise SandboxUnavailable(
            "a sandbox needs bubblewrap, and bwrap is not on the PATH",
            f"install it, as with `apt install bubblewrap`, {_WITHOUT}",
        )
    trial = [found, *_ALWAYS, "--unshare-net", "/bin/sh", "-c", ""]
    try:
        done = subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as cause:
        raise unavailable(str(cause), _mend()) from None
    if done.returncode:
        raise unavailable(done.stderr.decode(errors="replace"), _mend())
    return os.path.abspath(found)


def unavailable(said: str, mend: str) -> SandboxUnavailable:
    reason = (said.strip().splitlines() or ["it gave no reason"])[-1]
    return SandboxUnavailable(f"bubblewrap cannot make a sandbox here: {reason}", mend)


def unix_sockets() -> list[Path]:
    """List the sockets that have a path. A read-only mount does not stop a connection to one."""
    with suppress(OSError):
        rows = os.fsdecode(Path("/proc/net/unix").read_bytes()).split("\n")
        names = {"/" + row.partition(" /")[2] for row in rows if " /" in row}
        return [Path(name) for name in sorted(names) if os.path.exists(name)]
    return []


def _mend() -> str:
    for name, forbidding, allowing in _SWITCHES:
        if _kernel_setting(name) == forbidding:
            return f"allow user namespaces with `sudo sysctl -w {name}={allowing}`, {_WITHOUT}"
    if _kernel_setting(name := "kernel.apparmor_restrict_unprivileged_userns") == "1":
        return (
            "AppArmor restricts user namespaces: give bwrap a profile that allows them, or on a "
            f"throwaway machine run `sudo sysctl -w {name}=0`"
        )
    return f"allow user namespaces and mounts, which a container usually forbids, {_WITHOUT}"


def _kernel_setting(name: str) -> str | None:
    with suppress(OSError):
        return Path("/proc/sys", *name.split(".")).read_text().strip()
    return None
