"""What the keys of profiles and overlays are made of. Validation and the JSON Schemas read this."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from foundry_git.base import ids
from foundry_git.base.text import parse_duration
from foundry_git.plan import key_checks
from foundry_git.plan.key_checks import Place
from foundry_git.plan.params import PARAM_NAME


def checked(check: Callable[[str, Place], str], **schema: Any) -> Meta:
    return Meta(extra={"check": check}, extra_json_schema=schema)


def key(description: str, example: str = "") -> Meta:
    """Describe a key. `example` is its value in TOML, for hints."""
    return Meta(description=description, extra={"example": example})


DEFAULT_RUNNER = "default"
LogMode = Literal["none", "tail", "full"]
Isolation = Literal["none", "private", "sandbox"]

Name = Annotated[str, checked(key_checks.name, pattern=ids.NAME_PATTERN)]
NameTemplate = Annotated[
    str,
    checked(key_checks.or_template(key_checks.name), pattern=rf"{ids.NAME_PATTERN}|\{{.+\}}"),
]
ParamName = Annotated[str, checked(key_checks.param_name, pattern=rf"^{PARAM_NAME}\Z")]
ParamValue = Annotated[str, checked(key_checks.param_value)]
ParamValues = Annotated[tuple[ParamValue, ...], Meta(min_length=1)]
Command = Annotated[str, checked(key_checks.command, pattern=r"\S")]
Variable = Annotated[str, checked(key_checks.variable, pattern=key_checks.VARIABLE_PATTERN)]
Branch = Annotated[str, checked(key_checks.branch, minLength=1)]
Path = Annotated[str, checked(key_checks.path, minLength=1)]
OutsidePath = Annotated[str, checked(key_checks.outside_path, pattern="^(/|~/|~$)")]
Pathspec = Annotated[str, checked(key_checks.pathspec, minLength=1)]
StepName = Annotated[Name, key("The step's name, unique in its profile.", '"test"')]
Run = Annotated[
    Command, key("The command, given to `sh -e`: a line that fails ends it.", '"make test"')
]
Timeout = Annotated[
    str, checked(key_checks.duration), key('How long the command may take: "90s", "2h".', '"30m"')
]
Env = Annotated[
    dict[Variable, Annotated[str, checked(key_checks.argument)]],
    key("Variables for the command. They are stored in the plan.", '{ CI = "1" }'),
]
Secrets = Annotated[
    tuple[Variable, ...],
    key(
        "Names of variables that reach only the steps that list them, and are never stored.",
        '["NPM_TOKEN"]',
    ),
]
Log = Annotated[LogMode, key("How much of the command's output goes into Git.", '"tail"')]
Network = Annotated[
    bool, key("With `false`, a sandboxed command reaches only its own loopback.", "false")
]
Runner = Annotated[
    NameTemplate, key("Only a controller with this `--runner` does the step.", '"ci"')
]
Repair = Annotated[Name, key("The earlier work step to go back to, with feedback.", '"implement"')]


class Shape(Struct, frozen=True, kw_only=True, rename="camel", forbid_unknown_fields=True):
    pass


class StepKeys(Shape, frozen=True, kw_only=True, tag_field="kind"):
    """What a profile may say about a step of any kind."""

    name: StepName
    runner: Runner = DEFAULT_RUNNER
    when: Annotated[
        dict[ParamName, ParamValue | ParamValues],
        key("Leave the step out unless parameters have these values.", '{ channel = "stable" }'),
    ] = {}

    def sealed(self) -> dict[str, Any]:
        """Return the fields of the step as a plan stores them."""
        fields = sealed_fields(self) | {"kind": self.__struct_config__.tag}
        del fields["when"]
        return fields


class CommandKeys(StepKeys, frozen=True, kw_only=True):
    run: Run
    timeout: Timeout = "1h"
    env: Env = {}
    secrets: Secrets = ()


def sealed_fields(keys: Shape) -> dict[str, Any]:
    """Return the keys that have a value, with durations in seconds."""
    fields = {
        name: value for name, value in msgspec.structs.asdict(keys).items() if value is not None
    }
    for name in fields.keys() & {"timeout", "backoff"}:
        fields[f"{name}_s"] = parse_duration(fields.pop(name))
    return fields


MOST_RETRIES = 100
_LONGEST_BACKOFF_S = 3600.0

Retries = Annotated[int, Meta(ge=0, le=MOST_RETRIES)]
Backoff = Annotated[
    str, checked(key_checks.duration), key("The wait before a retry. It doubles.", '"5s"')
]


def check_backoff(backoff_s: float, retries: int, place: Place) -> None:
    if backoff_s and not retries:
        raise place.at("backoff").invalid("there are no retries", "add retries, or remove it")


def pause_before(retry: int, backoff_s: float) -> float:
    """Return the seconds to wait before that retry, counted from 1. The first try is 0."""
    doublings = min(retry - 1, MOST_RETRIES)
    return min(backoff_s * 2.0**doublings, _LONGEST_BACKOFF_S) if retry else 0.0
