"""Publish steps make an earlier step's output the next revision of an artifact."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import Annotated

from foundry_git.base.errors import require
from foundry_git.base.ids import Digest, Name, short
from foundry_git.base.text import did_you_mean, some_of
from foundry_git.plan import keys
from foundry_git.plan.head import Head
from foundry_git.plan.keys import Place, StepKeys, checked, key
from foundry_git.plan.kinds.test import Test
from foundry_git.plan.plan import Step
from foundry_git.plan.state import PlanFact, State
from foundry_git.store.events import Event, RevisionLink


class PublishKeys(StepKeys, frozen=True, kw_only=True, tag="publish", rename={"source": "from"}):
    """Publishes an earlier step's output as a revision of an artifact."""

    artifact: Annotated[keys.NameTemplate, key("The artifact's name.", '"wheel"')]
    source: Annotated[
        str,
        checked(keys.check_output, pattern="/"),
        key("The output to publish, as <step>/<file or glob>.", '"build/*.tar.gz"'),
    ]


class Publish(Step, frozen=True):
    artifact: Name = ""
    source: str = ""  # <step>/<file>

    keys = PublishKeys
    acts_outside = True

    @property
    def producer(self) -> str:
        return self.source.partition("/")[0]

    def matches(self, written: Collection[str]) -> list[str]:
        """Return the producer's files that `from` names. An exact name wins over a glob."""
        wanted = self.source.partition("/")[2]
        return [wanted] if wanted in written else [one for one in written if _is_like(one, wanted)]

    def why_no_file(self, written: Collection[str]) -> str | None:
        found, wanted = sorted(self.matches(written)), self.source.partition("/")[2]
        if found[1:]:
            return f"{self.source} matches {len(found)} files ({some_of(found, 10)}), not one"
        wrote = some_of(sorted(written), 10) or "nothing"
        why = f"step {self.producer!r} wrote no {wanted} to $GIT_FOUNDRY_OUT (it wrote: {wrote})"
        return None if found else why

    def check(self, earlier: Sequence[Step], place: Place) -> None:
        producers = [step.name for step in earlier if step.commands()]
        if self.producer not in producers:
            raise place.at("from").refuse(
                self.producer,
                "is not an earlier work, test or effect step",
                f'{did_you_mean(self.producer, producers)}write "<step>/<file>", for a file that a '
                "step above this one writes into $GIT_FOUNDRY_OUT",
            )
        for other in earlier:
            if isinstance(other, Test) and other.name == self.producer and other.paths:
                raise place.at("from").invalid(
                    f"step {other.name!r} has paths, so it may be skipped and build nothing",
                    f"remove paths from {other.name!r}, or build in a step of its own",
                )
            if isinstance(other, Publish) and other.artifact == self.artifact:
                raise place.at("artifact").invalid(
                    f"step {other.name!r} already publishes {self.artifact!r}",
                    "give each publish step its own artifact",
                )

    def candidate_changed(self, head: Head) -> None:
        """Keep the revision, which stays that of the tree which it was made for."""

    def is_repeatable(self) -> bool:
        return True  # it is a compare-and-set

    def completed(self, head: Head, revision: RevisionLink | None) -> None:
        named = revision is None or (revision.kind, revision.name) == ("artifact", self.artifact)
        require(named, "the step does not publish that artifact")
        done = head.steps[self.name]
        done.revision, done.made_for = revision, head.steps[self.producer].made_for

    def action(self, head: Head, earlier: Sequence[Step]) -> str:
        there = " on the remote" if head.remote else ""
        before = head.steps[self.name].predecessor
        after = f", after revision {short(before)}" if before else ""
        return f"publishes {self.source} as artifact {self.artifact}{there}{after}"

    def caption(self, head: Head, outcome: str) -> tuple[str, str]:
        link = head.steps[self.name].revision
        return f"Artifact {self.artifact}", f"revision {short(link.digest)}" if link else outcome


def _is_like(path: str, glob: str) -> bool:
    """Match as a shell does: `*` stays within a name, and `**` stands for any number of names."""
    names, reached = path.split("/"), {0}
    for part in glob.split("/"):
        if part == "**" and reached:
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(names) and fnmatchcase(names[at], part)}
    return len(names) in reached


class PredecessorSet(PlanFact, frozen=True):
    type = "predecessor.set"
    may_seal = True
    artifact: Name
    predecessor: Digest | None

    def apply(self, state: State, event: Event) -> None:
        steps = [s.name for s in state.plan.steps_of(Publish) if s.artifact == self.artifact]
        require(steps, "the plan has no such artifact")
        require(state.head.reserved.keys().isdisjoint(steps), "its publication is in doubt")
        state.head.steps[steps[0]].predecessor = self.predecessor
