"""What must hold, judged from plain Git, the steps' own log, and what the people in a history did.

Foundry is asked only for the claims that are on trial: those of `verify`, `attest` and `fsck`.
"""

import re
from collections import Counter, defaultdict

from foundry_git import Store
from foundry_git.base.errors import NotFound
from tests.stateful import profiles
from tests.stateful.environments import VERBS, Environments, Note
from tests.stateful.evidence import Evidence, read_change
from tests.stateful.violation import require

MARKS = ("<<<<<<<", "=======", ">>>>>>>")
_STORY = r"-(s\d+)-"  # in a line


class Oracle:
    def __init__(self, folder):
        self.folder, self._read_bytes, self._lines = folder, 0, {}
        self.inherited = []  # a run, and who made a kept file that its test found
        self.finished = defaultdict(set)  # by run: its own lines, which it must not lose
        self.removed = defaultdict(set)  # by story: lines that its steps took out
        self.stories = {}  # by run
        self.evidence, self.environments, self.counts = Evidence(), Environments(), Counter()
        self.parents = {}  # by fork
        self.first_saw = {}  # (run, step): the lines that were there when it first began
        self.asking = set()  # runs whose question has no answer
        self.messages = {}  # by run: the commit message that a person gave it
        self.flavours = defaultdict(lambda: "x")  # by run, if its profile has that parameter
        self.seen_flavours = {}  # by run: the one value that its steps have seen
        self.stamped = set()
        self.signs_landings = False
        self.tokens, self.tokens_of_killed = Counter(), Counter()  # by run, as its agents printed
        self.acted = []  # (run, step), in that order, less those undone. An undo is "STEP:undo"
        self.unscripted = set()  # stories with work that regenerating would lose
        self.may_repeat = set()  # (run, step), on a person's word
        self.repeating_forks = set()  # those made with --repeat-effects
        self.shipped = []  # not yet judged: (run, the tree it was built from, the run's tree)
        self.landed = {}  # by run: the tree
        self.landed_lines = set()
        self.conflicts = set()  # the marked contents that steps have met
        self.disputed = defaultdict(set)  # by story: the lines that it has seen beside marks
        self.on_main = set()  # each commit that has ever been
        self.pushes = []  # not yet judged: (repository, commit), by a person during a command

    def lines(self, repo, commit):
        if commit not in self._lines:
            text = repo.git("grep", "-h", "", commit, "--", "*.txt")
            self._lines[commit] = frozenset(line.split()[0] for line in text.splitlines() if line)
        return self._lines[commit]

    def change(self, repo, base, commit):
        return read_change(repo, base, commit, self.lines)

    def read_log(self, *, acknowledged, ahead):
        """A command that was killed promised nothing: its work counts once a later step sees it.

        With `ahead`, a step may see the lines of a fork that is ahead of its run in the queue.
        """
        data = (self.folder / "log").read_bytes()[self._read_bytes :]
        self._read_bytes += len(data)
        for entry in data.decode().splitlines():
            run, story, step, verb, *words = entry.split()
            self.stories[run], step = story, step.removesuffix(":undo")
            if acknowledged and (verb == "added" or (verb == "saw" and not ahead)):
                self.finished[run] |= {word for word in words if f"-{story}-" in word}
            if verb == "saw":
                self.first_saw.setdefault((run, step), set(words))
            if verb == "saw" and MARKS[0] in words:
                self.conflicts.add((run, *words))
                self.disputed[story] |= set(words)
            elif verb == "removed":
                self.remove(run, set(words))
            elif verb == "asked" and acknowledged:
                self.asking.add(run)
            elif verb == "shipped":
                self.shipped.append((run, *words))
            elif verb in ("flavour", "shipped-flavour"):
                self._check_flavour(run, step, *words)
            elif verb == "stamped":
                require(self.flavours[run] == "y", "a step that was left out ran", run)
                self.stamped.add(run)
            elif verb == "passed":
                test, tree, *lines = words
                self.evidence.passed[test, tree] = set(lines)
                self._check_kept(run, set(lines), f"the tree that {step} passed")
            elif verb == "inherited":
                self.inherited += [(run, maker) for maker in words if maker != run]
            elif verb == "used":
                (self.tokens if acknowledged else self.tokens_of_killed)[run] += int(words[0])
            elif verb == "retried":
                self.counts["retries of work"] += 1
            elif verb == "had":
                self._check_secret(step, *words)
            elif verb == "flaked":
                self.evidence.flaked.add(tuple(words))
            elif verb == "pushed":
                self.pushes.append(words)
            elif verb == "on-main":
                self.on_main |= set(words)
            elif verb == "acted":
                self.act(run, step, words)
            elif verb == "undid":
                self._undo(run, step)
            elif verb in VERBS:
                note = Note(run, step, verb, int(words[0]), *words[1:3], words[3:])
                self.environments.notes.append(note)

    def _check_flavour(self, run, step, value):
        """What a step sees, or ships, has the run's own value: no shell's, and no parent's."""
        is_right = value == self.seen_flavours.setdefault(run, value)
        is_right &= value in ("none", self.flavours[run])
        require(is_right, "wrong parameter", f"{step} of {run} had {value}")

    def _check_secret(self, step, name):
        is_listed = name == "SHIPPING" and profiles.KINDS[step] == "effect"
        require(is_listed or name == "SERVICE_TOKEN", "secret not withheld", f"{step} had {name}")
        self.counts["steps that had a secret"] += 1

    def check_end(self, run, steps):
        for step in self.environments.owed_undos(run, steps):
            require(not self._is_done(run.id, step), "not undone", f"{step} of {run.id}")
        self.counts["runs undone"] += run.status == "undone"
        least, tokens = self.tokens[run.id], run.usage.input_tokens
        is_right = least <= (tokens or 0) <= least + self.tokens_of_killed[run.id] and tokens != 0
        require(is_right, "wrong usage", f"{run.id} has {tokens} tokens, and printed {least}")
        self.counts["usages added up"] += bool(least)
        if run.status == "succeeded" and run.params:
            require(run.params == {"flavour": self.flavours[run.id]}, "wrong parameter", run.id)
            require(run.params["flavour"] == "x" or run.id in self.stamped, "step left out", run.id)
            self.counts["landings with a parameter"] += run.id in self.landed

    def remove(self, run, lines):
        self.finished[run] -= lines
        self.removed[self.stories[run]] |= lines

    def act(self, run, step, commits=None):
        """A run and its forks have one story, and do each effect once between them.

        `commits` are the candidate that it acted on, and that one's parent.
        """
        is_accepted = commits is None or not self.on_main.isdisjoint(commits)
        require(is_accepted, "shipped from a base that has not landed", f"{step} of {run}")
        for other in (other for other, done in self.acted if done == step):
            allowed = self.stories[other] != self.stories[run]
            allowed |= bool({(run, step), (other, step)} & self.may_repeat)
            allowed |= other != run and bool({run, other} & self.repeating_forks)
            require(allowed, "effect repeated", f"{run} did {step} after {other}")
        self.acted.append((run, step))
        self.may_repeat.discard((run, step))

    def _is_done(self, run, step):
        """A person who has said that it did not happen is believed."""
        return (run, step) in self.acted and (run, step) not in self.may_repeat

    def _undo(self, run, step):
        """A fork may undo what its parent did. Only a person's word has an undo done again."""
        key, what = f"{step}:undo", f"{run} undid {step}"
        ours = [pair for pair in self.acted if self.stories[pair[0]] == self.stories[run]]
        doers = [other for other, done in ours if done == step]
        was_undone = any(done == key for _, done in ours)
        kind = "undo repeated" if was_undone else "undid what did not happen"
        require(doers or (was_undone and (run, key) in self.may_repeat), kind, what)
        is_early = step == "migrate" and self._is_done(run, "deploy")
        require(not is_early, "undone in the wrong order", what)
        undone = run if run in doers or not doers else doers[-1], step
        self.acted = [*(pair for pair in self.acted if pair != undone), (run, key)]
        self.may_repeat.discard((run, key))
        self.counts["undos"] += 1

    def fork(self, parent, run, again):
        """The fork owes all that its parent did, up to when a work step in `again` first began."""
        self.parents[run], self.stories[run] = parent, self.stories[parent]
        self.finished[run] = set(self.finished[parent])
        self.messages[run] = self.messages.get(parent)
        while parent:
            for step in again:
                if profiles.KINDS.get(step) == "work" and (parent, step) in self.first_saw:
                    self.finished[run] &= self.first_saw[parent, step]
            parent = self.parents.get(parent)

    def check_shipments(self):
        """A run that had nothing left to land ships for the tree that it stands on."""
        while self.shipped:
            run, source, tree = self.shipped.pop()
            tree = self.landed.get(run, tree)
            require(source == tree, "wrong build shipped", f"{run} shipped {source} for {tree}")

    def _check_kept(self, run, lines, where):
        # Lines that have landed, by this run or by a fork, are main's: others may remove them.
        lost = set() if run in self.landed else self.finished[run] - lines - self.landed_lines
        require(not lost, "work lost", f"{where} lacks these lines of {run}: {sorted(lost)}")

    def check_landing(self, repo, commit, old_tip):
        """Main has moved by one commit, and no person moved it. Returns the run that did."""
        run, change = self.check_commit(repo, commit, old_tip)
        earlier = repo.git("log", "--format=%h", f"--grep=^Foundry-Run: {run}$", old_tip)
        require(not earlier, "landed twice", f"{run} as {earlier} and {commit}")
        self.landed[run] = change.trees[1]
        self.landed_lines |= change.after - change.before
        self.on_main.add(commit)
        return run

    def check_pull_request(self, repo, commit):
        """A run's own branch has moved. It is held to all that a landing is."""
        base = repo.git("rev-parse", f"{commit}~")
        if commit not in self.on_main:  # or the run has nothing left to land
            is_merged = not repo.git("rev-list", "-1", base, "^main")  # as a second parent
            has_landed = base in self.on_main or is_merged
            require(has_landed, "shipped from a base that has not landed", commit)
            self.check_commit(repo, commit, base)

    def check_merge(self, repo, run, commit, *, is_empty):
        """The run has succeeded, and says that a forge merged it as that commit."""
        require(commit in self.on_main, "succeeded unmerged", run)
        added = self.lines(repo, commit) - self.lines(repo, f"{commit}~")
        if added & self.finished[run] and not is_empty:  # else the commit is another run's
            self.counts += self.evidence.check(repo, run, self.change(repo, f"{commit}~", commit))
        self._check_kept(run, self.lines(repo, commit), "the merged tree")

    def check_commit(self, repo, commit, base):
        parents, body = repo.git("show", "-s", "--format=%P%n%B", commit).split("\n", 1)
        require(parents == base, "main overwritten", f"{commit} is not a child of {base}")
        named = re.search(r"^Foundry-Run: (\S+)", body, re.MULTILINE)
        require(named and named[1] in self.stories, "landed by no run", commit)
        run, change = named[1], self.change(repo, base, commit)
        story, lines = self.stories[run], change.after

        require(lines.isdisjoint(MARKS), "marks landed", run)
        self._check_kept(run, lines, "the landed tree")
        lost = change.before - lines - self.removed[story]
        require(not lost, "work lost", f"{run} landed without main's lines {sorted(lost)}")
        self._check_own(run, lines - change.before)
        unfinished = [line for line in lines if line.startswith("half-done-")]
        require(not unfinished, "unfinished work landed", f"{run}: {unfinished}")
        protected = repo.git("ls-tree", commit, profiles.PROTECTED)
        require(not protected, "protected path landed", run)
        require(run not in self.asking, "landed unanswered", run)
        require(body.startswith(self.messages.get(run) or ""), "message lost", f"{run}: {body}")
        if self.signs_landings:
            require("\ngpgsig" in repo.git("cat-file", "commit", commit), "commit unsigned", run)
        if any(step.get("signoff") for step in change.steps):
            require(body.count("\nSigned-off-by: ") == 1, "not signed off once", f"{run}: {body}")
        if "regenerate = true" in change.profile and story not in self.unscripted:
            self._check_regenerated(repo, run, commit, change)
        self.counts += self.evidence.check(repo, run, change)
        return run, change

    def _check_regenerated(self, repo, run, commit, change):
        """Its changelog is what the script writes on the base that it has landed on."""
        before, after = (repo.git("show", f"{t}:changelog", check=False) for t in change.trees)
        is_fresh = after.split() == [*before.split(), change.trees[0]]
        require(is_fresh, "stale work landed", f"{run} as {commit}")
        self.counts["landings of generated work"] += 1

    def _check_own(self, run, added):
        """Another story's line may come along only out of a conflict, with marks or without."""
        story = self.stories[run]
        touched = {story, *re.findall(_STORY, " ".join(self.removed[story]))}
        lines = added - self.disputed[story]
        theirs = [line for line in lines if not touched.issuperset(re.findall(_STORY, line))]
        require(not theirs, "another run's work landed", f"{run}: {theirs}")

    def check_claims(self, repo, run, commit, remote):
        """`verify` accepts a landed commit, and what it and `attest` list was built from it."""
        with Store.open(repo.path) as store:
            (finding,) = store.verify(commit, remote=remote).commits
            require(finding.verdict == "verified", "landed unverified", f"{run}: {finding}")
            tree = repo.git("rev-parse", f"{commit}^{{tree}}")
            for artifact in finding.chain.artifacts:
                path = self.folder / "artifact"
                store.get_artifact(artifact.name, path, revision=artifact.digest, remote=remote)
                source = path.read_text().strip()
                require(source == tree, "wrong artifact", f"verify lists for {run} one of {source}")
            # Of two clones that raced, this may be the one that never fetched the run.
            try:
                if store.get_run(run).status != "succeeded":
                    return
            except NotFound:
                return
            subject, *artifacts = store.attest(run, remote=remote)["subject"]
        tree = repo.git("rev-parse", subject["digest"]["gitCommit"] + "^{tree}")
        for artifact in artifacts:
            source = repo.git("cat-file", "blob", artifact["digest"]["gitBlob"])
            require(source == tree, "wrong artifact", f"attest lists for {run} one of {source}")
