"""Reading a configuration file: its bytes into TOML tables, and those into checked shapes.

msgspec's own conversion cannot name a step or suggest a key, so this walks the types itself.
"""

import re
import tomllib
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

from msgspec import inspect as types

from foundry_git.base import limits
from foundry_git.base.errors import ConfigInvalid, LimitExceeded
from foundry_git.base.text import decode, did_you_mean, one_line
from foundry_git.plan.keys import GENERATION, Place, Shape, quoted
from foundry_git.profile import file_keys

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


# TOML tables into shapes. msgspec's own conversion cannot name a step or suggest a key.


S = TypeVar("S", bound=Shape)

OVERLAY_RULE = (
    "an overlay can change a work step's run, agent, prompt and env, any timeout, and the attempts "
    "of a test that has a repair, and can add [[tests]] without secrets; change the rest in the "
    "profile"
)
_WORDS: dict[type, str] = {
    str: "text in quotes",
    bool: "true or false",
    int: "a whole number",
    float: "a decimal number",
    list: "a list",
    dict: "a table",
}
_info: Callable[[Any], Any] = cache(types.type_info)
_RAW_TYPES: dict[type, type] = {
    types.StrType: str,
    types.BoolType: bool,
    types.IntType: int,
    types.VarTupleType: list,
}
# What other tools call these keys; spelling alone would not find them.
_SYNONYMS = {
    "cmd": "run",
    "command": "run",
    "script": "run",
    "type": "kind",
    "id": "name",
    "environment": "env",
    "version": "generation",
    "parameters": "params",
    "inputs": "params",
    "if": "when",
    "options": "choices",
    "regex": "pattern",
}


def read(shape: type[S], raw: object, place: Place) -> S:
    """Convert `raw` to a `shape`, and check every value."""
    generation = raw.get("generation") if isinstance(raw, dict) and not place.key else None
    # First, since a newer format's keys would otherwise be reported as mistakes.
    if type(generation) is int and generation > GENERATION:
        raise place.at("generation").invalid(
            f"is newer than {GENERATION}, the newest that this version of Foundry reads",
            f"upgrade foundry-git, or write generation = {GENERATION}",
        )
    return cast(S, _value(_info(shape), raw, place, f"start the table with [{place.key}]"))


def _value(info: Any, raw: Any, place: Place, hint: str) -> Any:
    extra: Table = {}
    while isinstance(info, types.Metadata) or _is_choice_of_forms(info):
        if isinstance(info, types.Metadata):
            info, extra = info.type, extra | (info.extra or {})
        else:  # a value or None, which TOML cannot say; or a value or a list of them
            forms = [one for one in info.types if not isinstance(one, types.NoneType)]
            info = forms[-1 if isinstance(raw, list) else 0]
    if isinstance(info, types.LiteralType):
        return _choice(info.values, raw, place)
    expected = _RAW_TYPES.get(type(info), dict)
    if (actual := type(raw)) is not expected:
        found = _WORDS.get(actual, "a date or time")
        raise place.invalid(f"expected {_WORDS[expected]}, found {found}", hint)
    match info:
        case types.StrType():
            return extra["check"](raw, place)
        case types.IntType(ge=int(low), le=int(high)) if not low <= raw <= high:
            raise place.invalid(f"must be from {low} to {high}", hint)
        case types.VarTupleType() | types.DictType():
            return _items(info, raw, place, hint, extra.get("noun"))
        case types.UnionType():
            return _step(info, raw, place)
        case types.StructType():
            return _struct(info, raw, place)
    return raw


def _is_choice_of_forms(info: Any) -> bool:
    """Tell whether it is a union, other than that of the kinds of step."""
    return isinstance(info, types.UnionType) and not getattr(info.types[0], "tag", None)


def _choice(choices: tuple[Any, ...], raw: Any, place: Place) -> Any:
    if type(raw) is type(choices[0]) and raw in choices:
        return raw
    spelled = [f'"{choice}"' if isinstance(choice, str) else str(choice) for choice in choices]
    hint = f"write {' or '.join(spelled)}"
    if isinstance(raw, str) and isinstance(choices[0], str):
        raise place.refuse(raw, "is not allowed", did_you_mean(raw, choices) + hint)
    if isinstance(raw, str):
        raise place.invalid("expected a whole number, found text", f"{hint}, without quotes")
    raise place.invalid("this value is not allowed", hint)


def _items(info: Any, raw: Any, place: Place, hint: str, noun: str | None) -> Any:
    """Convert a list, or a table whose keys the user chooses."""
    if info.min_length and not raw:
        raise place.invalid("is empty", hint)
    if info.max_length and len(raw) > info.max_length:
        raise LimitExceeded(
            f"{place}: more than the limit of {info.max_length} {noun or 'item'}s",
            "join steps into scripts" if noun == "step" else "leave some out",
        )
    found = {}
    for key, item in raw.items() if isinstance(raw, dict) else enumerate(raw, 1):
        if isinstance(raw, dict):
            name, kind = _value(info.key_type, key, place, hint), info.value_type
            inner = place.at(name)
        else:
            name = item.get("name") if isinstance(item, dict) else None
            kind, inner = info.item_type, place
        if noun:
            inner = place.within(f"{noun} {quoted(name) if isinstance(name, str) else key}")
        found[key] = _value(kind, item, inner, hint)
    return found if isinstance(raw, dict) else tuple(found.values())


def _step(info: Any, raw: Table, place: Place) -> Any:
    by_kind = {option.tag: option for option in info.types}
    if "kind" not in raw:
        known = _step_keys()
        if unknown := [key for key in raw if key not in known]:
            raise _unknown_key(unknown[0], list(known), None, place)
        raise place.invalid("the key 'kind' is missing", f"add it: one of {', '.join(by_kind)}")
    return _struct(by_kind[_choice(tuple(by_kind), raw["kind"], place.at("kind"))], raw, place)


def _struct(info: Any, raw: Table, place: Place) -> Any:
    keys = _keys(info)
    for key in raw:
        if key not in keys:
            raise _unknown_key(key, keys, info, place)
    found = {}
    for field in info.fields:
        key, kind = field.encode_name, field.type
        extra = getattr(kind.types[0] if isinstance(kind, types.UnionType) else kind, "extra", None)
        hint = f"start the table with [{key}]"
        if extra:
            hint = extra.get("hint") or f"write it like {key} = {extra['example']}"
        if key in raw:
            found[field.name] = _value(kind, raw[key], place.at(key), hint)
        elif field.required:
            raise place.invalid(f"the key {key!r} is missing", hint)
    return info.cls(**found)


def _keys(info: Any) -> list[str]:
    return [field.encode_name for field in info.fields] + (["kind"] if info.tag else [])


def _step_keys() -> dict[str, list[str]]:
    """Return every key of a step, with the kinds that take it."""
    kinds: dict[str, list[str]] = {}
    for option in _info(file_keys.AnyStepKeys).types:
        for key in _keys(option):
            kinds.setdefault(key, []).append(option.tag)
    return kinds


def _unknown_key(key: str, keys: list[str], info: Any, place: Place) -> ConfigInvalid:
    shape, kinds = info and info.cls, _step_keys().get(key)
    of_profile = key in _keys(_info(file_keys.Profile))
    problem = f"unknown key {quoted(key)}"
    if shape is file_keys.AddedTest and key == "kind":
        return place.invalid(problem, "remove it: everything under [[tests]] is a test step")
    if shape in (file_keys.Overlay, file_keys.StepChange, file_keys.AddedTest) and (
        kinds or of_profile
    ):
        return place.invalid(f"an overlay cannot set {key!r} here", OVERLAY_RULE)
    if kinds and info.tag:
        return place.invalid(
            f"a step of kind {info.tag!r} has no key {key!r}",
            f"remove it, or move it to a step of kind {' or '.join(kinds)}",
        )
    if shape in (file_keys.Profiles, file_keys.Profile) and kinds:
        return place.invalid(problem, "move it into a step, below [[profiles.NAME.steps]]")
    if of_profile:
        return place.invalid(problem, "move it to [profiles.NAME], above the first step")
    synonym = _SYNONYMS.get(key.lower(), key)
    near = did_you_mean(synonym if synonym in keys else key, keys)
    return place.invalid(problem, f"{near}the keys here are {', '.join(sorted(keys))}")
