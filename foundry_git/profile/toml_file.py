"""A configuration file's bytes as TOML tables, and the place in it that an error points to."""

import re
import tomllib
from typing import Any

from foundry_git.base import limits
from foundry_git.base.errors import ConfigInvalid, LimitExceeded
from foundry_git.base.text import decode, one_line
from foundry_git.plan.key_checks import Place, quoted

Table = dict[str, Any]

# Strings and comments. Closing quotes are optional, so that a damaged file is scanned only once.
_OPAQUE = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)


def mask(text: str) -> str:
    """`text` with every character of its strings and comments replaced by an underscore."""
    return _OPAQUE.sub(lambda found: "_" * len(found[0]), text)


def parse(data: bytes, place: Place) -> Table:
    limits.check_size(str(place), len(data), limits.CONFIG_BYTES, "move long commands into scripts")
    text = decode(data, str(place), ConfigInvalid)
    _check_nesting(text, place)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as cause:
        raise _syntax_error(text, str(cause), place) from None
    except ValueError:
        raise place.invalid("a number has too many digits", "shorten it, or quote it") from None


def _check_nesting(text: str, place: Place) -> None:
    # Before parsing: brackets make the parser recurse, and a dotted key costs its length squared.
    depth = dots = 0
    for found in re.finditer(r"[\[\]{}.=,\n]", mask(text)):
        dots = dots + 1 if found[0] == "." else 0
        depth = max(0, depth + (found[0] in "[{") - (found[0] in "]}"))
        if depth + dots > limits.NESTING:
            line = text.count("\n", 0, found.start()) + 1
            raise LimitExceeded(
                f"{place}, line {line}: nested deeper than the limit of {limits.NESTING} levels",
                "check the brackets and dotted keys up to that line",
            )


def _syntax_error(text: str, cause: str, place: Place) -> ConfigInvalid:
    lines = text.rstrip("\n").split("\n")
    problem, _, position = cause.rpartition(" (at ")
    found = re.match(r"line (\d+)", position)
    number = min(int(found[1]), len(lines)) if found else len(lines)
    line = lines[number - 1]
    if line.startswith(("<<<<<<<", "=======", ">>>>>>>")):
        hint = "resolve the merge conflict in this file"
    elif line.lstrip().startswith("```"):
        hint = "remove the Markdown fence that was copied with the text"
    elif odd := re.search(r"[^\t -~]", mask(line)):
        hint = f"replace {odd[0]!a}: outside strings, TOML takes only plain quotes and spaces"
    elif "\\" in problem or "hex value" in problem:
        hint = "put text that holds a backslash in 'single quotes'"
    elif not found:
        hint = "close the quote or bracket that was left open on or before this line"
    elif "twice" in problem or "overwrite" in problem:
        hint = "give each key once; each step starts with its own [[double-bracketed]] header"
    else:
        hint = "write key = \"text\"; text that holds double quotes goes in 'single quotes'"
    return place.within(f"line {number}").invalid(
        f"not valid TOML ({one_line(problem[:200])}): {quoted(line.strip())}", hint
    )
