"""Stopping a run that a program drives, when that program raises."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from foundry_git.model import events as ev
from foundry_git.model.errors import EffectInDoubt, FoundryError
from foundry_git.model.head import Problem
from foundry_git.store.session import Session


@contextmanager
def stopping_on_error(session: Session) -> Iterator[None]:
    """If the block raises, record why the run has stopped and give up the lease, if that works."""
    try:
        yield
    except BaseException as error:
        stop = ev.RunStopped("interrupted")
        if isinstance(error, EffectInDoubt):
            stop = ev.RunStopped("blocked", Problem.of(error))
        with suppress(FoundryError, OSError), session:
            session.release(stop)
        raise
