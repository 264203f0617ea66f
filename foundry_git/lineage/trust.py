"""Whether this clone may run a shared run's commands. Anyone who can push can write its refs."""

import shlex
from collections.abc import Iterator
from functools import cached_property

from foundry_git.base.errors import Hint, UntrustedPlan
from foundry_git.base.ids import Oid, abbreviates, short
from foundry_git.git.remote import Remote
from foundry_git.git.repo import USUAL_BRANCHES, default_branch_name
from foundry_git.lineage.commits import names_run
from foundry_git.lineage.evidence import why_not_recomputed
from foundry_git.lineage.protected_branches import Policies
from foundry_git.lineage.protected_paths import profile_changes_between
from foundry_git.plan.candidate import rebase_refusal
from foundry_git.plan.kinds.land import land_step, target_branch
from foundry_git.plan.plan import CommandStep, Step
from foundry_git.plan.state import State, resume_command
from foundry_git.runs.local_data import trusted_base
from foundry_git.runs.runs import Runs
from foundry_git.sharing.branches import Branch
from foundry_git.store.ledger import TRUSTED_PLAN


class Trust:
    def __init__(
        self,
        runs: Runs,
        remote: Remote | None,
        *,
        branches: tuple[str, ...] = (),
        plan_digest: str | None = None,
    ) -> None:
        self._runs, self._repo, self._remote = runs, runs.repo, remote
        self._named, self._plan_digest = branches, plan_digest

    @property
    def goes_by_the_default_branch(self) -> bool:
        return not self._named

    def check(self, state: State, steps: tuple[Step, ...]) -> None:
        """Refuse unless the plan, its bases and the commands of `steps` may run here."""
        head = state.head
        if self._remote is None:
            return
        if self._plan_digest and abbreviates(self._plan_digest, head.plan_digest):
            self._runs.ledger.set_flag(head.id, TRUSTED_PLAN, head.plan_digest)
        # A base that is another run's candidate is trusted with that run. The queue and
        # `follow_parent` see to that, and nothing is remembered, since it may never land.
        for base in dict.fromkeys((state.plan_base, *([] if head.waits.parent else [head.base]))):
            flag = trusted_base(head.plan_digest, base)
            if not self._runs.ledger.flag(head.id, flag):
                self._check_base(state, base)
                if base == state.plan_base:
                    self._check_plan(state)
                self._runs.ledger.set_flag(head.id, flag, "checked")
        for step in steps:
            overlaid = isinstance(step, CommandStep) and step.overlaid
            if overlaid and not self.is_own(state) and not self._overlay_is_committed(state):
                accept = f"{resume_command(state)} --trust-plan {head.plan_digest}"
                raise UntrustedPlan(
                    f"step {step.name!r} of run {head.id} comes from an overlay that is not "
                    "committed at its base; it was not run",
                    Hint("read it", f"git foundry plan {head.id}"),
                    Hint("if you accept it", accept),
                )

    def is_own(self, state: State) -> bool:
        return self._runs.ledger.flag(state.head.id, TRUSTED_PLAN) == state.head.plan_digest

    def chose_base(self, state: State, base: Oid) -> None:
        """Trust a base that this clone took from the target branch of a plan that it trusts.

        Whoever sealed a fetched plan chose its target branch, so that one gets the usual check.
        """
        if self.is_own(state):
            flag = trusted_base(state.head.plan_digest, base)
            self._runs.ledger.set_flag(state.head.id, flag, "chosen")

    def signers_commit(self, state: State) -> Oid | None:
        """Return the tip of the branch whose `allowed_signers` counts."""
        names = [branch.name for branch in self._branches]
        if not names and self._remote is None:
            names = [default_branch_name(self._repo) or "main", *USUAL_BRANCHES]
            names.append(target_branch(state.plan) or "main")
        tips = (Branch(self._repo, self._remote, name).tip() for name in names)
        tip = next(filter(None, tips), None)
        # The signers that a run brought do not judge it.
        return state.head.base if tip and self._has_its_settings(tip, state) else tip

    def _has_its_settings(self, tip: Oid, state: State) -> bool:
        """Tell whether `.foundry` at `tip` is still just as this run landed it there."""
        repo, head = self._repo, state.head
        if state.plan.allow_profile_changes is not True or not names_run(repo, head):
            return False
        is_there = repo.is_ancestor(head.candidate, tip)
        return bool(is_there) and not profile_changes_between(repo, head.candidate, tip)

    @cached_property
    def _branches(self) -> list[Branch]:
        """The branches that the user named, or else the remote's default one."""
        repo, remote = self._repo, self._remote
        if self._named or remote is None:
            return [Branch(repo, remote, name) for name in self._named]
        # Not this clone's guess: a CI job's only branch may be anybody's.
        usual = (name for name in USUAL_BRANCHES if remote.fetch_branch(name))
        return [Branch(repo, remote, remote.default_branch() or next(usual, "main"))]

    def _trusted_branches(self) -> Iterator[tuple[Branch, Oid | None]]:
        """Yield each with its tip. Unless the user named some, the default branch may name more."""
        for branch in self._branches:
            yield branch, (tip := branch.tip())
        # The key's default names nothing: on a forge, anyone may create the unused usual branch.
        if not self._named and (policy := Policies(self._repo).at(tip)).names_branches:
            listed = (branch._replace(name=name) for name in policy.branches if name != branch.name)
            yield from ((one, one.tip()) for one in listed)

    def _check_base(self, state: State, base: Oid) -> None:
        if any(branch.holds(base, tip) for branch, tip in self._trusted_branches()):
            return
        head, plan, resume = state.head, state.plan, resume_command(state)
        hints = [Hint("if that commit is yours, push it there, then", resume)]
        if land_step(plan) and not rebase_refusal(state):
            rebase = f"git foundry rebase {head.id} && {resume}"
            hints.insert(0, Hint("if the branch was rewritten", rebase))
        likely = plan.start_branch if base == state.plan_base else target_branch(plan)
        if all(branch.name != likely for branch in self._branches):
            trusting = f"{resume} --trust {shlex.quote(likely or 'BRANCH')}"
            hints.append(Hint("or, if you trust a branch that has it", trusting))
        if head.landing.is_merged:  # too late for a rebase
            hints.append(Hint("or, to give it up", f"git foundry cancel {head.id}"))
        trusted = " or ".join(map(str, self._branches))
        message = f"run {head.id} sits on {short(base)}, which is not on {trusted}"
        raise UntrustedPlan(f"{message}; nothing was run", *hints)

    def _check_plan(self, state: State) -> None:
        if baseline := state.plan.baseline_ref:  # a shallow clone needs the history back to it
            self._check_base(state, baseline)
        if why := why_not_recomputed(self._repo, state, state.plan_base):
            raise UntrustedPlan(
                f"the plan of run {state.head.id} does not follow from the committed profile and "
                f"its overlay ({why}); nothing was run",
                Hint("read it, and find out who pushed it", f"git foundry plan {state.head.id}"),
            )

    def _overlay_is_committed(self, state: State) -> bool:
        listed = self._repo.git.fields("ls-tree", "-r", "-z", "--full-tree", state.plan_base)
        wanted = f" blob {state.head.files.get('overlay.toml')}"
        return any(row.partition("\t")[0].endswith(wanted) for row in listed)
