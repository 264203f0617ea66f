"""What all agents share: turning a stream of JSON lines into words, tokens and cost."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from msgspec.structs import astuple

from foundry_git.base import limits
from foundry_git.base.text import printable, without_colours
from foundry_git.plan.head import AgentUsage
from foundry_git.plan.kinds.work import MOST_USED

LONGEST_LINE_BYTES = 8 * limits.MIB
_BRIEF_CHARS = 200
_MOST_TOKENS, _MOST_USD = 10**10, 10**5  # in one line. More than that is a mistake
#: The arguments that say what a tool works on, the most telling first.
_SUBJECTS = ("command", "file_path", "filePath", "pattern", "url", "query", "path", "description")
_ESCAPE = re.compile(r'\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt])')


class Agent:
    """A subclass says how one agent is run. An instance reads the output of one command."""

    #: It reads its task on stdin, may edit the workspace, and exits without asking anything.
    run: ClassVar[str]
    #: What else it must write, for a sandbox to allow.
    writable: ClassVar[tuple[str, ...]] = ()
    #: The controller's variables that it must not see.
    withheld: ClassVar[tuple[str, ...]] = ()

    def __init__(self, mask: Callable[[str], str], workspace: Path) -> None:
        self._mask, self._top = mask, f"{workspace}/"
        self._line, self._is_too_long = bytearray(), False
        #: What it has reported since the caller last emptied this.
        self.usage = AgentUsage()
        #: Why it gave up, in one line, unless it has got further since.
        self.error: str | None = None
        #: Whether the model's last answer was to refuse its sign-in.
        self.is_refused = False

    @staticmethod
    def check_sign_in(env: Mapping[str, str], writable: Sequence[str]) -> None:
        """Raise if a sandbox would hide or spoil its sign-in. `env` is the command's."""

    def lacks_sign_in(self, exit_code: int | None) -> bool:
        """Tell whether it has said plainly that it failed for want of a valid sign-in."""
        return self.is_refused and exit_code is not None

    def read(self, line: Any) -> Iterator[str]:
        """Yield the words for one decoded line. Raise `ValueError` if its shape is unknown."""
        raise ValueError

    def held_back(self) -> str:
        """Return the words that were waiting for more of their message, and forget them."""
        return ""

    def feed(self, chunk: bytes) -> bytes:
        """Return what to log for a piece of output. An unfinished line waits for its end."""
        shown = bytearray()
        for piece in re.findall(rb"[^\n]+\n?|\n", chunk):
            self._line += piece
            self._is_too_long |= len(self._line) > LONGEST_LINE_BYTES
            if self._is_too_long or piece.endswith(b"\n"):
                shown += self._take_line()
                self._is_too_long &= not piece.endswith(b"\n")
        return bytes(shown)

    def finish(self) -> bytes:
        """Return what is left to log once the command has ended."""
        last = self._take_line()
        return self._encode(self.held_back()) + last

    def _take_line(self) -> bytes:
        line, self._line = bytes(self._line), bytearray()
        if self._is_too_long:
            return line
        with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
            return b"".join(map(self._encode, self.read(json.loads(line))))
        # It is passed through, unless its escapes would take a secret past the log's masking.
        text = line.decode(errors="replace")
        if "\\" in text:
            plain = _ESCAPE.sub(lambda found: json.loads(f'"{found[0]}"'), text)
            plain = plain.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            if self._clean(plain) != printable(without_colours(plain)):
                return self._encode(plain)
        return line

    def _clean(self, text: str) -> str:
        text = without_colours(text).encode(errors="backslashreplace").decode()
        return printable(self._mask(text))

    def _encode(self, words: str) -> bytes:
        return f"{self._clean(words).rstrip()}\n".encode() if words.strip() else b""

    # For subclasses

    def brief(self, text: object) -> str:
        """Return the text on one short line. It is masked first, as a cut could hide a secret."""
        line = " ".join(self._clean(str(text)).replace(self._top, "").split())
        return line if len(line) <= _BRIEF_CHARS else line[: _BRIEF_CHARS - 3] + "..."

    def tool(self, name: str, arguments: Mapping[str, object]) -> str:
        """Return the words for a call of a tool."""
        subject = next(filter(None, map(arguments.get, _SUBJECTS)), None)
        return f"> {self.brief(name)}" + (f": {self.brief(subject)}" if subject else "")

    def trouble(self, text: object) -> str:
        """Return the words for an error that it carries on after."""
        return f"! {self.brief(text)}"

    def gave_up(self, why: object) -> str:
        """Note an error that ends its work, and return the words for it."""
        self.error = self.brief(why or "it gave no reason")
        return f"error: {self.error}"

    def used(self, usage: AgentUsage) -> None:
        figures = astuple(AgentUsage.total([self.usage, usage]))
        self.usage = AgentUsage(*(figure and min(figure, MOST_USED) for figure in figures))


def reported(tokens_in: Sequence[Any], tokens_out: Sequence[Any], cost_usd: Any = 0) -> AgentUsage:
    """Add up the figures of one line. Raise `ValueError` if one is absurd.

    Zero counts as unknown, since agents print it for what they were not told.
    """
    tokens = (one for one in (*tokens_in, *tokens_out) if one is not None)
    if not all(type(one) is int and 0 <= one <= _MOST_TOKENS for one in tokens):
        raise ValueError
    if cost_usd is not None and not (type(cost_usd) in (int, float) and 0 <= cost_usd <= _MOST_USD):
        raise ValueError
    sums = (sum(filter(None, figures)) or None for figures in (tokens_in, tokens_out))
    return AgentUsage(next(sums), next(sums), cost_usd or None)
