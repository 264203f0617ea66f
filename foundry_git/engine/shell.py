"""How a step's commands are started: their variables, their sandbox, and the teardown after."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Literal

from foundry_git.base.errors import FoundryError
from foundry_git.base.ids import short
from foundry_git.engine.context import Context
from foundry_git.engine.supervisor_client import Ending, Supervisors
from foundry_git.git.command import outside_environment
from foundry_git.plan.kinds.land import target_branch
from foundry_git.plan.params import PARAM_PREFIX
from foundry_git.plan.step import INSIDE_VARIABLE, CommandStep
from foundry_git.workspace import bubblewrap
from foundry_git.workspace.outside_paths import python_variables
from foundry_git.workspace.workspace import Workspace

_LONGEST_TEARDOWN_S = 600.0
_SAID_BYTES = 2000
# The file shows that the sandbox was made: bubblewrap's own failure is exit status 1 too.
_IN_SANDBOX = ': > "$0" && exec "$@"'
_ASKED_FOR_A_TERMINAL = re.compile(
    rb"/dev/tty|device is not a TTY|terminal (prompts disabled|is required)|no tty present"
    rb"|Inappropriate ioctl for device|could not read (Username|Password)|code EOTP"
    rb"|EOF when reading a line|GetPassWarning"
)
_WITHOUT_A_TERMINAL = "give it a token in `secrets`, or run it with `git foundry once`"

#: Only `run` and `probe` are the step's own. The others get no secret, and always have the network.
Role = Literal["run", "probe", "setup", "teardown"]


class Shell:
    """Starts the commands of one attempt of one step."""

    def __init__(
        self, context: Context, step: CommandStep, number: int, workspace: Workspace
    ) -> None:
        self._context, self._step, self._workspace = context, step, workspace
        self.isolation = context.plan.isolation_of(step)
        #: More variables for the command, without their prefix.
        self.variables: dict[str, object] = {"ATTEMPT": number, "COMMIT": context.head.candidate}

    def run(
        self,
        command: str,
        *,
        role: Role,
        stdin: Path | None = None,
        output: Callable[[bytes], None],
    ) -> Ending:
        supervisors, timeout_s = self._context.supervisors, self._step.timeout_s
        return self._run(supervisors, command, role, stdin, output, timeout_s)

    def tear_down(self) -> None:
        """Run the teardown if one is due. It needs no lease, so it follows a cancel too."""
        context, workspace, said = self._context, self._workspace, bytearray()
        if not workspace.teardown_mark.exists():
            return
        workspace.ready_at = None
        if context.plan.teardown and workspace.path.is_dir():
            timeout_s = min(self._step.timeout_s, _LONGEST_TEARDOWN_S)
            with closing(Supervisors(context.session, is_leased=False)) as own:
                try:
                    workspace.scratch.mkdir(exist_ok=True)
                    ending = self._run(
                        own, context.plan.teardown, "teardown", None, _tail(said), timeout_s
                    )
                    failure = ending.failure
                except (FoundryError, OSError) as error:
                    failure = str(error)
            if failure:
                words = (
                    context.secrets.masked(said.decode(errors="replace")).strip().split("\n")[-1]
                )
                context.reporter.warning(
                    f"the teardown after {self._step.name!r} failed: {failure}"
                    + (f" ({words})" if words else "")
                )
        workspace.teardown_mark.unlink(missing_ok=True)

    def _run(
        self,
        supervisors: Supervisors,
        command: str,
        role: Role,
        stdin: Path | None,
        output: Callable[[bytes], None],
        timeout_s: float,
    ) -> Ending:
        workspace, step, said = self._workspace, self._step, bytearray()
        is_the_steps_own = role in ("run", "probe")
        # A probe answers with its exit status, and a teardown should get as far as it can.
        shell = words = ["/bin/sh", "-ec" if role in ("run", "setup") else "-c", command, "sh"]
        env: Mapping[str, str] = self._environment(with_secrets=is_the_steps_own)
        started = workspace.scratch / f"started-{os.urandom(8).hex()}"
        if self.isolation == "sandbox":
            from foundry_git.workspace import sandbox

            mounts = sandbox.mounts_for(self._context.workspaces, self._context.plan, workspace)
            has_network = step.has_network() or not is_the_steps_own
            words = bubblewrap.command(mounts, workspace.path, has_network=has_network)
            words += ["/bin/sh", "-c", _IN_SANDBOX, str(started), *shell]
            env = sandbox.environment_for(self._context.workspaces, env, {*step.env, *step.secrets})
        keep = _tail(said)

        def relay(data: bytes) -> None:
            keep(data)
            output(data)

        try:
            ending = supervisors.run(
                words,
                cwd=workspace.path,
                env=env,
                stdin=stdin,
                timeout_s=timeout_s,
                output=relay,
                may_detach=role == "run" and step.acts_outside,
            )
        finally:
            workspace.worktree.reclaim_folders()
        is_bubblewraps = self.isolation == "sandbox" and said.startswith(b"bwrap: ")
        if is_bubblewraps and ending.exit_code == 1 and not os.path.lexists(started):
            raise bubblewrap.unavailable(
                said.decode(errors="replace"),
                "check that path, and the profile's writable and hide, then resume the run",
            )
        if ending.failure and _ASKED_FOR_A_TERMINAL.search(said):
            why = "it seems to have wanted a terminal, which no step has"
            self._context.reporter.warning(f"{step.name}: {why}; {_WITHOUT_A_TERMINAL}")
            return ending._replace(failure=f"{ending.failure}; {why}")
        return ending

    def _environment(self, *, with_secrets: bool) -> dict[str, str]:
        context, step, workspace = self._context, self._step, self._workspace
        repo, head, scratch = context.repo, context.head, workspace.scratch
        effect_key = f"{head.id}-{step.name}-{short(head.origin)}"
        ours: dict[str, object] = {
            "RUN": head.id,
            "STEP": step.name,
            "BASE": head.base,
            "BRANCH": target_branch(context.plan) or context.plan.start_branch,
            "CHECKOUT": repo.checkout,
            "ISOLATION": self.isolation,
            "PORT": workspace.port,
            "STORY": scratch / "story.md",
            "FEEDBACK": scratch / "feedback",
            "OUT": workspace.out,
            "IN": scratch / "in",
            "EFFECT_KEY": effect_key if step.acts_outside else None,
            "MESSAGE": None,
            "QUESTION": None,
        }
        ours = {f"GIT_FOUNDRY_{name}": value for name, value in (ours | self.variables).items()}
        # This controller may itself be a step of some run.
        hidden = {*ours, *context.secrets.names - set(step.secrets if with_secrets else ())}
        env = {name: value for name, value in outside_environment().items() if name not in hidden}
        env = {name: value for name, value in env.items() if not name.startswith(PARAM_PREFIX)}
        env |= workspace.worktree.variables
        env |= {**step.env, **context.plan.variables_for(step), "PWD": str(workspace.path)}
        env |= python_variables(repo, workspace.path, env)
        if not step.acts_outside:
            inside = [os.environ.get(INSIDE_VARIABLE), repo.common_dir]
            inside += [] if self.isolation == "none" else [workspace.path / ".git"]
            env[INSIDE_VARIABLE] = "\n".join(map(str, filter(None, inside)))
        return env | {name: str(value) for name, value in ours.items() if value is not None}


def _tail(kept: bytearray) -> Callable[[bytes], None]:
    def keep(data: bytes) -> None:
        kept[:] = (kept + data[-_SAID_BYTES:])[-_SAID_BYTES:]

    return keep
