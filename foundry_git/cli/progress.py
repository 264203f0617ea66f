"""Progress and step output on stderr, as plain lines."""

import codecs
import os
import sys
import threading
import time
from contextlib import suppress

from foundry_git.base import limits
from foundry_git.base.reporter import Reporter
from foundry_git.base.text import one_line, printable, without_colours

_SHOWN_BYTES = 4 * limits.MIB  # of one attempt's output; the log has the rest
_LONGEST_LINE = 64 * limits.KIB
_REPORT_EVERY_S = 5.0


class Progress(Reporter):
    def __init__(self) -> None:
        self.run_id = "RUN"  # for commands that are suggested
        self._turn = threading.Lock()
        self._streams: dict[str, _Stream] = {}
        self._reported_at: dict[str, float] = {}

    def step_started(self, step: str, attempt: int) -> None:
        self._streams[step] = _Stream()
        self._line(f"{step}: started (attempt {attempt})" if attempt > 1 else f"{step}: started")

    def step_output(self, step: str, data: bytes) -> None:
        self._output(step, self._streams.setdefault(step, _Stream()).feed(data))

    def step_ended(self, step: str, *, ok: bool, detail: str) -> None:
        self._output(step, self._streams.pop(step, _Stream()).rest())
        self._line(f"{step}: {'ok' if ok else 'failed'}, {one_line(detail)}")

    def progress(self, what: str, done: int, total: int) -> None:
        now = time.monotonic()
        if done >= total:
            self._reported_at.pop(what, None)
        elif now - self._reported_at.setdefault(what, now) >= _REPORT_EVERY_S:
            self._reported_at[what] = now
            self._line(f"{one_line(what)}: {done / total:.0%}")

    def note(self, text: str) -> None:
        self._line(one_line(text))

    def warning(self, text: str) -> None:
        self._line(f"warning: {one_line(text)}")

    def close(self) -> None:
        while self._streams:
            step, stream = self._streams.popitem()
            self._output(step, stream.rest())

    def _output(self, step: str, text: str | None) -> None:
        if text is not None:
            # The prefix keeps a step's lines from passing for Foundry's, or for a CI command.
            self._line(f"{step} | " + text.replace("\n", f"\n{step} | "))

    def _line(self, text: str) -> None:
        with self._turn, suppress(OSError):  # a closed pipe must not stop a run
            sys.stderr.buffer.write(text.encode() + b"\n")
            sys.stderr.buffer.flush()


class _Stream:
    """Turns one command's bytes into whole lines that are safe to show."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held, self._seen_bytes = "", 0

    def feed(self, data: bytes) -> str | None:
        if self._seen_bytes > _SHOWN_BYTES:
            return None
        self._seen_bytes += len(data)
        self._held += self._decoder.decode(data)
        if self._seen_bytes > _SHOWN_BYTES:
            self._held += "\n(the rest is in git foundry logs)\n"
        if len(self._held) > _LONGEST_LINE and "\n" not in self._held:
            return self.rest()
        whole, newline, self._held = self._held.rpartition("\n")
        return log_text(whole) if newline else None

    def rest(self) -> str | None:
        held, self._held = self._held, ""
        return log_text(held) if held else None


def log_text(text: str) -> str:
    """Return a command's output without its colours, or anything else that steers a terminal."""
    return printable(without_colours(text))


def in_foreground() -> bool:
    """Return whether the terminal is ours, and not the shell's as it is after `&`."""
    try:
        return os.tcgetpgrp(2) == os.getpgrp()
    except OSError:
        return False
