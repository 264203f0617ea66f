"""What whoever is watching is told: progress, warnings, and the error for any exception."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from foundry_git.base.errors import FoundryError
from foundry_git.base.files import disk_error


class Reporter:
    """Hears everything and shows nothing. Parallel tests call it from several threads."""

    def lease_held(self, run_id: str, push: Callable[[], None]) -> None:
        """Report that driving is about to begin.

        Only after `push` is a shared run's lease sure to be ours.
        """

    def step_started(self, step: str, attempt: int) -> None:
        pass

    def step_output(self, step: str, data: bytes) -> None:
        """Report a command's raw bytes, with secrets masked."""

    def step_ended(self, step: str, *, ok: bool, detail: str) -> None:
        pass

    def progress(self, what: str, done: int, total: int) -> None:
        """Report on long work of Foundry's own, which ends when `done` reaches `total`."""

    def line(self, places: Sequence[tuple[str, str]]) -> None:
        """Report the runs that the scheduler has in hand, each with what it is doing."""

    def note(self, text: str) -> None:
        pass

    def warning(self, text: str) -> None:
        pass


class ReporterOfOne(Reporter):
    """For one of several runs that are driven at once. A step is called "RUN STEP"."""

    def __init__(self, run_id: str, to: Reporter) -> None:
        self._run_id, self._to = run_id, to

    def lease_held(self, run_id: str, push: Callable[[], None]) -> None:
        self._to.lease_held(run_id, push)

    def step_started(self, step: str, attempt: int) -> None:
        self._to.step_started(f"{self._run_id} {step}", attempt)

    def step_output(self, step: str, data: bytes) -> None:
        self._to.step_output(f"{self._run_id} {step}", data)

    def step_ended(self, step: str, *, ok: bool, detail: str) -> None:
        self._to.step_ended(f"{self._run_id} {step}", ok=ok, detail=detail)

    def progress(self, what: str, done: int, total: int) -> None:
        self._to.progress(f"{self._run_id}: {what}", done, total)

    def note(self, text: str) -> None:
        self._to.note(f"{self._run_id}: {text}")

    def warning(self, text: str) -> None:
        self._to.warning(f"{self._run_id}: {text}")


class WithoutRepeats(Reporter):
    """Passes on progress, and each warning that was not given in this round or the one before."""

    def __init__(self, to: Reporter) -> None:
        self._to, self._said, self._said_before = to, set[str](), set[str]()

    def next_round(self) -> None:
        self._said, self._said_before = set(), self._said

    def progress(self, what: str, done: int, total: int) -> None:
        self._to.progress(what, done, total)

    def warning(self, text: str) -> None:
        if text not in self._said and text not in self._said_before:
            self._to.warning(text)
        self._said.add(text)


def watched(reporter: Reporter, what: str, chunks: Iterable[bytes], total: int) -> Iterator[bytes]:
    done = 0
    for chunk in chunks:
        done += len(chunk)
        reporter.progress(what, done, total)
        yield chunk


def as_foundry_error(raised: BaseException) -> FoundryError:
    """Return the error that the command line or the page shows for an exception."""
    if isinstance(raised, FoundryError):
        return raised
    if isinstance(raised, OSError):
        return disk_error(raised)
    import traceback

    if os.environ.get("GIT_FOUNDRY_DEBUG"):
        traceback.print_exception(raised)
    place = traceback.extract_tb(raised.__traceback__)[-1]
    return FoundryError(
        f"a bug in Foundry: {raised!r} at {os.path.basename(place.filename)}:{place.lineno}",
        "what was recorded is kept; please report this, with GIT_FOUNDRY_DEBUG=1 and "
        "git foundry doctor --bundle evidence.tar.gz",
    )
