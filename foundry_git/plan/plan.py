"""The plan: story, profile and overlay resolved at one commit, with every default filled in."""

from typing import Any, Literal, TypeVar

from msgspec import UNSET, UnsetType

from foundry_git.base.codec import Record
from foundry_git.base.ids import Digest, Oid
from foundry_git.plan.keys import Isolation
from foundry_git.plan.params import LeftOut, variable_of
from foundry_git.plan.step import CommandStep, Step

PROFILES_PATH = ".foundry/profiles.toml"
SIGNERS_PATH = ".foundry/allowed_signers"

S = TypeVar("S", bound=Step)


class Plan(Record, frozen=True):
    """What a run will do. Without a profile, the run is driven by its own program."""

    story_digest: Digest
    sealed_base: Oid
    start_branch: str | None = None
    profile: str | None = None
    profiles_digest: Digest | None = None
    overlay_digest: Digest | None = None
    baseline_ref: Oid | None = None  # where a generation 1 overlay took the profile from
    setup: str | None = None
    keep: tuple[str, ...] = ()
    protect: tuple[str, ...] = ()  # besides .foundry/, which always is
    steps: tuple[Step, ...] = ()
    custom: Any = None  # the caller's own JSON, for a run without a profile
    allow_profile_changes: Literal[True] | UnsetType = UNSET
    setup_files: tuple[str, ...] | UnsetType = UNSET
    isolation: Isolation | UnsetType = UNSET  # before format 3, "none" was left out
    writable: tuple[str, ...] | UnsetType = UNSET
    hide: tuple[str, ...] | UnsetType = UNSET
    teardown: str | UnsetType = UNSET
    params: dict[str, str] | UnsetType = UNSET
    left_out: tuple[LeftOut, ...] | UnsetType = UNSET

    @property
    def is_external(self) -> bool:
        return self.profile is None

    @property
    def values(self) -> dict[str, str]:
        """Return the values of its parameters, by name."""
        return dict(self.params or {})

    @property
    def secrets(self) -> set[str]:
        """Return the names of every step's secrets, even of a step that was left out."""
        declared = [step.secrets for step in self.steps_of(CommandStep)]
        declared += [step.secrets for step in self.left_out or ()]
        return {name for names in declared for name in names}

    def variables_for(self, step: CommandStep) -> dict[str, str]:
        """Return the parameters and matrix values as variables for that step's commands."""
        return {variable_of(name): text for name, text in (self.values | step.own_values()).items()}

    def isolation_of(self, step: Step) -> Isolation:
        """Return the step's isolation. A step that acts outside is never isolated."""
        return "none" if step.acts_outside else self.isolation or "private"

    def step(self, name: str) -> Step | None:
        return next((step for step in self.steps if step.name == name), None)

    def before(self, name: str | None) -> tuple[Step, ...]:
        """Return the steps before `name`; all of them for None, which stands for the run's end."""
        names = [step.name for step in self.steps]
        return self.steps if name is None else self.steps[: names.index(name)]

    def after(self, name: str) -> tuple[Step, ...]:
        return self.steps[len(self.before(name)) + 1 :]

    def steps_of(self, kind: type[S], *, before: str | None = None) -> list[S]:
        return [step for step in self.before(before) if isinstance(step, kind)]
