"""The base of the values that callers get back. `--json` prints them with camelCase keys."""

from msgspec import Struct


class Value(Struct, frozen=True, rename="camel"):
    pass


class ProblemSummary(Value, frozen=True):
    code: str
    message: str
    hint: str
