"""Named points, before and after each durable write, at which tests stop the process.

`GIT_FOUNDRY_FAILPOINT=PATTERN:N:ACTION` fires at the Nth point whose name matches the shell-style
pattern. The actions are `kill`, `stop` (SIGSTOP), `term` (SIGTERM) and `enospc`. The action
`list` fires nowhere, and prints every matching point that is passed.
"""

import errno
import os
import signal

VARIABLE = "GIT_FOUNDRY_FAILPOINT"
_SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "term": signal.SIGTERM}

_setting = os.environ.get(VARIABLE, "").split(":")
_passed = 0


def reach(name: str) -> None:
    global _passed
    if len(_setting) != 3:
        return
    from fnmatch import fnmatchcase

    pattern, count, action = _setting
    if not fnmatchcase(name, pattern):
        return
    _passed += 1
    if action == "list":
        os.write(2, f"failpoint {name} passed\n".encode())
    elif str(_passed) == count:
        os.write(2, f"failpoint {name} fired\n".encode())
        if action not in _SIGNALS:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        signal.raise_signal(_SIGNALS[action])
