"""A profile's parameters: their declarations, and the values that a run gives them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from foundry_git.config.file_keys import Param
from foundry_git.config.patterns import MATCH_CPU_S, matching
from foundry_git.model import key_checks
from foundry_git.model.config_place import Place, quoted
from foundry_git.model.errors import ConfigInvalid, Usage
from foundry_git.model.params import variable_of
from foundry_git.model.text import did_you_mean, one_line, some_of


class Given(NamedTuple):
    """Where a run's values come from, before the profile's defaults."""

    values: Mapping[str, str] = {}
    #: Those of the run that it is a fork of. Any that the profile does not declare are ignored.
    inherited: Mapping[str, str] = {}
    #: There is no run: make up the required ones, to see whether an overlay fits the profile.
    is_trial: bool = False

    @classmethod
    def of(cls, values: Mapping[str, str] | None) -> "Given":
        """From a caller, who may have passed anything."""
        if not isinstance(values, Mapping | None):
            raise Usage("params is not a mapping", 'write it like params={"version": "2.1"}')
        return cls(values or {})


def check_declarations(declared: Mapping[str, Param], place: Place) -> None:
    check_variables(declared, place.at("params"))
    for name, param in declared.items():
        own = place.within(f"parameter {name!r}")
        listed = [("choices", value) for value in param.choices]
        for key, value in listed + ([] if param.default is None else [("default", param.default)]):
            if why := misfit(param, value):
                raise own.at(key).invalid(f"{quoted(value)} {why}", "correct one or the other")


def check_variables(names: Iterable[str], place: Place) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (variable := variable_of(name)) in seen:
            raise place.invalid(
                f"{seen[variable]!r} and {name!r} would both be ${variable}", "rename one of them"
            )
        seen[variable] = name


def misfit(param: Param, value: str) -> str | None:
    """Why the parameter cannot have that value, if it cannot."""
    if param.choices and value not in param.choices:
        return "is not one of its choices"
    if param.pattern is None:
        return None
    if (found := matching(param.pattern, tuple(param.choices) or (value,))) is None:
        return f"takes its pattern more than {MATCH_CPU_S} s to check (avoid repeats like (a+)+)"
    return None if value in found else "does not match its pattern"


def values_for(declared: Mapping[str, Param], given: Given, profile: str) -> dict[str, str]:
    """A value for every parameter. One error names all that are missing, unknown or ill-formed."""
    problems, hints, values = [], [], {}
    unknown = [str(name) for name in given.values if name not in declared]
    for name in unknown[:5]:
        problems.append(f"profile {profile!r} has no parameter {quoted(name)}")
    if unknown and declared:
        near = did_you_mean(unknown[0], declared)
        hints.append(f"{near}its parameters are {some_of(list(declared), 20)}")
    elif unknown:
        hints.append(f"leave it out, or declare it below [profiles.{profile}.params.NAME]")
    for name, param in declared.items():
        value = given.values.get(name, given.inherited.get(name, param.default))
        if value is None and given.is_trial:
            values[name] = next(iter(param.choices), "x")
        elif problem := _problem(name, param, value):
            problems.append(problem)
            hints.append(_how_to_give(name, param))
        else:
            values[name] = str(value)
    if problems:
        raise Usage("; ".join(problems), *hints)
    return values


def _problem(name: str, param: Param, value: object) -> str | None:
    what = f"parameter {name!r}"
    if value is None:
        return f"{what} is missing"
    if value == "" and param == Param(description=param.description):  # an unset $VERSION, likely
        return f"{what} is required, and its value is empty"
    if not isinstance(value, str):
        return f"{what} must be text, not {type(value).__name__}"
    try:
        key_checks.param_value(value, Place(what))
    except ConfigInvalid as cause:
        return cause.message
    why = misfit(param, value)
    return why and f"{what} is {quoted(value)}, which {why}"


def _how_to_give(name: str, param: Param) -> str:
    facts = [param.description.strip().rstrip(".")] * bool(param.description.strip())
    if param.choices:
        facts.append(f"one of {some_of(list(map(quoted, param.choices)), 20)}")
    elif param.pattern is not None:
        facts.append(f"it must match {param.pattern}")
    about = f" ({'; '.join(facts)})" * bool(facts)
    return one_line(f"give --param {name}=VALUE{about}")
