"""JSON: stored records, the values that callers get, and the checks on JSON that they bring."""

from typing import Any, TypeVar

import msgspec

from foundry_git.base import limits
from foundry_git.base.errors import FSCK_HINT, Integrity, LimitExceeded, Usage

T = TypeVar("T")

_SMALLER_HINT = "keep large data in an artifact, and record its digest"
_PLAIN_HINT = "use None, bool, int, float, str, list, and dict with str keys"

# Fields keep their declared order and dict keys are sorted, so equal values give equal bytes.
encode = msgspec.json.Encoder(order="deterministic").encode


class Record(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """A stored value. Changing the fields of a subclass changes the journal format."""


def decode(data: bytes | msgspec.Raw, kind: type[T], what: str) -> T:
    """Decode stored bytes as a `kind`. Anything else is reported as damage."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, msgspec.MsgspecError, RecursionError) as cause:
        raise Integrity(f"{what} is damaged: {str(cause)[:200]}", FSCK_HINT) from None


def parse_user_json(text: str, what: str) -> Any:
    import json  # its errors name the line and column

    limits.check_size(what, len(text), limits.DATA_BYTES, _SMALLER_HINT)

    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, item in pairs:
            if key in found:
                raise Usage(f"{what} has the key {key[:80]!r} twice", "keep one of them")
            found[key] = item
        return found

    try:
        value = json.loads(text.removeprefix("\ufeff"), object_pairs_hook=unambiguous)
    except RecursionError:
        raise _too_deep(what) from None
    except ValueError as cause:
        raise Usage(
            f"{what} is not JSON: {cause}", "correct it and run the command again"
        ) from None
    encode_user_json(value, what)
    return value


def encode_user_json(value: object, what: str) -> bytes:
    """Return the canonical bytes of a caller's value, which must be plain JSON."""
    check_plain(value, what)
    try:
        data = encode(value)
    except (TypeError, ValueError, OverflowError, msgspec.MsgspecError) as cause:
        raise Usage(f"{what} cannot be stored as JSON: {cause}", _PLAIN_HINT) from None
    limits.check_size(what, len(data), limits.DATA_BYTES, _SMALLER_HINT)
    return data


def check_plain(value: object, what: str) -> None:
    """Refuse what is not JSON, or is too deep or too large, before any memory is spent on it."""
    level, seen = [value], 0
    for depth in range(limits.NESTING + 1):
        below: list[object] = []
        for item in level:
            if isinstance(item, str | dict | list | tuple):
                seen += len(item)
                limits.check_size(what, seen, limits.DATA_BYTES, _SMALLER_HINT)
                if not isinstance(item, str):
                    if depth == limits.NESTING:
                        raise _too_deep(what)
                    below.extend(item)
                if isinstance(item, dict):
                    if not all(isinstance(key, str) for key in item):
                        raise Usage(f"{what} has a key that is not text", _PLAIN_HINT)
                    below.extend(item.values())
            elif isinstance(item, float):
                if item - item != 0:
                    raise Usage(f"{what} holds {item}, which JSON cannot store", "use null or text")
            elif isinstance(item, int):
                seen += item.bit_length() // 4
                limits.check_size(what, seen, limits.DATA_BYTES, _SMALLER_HINT)
            elif item is not None:
                raise Usage(f"{what} holds a {type(item).__name__}, which is not JSON", _PLAIN_HINT)
        if not (level := below):
            return


def _too_deep(what: str) -> LimitExceeded:
    return LimitExceeded(f"{what} is nested deeper than {limits.NESTING} levels", "flatten it")


class Value(msgspec.Struct, frozen=True, rename="camel"):
    """What callers get back. `--json` prints it with camelCase keys."""


class ProblemSummary(Value, frozen=True):
    code: str
    message: str
    hint: str
