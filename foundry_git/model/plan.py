"""The plan: story, profile and overlay resolved at one commit, with every default filled in."""

from typing import Any, Literal

from foundry_git.model.codec import Record
from foundry_git.model.ids import Digest, Name, Oid

Kind = Literal["work", "test", "checkpoint", "land", "publish", "effect"]
LogMode = Literal["none", "tail", "full"]

PROFILES_PATH = ".foundry/profiles.toml"
SIGNERS_PATH = ".foundry/allowed_signers"
DEFAULT_RUNNER = "default"
RUN_TRAILER, PLAN_TRAILER = "Foundry-Run", "Foundry-Plan"

#: Steps that act outside the store. Each is guarded by a reservation under its own name.
OUTSIDE_KINDS: tuple[Kind, ...] = ("land", "publish", "effect")


class Step(Record, frozen=True, omit_defaults=True):
    """One step. Defaults are left out of the stored plan, so they are part of the format."""

    name: Name
    kind: Kind
    runner: str = DEFAULT_RUNNER
    # work, test and effect
    run: str = ""
    timeout_s: float = 3600.0
    env: dict[str, str] = {}  # noqa: RUF012 (msgspec copies it)
    secrets: tuple[str, ...] = ()
    log: LogMode = "none"
    overlaid: bool = False  # an overlay added the step, or set its run, prompt or env
    # work
    prompt: str | None = None  # a path at the sealed base
    allow_empty: bool = False
    # test and checkpoint
    repair: Name | None = None
    attempts: int = 1
    parallel: bool = False
    message: str = ""
    signed: bool = False
    # land
    branch: str = ""  # may hold {run}
    merged_into: str | None = None
    # publish
    artifact: Name | None = None
    source: str = ""  # <step>/<file>
    # effect
    probe: str | None = None
    idempotent: bool = False

    @property
    def owns_branch(self) -> bool:
        return "{run}" in self.branch

    def branch_for(self, run_id: str) -> str:
        return self.branch.replace("{run}", run_id)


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

    @property
    def is_external(self) -> bool:
        return self.profile is None

    @property
    def land_step(self) -> Step | None:
        return next((step for step in self.steps if step.kind == "land"), None)

    @property
    def target_branch(self) -> str | None:
        """The branch that a rebase follows: the one that must be at the base, if any must."""
        land = self.land_step
        if land is None:
            return self.start_branch
        return (land.merged_into or self.start_branch) if land.owns_branch else land.branch

    def step(self, name: str) -> Step | None:
        return next((step for step in self.steps if step.name == name), None)

    def before(self, name: str | None) -> tuple[Step, ...]:
        """The steps before `name`; all of them for None, which stands for the run's end."""
        names = [step.name for step in self.steps]
        return self.steps if name is None else self.steps[: names.index(name)]

    def after(self, name: str) -> tuple[Step, ...]:
        return self.steps[len(self.before(name)) + 1 :]
