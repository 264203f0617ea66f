"""A configuration file's bytes as TOML tables, and the place in it that an error points to."""

import re
import tomllib
from typing import Any

from foundry_git.base import limits
from foundry_git.base.errors import ConfigInvalid, LimitExceeded
from foundry_git.base.text import decode, one_line
from foundry_git.plan.key_checks import Place, quoted

Table = dict[str, Any]


def parse(data: bytes, place: Place) -> Table:
    limits.check_size(str(place), len(data), limits.CONFIG_BYTES, "move long commands into scripts")
    text = decode(data, str(place), ConfigInvalid)
    _refuse_long_keys(text, place)
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise _too_deep(place) from None
    except tomllib.TOMLDecodeError as cause:
        raise _syntax_error(text, str(cause), place) from None
    except ValueError:
        raise place.invalid("a number has too many digits", "shorten it, or quote it") from None
    _check_depth(table, place)
    return table


def _refuse_long_keys(text: str, place: Place) -> None:
    """Refuse a dotted key of very many parts, for which `tomllib` would take minutes.

    tomlkit stops at such a key. It is slower otherwise, so it reads only a file that may have one.
    """
    if any(line.count(".") > limits.NESTING for line in text.split("\n")):
        import tomlkit
        from tomlkit.exceptions import ParseError, TOMLKitError

        try:
            tomlkit.parse(text)
        except RecursionError:
            raise _too_deep(place) from None
        except TOMLKitError as cause:
            line = cause.line if isinstance(cause, ParseError) else text.count("\n")
            if "levels deep" in str(cause):
                raise _too_deep(place.within(f"line {line}")) from None
            problem = str(cause).partition(" at line ")[0]
            raise _syntax_error(text, f"{problem} (at line {max(line, 1)})", place) from None


def _check_depth(table: Table, place: Place) -> None:
    level: list[Any] = [table]
    for _ in range(limits.NESTING + 1):
        inside = (one.values() if isinstance(one, dict) else one for one in level)
        level = [one for items in inside for one in items if isinstance(one, dict | list)]
    if level:
        raise _too_deep(place)


def _too_deep(place: Place) -> LimitExceeded:
    return LimitExceeded(
        f"{place}: nested deeper than the limit of {limits.NESTING} levels",
        "check its brackets and dotted keys",
    )


def _syntax_error(text: str, cause: str, place: Place) -> ConfigInvalid:
    lines = text.rstrip("\n").split("\n")
    problem, _, position = cause.rpartition(" (at ")
    found = re.match(r"line (\d+)(?:, column (\d+))?", position)
    number = min(int(found[1]), len(lines)) if found else len(lines)
    line = lines[number - 1]
    is_outside_strings = "character" not in problem and "\\" not in problem
    culprit = line[int(found[2]) - 1 :] if found and found[2] and is_outside_strings else ""
    if line.startswith(("<<<<<<<", "=======", ">>>>>>>")):
        hint = "resolve the merge conflict in this file"
    elif line.lstrip().startswith("```"):
        hint = "remove the Markdown fence that was copied with the text"
    elif odd := re.match(r"[^\t -~]", culprit):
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
