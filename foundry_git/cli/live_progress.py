"""Progress on a terminal: finished steps scroll up, and running ones are redrawn below them.

The redrawn part floats under the cursor, which is put back after every frame and never hidden.
Git and ssh ask for passwords at the cursor, at moments that we cannot know; rich's own `Live`
would paint over the question.
"""

import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from rich.console import Console, Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.segment import Segments
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from foundry_git.base import limits
from foundry_git.base.text import one_line
from foundry_git.cli.progress import Progress, in_foreground, log_text

_FRAME_S = 0.125
_KEPT_BYTES = 32 * limits.KIB
_LIVE_LINES, _FAILURE_LINES, _QUEUE_LINES = 6, 40, 10
# Only the cursor is moved by hand, since rich has no control codes for these.
_ERASE_BELOW, _DOWN, _SAVE, _RESTORE = "\x1b[J", "\x1bD", "\x1b7", "\x1b8"
_WRAP_OFF, _WRAP_ON = "\x1b[?7l", "\x1b[?7h"


@dataclass
class _Running:
    attempt: int = 1
    since: float = field(default_factory=time.monotonic)
    tail: bytes = b""
    is_cut: bool = False

    def lines(self, most: int) -> list[str]:
        text = self.tail.decode(errors="replace").replace("\r\n", "\n").rstrip("\r\n")
        # A progress bar rewrites its line; only the last version counts.
        kept = (line.rpartition("\r")[2] for line in text.rsplit("\n", most)[-most:])
        return [log_text(line).expandtabs() for line in kept] if text else []

    def facts(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self.since), 60)
        elapsed = f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"
        return f"attempt {self.attempt}, {elapsed}" if self.attempt > 1 else elapsed


class LiveProgress(Progress):
    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True, force_terminal=True, highlight=False)
        unicode = self._console.encoding.startswith("utf")
        self._passed, self._failed, self._margin = "✓✗│" if unicode else "+x|"
        self._spinner = Spinner("dots" if unicode else "line", style="cyan")
        self._running: dict[str, _Running] = {}
        self._bars: dict[str, tuple[int, int]] = {}
        self._queue: Sequence[tuple[str, str]] = ()
        self._is_drawn = self._is_ticking = False

    def step_started(self, step: str, attempt: int) -> None:
        with self._turn:
            self._running[step] = _Running(attempt)
            self._paint()

    def step_output(self, step: str, data: bytes) -> None:
        with self._turn:
            running = self._running.setdefault(step, _Running())
            running.is_cut |= len(running.tail) + len(data) > _KEPT_BYTES
            running.tail = (running.tail + data)[-_KEPT_BYTES:]
            self._keep_ticking()

    def step_ended(self, step: str, *, ok: bool, detail: str) -> None:
        with self._turn:
            running = self._running.pop(step, _Running())
            mark = (self._passed, "green") if ok else (self._failed, "red")
            facts = (f" ({running.facts()})", "dim")
            line = Text.assemble(mark, " ", (step, "bold"), f": {one_line(detail)}", facts)
            self._paint(line, *([] if ok else self._end_of_output(step, running)))

    def progress(self, what: str, done: int, total: int) -> None:
        with self._turn:
            if done < total:
                self._bars[what] = done, total
                self._keep_ticking()
            elif self._bars.pop(what, None):
                self._paint()

    def line(self, places: Sequence[tuple[str, str]]) -> None:
        with self._turn:
            self._queue = places
            if places:
                self._keep_ticking()
            else:
                self._paint()

    def warning(self, text: str) -> None:
        with self._turn:
            self._paint(Text.assemble(("warning:", "yellow"), " ", one_line(text)))

    def close(self) -> None:
        self._bars.clear()
        self._queue = ()
        for step in list(self._running):
            self.step_ended(step, ok=False, detail="stopped")
        with self._turn:
            self._paint()

    def _line(self, text: str) -> None:
        with self._turn:
            self._paint(Text(text))

    def _end_of_output(self, step: str, running: _Running) -> list[Text]:
        lines = running.lines(_FAILURE_LINES + 1)
        if running.is_cut or len(lines) > _FAILURE_LINES:
            run_id, _, name = step.rpartition(" ")  # the queue names the run too
            lines = [
                f"(the start is in git foundry logs {run_id or self.run_id} --step {name})",
                *lines[-_FAILURE_LINES:],
            ]
        return [Text.assemble((f"  {self._margin} ", "dim"), line) for line in lines]

    def _keep_ticking(self) -> None:
        if not self._is_ticking:
            self._is_ticking = True
            threading.Thread(target=self._tick, daemon=True).start()

    def _tick(self) -> None:
        while True:
            time.sleep(_FRAME_S)
            with self._turn:
                if not (self._running or self._bars or self._queue):
                    self._is_ticking = False
                    return
                self._paint()

    def _paint(self, *finished: Text) -> None:
        """Add lines for good, and redraw what is running. One write, so no prompt splits it."""
        console, frame = self._console, ""
        with console.capture() as lasting:
            for line in finished:
                console.print(line, soft_wrap=True)
        if self._running or self._bars or self._queue:
            self._keep_ticking()
            frame = self._frame() if in_foreground() else ""
        erase = _ERASE_BELOW if self._is_drawn and in_foreground() else ""
        text = erase + lasting.get() + frame
        self._is_drawn = bool(frame)
        with suppress(OSError):  # a terminal that has gone must not stop a run
            sys.stderr.buffer.write(text.encode(console.encoding, "replace"))
            sys.stderr.buffer.flush()

    def _frame(self) -> str:
        console = self._console
        with suppress(OSError):
            width, height = os.get_terminal_size(2)
            console.size = width or 80, height or 24
        room = console.height - 2
        rows = console.render_lines(Group(*self._parts(room)), pad=False)[: max(room, 0)]
        if not rows:
            return ""
        with console.capture() as drawn:
            for row in rows:
                console.print()
                console.print(Segments(row), end="")
        # Scrolling first keeps the saved position true.
        make_room = _DOWN * len(rows) + f"\x1b[{len(rows)}A"
        body = drawn.get().replace("\n", "\r\n")
        return make_room + _SAVE + _WRAP_OFF + body + _WRAP_ON + _RESTORE

    def _queue_rows(self, most: int) -> list[Text]:
        shown = self._queue if len(self._queue) <= most else self._queue[: max(most - 1, 0)]
        width = max((len(run_id) for run_id, _ in shown), default=0)
        rows = [
            Text.assemble(
                (f"{number:>2}. ", "dim"), (run_id.ljust(width), "bold"), "  ", one_line(doing)
            )
            for number, (run_id, doing) in enumerate(shown, 1)
        ]
        if rest := len(self._queue) - len(shown):
            rows.append(Text(f"    and {rest} more", "dim"))
        return rows

    def _parts(self, room: int) -> list[RenderableType]:
        parts = self._queue_rows(min(_QUEUE_LINES, room // 2))
        room -= len(parts)
        most = min(_LIVE_LINES, (room - len(self._bars)) // max(len(self._running), 1) - 1)
        for step, running in self._running.items():
            spinner = self._spinner.render(time.monotonic())
            assert isinstance(spinner, Text)
            facts = (f" ({running.facts()})", "dim")
            parts.append(Text.assemble(spinner, " ", (step, "bold"), facts))
            tail = running.lines(most) if most > 0 else []
            parts += [Text(f"  {self._margin} {line[:1000]}", "dim") for line in tail]
        for part in parts:
            part.no_wrap, part.overflow = True, "crop"
        bars = Table.grid(padding=(0, 1))
        for what, (done, total) in self._bars.items():
            label = Text(one_line(what), no_wrap=True, overflow="crop")
            bar = ProgressBar(total, done, width=min(30, self._console.width // 3))
            bars.add_row(label, bar, f"{done / total:.0%}")
        return [*parts, bars]
