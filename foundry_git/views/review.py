"""Everything that a review or a report says about a run, before it is given a form."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from foundry_git.git.remote import Remote
from foundry_git.git.replay import replay
from foundry_git.lineage import gate
from foundry_git.lineage.branches import Branch
from foundry_git.lineage.snapshot import read_story
from foundry_git.lineage.trust import Trust
from foundry_git.model.errors import GateFailed, Integrity, RemoteMismatch, StoreIo
from foundry_git.model.ids import Digest, Oid, short
from foundry_git.model.plan import DEFAULT_RUNNER, Step
from foundry_git.model.state import State
from foundry_git.store import sharing
from foundry_git.store.runs import Runs
from foundry_git.views import concerns
from foundry_git.views.concerns import Concern
from foundry_git.views.diffs import Diff
from foundry_git.views.text import log_text
from foundry_git.views.timeline import Asked, Entry, Timeline


class Tested(msgspec.Struct, frozen=True, rename="camel"):
    """A test step's result for the candidate as it is now."""

    step: str
    command: str
    outcome: str
    tree: Oid | None
    test_result_digest: Digest | None
    last_lines: tuple[str, ...]


class Upcoming(msgspec.Struct, frozen=True, rename="camel"):
    step: str
    kind: str
    action: str
    command: str | None = None
    probe: str | None = None
    runner: str = DEFAULT_RUNNER
    secrets: tuple[str, ...] = ()
    env: dict[str, str] = {}

    @property
    def literals(self) -> list[tuple[str, str]]:
        """Labelled text that must be shown exactly as it is."""
        env = [("env", f"{name}={shlex.quote(value)}") for name, value in self.env.items()]
        rows = [("run", self.command), ("probe", self.probe), *env]
        return [(label, text) for label, text in rows if text]


class Since(NamedTuple):
    """What the run has changed since an earlier request, without what its target brought in."""

    asked: Asked
    diff: Diff | None
    note: str


class Review:
    def __init__(
        self, runs: Runs, state: State, *, status: str, next_command: str | None, fetch: bool
    ) -> None:
        """With `fetch`, a shared run's target is read from its remote; else nothing is fetched."""
        self.repo, self._runs, self.status, self._fetch = runs.repo, runs, status, fetch
        lines = runs.ledger.lines(state.head.id)
        self.timeline = Timeline(lines, state, running=status == "running")
        self.state = self.timeline.state
        self.head, self.plan = self.state.head, self.state.plan
        self._next_command = next_command
        self.story = read_story(self.repo, self.state).strip()
        # From the commits, since they are what lands; the gate compares them with the record.
        self.diff = Diff(self.repo, self.head.base, self.head.candidate)
        self.checkpoint = self.plan.step(self.head.request.step) if self.head.request else None

    @property
    def headline(self) -> str:
        if self.checkpoint:
            return f"waiting for approval at {self.checkpoint.name}"
        return self.status

    @property
    def story_body(self) -> str:
        """The story, less its first line if the title has all of that."""
        first, _, rest = self.story.partition("\n")
        return rest.strip("\n") if first.lstrip("# ").strip() == self.head.title else self.story

    @property
    def commands(self) -> dict[str, str]:
        """What the reader can do now."""
        head = self.head
        if head.request is None or self.checkpoint is None:
            return {"next": self._next_command} if self._next_command else {}
        which = f"{head.id} --request {short(head.request.digest)}"
        return {
            "approve": f"git foundry approve {which}{' --sign' * self.checkpoint.signed} --resume",
            "reject": f'git foundry reject {which} -m "what to change"',
        }

    @cached_property
    def warnings(self) -> list[Concern]:
        found = [*self._stopped(), *self._gate()]
        found += concerns.about_files(self.repo, self.state, self.diff.files)
        if not self.plan.is_external:
            found += [*concerns.about_plan(self.repo, self.state), *self._target()]
        return [*found, *concerns.about_attempts(self.timeline)]

    @cached_property
    def tests(self) -> list[Tested]:
        latest = {entry.step: entry for entry in self.timeline.entries}
        found = []
        for step in (step for step in self.plan.steps if step.kind == "test"):
            done, entry = self.head.steps[step.name], latest.get(step.name)
            if entry is None or done.status == "pending" or entry.tree != self.head.tree:
                found.append(Tested(step.name, step.run, "not run", None, None, ()))
                continue
            lines = [line for line in self.log_of(entry, 4096)[0].split("\n") if line.strip()]
            last = tuple(lines[-1:] if entry.outcome == "passed" else lines[-8:])
            digest = done.test_result_digest
            found.append(Tested(step.name, step.run, entry.outcome, entry.tree, digest, last))
        return found

    @cached_property
    def upcoming(self) -> list[Upcoming]:
        """What approval sets off, up to the next checkpoint; with no request, all that is left."""
        if self.head.outcome not in (None, "failed"):
            return []
        found = []
        for step in self.plan.after(self.checkpoint.name) if self.checkpoint else self.plan.steps:
            if self.head.steps[step.name].status != "succeeded":
                found.append(self._describe(step))
                if self.checkpoint and step.kind == "checkpoint":
                    break
        if self.plan.setup and any(item.command for item in found):
            found.append(Upcoming("setup", "setup", "runs before each command", self.plan.setup))
        return found

    @cached_property
    def since(self) -> Since | None:
        head = self.head
        earlier = self.timeline.requests[:-1] if head.request else self.timeline.requests
        if not earlier or head.outcome not in (None, "failed"):
            return None
        asked, note = earlier[-1], ""
        old, base = asked.candidate, asked.request.base
        if asked.request.tree == head.tree and not head.request:
            return None
        try:
            if base != head.base:
                old, conflicts = replay(self.repo, base=base, candidate=old, onto=head.base)
                note = f"The base moved from {short(base)} to {short(head.base)}; that is left out."
                if conflicts:
                    note += " Files that conflicted are compared with the new base."
            return Since(asked, Diff(self.repo, old, head.candidate), note)
        except (Integrity, StoreIo) as cause:  # the whole diff can still be read
            return Since(asked, None, f"It cannot be worked out here: {cause.message}")

    def log_of(self, entry: Entry, most_bytes: int) -> tuple[str, bool]:
        """The end of an attempt's log as Git has it, and whether more of it is there.

        The copy in Foundry Home is never read: a step's `log` key decides what leaves the machine.
        """
        tail, size_bytes = b"", 0
        try:
            for chunk in self.repo.objects.stream(entry.log) if entry.log else ():
                tail, size_bytes = (tail + chunk)[-most_bytes:], size_bytes + len(chunk)
        except Integrity as cause:
            return f"(this log cannot be read: {cause.message})", False
        if size_bytes > most_bytes:
            return log_text(tail.partition(b"\n")[2].strip(b"\n") or tail), True
        return log_text(tail), False

    def fields(self) -> dict[str, Any]:
        """For JSON. The patch itself is left to Git, which the object ids are for."""
        since = self.since and {
            "request": self.since.asked.request.digest,
            "outcome": self.since.asked.entry.outcome,
            "tree": self.since.asked.request.tree,
            "files": self.since.diff and self.since.diff.files,
        }
        return {
            "warnings": self.warnings,
            "story": self.story,
            "tests": self.tests,
            "timeline": self.timeline.entries,
            "upcoming": self.upcoming,
            "files": self.diff.files,
            "sinceLastRequest": since,
            "commands": self.commands,
        }

    def _describe(self, step: Step) -> Upcoming:
        head = self.head
        there = " on the remote" * bool(head.remote)
        if step.kind == "land":
            ref = f"refs/heads/{step.branch_for(head.id)}{there}"
            to = "the candidate" if self._has_work_left else short(head.candidate)
            action = f"moves {ref} from {short(head.base)} to {to}"
            if step.owns_branch:
                action = f"creates {ref} at {to}"
            if head.landed:
                action = f"waits until {ref} is merged into {step.merged_into}"
            elif step.merged_into:
                action += f", then waits until it is merged into {step.merged_into}"
        elif step.kind == "publish":
            action = f"publishes {step.source} as artifact {step.artifact}{there}"
            if before := head.predecessors.get(step.artifact or ""):
                action += f", after revision {short(before)}"
        else:
            action = {
                "work": "changes the candidate",
                "test": "tests the candidate",
                "checkpoint": "stops for " + ("a signed approval" if step.signed else "approval"),
                "effect": "does outside work" + ", and may be repeated" * step.idempotent,
            }[step.kind]
        if step.runner != DEFAULT_RUNNER:
            action += f", on runner {step.runner}"
        if step.secrets:
            action += f", with secret{'s' * (len(step.secrets) > 1)} {', '.join(step.secrets)}"
        run, probe = step.run or None, step.probe
        return Upcoming(
            step.name, step.kind, action, run, probe, step.runner, step.secrets, step.env
        )

    @property
    def _has_work_left(self) -> bool:
        work = (step for step in self.plan.steps if step.kind == "work")
        return any(self.head.steps[step.name].status != "succeeded" for step in work)

    @cached_property
    def _remote(self) -> Remote | None:
        with suppress(RemoteMismatch):
            return sharing.deciding_remote(self.repo, self.head, None) if self.head.remote else None
        return None

    def _stopped(self) -> Iterator[Concern]:
        head = self.head
        problem = head.stop.problem if head.stop and self.status == "blocked" else None
        if problem := head.problem if self.status == "failed" else problem:
            yield Concern("stopped", f"The run stopped with {problem.code}", (problem.message,))

    def _gate(self) -> Iterator[Concern]:
        head = self.head
        if self.plan.is_external or (self._has_work_left and head.candidate == head.base):
            return
        gated = (step for step in self.plan.steps if step.kind not in ("work", "test"))
        step = next((step for step in gated if head.steps[step.name].status != "succeeded"), None)
        before = step.name if step else None
        try:
            gate.check_evidence(self.repo, self.state, before)
            knows_signers = not head.remote or (self._fetch and self._remote)
            if (
                knows_signers
                and not head.outcome
                and any(s.signed for s in self.plan.before(before))
            ):
                trusted = Trust(self._runs, self._remote).signers_commit(self.state)
                gate.check_signatures(self.repo, self.state, before, trusted)
        except (GateFailed, Integrity) as cause:
            yield Concern("gate", "The gate would refuse this candidate", (cause.message,))

    def _target(self) -> Iterator[Concern]:
        head, name, remote = self.head, self.plan.target_branch, self._remote
        if head.landed or head.outcome not in (None, "failed") or not self.plan.land_step:
            return
        if name is None or (head.remote and remote is None):
            return
        branch, hint = Branch(self.repo, remote, name), f"git foundry rebase {head.id}"
        if remote is None or self._fetch:
            tip = branch.tip()
            if tip is None:
                yield Concern("target-moved", f"The target, {branch}, does not exist")
                return
            tips, when = [tip], ""
        else:
            refs = (remote.tracking(branch.ref), f"refs/remotes/{remote.name}/{name}")
            known = filter(None, map(self.repo.refs.read, refs))
            # A copy that is merely out of date has not moved.
            tips = [tip for tip in known if not self.repo.is_ancestor(tip, head.base)]
            when = " (as last fetched)"
        if tip := next((tip for tip in tips if tip not in (head.base, head.candidate)), None):
            message = (
                f"The target, {branch}, has moved from {short(head.base)} to {short(tip)}{when}"
            )
            if self.repo.is_ancestor(head.base, tip) is False:
                yield Concern("target-moved", f"{message}, which lacks the base")
            else:
                hint += f" && git foundry resume {head.id}"
                yield Concern("target-moved", message, hint=hint)
