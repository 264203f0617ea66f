"""The plan snapshot: reading it, and working the plan out again from committed bytes."""

from msgspec.structs import replace

from foundry_git.base.errors import FSCK_HINT, Integrity
from foundry_git.base.ids import Oid, digest_of
from foundry_git.base.text import some_of
from foundry_git.git.repo import Repo
from foundry_git.plan.state import State
from foundry_git.store.state import SnapshotFile


def read_snapshot(repo: Repo, state: State) -> dict[SnapshotFile, bytes]:
    """Return the files that the run was sealed with, each checked against the plan."""
    plan, head = state.plan, state.head
    digests = {
        "plan.json": head.plan_digest,
        "story.md": plan.story_digest,
        "profiles.toml": plan.profiles_digest,
        "overlay.toml": plan.overlay_digest,
    }
    files = {name: repo.objects.read(oid) for name, oid in head.files.items()}
    found = {str(name): digest_of(data) for name, data in files.items()}
    for name, digest in digests.items():
        if found.get(name) != digest:
            raise Integrity(f"run {head.id}: its {name} is not the one that was sealed", FSCK_HINT)
    return files


def read_story(repo: Repo, state: State) -> str:
    return read_snapshot(repo, state)["story.md"].decode(errors="replace")


def why_not_recomputed(repo: Repo, state: State, commit: Oid) -> str | None:
    """Say why the profile at `commit` and the stored overlay do not give the plan."""
    from foundry_git.profile.resolve import UNRESOLVED, resolve_again

    plan, overlay = state.plan, read_snapshot(repo, state).get("overlay.toml")
    try:
        again = resolve_again(repo, plan, commit, overlay)
    except UNRESOLVED as cause:
        return cause.message
    if commit != plan.sealed_base:  # the rest of the file may differ there
        again = replace(again, sealed_base=plan.sealed_base, profiles_digest=plan.profiles_digest)
    if again == plan:
        return None
    names = dict.fromkeys(step.name for step in (*plan.steps, *again.steps))
    differing = [repr(name) for name in names if plan.step(name) != again.step(name)]
    return f"the plan differs at step {some_of(differing)}" if differing else "the plan differs"
