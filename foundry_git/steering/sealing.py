"""What `run`, `fork` and `create` share: sealing a plan, or joining the run that has it."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from foundry_git.archive.host import Host
from foundry_git.archive.shards import in_own_archive
from foundry_git.base import codec, files, limits, locks
from foundry_git.base.errors import Fenced, Hint, LeaseHeld, NotFound, RunExists, RunRemoved, Usage
from foundry_git.base.ids import Digest, Oid, digest_of, is_name, short
from foundry_git.base.reporter import Reporter
from foundry_git.base.text import one_line, some_of, title_of, typed_text
from foundry_git.git.remote import Remote
from foundry_git.git.repo import Repo
from foundry_git.lineage.required_signers import shortfalls
from foundry_git.plan.kinds.publish import PredecessorSet, Publish
from foundry_git.plan.kinds.work import Work
from foundry_git.plan.params import assignments
from foundry_git.plan.plan import PROFILES_PATH, Plan
from foundry_git.plan.state import ArchivedState, State
from foundry_git.profile.params import Given
from foundry_git.profile.resolve import OverlayFile, resolve
from foundry_git.runs.local_data import trusted_base
from foundry_git.runs.runs import Runs
from foundry_git.sharing import sync
from foundry_git.sharing.branches import Branch
from foundry_git.sharing.remotes import deciding_remote
from foundry_git.sharing.revisions import revisions_on
from foundry_git.sharing.share import share, share_archived
from foundry_git.sharing.sync import Inputs
from foundry_git.sharing.unpushed_history import check_pushed
from foundry_git.store import local_flags
from foundry_git.store.events import Fact
from foundry_git.store.revision_records import RevisionLink
from foundry_git.store.revisions import content_of
from foundry_git.store.runs import Sealing
from foundry_git.store.state import SnapshotFile

#: The name of that input of a call, as an error gives it.
PARAMS = "parameter value"
_SHARING_WAIT_S = 5.0


class Draft(NamedTuple):
    """A plan that is not sealed yet, and the files that it came from."""

    plan: Plan
    files: dict[SnapshotFile, bytes]
    overlay_revision: RevisionLink | None = None

    @property
    def digest(self) -> Digest:
        return digest_of(codec.encode(self.plan))

    def with_story(self, story: str) -> "Draft":
        data = typed_text(story, "the story", limits.STORY_BYTES).encode() + b"\n"
        plan = msgspec.structs.replace(self.plan, story_digest=digest_of(data))
        return self._replace(plan=plan, files=self.files | {"story.md": data})

    def choose_id(self, given: str | None) -> str:
        if given is not None:
            return given
        title = title_of(self.files["story.md"].decode())
        words = "-".join(re.findall(r"[a-z0-9]+", title.lower())[:4])[:32].strip("-")
        return f"{words or 'run'}-{os.urandom(3).hex()}"


#: The draft at a commit of a branch.
Drafting = Callable[[Oid, str | None], Draft]


def draft_plan(
    repo: Repo,
    commit: Oid,
    branch: str | None,
    *,
    profile: str | None,
    overlay: str | Path | None,
    params: Given,
    remote: Remote | None,
    reporter: Reporter,
) -> Draft:
    """From the profile at `commit`. It has no story yet."""
    data, link = (None, None) if overlay is None else _read_overlay(repo, overlay, remote)
    plan, profiles, warnings = resolve(
        repo,
        story_digest=digest_of(b""),
        base=commit,
        start_branch=branch,
        profile=profile,
        overlay=None if data is None else OverlayFile(str(overlay), data),
        params=params,
    )
    for warning in (*warnings, *shortfalls(repo, plan, commit)):
        reporter.warning(warning)
    snapshot: dict[SnapshotFile, bytes] = {"profiles.toml": profiles}
    if data is not None:
        snapshot["overlay.toml"] = data
    return Draft(plan, snapshot, link)


def draft_on(branch: Branch, drafting: Drafting) -> Draft:
    if (tip := branch.tip()) is None:
        raise NotFound(
            f"there is no branch {branch}",
            "name the branch that the change is for, with --base",
            Hint("to see the branches", "git branch --all"),
        )
    return drafting(tip, branch.name)


def with_story(draft: Draft, story: str | None) -> Draft:
    """Only a profile with no work step can do without one."""
    if story is None and draft.plan.steps_of(Work):
        raise Usage(
            "give one story: as text, or with --story-file",
            Hint(command='git foundry run "what to do"'),
        )
    return draft.with_story(story or f"Run profile {draft.plan.profile}")


def seal_draft(
    runs: Runs,
    run_id: str,
    draft: Draft,
    remote: Remote | None,
    more: Sequence[Fact] = (),
    *,
    trusted: bool = True,
) -> State:
    """The new run; or another with that id, if one was sealed meanwhile."""
    if remote:  # now, so that a refusal leaves no run behind
        check_pushed(remote, draft.plan, [draft.plan.sealed_base])
    artifacts = [step.artifact for step in draft.plan.steps_of(Publish)]
    latest = (revisions_on(runs.repo, "artifact", name, remote).latest() for name in artifacts)
    predecessors = [
        PredecessorSet(name, found.digest if found else None)
        for name, found in zip(artifacts, latest, strict=True)
    ]
    base, digest = draft.plan.sealed_base, draft.digest
    trust = {local_flags.TRUSTED_PLAN: digest, trusted_base(digest, base): "sealed"}
    sealing = Sealing(
        run_id,
        title=title_of(draft.files["story.md"].decode()),
        base=base,
        files={"plan.json": codec.encode(draft.plan), **draft.files},
        overlay_revision=draft.overlay_revision,
        facts=[*predecessors, *more],
        flags=trust if trusted else {},
    )
    return runs.seal(sealing) or runs.get(run_id)


def join(runs: Runs, state: State, wanted: dict[str, object], remote: Remote | None) -> State:
    """The run, on the remote too, if it was started from the `wanted` inputs."""
    run_id, inputs = state.head.id, partial(_inputs, tuple(wanted))
    if differing := [name for name, value in inputs(state).items() if wanted[name] != value]:
        resume = f"git foundry resume {run_id}"
        hints = [Hint("choose another id")]
        if differing == ["base"]:  # the branch has moved, and a second run would repeat its effects
            hints = [Hint("to carry it on", resume), Hint("for a second run, choose another id")]
        elif not state.plan.is_external:
            hints.append(Hint("or carry on", resume))
        sealed = f"it was sealed at {short(state.plan.sealed_base)}"
        if isinstance(values := wanted.get(PARAMS), dict) and PARAMS in differing:
            others = {k: v[:100] for k, v in state.plan.values.items() if values.get(k) != v}
            sealed += one_line(f", with {some_of(assignments(others))}") * bool(others)
        raise RunExists(
            f"run {run_id} exists, with another {' and '.join(differing)} ({sealed})",
            *hints,
        )
    if remote and isinstance(state, ArchivedState):
        _check_archived_there(runs, state, remote)
    elif remote and not sync.was_accepted(runs, run_id):
        with suppress(RunRemoved):  # its twin has finished meanwhile
            _share_or_join(runs, run_id, remote, inputs)
        state = runs.locate(run_id).state()
    return state


def find_run(
    runs: Runs, run_id: str | None, remote: Remote | None, same: tuple[str, ...]
) -> State | None:
    """The run with this id, looked for on the remote first. `same` names the inputs of a call."""
    runs.repo.check_git_version()
    if run_id is None:
        return None
    state = runs.find(run_id)
    if remote:
        if state and state.head.remote:
            deciding_remote(runs.repo, state.head, remote.name)
        with suppress(RunRemoved):
            sync.sync(runs, remote, run_id, twin_by=partial(_inputs, same))
        state = runs.find(run_id)
    # With no remote to ask, what was fetched earlier counts: the ledger may have been lost since.
    found = runs.locate(run_id)
    if state or not (found.has_left or (remote is None and found.archived)):
        return state
    try:
        return found.state()
    except RunRemoved as gone:
        raise RunExists(gone.message, *gone.hints) from gone


def plan_inputs(plan: Plan, names: tuple[str, ...]) -> dict[str, object]:
    every: dict[str, object] = {
        "story": plan.story_digest,
        "profile": plan.profile,
        "overlay": plan.overlay_digest,
        PARAMS: plan.values,
    }
    every |= {"base": plan.sealed_base, "plan": (plan.profile, codec.encode(plan.custom))}
    return {name: every.get(name) for name in names}


def _inputs(names: tuple[str, ...], state: State) -> dict[str, object]:
    head = state.head
    given: dict[str, object] = {
        "source": None if head.parent else head.source,
        "parent": head.parent,
    }
    given["--after"] = None if head.parent else head.started_after
    return plan_inputs(state.plan, names) | {name: given[name] for name in names if name in given}


def _check_archived_there(runs: Runs, state: State, remote: Remote) -> None:
    """Or the remote's other clones would find the id free."""
    head = state.head
    if own := in_own_archive(runs.repo, head.id):
        share_archived(runs, own, remote)
    elif not remote.is_at(head.remote) and Host(runs.repo, remote).get(head.id) is None:
        deciding_remote(runs.repo, head, remote.name, offline=True)


def _share_or_join(runs: Runs, run_id: str, remote: Remote, inputs: Inputs) -> None:
    try:
        share(runs, run_id, remote.name)
    except (RunExists, Fenced):  # another clone made this same call, and reached the remote first
        sync.sync(runs, remote, run_id, twin_by=inputs)
    except LeaseHeld:  # another process here may be making it, and sharing the run just now
        waiting = locks.retry_for(_SHARING_WAIT_S)
        if not any(sync.was_accepted(runs, run_id) for _ in waiting):
            raise


def _read_overlay(
    repo: Repo, overlay: str | Path, remote: Remote | None
) -> tuple[bytes, RevisionLink | None]:
    name = str(overlay)
    if isinstance(overlay, Path) or os.path.isfile(name) or not is_name(name):
        return files.read_input(overlay, limits.CONFIG_BYTES), None
    for place in dict.fromkeys((remote, None)):
        if saved := revisions_on(repo, "overlay", name, place).latest():
            limits.check_size(
                name, saved.record.size_bytes, limits.CONFIG_BYTES, "save a smaller one"
            )
            return b"".join(content_of(repo.objects, saved)), saved.link
    raise NotFound(
        f"{name} is neither a file nor a saved overlay",
        Hint("check the path, or save one", f"git foundry overlay save {name} FILE --expect none"),
    )


def warn_of_uncommitted(repo: Repo, reporter: Reporter, *, only_the_profile: bool) -> None:
    if repo.checkout is None:
        return
    listed = repo.git.attempt("status", "--porcelain", "-z", "--no-renames", "--ignore-submodules")
    paths = [os.fsdecode(row[3:]) for row in listed.stdout.split(b"\0") if row]
    if PROFILES_PATH in paths:
        paths.remove(PROFILES_PATH)
        reporter.warning(
            f"{PROFILES_PATH} differs from the committed one, which is what this run uses"
        )
    if paths and not only_the_profile:
        more = f" and {len(paths) - 3} more" if paths[3:] else ""
        reporter.warning(
            f"uncommitted changes are left out of this run: {', '.join(paths[:3])}{more}"
        )
