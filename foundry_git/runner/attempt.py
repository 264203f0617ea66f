"""One attempt of a step's command: its checkout, its files and its log."""

import os
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Self

from foundry_git.lineage.evidence import read_test_result
from foundry_git.model import limits
from foundry_git.model.errors import FoundryError, StepFailed
from foundry_git.model.head import Feedback
from foundry_git.model.ids import Oid
from foundry_git.model.step import CommandStep
from foundry_git.model.text import some_of
from foundry_git.runner import outputs
from foundry_git.runner.context import Context
from foundry_git.runner.kept_paths import KeptPaths
from foundry_git.runner.logs import Log
from foundry_git.runner.outside_paths import explanations
from foundry_git.runner.shell import Shell
from foundry_git.runner.supervisor_client import Ending
from foundry_git.runner.workspace import Workspace
from foundry_git.store.locations import log_path
from foundry_git.system import bubblewrap, files


def check_secrets(step: CommandStep) -> None:
    if missing := [name for name in step.secrets if not os.environ.get(name)]:
        raise StepFailed(
            f"its secret {', '.join(missing)} is not set; nothing was run",
            f"set {', '.join(missing)} in the environment",
        )


def open_workspace(context: Context, step: CommandStep, name: str) -> Workspace:
    """Call this before the step is recorded as started."""
    isolation, session = context.plan.isolation_of(step), context.session
    if isolation == "sandbox":
        bubblewrap.program()
    kept = None
    if isolation != "none":
        kept = KeptPaths(session.runs, session.state, step, context.head.candidate)
    workspace = context.workspaces.get(name, kept)
    if workspace.teardown_mark.exists():  # a controller was killed before it
        Shell(context, step, context.head.steps[step.name].attempts, workspace).tear_down()
    return workspace


class Attempt:
    def __init__(
        self, context: Context, step: CommandStep, number: int, workspace: Workspace
    ) -> None:
        self._context, self.step, self.number, self.workspace = context, step, number, workspace
        self._shell = Shell(context, step, number, workspace)
        self.masked, self.variables = self._shell.masked, self._shell.variables
        self.log = Log(
            log_path(context.repo.home, context.run_id, step.name, number),
            [os.fsencode(os.environ.get(name, "")) for name in self._shell.secrets],
            partial(context.reporter.step_output, step.name),
        )
        self._commit = context.head.candidate
        self.feedback_file = workspace.scratch / "feedback"
        self._out = workspace.out

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Record the step's end before this, since a teardown may take long."""
        try:
            self._shell.tear_down()
        finally:
            self.workspace.leave()
            self.log.close()

    def check_out(self, *, set_up: bool = True, commit: Oid | None = None) -> None:
        """A clean checkout, by default of the candidate. Raises `StepFailed` if `setup` fails."""
        context, workspace = self._context, self.workspace
        context.supervisors.warm_up()
        self._commit = self.variables["COMMIT"] = commit or context.head.candidate
        kept, is_warm = self._check_out(context.plan.keep)
        if not (context.plan.setup and set_up):
            return
        if is_warm:
            self._note(f"{some_of(context.plan.keep)} kept; no setup needed")
        else:
            self._note("running the profile's setup")  # or a slow install looks like a slow agent
            try:
                self._set_up(context.plan.setup, kept)
            except StepFailed:
                if not (kept and kept.are_present):
                    raise
                self._note(f"setup failed; trying it without {some_of(context.plan.keep)}")
                self._set_up(context.plan.setup, self._check_out(())[0])
        if self.step.changes_candidate:
            workspace.left_out += workspace.worktree.extras()

    def _check_out(self, keep: tuple[str, ...]) -> tuple[KeptPaths | None, bool]:
        """The kept paths, if it is a private workspace, and whether they make `setup` needless."""
        session, workspace, kept = self._context.session, self.workspace, None
        self._shell.tear_down()  # of a probe, or of a setup that failed
        workspace.check_out(self._commit, keep=keep)
        if self._shell.isolation != "none":
            kept = KeptPaths(session.runs, session.state, self.step, self._commit)
        is_warm = kept is not None and kept.admit(workspace.worktree)
        workspace.include(self._context.workspaces.included)
        return kept, is_warm

    def _set_up(self, command: str, kept: KeptPaths | None) -> None:
        workspace = self.workspace
        with kept.setting_up(workspace.worktree, workspace.left_out) if kept else nullcontext():
            if failure := self.run(command, is_the_steps_own=False).failure:
                raise StepFailed(f"the profile's setup failed: {failure}")
            self.check_unchanged("the profile's setup")

    def _note(self, text: str) -> None:
        self._context.reporter.note(f"{self.step.name}: {text}")

    def check_unchanged(self, who: str) -> None:
        if not self.workspace.path.is_dir():
            raise StepFailed(f"{who} removed its own workspace")
        if changed := self.workspace.worktree.changed_files(self._commit):
            raise StepFailed(f"{who} changed tracked files ({some_of(changed)})")

    def lay_out_files(self) -> None:
        """Fresh story, feedback, input and output files, whatever was done to the last ones."""
        context, scratch = self._context, self.workspace.scratch
        self.workspace.clear_scratch()
        self._out.mkdir(parents=True)
        (scratch / "in").mkdir()
        (scratch / "story.md").write_bytes(context.story)
        for earlier in context.plan.before(self.step.name):
            if tree := context.head.steps[earlier.name].outputs:
                outputs.extract(context.repo.objects, tree, scratch / "in" / earlier.name)
        with self.feedback_file.open("wb") as file:
            given = context.head.steps[self.step.name].feedback
            for feedback in given:
                if feedback.step and given[1:]:
                    file.write(f"\n==> {feedback.step} <==\n".encode())
                elif feedback is not given[0]:
                    file.write(b"\n")
                file.writelines(self._feedback_chunks(feedback))

    def run(
        self, command: str, *, stdin: Path | None = None, is_the_steps_own: bool = True
    ) -> Ending:
        context, workspace = self._context, self.workspace
        if stdin is None:
            self.lay_out_files()
        context.session.push_if_urgent()
        if context.plan.teardown:
            workspace.teardown_mark.touch()
        ending = self._shell.run(
            command, is_the_steps_own=is_the_steps_own, stdin=stdin, output=self.log.write
        )
        self.log.end_command()
        if ending.failure:
            with suppress(FoundryError, OSError):  # it may have wrecked its workspace
                said = files.tail_of(self.log.path, limits.LOG_TAIL_BYTES).decode(errors="replace")
                text, is_sandboxed = f"{command}\n{said}", self._shell.isolation == "sandbox"
                for why in explanations(context.repo, workspace, text, is_sandboxed):
                    context.reporter.warning(f"{self.step.name}: {why}")
        return ending

    def store_log(self) -> Oid | None:
        return self.log.store(self._context.session, self.step.log)

    def store_outputs(self) -> Oid | None:
        secrets = {name: os.fsencode(os.environ.get(name, "")) for name in self.step.secrets}
        return outputs.store_outputs(self._context.session, self._out, secrets)

    def _feedback_chunks(self, feedback: Feedback) -> Iterator[bytes]:
        """A failed test's whole output where this machine has it, or else what Git has of it."""
        context, size_bytes = self._context, 0
        chunks: Iterable[bytes] = ()
        if feedback.step:
            path = log_path(context.repo.home, context.run_id, feedback.step, feedback.attempt)
            if path.is_file() and path.stat().st_size:
                chunks = files.chunks_of(path)
            elif feedback.log:
                chunks = context.repo.objects.stream(feedback.log)
        for chunk in chunks:
            size_bytes += len(chunk)
            yield chunk
        # The output of a command that exited by itself says why; any other failure needs words.
        if not size_bytes or not self._exited_by_itself(feedback):
            yield b"\n" * bool(size_bytes) + feedback.text.encode().rstrip(b"\n") + b"\n"

    def _exited_by_itself(self, feedback: Feedback) -> bool:
        context, name = self._context, feedback.step
        if not (name and context.head.steps[name].test_result):
            return False
        return (read_test_result(context.repo, context.session.state, name).exit_code or 0) > 0
