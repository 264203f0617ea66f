"""Every way in which Foundry refuses or fails, each with a stable code and exit status."""

from typing import ClassVar


class FoundryError(Exception):
    """`message` says what happened, `hint` what to do next, and `code` is for programs."""

    code: ClassVar[str] = "INTERNAL"
    exit_status: ClassVar[int] = 70

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint


class StepFailed(FoundryError):
    """A step failed and has no attempts left."""

    code, exit_status = "STEP_FAILED", 1


class NoChange(FoundryError):
    """A work step changed nothing and wrote no output."""

    code, exit_status = "NO_CHANGE", 1


class RunRejected(FoundryError):
    """A person rejected the run."""

    code, exit_status = "RUN_REJECTED", 1


class RunCancelled(FoundryError):
    """A person cancelled the run."""

    code, exit_status = "RUN_CANCELLED", 1


class Usage(FoundryError):
    """The call makes no sense as given."""

    code, exit_status = "USAGE", 2


class NotFound(FoundryError):
    """Something that the call names does not exist."""

    code, exit_status = "NOT_FOUND", 2


class RunExists(FoundryError):
    """The id belongs to a different run."""

    code, exit_status = "RUN_EXISTS", 2


class ConfigInvalid(FoundryError):
    """A profile or overlay is wrong."""

    code, exit_status = "CONFIG_INVALID", 2


class BaselineMismatch(FoundryError):
    """A generation 1 overlay's pin does not hold."""

    code, exit_status = "BASELINE_MISMATCH", 2


class LimitExceeded(FoundryError):
    """Input is past a stated limit."""

    code, exit_status = "LIMIT_EXCEEDED", 2


class LeaseHeld(FoundryError):
    """Another controller holds the run."""

    code, exit_status = "LEASE_HELD", 4


class Fenced(FoundryError):
    """This controller's token is no longer the current one."""

    code, exit_status = "FENCED", 4


class EffectInDoubt(FoundryError):
    """An effect was reserved, and whether it happened is unknown."""

    code, exit_status = "EFFECT_IN_DOUBT", 4


class EffectRequestConflict(FoundryError):
    """The key was reserved for a different request."""

    code, exit_status = "EFFECT_REQUEST_CONFLICT", 4


class EffectCompletionConflict(FoundryError):
    """The key was completed with a different result."""

    code, exit_status = "EFFECT_COMPLETION_CONFLICT", 4


class ArtifactConflict(FoundryError):
    """The artifact is not at the expected revision."""

    code, exit_status = "ARTIFACT_CONFLICT", 4


class OverlayConflict(FoundryError):
    """The saved overlay is not at the expected revision."""

    code, exit_status = "OVERLAY_CONFLICT", 4


class RefConflict(FoundryError):
    """A ref is not where it was expected."""

    code, exit_status = "REF_CONFLICT", 4


class CheckoutDirty(FoundryError):
    """Landing would disturb a checkout of the target branch."""

    code, exit_status = "CHECKOUT_DIRTY", 4


class GateFailed(FoundryError):
    """The candidate lacks passing, intact evidence."""

    code, exit_status = "GATE_FAILED", 4


class CheckpointMismatch(FoundryError):
    """The decision is not for the request that is open."""

    code, exit_status = "CHECKPOINT_MISMATCH", 4


class LineageBroken(FoundryError):
    """A commit or a pushed ref does not meet the verification policy."""

    code, exit_status = "LINEAGE_BROKEN", 4


class UntrustedPlan(FoundryError):
    """A fetched plan may not run here."""

    code, exit_status = "UNTRUSTED_PLAN", 4


class RemoteMismatch(FoundryError):
    """A different remote decides for this run."""

    code, exit_status = "REMOTE_MISMATCH", 4


class Integrity(FoundryError):
    """Stored data is damaged or contradicts itself."""

    code, exit_status = "INTEGRITY", 5


class SchemaTooNew(FoundryError):
    """A newer Foundry wrote this store."""

    code, exit_status = "SCHEMA_TOO_NEW", 5


class SqliteFloor(FoundryError):
    """The linked SQLite is too old to trust with a WAL."""

    code, exit_status = "SQLITE_FLOOR", 5


class RepoFormat(FoundryError):
    """The repository, or Git itself, is of a kind that Foundry cannot use."""

    code, exit_status = "REPO_FORMAT", 5


class StoreBusy(FoundryError):
    """Another process has held a lock for too long."""

    code, exit_status = "STORE_BUSY", 5


class StoreIo(FoundryError):
    """Reading or writing the disk failed."""

    code, exit_status = "STORE_IO", 5


class RemoteUnavailable(FoundryError):
    """The remote cannot be reached."""

    code, exit_status = "REMOTE_UNAVAILABLE", 6


class RemoteDeclined(FoundryError):
    """The remote, or a hook, refused a push."""

    code, exit_status = "REMOTE_DECLINED", 6


class Interrupted(FoundryError):
    """Ctrl-C or SIGTERM stopped the command."""

    code, exit_status = "INTERRUPTED", 130


def error_types() -> dict[str, type[FoundryError]]:
    """Every error class, by its code."""
    return {kind.code: kind for kind in FoundryError.__subclasses__()} | {"INTERNAL": FoundryError}
