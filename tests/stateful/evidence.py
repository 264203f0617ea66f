"""Whether a commit has the tests and approvals that the profile of its parent asks for."""

import tomllib
from collections import Counter, defaultdict
from itertools import takewhile
from typing import NamedTuple

from tests.stateful import profiles
from tests.stateful.violation import require


class Change(NamedTuple):
    """A commit on its base."""

    trees: tuple  # the base's, and its own
    profile: str  # the base's
    before: frozenset
    after: frozenset

    @property
    def steps(self):
        return tomllib.loads(self.profile)["profiles"]["default"]["steps"]

    def is_carried_to(self, other):
        """Whether `other` takes out and adds the same lines, but for what its base has done."""
        removed, added = self.before - self.after, self.after - self.before
        return other.profile == self.profile and other.after == (other.before - removed) | added


class Evidence:
    def __init__(self):
        self.passed = {}  # (test, tree): the lines that the test had before it
        self.flaked = set()  # (test, tree)
        self.approved = defaultdict(dict)  # by run and step, then by change: who signed it

    def check(self, repo, run, change):
        """Returns a count of the ways in which the run was spared."""
        spared = Counter()
        for step in takewhile(lambda step: step["kind"] != "land", change.steps):
            if step["kind"] == "test":
                spared.update(self._check_test(repo, run, change, step))
            elif step.get("covers") == "outputs":
                require(self.approved[run, step["name"]], "landed with its plan unapproved", run)
            elif step["kind"] == "checkpoint":
                spared.update(self._check_approval(run, change, step))
        return spared

    def _check_test(self, repo, run, change, step):
        test, tree = step["run"].splitlines()[0].split()[-1], change.trees[1]
        if self.passed.get((test, tree)) == change.after:
            is_retried = step.get("retries") and (test, tree) in self.flaked
            return ["landings after a retry"] if is_retried else []
        files = set(repo.git("diff", "--name-only", *change.trees).split())
        is_skipped = "paths" in step and files and files.isdisjoint(step["paths"])
        require(is_skipped, "landed untested", f"main's {test} never passed on {run}'s tree")
        return ["skipped tests"]

    def _check_approval(self, run, change, step):
        approved = self.approved[run, step["name"]]
        seen = [one["name"] for one in takewhile(lambda one: one != step, change.steps)]
        carries = step.get("carry") and "build" not in seen  # its output differs for each tree
        fitting = [o for o in approved if o == change or (carries and o.is_carried_to(change))]
        require(fitting, "landed unapproved", run)
        needed = step.get("approvals", 1) if step.get("signed") else 0
        whole = [one for one in fitting if len(approved[one]) >= needed]
        require(whole, "landed unsigned", f"{run} needs {needed} people")
        return ["carried landings"] * (change not in whole) + ["landings signed by two"] * (
            needed > 1
        )


def read_change(repo, base, commit, lines):
    trees = tuple(repo.git("rev-parse", f"{base}^{{tree}}", f"{commit}^{{tree}}").split())
    profile = repo.git("show", f"{base}:{profiles.PATH}")
    return Change(trees, profile, lines(repo, base), lines(repo, commit))
