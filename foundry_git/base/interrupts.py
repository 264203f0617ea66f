"""Turning Ctrl-C, SIGTERM and SIGHUP into a KeyboardInterrupt that cannot get lost."""

import math
import signal
import sys
import time
from collections.abc import Iterable
from types import FrameType

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_AGAIN_AFTER_S = 0.001


def raise_on(signals: Iterable[int], *, quiet_s: float) -> None:
    """Have this process raise on each signal, unless it follows another within `quiet_s`."""
    last = -math.inf

    def stop(number: int, frame: FrameType | None) -> None:
        nonlocal last
        before, last = last, time.monotonic()
        if last - before >= quiet_s:
            _interrupt(number, frame)

    signal.signal(signal.SIGALRM, _interrupt)
    sys.unraisablehook = _keep_interrupt
    for number in signals:
        signal.signal(number, stop)


def ignore() -> None:
    """Let nothing cut short the last words of a process that is ending."""
    for number in (*STOPS, signal.SIGALRM):
        signal.signal(number, signal.SIG_IGN)


def _interrupt(_: int, frame: FrameType | None) -> None:
    if frame and frame.f_code is _keep_interrupt.__code__:  # it would be dropped here too
        signal.setitimer(signal.ITIMER_REAL, _AGAIN_AFTER_S)
    else:
        raise KeyboardInterrupt


def _keep_interrupt(dropped: "sys.UnraisableHookArgs") -> None:
    """Python drops what is raised while a finalizer runs. Raise an interrupt again, just after."""
    if dropped.exc_type is KeyboardInterrupt:
        signal.setitimer(signal.ITIMER_REAL, _AGAIN_AFTER_S)
    else:
        sys.__unraisablehook__(dropped)
