"""Checking an overlay, and moving it between generations without disturbing the user's text."""

import codecs
import re
import tomllib

from foundry_git.base.ids import Oid, digest_of
from foundry_git.plan.key_checks import Place
from foundry_git.profile.overlay import read_overlay
from foundry_git.profile.params import Given
from foundry_git.profile.resolve import OverlayFile, Source, committed_profiles, resolve

# Stands for whichever branch a run will start from. No profile can name it, for its braces.
_ANY_BRANCH = "{start}"
#: Each line and its ending. The last has none.
_Lines = list[tuple[str, str]]


def check_overlay(overlay: OverlayFile) -> None:
    """Refuse what would be wrong with any profile."""
    read_overlay(overlay.data, Place(overlay.name))


def pin(source: Source, overlay: OverlayFile, commit: Oid) -> bytes:
    """Return the overlay as generation 1, pinned to the profiles at `commit`."""
    check_overlay(overlay)
    digest = digest_of(committed_profiles(source, commit))
    keys = {"generation": 1, "baselineRef": commit, "baselineDigest": digest}
    return _rewrite(source, overlay, commit, keys)


def upgrade(source: Source, overlay: OverlayFile, commit: Oid) -> bytes:
    """Return the overlay as generation 2, which must fit the profiles at `commit`."""
    check_overlay(overlay)
    keys: dict[str, object] = {"generation": 2, "baselineRef": None, "baselineDigest": None}
    return _rewrite(source, overlay, commit, keys)


def _rewrite(source: Source, overlay: OverlayFile, commit: Oid, keys: dict[str, object]) -> bytes:
    # Not text.decode: here the byte order mark and the line endings are to be kept.
    bom = codecs.BOM_UTF8 if overlay.data.startswith(codecs.BOM_UTF8) else b""
    data = bom + _set_keys(overlay.data.decode("utf-8-sig"), keys).encode()
    resolve(
        source,
        story_digest=digest_of(b""),
        base=commit,
        start_branch=_ANY_BRANCH,
        profile=None,
        overlay=OverlayFile(overlay.name, data),
        params=Given(is_trial=True),
    )
    return data


def _set_keys(text: str, keys: dict[str, object]) -> str:
    """Set top-level keys, or for None remove them. Every other line stays as it is."""
    import tomlkit

    pieces = re.split(r"(\r\n?|\n)", text)
    lines = list(zip(pieces[::2], [*pieces[1::2], ""], strict=True))
    for key in keys:
        _join_statement(lines, key)
    newline = next((ending for _, ending in lines if ending), "\n")
    found = {key: n for key in keys if (n := _line_of(lines, key)) is not None}
    # A new key follows the one before it; the first goes below the file's opening comments.
    position = next(n for n, (line, _) in enumerate(lines) if not line.startswith("#"))
    added: dict[int, str] = {}
    for key, value in keys.items():
        if key in found:
            line, ending = lines[found[key]]
            document = tomlkit.parse(line.replace("\r\n", "\n").replace("\r", "\n"))
            comment = document.body[0][1].trivia.comment
            if value is None:
                lines[found[key]] = (comment, ending if comment else "")
            elif document[key] != value:
                document[key] = value
                lines[found[key]] = (document.as_string(), ending)
            position = found[key] + 1
        elif value is not None:
            entry = tomlkit.dumps({key: value}).rstrip("\n")
            added[position] = added.get(position, "") + entry + newline
    edited = "".join(added.get(n, "") + line + ending for n, (line, ending) in enumerate(lines))
    return edited + (newline + added[len(lines)] if len(lines) in added else "")


def _line_of(lines: _Lines, key: str) -> int | None:
    """Find the line that sets a top-level key. One inside a long string may look the same."""
    if key not in (_parsed(lines) or {}):
        return None
    alike = (
        n for n, (line, _) in enumerate(lines) if re.match(rf"""\s*["']?{key}["']?\s*=""", line)
    )
    return next((n for n in alike if _parsed(lines[:n]) is not None), None)


def _join_statement(lines: _Lines, key: str) -> None:
    """Make one item of the lines that set a top-level key, if its value takes several."""
    if (start := _line_of(lines, key)) is not None:
        end = next(n for n in range(start, len(lines)) if _parsed(lines[start : n + 1]))
        lines[start : end + 1] = [
            ("".join(map("".join, lines[start:end])) + lines[end][0], lines[end][1])
        ]


def _parsed(lines: _Lines) -> dict[str, object] | None:
    try:
        return tomllib.loads(re.sub(r"\r\n?", "\n", "".join(map("".join, lines))))
    except tomllib.TOMLDecodeError:
        return None
