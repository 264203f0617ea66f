"""A signal stops a command, wherever it strikes."""

import signal
import sys

import pytest

from foundry_git.base.interrupts import STOPS
from tests.helpers import Process

#: The signal arrives while Python frees an object, in the middle of an idle watcher's look.
WATCHER = """
import signal, sys, weakref
from foundry_git.cli.main import main
from foundry_git.scheduler import loop

def look(*args, look=loop.open_states):
    loop.open_states = look
    weakref.finalize(set(), signal.raise_signal, {number})
    return look(*args)

loop.open_states = look
sys.argv[1:] = ["resume", "--all", "--watch"]
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", STOPS, ids=signal.strsignal)
def test_a_signal_during_a_finalizer_stops_a_watcher(project, capfd, number):
    program = WATCHER.format(number=int(number))
    with Process([sys.executable, "-c", program], cwd=project.path) as watcher:
        assert watcher.wait() == 130
    said = capfd.readouterr().err
    assert "error[INTERRUPTED]" in said and "Traceback" not in said
