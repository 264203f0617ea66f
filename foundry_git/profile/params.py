"""A profile's parameters: their declarations, and the values that a run gives them."""

import json
import re
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from foundry_git.base.errors import ConfigInvalid, StoreIo, Usage
from foundry_git.base.text import did_you_mean, one_line, some_of
from foundry_git.plan.keys import Place, check_param_value, quoted, variable_of
from foundry_git.profile.file_keys import Param


class Given(NamedTuple):
    """Where a run's values come from, before the profile's defaults."""

    values: Mapping[str, str] = {}
    #: Those of the run that it is a fork of. Any that the profile does not declare are ignored.
    inherited: Mapping[str, str] = {}
    #: There is no run: make up the required ones, to see whether an overlay fits the profile.
    is_trial: bool = False

    @classmethod
    def of(cls, values: Mapping[str, str] | None) -> "Given":
        """Take the values from a caller, who may have passed anything."""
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
                raise own.at(key).refuse(value, why, "correct one or the other")


def check_variables(names: Iterable[str], place: Place) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (variable := variable_of(name)) in seen:
            raise place.invalid(
                f"{seen[variable]!r} and {name!r} would both be ${variable}", "rename one of them"
            )
        seen[variable] = name


def misfit(param: Param, value: str) -> str | None:
    """Say why the parameter cannot have that value, if it cannot."""
    if param.choices and value not in param.choices:
        return "is not one of its choices"
    if param.pattern is None:
        return None
    if (found := matching(param.pattern, tuple(param.choices) or (value,))) is None:
        return f"takes its pattern more than {MATCH_CPU_S} s to check (avoid repeats like (a+)+)"
    return None if value in found else "does not match its pattern"


def values_for(declared: Mapping[str, Param], given: Given, profile: str) -> dict[str, str]:
    """Return a value for every parameter.

    One error names all that are missing, unknown or ill-formed.
    """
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
        check_param_value(value, Place(what))
    except ConfigInvalid as cause:
        return cause.message
    why = misfit(param, value)
    return why and f"{what} is {quoted(value)}, which {why}"


def _how_to_give(name: str, param: Param) -> str:
    facts = [text.rstrip(".")] if (text := param.description.strip()) else []
    if param.choices:
        facts.append(f"one of {some_of(list(map(quoted, param.choices)), 20)}")
    elif param.pattern is not None:
        facts.append(f"it must match {param.pattern}")
    about = f" ({'; '.join(facts)})" if facts else ""
    return one_line(f"give --param {name}=VALUE{about}")


#: Processor time, so that a busy machine gives the same answer.
MATCH_CPU_S = 2
_FEW_TRIES = 100_000
# Python cannot stop a match in the same process, so a child does it. Another engine will not do:
# a pattern must mean what it did when a run was sealed, or that run's commit stops verifying.
_CHILD = f"""
import json, re, signal, sys
pattern, values = json.load(sys.stdin)
signal.setitimer(signal.ITIMER_VIRTUAL, {MATCH_CPU_S})
print(json.dumps([one for one in values if re.fullmatch(pattern, one, re.ASCII)]))
"""


@lru_cache(256)
def matching(pattern: str, values: tuple[str, ...]) -> frozenset[str] | None:
    """Return the values that match as a whole, or None if finding out takes too long."""
    # ASCII, or `\d` would take the digits of every script, and differ from one Python to the next.
    if _is_quick(pattern, values):
        return frozenset(one for one in values if re.fullmatch(pattern, one, re.ASCII))
    done = subprocess.run(
        [sys.executable, "-I", "-S", "-c", _CHILD],
        input=json.dumps([pattern, values]).encode(),
        capture_output=True,
    )
    if done.returncode == -signal.SIGVTALRM:
        return None
    if done.returncode:
        raise StoreIo(
            f"the check of a parameter's pattern ended with status {done.returncode}",
            "check free memory, then run the command again",
        )
    return frozenset(json.loads(done.stdout))


def _is_quick(pattern: str, values: tuple[str, ...]) -> bool:
    """Tell whether few tries are possible. With no group, a repeat tries each length once."""
    repeats = sum(map(pattern.count, "*+?{"))
    return "(" not in pattern and sum((len(one) + 1) ** repeats for one in values) <= _FEW_TRIES
