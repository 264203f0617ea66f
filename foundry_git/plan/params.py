"""Parameters and matrix values: how they are named, shown and handed to commands."""

import re
import shlex
from collections.abc import Mapping

from foundry_git.base.codec import Record

PARAM_PREFIX = "GIT_FOUNDRY_PARAM_"
PARAM_NAME = "[A-Za-z][A-Za-z0-9_-]{0,63}"
PLACEHOLDER = re.compile(rf"\{{({PARAM_NAME})\}}")


class LeftOut(Record, frozen=True, omit_defaults=True):
    """A step of the profile whose `when` does not match the run's parameters."""

    name: str
    kind: str
    when: dict[str, tuple[str, ...]]
    secrets: tuple[str, ...] = ()  # the steps that do run must still be kept from these

    def __str__(self) -> str:
        return f"{self.name} ({self.kind}), which is only for runs where {self.condition}"

    @property
    def condition(self) -> str:
        return " and ".join(
            f"{name} is {' or '.join(map(shlex.quote, values))}"
            for name, values in self.when.items()
        )


def variable_of(name: str) -> str:
    return PARAM_PREFIX + name.upper().replace("-", "_")


def assignments(values: Mapping[str, str]) -> list[str]:
    """Return each value as typed after --param. The text is not yet safe for a terminal."""
    return [f"{name}={shlex.quote(value)}" for name, value in sorted(values.items())]
