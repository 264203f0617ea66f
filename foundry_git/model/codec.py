"""JSON: the stored form of every record, and the checks on JSON that callers bring."""

from typing import Any, TypeVar

import msgspec

from foundry_git.model import limits
from foundry_git.model.errors import Integrity, LimitExceeded, Usage

T = TypeVar("T")

FSCK_HINT = "git foundry fsck"
UPGRADE_HINT = "upgrade git foundry; nothing was written"
_SMALLER_HINT = "keep large data in an artifact, and record its digest"

# Fields keep their declared order and dict keys are sorted, so equal values give equal bytes.
encode = msgspec.json.Encoder(order="deterministic").encode


class Record(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """A stored value. Changing the fields of a subclass changes the journal format."""


def decode(data: bytes | msgspec.Raw, kind: type[T], what: str) -> T:
    """Stored bytes as a `kind`; anything else is damage."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, msgspec.MsgspecError, RecursionError) as cause:
        raise Integrity(f"{what} is damaged: {cause}", FSCK_HINT) from None


def parse_user_json(text: str, what: str) -> Any:
    import json  # its errors name the line and column

    limits.check_size(what, len(text), limits.DATA_BYTES, _SMALLER_HINT)
    try:
        value = json.loads(text.removeprefix("\ufeff"))
    except RecursionError:
        raise _too_deep(what) from None
    except ValueError as cause:
        raise Usage(
            f"{what} is not JSON: {cause}", "correct it and run the command again"
        ) from None
    encode_user_json(value, what)
    return value


def encode_user_json(value: object, what: str) -> bytes:
    """The canonical bytes of a caller's value, which must come back from them unchanged."""
    if isinstance(value, dict | list | tuple | float):
        _check_shape(value, what)
    try:
        data = encode(value)
    except RecursionError:
        raise _too_deep(what) from None
    except (TypeError, ValueError, OverflowError, msgspec.MsgspecError) as cause:
        raise Usage(f"{what} cannot be stored as JSON: {cause}", "use plain JSON values") from None
    limits.check_size(what, len(data), limits.DATA_BYTES, _SMALLER_HINT)
    return data


def _check_shape(value: object, what: str) -> None:
    level, seen = [value], 0
    for _ in range(limits.NESTING + 1):
        below: list[object] = []
        for item in level:
            if isinstance(item, dict | list | tuple):
                seen += len(item)
                limits.check_size(what, seen, limits.DATA_BYTES, _SMALLER_HINT)
                below.extend(item.values() if isinstance(item, dict) else item)
            elif isinstance(item, float) and item - item != 0:
                raise Usage(f"{what} holds {item}, which JSON cannot store", "use null or text")
        if not below:
            return
        level = below
    raise _too_deep(what)


def _too_deep(what: str) -> LimitExceeded:
    return LimitExceeded(f"{what} is nested deeper than {limits.NESTING} levels", "flatten it")
