"""Effect steps run a command that acts on the outside world."""

from collections.abc import Sequence
from typing import Annotated

from foundry_git.plan import keys
from foundry_git.plan.head import Head
from foundry_git.plan.keys import Backoff, CommandKeys, Place, Retries, check_backoff, key
from foundry_git.plan.plan import CommandStep, Step

NOT_DONE_EXIT_CODE = 10  # of a probe
COMMAND_RESULT = '{"exitCode":0}'

Probe = Annotated[
    keys.Command, key("Exits 0 if the effect is done, and 10 if not.", '"./is-released.sh"')
]


class EffectKeys(CommandKeys, frozen=True, kw_only=True, tag="effect"):
    """Does outside work, which is never repeated without evidence or a person's word."""

    log: keys.Log = "tail"
    probe: Probe | None = None
    idempotent: Annotated[bool, key("Running the command again is harmless.", "true")] = False
    retries: Annotated[
        Retries, key("Extra tries after a failure. Needs `probe` or `idempotent`.", "4")
    ] = 0
    backoff: Backoff | None = None


class Effect(CommandStep, frozen=True):
    probe: str | None = None
    idempotent: bool = False
    retries: int = 0
    backoff_s: float = 0.0

    keys = EffectKeys
    acts_outside = True

    def check(self, earlier: Sequence[Step], place: Place) -> None:
        super().check(earlier, place)
        check_backoff(self.backoff_s, self.retries, place)
        if self.retries and not (self.probe or self.idempotent):
            raise place.at("retries").invalid(
                "a command that failed may have done its work, so a retry could do it twice",
                "add a probe that says whether it is done; if twice is harmless, idempotent = true",
            )

    def candidate_changed(self, head: Head) -> None:
        """Keep the result: an effect is never repeated for a new candidate."""

    def is_repeatable(self) -> bool:
        return self.idempotent

    def has_probe(self) -> bool:
        return self.probe is not None

    def action(self, head: Head, earlier: Sequence[Step]) -> str:
        tries = f", in up to {self.retries + 1} tries" if self.retries else ""
        return f"does outside work{tries}" + (", and may be repeated" if self.idempotent else "")

    def commands(self) -> dict[str, str]:
        return super().commands() | ({"probe": self.probe} if self.probe else {})
