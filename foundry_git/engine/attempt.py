"""One attempt of a step's command: its checkout, its files and its log."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import Self

from foundry_git.base import files, limits
from foundry_git.base.errors import FoundryError, StepFailed
from foundry_git.base.ids import Oid
from foundry_git.base.text import some_of
from foundry_git.engine import outputs
from foundry_git.engine.context import Context
from foundry_git.engine.ignored_files import MOST_NAMED, left_out_as_ignored
from foundry_git.engine.logs import Log
from foundry_git.engine.shell import Role, Shell
from foundry_git.engine.supervisor_client import Ending
from foundry_git.lineage.evidence import read_test_result
from foundry_git.plan.head import Feedback
from foundry_git.plan.step import CommandStep
from foundry_git.runs.local_data import log_path
from foundry_git.workspace import bubblewrap
from foundry_git.workspace.kept_paths import KeptPaths, variant_of
from foundry_git.workspace.outside_paths import explanations
from foundry_git.workspace.workspace import Workspace

_IGNORED = """
These new files were left out of your change because Git ignores them, so the test lacked them: {}
If the change needs one, write it again if it is gone, and mend .gitignore or use `git add -f`.
"""


def open_workspace(context: Context, step: CommandStep, name: str) -> Workspace:
    """Take a workspace for the step. Call this before the step is recorded as started."""
    isolation, session = context.plan.isolation_of(step), context.session
    if isolation == "sandbox":
        bubblewrap.program()
    kept = None
    if isolation != "none":
        kept = KeptPaths(session.runs, context.state, step, context.head.candidate)
    workspace = context.workspaces.get(name + variant_of(context.plan, step), kept)
    if workspace.teardown_mark.exists():  # a controller was killed before it
        Shell(context, step, context.head.steps[step.name].attempts, workspace).tear_down()
    return workspace


class Attempt:
    def __init__(
        self, context: Context, step: CommandStep, number: int, workspace: Workspace
    ) -> None:
        self._context, self.step, self.number, self.workspace = context, step, number, workspace
        self._shell = Shell(context, step, number, workspace)
        self.masked, self.variables = context.secrets.masked, self._shell.variables
        self.log = Log(
            log_path(context.repo.home, context.run_id, step.name, number),
            context.secrets.masker(),
            partial(context.reporter.step_output, step.name),
        )
        self._commit = context.head.candidate
        self.feedback_file = workspace.scratch / "feedback"
        self._out = workspace.out
        #: Why the command's last result in this attempt was not taken. It ends the feedback.
        self.refusal = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Tear down and free the workspace. That may take long, so record the step's end first."""
        try:
            self._shell.tear_down()
        finally:
            self.workspace.leave()
            self.log.close()

    def is_ready(self) -> bool:
        """Tell whether earlier work left the candidate here, and set up as this step needs it."""
        workspace = self.workspace
        return workspace.ready_at == self._commit and self._kept().has_recipe_of(workspace.worktree)

    def check_out(self, *, set_up: bool = True, commit: Oid | None = None) -> None:
        """Make a clean checkout, by default of the candidate, and run `setup` there.

        Raises `StepFailed` if `setup` fails.
        """
        context, workspace, keep = self._context, self.workspace, self._context.plan.keep
        context.supervisors.warm_up()
        self._commit = self.variables["COMMIT"] = commit or context.head.candidate
        kept = self._kept()
        paths = self._check_out(kept, keep)
        if not set_up:  # or later work would take this checkout for one that is set up
            kept.forget(workspace.worktree)
        if not (context.plan.setup and set_up):
            return
        # Without this note, a slow install looks like a slow agent.
        on_what = f", with {some_of(keep)} kept" if kept.are_present else ""
        self._note(f"running the profile's setup{on_what}")
        try:
            self._set_up(context.plan.setup)
        except StepFailed:
            if not kept.are_present:
                raise
            self._note(f"setup failed; trying it without {some_of(keep)}")
            self._check_out(kept, ())
            self._set_up(context.plan.setup)
        kept.note_setup(workspace.worktree, paths)
        if self.step.changes_candidate:
            workspace.left_out += workspace.worktree.extras()

    def _kept(self) -> KeptPaths:
        return KeptPaths(self._context.runs, self._context.state, self.step, self._commit)

    def _check_out(self, kept: KeptPaths, keep: tuple[str, ...]) -> list[str]:
        """Clean the workspace, and return the kept paths that it had."""
        workspace, worktree = self.workspace, self.workspace.worktree
        self._shell.tear_down()  # of a probe, or of a setup that failed
        workspace.check_out(self._commit, keep=keep)
        kept.admit(worktree, worktree.kept)
        workspace.include(self._context.workspaces.included, self._context.secrets.names)
        return worktree.kept

    def _set_up(self, command: str) -> None:
        if failure := self.run(command, role="setup").failure:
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
        """Write fresh story, feedback and input files, and empty the folder of outputs."""
        context, scratch = self._context, self.workspace.scratch
        self.workspace.clear_scratch()
        self._out.mkdir(parents=True)
        (scratch / "in").mkdir()
        (scratch / "story.md").write_bytes(context.story)
        # Tests that run together get nothing from each other, whichever of them ends first.
        for earlier in dropwhile(self.step.runs_beside, context.plan.before(self.step.name)[::-1]):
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
            has_failed_test = any(feedback.step for feedback in given)
            if has_failed_test and (names := left_out_as_ignored(context.repo, context.head)):
                file.write(_IGNORED.format(some_of(names, MOST_NAMED)).encode())
            if self.refusal:
                file.write(f"\n{self.refusal}\n".encode())

    def run(self, command: str, *, stdin: Path | None = None, role: Role = "run") -> Ending:
        context, workspace = self._context, self.workspace
        if stdin is None:
            self.lay_out_files()
        context.session.push_if_urgent()
        if context.plan.teardown:
            workspace.teardown_mark.touch()
        ending = self._shell.run(command, role=role, stdin=stdin, output=self.log.write)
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
        return outputs.store_outputs(self._context.session, self._out, self._context.secrets)

    def _feedback_chunks(self, feedback: Feedback) -> Iterator[bytes]:
        """Yield a failed test's whole output if this machine has it, or else what Git has."""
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
            yield (b"\n" if size_bytes else b"") + feedback.text.encode().rstrip(b"\n") + b"\n"

    def _exited_by_itself(self, feedback: Feedback) -> bool:
        context, name = self._context, feedback.step
        if not (name and context.head.steps[name].test_result):
            return False
        return (read_test_result(context.repo, context.state, name).exit_code or 0) > 0
