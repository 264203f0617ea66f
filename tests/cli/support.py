"""Transcripts, and a real pseudo-terminal with an emulated screen."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios
from contextlib import suppress

import pyte

from tests.helpers import TIMEOUT_S, step, wait_for

WORK = step("implement", "work", run="cat >> app.txt")
REVIEW = step("review", "checkpoint", repair="implement")
LAND = step("land", "land")


def masked(text):
    """`text` without what differs from one run to the next."""
    text = re.sub(r"\b([0-9a-f]{12}|[0-9a-f]{40}|[0-9a-f]{64})\b", "ID", text)
    return re.sub(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d(:[\d.]+Z?)?", "TIME", text)


class Terminal:
    """A program on its own controlling terminal. `text` is what a person would see there."""

    def __init__(self, argv, cwd, *, env=None, columns=100, rows=100):
        self.screen = pyte.HistoryScreen(columns, rows, history=1000)
        self._stream, self.raw = pyte.ByteStream(self.screen), b""
        self._master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
        settings = {"TERM": "xterm-256color", "GIT_PAGER": "cat", "PYTHONUTF8": "1"}
        inherited = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")}
        self.process = subprocess.Popen(
            list(map(str, argv)),
            cwd=cwd,
            env=inherited | settings | (env or {}),
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.hang_up()
        self.process.wait(TIMEOUT_S)

    def hang_up(self):
        if self._master is not None:
            os.close(self._master)
            self._master = None

    @property
    def text(self):
        columns = range(self.screen.columns)
        rows = [
            *self.screen.history.top,
            *(self.screen.buffer[y] for y in range(self.screen.lines)),
        ]
        lines = ("".join(row[x].data for x in columns).rstrip() if row else "" for row in rows)
        return "\n".join(lines).rstrip()

    def type(self, keys):
        os.write(self._master, keys.encode())

    def read(self):
        """Take in what has been written. False if there was nothing."""
        data = b""
        with suppress(OSError):  # as Linux reports the end
            while select.select([self._master], [], [], 0)[0] and (
                more := os.read(self._master, 65536)
            ):
                data += more
        self.raw += data
        self._stream.feed(data)
        return bool(data)

    def expect(self, text, *, times=1):
        def is_shown():
            has_ended = self.process.poll() is not None
            found = self.read() and self.text.count(text) >= times
            assert found or not has_ended, f"no {text!r} in:\n{self.text}"
            return found

        try:
            if self.text.count(text) < times:
                wait_for(is_shown, repr(text))
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.text}") from None

    def wait(self):
        wait_for(lambda: not self.read() and self.process.poll() is not None, "the program's end")
        self.read()
        assert "Traceback" not in self.text and "error[INTERNAL]" not in self.text, self.text
        return self.process.returncode
