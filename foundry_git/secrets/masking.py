"""Finding known values in a stream, in the forms in which programs print them, and masking them.

Each form costs one pass of `bytes.find` over the stream, so the time is linear whatever it holds.
"""

import base64
import json
import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate
from urllib.parse import quote, quote_plus

MASK = b"***"

_SHORTEST_PART = 8  # a shorter line of a value, such as "}", or encoded form gives nothing away
_TELLING_LINE_BYTES = 40  # shorter lines, such as "-----BEGIN", are in harmless files too
_HEAD_BYTES = 16
_SHORTEST_WITH_ENDS = 16
#: How much of a value's start or end gives it away: a digit or a capital, since "https://" and
#: "postgres" are in any log, and 8 bytes or more. With neither a digit nor a capital, 12 bytes.
_TELLING_END = re.compile(rb"\A(?:(?=.{,7}[0-9A-Z]).{8}|.*?[0-9A-Z]|.{12})", re.DOTALL)
#: `base64` and others break their lines at 60, 64 or 76 columns.
_WRAP = re.compile(rb"\n(?<=[A-Za-z0-9+/_-]{60}\n)")
_CONTEXT_BYTES = 64  # enough to see such a line, or a URL's "://", before what is held back
_LONGEST_USER_BYTES = 4096
_USER = rb':\\?/\\?/([^\s/\\?#"<>]{0,%d})' % _LONGEST_USER_BYTES
_USER_IN_URL, _UNFINISHED_USER = re.compile(_USER + b"@"), re.compile(_USER + rb"\Z")
_TOKEN_AS_USER = re.compile(rb"[\w-]{20,}(?::|\Z)")

Span = tuple[int, int]


class Masker:
    """Masks values, and passwords in URLs, wherever the stream's chunks happen to be cut."""

    def __init__(self, values: Collection[bytes], *, in_urls: bool = True) -> None:
        self._in_urls = in_urls
        self._plain = _Needles(form for one in values for form in _forms(one, _SHORTEST_PART))
        self._base64 = _Needles(form for one in values for form in _base64_forms(one))
        whole = {one.strip() for one in values}
        self._ends = [_Ends(one) for one in whole if len(one) >= _SHORTEST_WITH_ENDS]
        self._kept = b""
        self._done = 0  # this much of what is kept has been passed on, or masked

    def feed(self, chunk: bytes) -> bytes:
        """Return what is safe to show. An end that may be the start of a value is held back."""
        return self._mask(self._kept + chunk, is_last=False)

    def finish(self) -> bytes:
        rest = self._mask(self._kept, is_last=True)
        self._kept, self._done = b"", 0
        return rest

    def _mask(self, data: bytes, *, is_last: bool) -> bytes:
        unwrapped, cut = _Unwrapped(data), len(data)
        spans = [*self._plain.spans(data), *(_passwords(data) if self._in_urls else ())]
        spans += (span for ends in self._ends for span in ends.spans(data))
        spans += map(unwrapped.span_in_data, self._base64.spans(unwrapped.text))
        if not is_last:
            user = _UNFINISHED_USER.search(data, max(0, cut - _LONGEST_USER_BYTES - len(r":\/\/")))
            cut = min(
                self._plain.unfinished_at(data),
                unwrapped.place_in_data(self._base64.unfinished_at(unwrapped.text)),
                user.start(1) if user else len(data),
                *(ends.unfinished_at(data) for ends in self._ends),
            )
        shown, done = [], self._done
        for start, end in sorted(spans):
            if start >= cut:
                break
            if start >= done:  # otherwise it overlaps the mask before it
                shown += [data[done:start], MASK]
            done = max(done, end)
        shown.append(data[done:cut])
        dropped = max(0, cut - _CONTEXT_BYTES)
        self._kept, self._done = data[dropped:], max(done, cut) - dropped
        return b"".join(shown)


class Finder:
    """Tells which of some values a stream holds."""

    def __init__(self, values: Collection[bytes]) -> None:
        self._plain = {form: one for one in values for form in _forms(one, _TELLING_LINE_BYTES)}
        self._base64 = {form: one for one in values for form in _base64_forms(one)}
        self._overlap_bytes = 2 * max(map(len, [b"", *self._plain, *self._base64])) + _CONTEXT_BYTES

    def forms_in(self, chunks: Iterable[bytes]) -> dict[bytes, bytes]:
        """Return each form that is there, with the value that it stands for."""
        found: dict[bytes, bytes] = {}
        data = b""
        for chunk in chunks if self._plain else ():
            data = data[-self._overlap_bytes :] + chunk
            for forms, text in ((self._plain, data), (self._base64, _WRAP.sub(b"", data))):
                found |= {form: value for form, value in forms.items() if form in text}
        return found


class _Needles:
    def __init__(self, needles: Iterable[bytes]) -> None:
        self._needles = set(needles)
        self._heads = {
            one[:size] for one in self._needles for size in range(1, min(len(one), _HEAD_BYTES))
        }

    def spans(self, data: bytes) -> Iterator[Span]:
        for needle in self._needles:
            end = 0
            while (start := data.find(needle, end)) >= 0:
                end = start + len(needle)
                yield start, end

    def unfinished_at(self, data: bytes) -> int:
        """Return where a needle may begin that the data ends inside; its length if nowhere.

        Only a needle's head is compared, since trying each longer start would be quadratic.
        """
        size = len(data)
        places = [at for at in range(max(0, size - _HEAD_BYTES), size) if data[at:] in self._heads]
        for needle in self._needles:
            if (at := data.find(needle[:_HEAD_BYTES], max(0, size - len(needle) + 1))) >= 0:
                places.append(at)
        return min(places, default=size)


class _Ends:
    """The start and the end of a value, which are left when a program shortens it."""

    def __init__(self, value: bytes) -> None:
        self._value, self._reversed = value, value[::-1]
        self._first, self._last = (_TELLING_END.findall(one)[0] for one in (value, self._reversed))

    def spans(self, data: bytes) -> Iterator[Span]:
        yield from _starts_of(self._value, self._first, data)
        if self._last[::-1] in data:
            backwards = _starts_of(self._reversed, self._last, data[::-1])
            yield from ((len(data) - end, len(data) - start) for start, end in backwards)

    def unfinished_at(self, data: bytes) -> int:
        """Return where the longest end of the data begins that is a part of the value."""
        places = range(max(0, len(data) - len(self._value)), len(data) + 1)
        return places[bisect_left(places, True, key=lambda at: data[at:] in self._value)]


def _starts_of(value: bytes, least: bytes, data: bytes) -> Iterator[Span]:
    """Yield each place that begins with `least`, for as far as it goes on like `value`."""
    end = 0
    while (start := data.find(least, end)) >= 0:
        end = start + len(value)
        if not data.startswith(value, start):
            end = start + len(os.path.commonprefix([value, data[start:end]]))  # noqa: RUF071
        yield start, end


class _Unwrapped:
    """Data without the line breaks of wrapped base64, and the way back to places in the data."""

    def __init__(self, data: bytes) -> None:
        lines = _WRAP.split(data)
        self.text, self._breaks = b"".join(lines), list(accumulate(map(len, lines[:-1])))

    def place_in_data(self, at: int) -> int:
        return at + bisect_right(self._breaks, at)

    def span_in_data(self, span: Span) -> Span:
        return self.place_in_data(span[0]), span[1] + bisect_left(self._breaks, span[1])


def passwords_in(text: bytes) -> list[bytes]:
    """Return the passwords of the URLs in `text`."""
    return [text[start:end] for start, end in _passwords(text)]


def _passwords(data: bytes) -> Iterator[Span]:
    for found in _USER_IN_URL.finditer(data) if b"@" in data else ():
        user, _, password = found[1].partition(b":")
        if _TOKEN_AS_USER.match(found[1]):
            yield found.start(1), found.start(1) + len(user)
        if password:
            yield found.end(1) - len(password), found.end(1)


def _forms(value: bytes, shortest_line_bytes: int) -> set[bytes]:
    """Return the value, its long lines, and how it is written in a URL and in JSON."""
    value, text = value.strip(), value.strip().decode(errors="replace")
    lines = (line.strip() for line in value.splitlines())
    in_json = [json.dumps(text, ensure_ascii=is_ascii)[1:-1] for is_ascii in (True, False)]
    as_go_does = in_json[1].translate({ord(one): f"\\u{ord(one):04x}" for one in "<>&"})
    in_json += [in_json[0].replace("/", "\\/"), as_go_does]
    in_url = [quote_plus(value), *(quote(value, safe) for safe in ("", "/", "!*'()"))]
    forms = {value, *(line for line in lines if len(line) >= shortest_line_bytes)}
    return (forms | {form.encode() for form in in_json + in_url}) - {b""}


def _base64_forms(value: bytes) -> set[bytes]:
    """Return the characters that the value alone decides, at each of its three alignments."""
    value, forms = value.strip(), set()
    for before, skipped in enumerate((0, 2, 3)):
        padded = bytes(before) + value
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            forms.add(encode(padded)[skipped : len(padded) * 8 // 6])
    return {form for form in forms if len(form) >= _SHORTEST_PART}
