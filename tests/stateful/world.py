"""One history's repositories and runs. Every command goes through here, and so past the oracle."""

import tomllib
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from foundry_git import Run, Store
from tests.helpers import Project
from tests.stateful import clock, commands, forge, profiles
from tests.stateful.belongings import Belongings
from tests.stateful.cold_runs import ColdRuns
from tests.stateful.environments import ENDS
from tests.stateful.hand_edits import Edit
from tests.stateful.leaks import Leaks
from tests.stateful.oracle import MARKS, Oracle
from tests.stateful.repositories import CLONES, fresh_copy, principal
from tests.stateful.violation import require

#: What to count, by the words with which `land` reports it.
_NOTES = {"tests ahead": "testing ahead", "step-outs": "steps out"}
_NOTES_OF_ANY = {"reviews taken": "asks for changes", "pushes taken in": "took in"}


def _value(flag, flags):
    return flags[flags.index(flag) + 1]


@dataclass
class Known:
    """A run, as it was last seen."""

    run: Run
    seen_in: str
    home: str  # the clone that made it


class World:
    """People edit main in clone a, which alone has unshared runs. Clone b uses only the remote."""

    def __init__(self, root):
        self.folder = fresh_copy(root)
        self.repos = {name: Project(self.folder / name) for name in (*CLONES, "origin")}
        self.oracle = Oracle(self.folder)
        self.has_hazards, self.belongings = False, Belongings(self.repos["a"])
        self._leaks, self._cold_runs = Leaks(), ColdRuns(self.folder)
        self.runs = {}
        self.landings = {}  # by run: the commit, the clone that landed it, and the remote
        self.pull_requests = {}  # by run: the repository with its branch, and that one's tip
        self.reviews = defaultdict(list)  # by run: the id of each review on its pull request
        self.pushed_lines = defaultdict(set)  # by run: what teammates have added to its branch
        self.stacked = set()  # the runs that began on work which had not landed
        self.profile_keys = {}
        self.failpoint = None  # for the next command
        self.signer = None  # of the next approval; by default, someone who has not signed
        self.approvals, self.has_second_thoughts = {}, False  # by run: the last request approved
        self.has_workers = False
        self.starts = {}  # by run: the clone, and the command without its parameter
        self.is_team, self.keys = False, set()
        #: Runs that were archived or forgotten move from `runs` to `gone`.
        self.is_tidy, self.gone, self.forgotten = False, {}, set()
        self.counts, self.transcript = Counter(), []
        self.checkouts = {}  # (run, clone): the last one made
        self.started = self.forked = self.edits = 0
        self._agreed = self.tip("a")
        self._tips = dict.fromkeys(("a", "origin"), self._agreed)
        self._unchecked, self._branches, self._steps = set(), set(), {}
        clock.set_hour(self.folder, 0)

    def open_runs(self):
        return [known.run for known in self.runs.values() if known.run.status not in ENDS]

    def steps_of(self, name):
        """The run's steps, as the profile that it was sealed with has them."""
        if name not in self._steps:
            known = (self.runs | self.gone)[name]
            text = self.repos[known.seen_in].git("show", f"{known.run.sealed_base}:{profiles.PATH}")
            steps = tomllib.loads(text)["profiles"]["default"]["steps"]
            names = [step.name for step in known.run.steps]
            self._steps[name] = [step for step in steps if step["name"] in names]
        return self._steps[name]

    def tip(self, name):
        repo = self.repos[name]
        loose = repo.path / ("" if name == "origin" else ".git") / "refs/heads/main"
        return loose.read_text().strip() if loose.exists() else repo.git("rev-parse", "main")

    def can_edit(self, clone="a"):
        """A landing that was cut short keeps the checkout locked until it is resumed."""
        locks = ("index.lock", "HEAD.lock", "refs/heads/main.lock", "reftable/tables.list.lock")
        return not any((self.folder / clone / ".git" / lock).exists() for lock in locks)

    def sync(self):
        """A person pushes or pulls main. If both have moved, the remote's wins."""
        clone, ours, theirs = self.repos["a"], self.tip("a"), self.tip("origin")
        if ours != theirs and self.can_edit():
            if theirs == self._agreed:
                clone.git("push", "-q", "--force", "origin", "main")
            else:
                self.pull("a")
                ours = theirs
            theirs = ours
        if ours == theirs:
            self._agreed = ours
        self._tips = {"a": ours, "origin": theirs}
        self.oracle.on_main |= {ours, theirs}

    def pull(self, name):
        self.repos[name].git("fetch", "-q", "origin")
        if name == "a":
            self.belongings.make_way_for("origin/main")
        self.repos[name].git("reset", "-q", "--hard", "origin/main")

    def naming_origin(self, clone):
        """The flag, unless that clone has the team's key."""
        path = self.folder / clone / ".foundry/profiles.toml"
        return [] if path.exists() and "\nshared = " in path.read_text() else ["--remote", "origin"]

    def foundry(self, clone, *args):
        return self.at_once([clone], *args)[0]

    def at_once(self, clones, *args):
        """The same command in each of these clones."""
        return self.race(*((clone, args) for clone in clones))

    def race(self, *calls):
        """Commands at the same time, each as (clone, words). Only the first may be killed."""
        (folder, args), *others = [(self.repos[clone].path, words) for clone, words in calls]
        failpoint, self.failpoint = self.failpoint, None
        before = {name: known.run for name, known in self.runs.items()}
        if "--out-of-order" in args:
            self.oracle.environments.asked.add(args[1])
        if failpoint or others:
            waits = [commands.start(folder, args, failpoint)]
            waits += [commands.start(*other) for other in others]
            outcomes = [wait() for wait in waits]
        else:
            outcomes = [commands.run(folder, args)]
        self.belongings.check()
        for call, outcome in zip(calls, outcomes, strict=True):
            self._hear(*call, outcome)
        is_killed, is_queue = outcomes[0].code == "killed", _is_for_many(args)
        self.oracle.read_log(acknowledged=not is_killed, ahead=is_queue)
        self._judge([clone for clone, _ in calls], before, is_queue=is_queue, is_killed=is_killed)
        return outcomes

    def _hear(self, clone, args, outcome):
        said = f"{outcome.code} {outcome.message}".strip().splitlines()[0]
        if isinstance(outcome.result, dict):
            said = " ".join(filter(None, (said, outcome.result.get("why"))))
        self.transcript.append(f"    {clone}$ git foundry {' '.join(args)} -> {said}")
        self.counts["kills that fired"] += outcome.code == "killed"
        self.counts.update({what: outcome.notes.count(it) for what, it in _NOTES_OF_ANY.items()})
        errors = [(outcome.code, outcome.message)]
        if _is_for_many(args):
            self.counts.update({what: outcome.notes.count(words) for what, words in _NOTES.items()})
            for one in outcome.result or ():
                error = one.get("error", {})
                errors.append((error.get("code"), error.get("message")))
                said = one.get("status"), one.get("needs"), *errors[-1]
                self.transcript.append(f"      {one['id']}: {' '.join(filter(None, said))}")
        for code, message in errors:
            require(code != "INTERNAL", "internal error", message)
            require(code != "INTEGRITY", "damage reported", message)
            if code == "CHECKOUT_DIRTY":
                self.counts["folders in the way"] += self.belongings.make_way(message)

    def _judge(self, clones, before, *, is_queue, is_killed):
        self._unchecked |= set(clones)
        ended = {run: clone for clone in clones for run in self._look(clone)}
        if self.has_hazards:
            self._check_hazards(clones)
        landed = self._find_landings(clones, by_queue=is_queue)
        self._find_pull_requests()
        self._judge_publications(clones)
        self.oracle.check_shipments()
        self._check_kept_paths()
        every = self.runs | self.gone
        self.oracle.environments.judge(before, every, self.steps_of, was_killed=is_killed)
        self.sync()
        for run in ended:
            self.oracle.check_end(self.runs[run].run, self.steps_of(run))
        for run in ended.keys() & self.pull_requests.keys():
            self._check_merge(self.runs[run].run, ended[run])
        for run in landed | (ended.keys() & self.landings.keys()):
            self.check_claims(run, ended.get(run))

    def _check_hazards(self, clones):
        self.counts["objects searched"] += self._leaks.check(self.repos["origin"])
        for known in (known for known in self.runs.values() if known.seen_in in clones):
            repo = self.repos[known.seen_in]
            self.counts["passes repeated cold"] += self._cold_runs.check(repo, known.run)

    def _check_kept_paths(self):
        while self.oracle.inherited:
            run, maker = self.oracle.inherited.pop()
            known = (self.runs | self.gone).get(maker)
            steps = known.run.steps if known else ()
            has_landed = maker in self.landings or any(
                step.name == "land" and step.status != "pending" for step in steps
            )
            require(has_landed, "a test found what was left", f"{run} found that of {maker}")
            self.counts["warm tests"] += 1

    def decide(self, clone, verb, name, *flags):
        """A command that may carry a person's word, which the oracle is told of."""
        if verb == "resolve" and "--retry" in flags:
            keys = self.runs[name].run.in_doubt if "--all" in flags else flags[:1]
            self.oracle.may_repeat |= {(name, key) for key in keys}
        telling = {
            "approve": self._answer,
            "reject": self._answer,
            "withdraw": lambda clone, _, *args: self.foundry(clone, "reject", *args),
            "reply": self._reply,
            "checkout": self._check_out,
            "amend": self._amend,
            "fork": self._fork,
        }
        return telling.get(verb, self.foundry)(clone, verb, name, *flags)

    def _answer(self, clone, verb, name, *flags):
        """An approval may go on to land, so tell first."""
        known = self.runs[name]
        request, repo = known.run.request, self.repos[known.seen_in]
        change = self.oracle.change(repo, known.run.base, known.run.candidate)
        approved = self.oracle.evidence.approved[name, request.step]
        before = dict(approved)
        if verb == "approve":
            signers = {self._choose_signer(clone, request)} if "--sign" in flags else set()
            approved[change] = approved.get(change, set()) | signers
            self.approvals[name] = request
        self.signer = None
        outcome = self.foundry(clone, verb, name, *flags)
        if outcome.code != "killed" and known.run.request == request:  # it was refused
            self.oracle.evidence.approved[name, request.step] = before
        elif verb == "reject" and outcome.code == "ok":
            approved.pop(change, None)
        return outcome

    def _choose_signer(self, clone, request):
        if request.approvals == 1:
            return "a"
        due = [person for person in CLONES if principal(person) not in request.signed_by]
        person = self.signer or due[0]
        self.repos[clone].git("config", "foundry.signingKey", self.folder.parent / f"key-{person}")
        return person

    def _reply(self, clone, verb, name, *flags):
        self.oracle.asking.discard(name)
        outcome = self.foundry(clone, verb, name, *flags)
        self.counts["replies"] += outcome.code == "ok"
        return outcome

    def _check_out(self, clone, verb, name, *flags):
        """The person never keeps what a crashed agent left, and asks again after a kill."""
        outcome = self.foundry(clone, verb, name, *flags)
        if outcome.code == "killed":
            outcome = self.foundry(clone, verb, name, *flags)
        if outcome.code == "ok":
            edit, folder = self.checkouts.get((name, clone)), Path(outcome.result["path"])
            if edit is None or edit.folder != folder:
                edit = self.checkouts[name, clone] = Edit(folder)
            if MARKS[0] in (lines := edit.lines()):
                self.oracle.disputed[self.oracle.stories[name]] |= lines
            edit.drop("half-done-")
        return outcome

    def _amend(self, clone, verb, name, *flags):
        """It takes the clone's last checkout, with -m too. It may go on to land, so tell first."""
        oracle, edit = self.oracle, self.checkouts.get((name, clone), Edit(None))
        oracle.remove(name, edit.removed)
        oracle.unscripted.add(oracle.stories[name])
        new = edit.added - oracle.removed[oracle.stories[name]] - oracle.finished[name]
        oracle.finished[name] |= new
        if "-m" in flags:
            oracle.messages[name] = _value("-m", flags)
        outcome = self.foundry(clone, verb, name, *flags)
        if outcome.code == "ok":
            edit.added, edit.removed = set(), set()
            self.counts["amends"] += 1
        else:
            oracle.finished[name] -= new
            if "-m" in flags:
                oracle.messages[name] = None
        return outcome

    def _fork(self, clone, verb, name, *flags):
        """Forks get their ids here, so that a replay finds them."""
        self.forked += 1
        fork, steps = f"f{self.forked}", [step.name for step in self.runs[name].run.steps]
        again = steps[steps.index(_value("--step", flags)) :] if "--step" in flags else []
        self.oracle.fork(name, fork, again)
        parent = self.runs[name].run
        if profiles.BUMP["name"] not in steps and parent.candidate != parent.base:
            self.oracle.unscripted.add(self.oracle.stories[name])
        given = _value("--param", flags).partition("=")[2] if "--param" in flags else None
        inherited = self.oracle.flavours[name] if self.runs[name].run.params else "x"
        self.oracle.flavours[fork] = given or inherited
        if "--repeat-effects" in flags or name in self.oracle.repeating_forks:
            self.oracle.repeating_forks.add(fork)
        outcome = self.foundry(clone, verb, name, *flags, "--id", fork)
        self.counts["forks"] += fork in self.runs
        return outcome

    def _judge_publications(self, clones):
        """Take them in the order of the revisions, whichever clone made each."""
        new = [one for clone in set(clones) for one in self._new_publications(clone)]
        for _, run, commits in sorted(new, reverse=True):
            self.oracle.act(run, "publish", commits[:2])
            self.oracle.environments.publish(self.runs[run], self.steps_of(run), commits)

    def _new_publications(self, clone):
        """A publish step keeps no log, so read what it stored."""
        repo = self.repos[clone]
        for run in (known.run for known in self.runs.values() if known.seen_in == clone):
            done = [step.name for step in run.steps if step.status == "succeeded"]
            if "publish" not in done or (run.id, "publish") in self.oracle.acted:
                continue
            path, remote = self.folder / "artifact", "origin" if run.shared_through else None
            with Store.open(repo.path) as store:
                revisions = store.artifact_history("app", remote=remote)
                revision = next((one for one in revisions if one.run == run.id), None)
                if "land" in done[: done.index("publish")]:
                    store.get_artifact("app", path, revision=revision.digest, remote=remote)
                    tree = repo.git("rev-parse", f"{run.candidate}^{{tree}}")
                    self.oracle.shipped.append((run.id, path.read_text().strip(), tree))
            commits = repo.git("rev-list", "--first-parent", revision.commit).split()
            yield revisions.index(revision), run.id, commits

    def _look(self, clone):
        """Returns the runs that have just ended."""
        ended = set()
        with Store.open(self.repos[clone].path) as store:
            for run in (run for run in store.list_runs() if not run.id.startswith("once-")):
                if run.id in self.gone:  # this clone has yet to hear of that
                    continue
                if run.id not in self.runs and run.status in ENDS:
                    ended.add(run.id)
                if run.after and run.base not in self.oracle.on_main and run.id not in self.runs:
                    self.stacked.add(run.id)
                known = self.runs.setdefault(run.id, Known(run, clone, clone))
                if run.updated_at >= known.run.updated_at:
                    if run.status in ENDS and known.run.status not in ENDS:
                        ended.add(run.id)
                    known.run, known.seen_in = run, clone
        return ended

    def _find_landings(self, clones, *, by_queue):
        landed = set()
        for name, old_tip in self._tips.items():
            repo, tip = self.repos[name], self.tip(name)
            if tip == old_tip:
                continue
            new = repo.git("log", "--reverse", "--format=%H %s", f"{old_tip}..{tip}").splitlines()
            require(new, "main overwritten", f"it went back from {old_tip} to {tip}")
            for commit, subject in (row.split(" ", 1) for row in new):
                if subject == "Push in the middle":
                    self.oracle.on_main.add(commit)
                else:
                    run = self.oracle.check_landing(repo, commit, old_tip)
                    self._count_landing(run, commit, self._lander(clones, commit), name)
                    self.counts["queue landings"] += by_queue
                    landed.add(run)
                old_tip = commit
        while self.oracle.pushes:
            name, commit = self.oracle.pushes.pop()
            is_kept = commit in self.repos[name].git("rev-list", "main")
            require(is_kept, "main overwritten", f"a person's {commit} is gone")
            self.counts["pushes in the middle"] += 1
        return landed

    def _lander(self, clones, commit):
        """Of two clones that raced, one may never have fetched the commit."""
        has_it = clones[1:] and self.repos[clones[0]].git("cat-file", "-t", commit, check=False)
        return clones[0] if has_it else clones[-1]

    def _count_landing(self, run, commit, clone, name):
        self.landings[run] = commit, clone, "origin" if name == "origin" else None
        self.oracle.environments.landed.setdefault(run, (commit, name))
        self.counts["landings"] += 1
        self.counts["stacked landings"] += run in self.stacked

    def note_push(self, run, tip):
        """A teammate has moved the run's branch, so that commit is not on trial."""
        self._branches.add(("origin", f"refs/heads/foundry/{run}", tip))
        self.pull_requests[run] = "origin", tip

    def _find_pull_requests(self):
        for name in ("a", "origin"):
            rows = self.repos[name].git("for-each-ref", "refs/heads/foundry/").splitlines()
            for tip, _, ref in map(str.split, rows):
                if (name, ref, tip) not in self._branches:
                    self._branches.add((name, ref, tip))
                    self.oracle.check_pull_request(self.repos[name], tip)
                    run = ref.rpartition("/")[2]
                    forge.check_kept(self, run, tip)
                    self.counts["pull requests updated"] += run in self.pull_requests
                    self.pull_requests[run] = name, tip

    def _check_merge(self, run, clone):
        if run.status == "succeeded":
            is_empty = self.pull_requests[run.id][1] == run.base == run.candidate
            self.oracle.check_merge(self.repos[clone], run.id, run.candidate, is_empty=is_empty)
            if self.pull_requests[run.id][1] != run.base:
                self._count_landing(run.id, run.candidate, clone, self.pull_requests[run.id][0])

    def check_claims(self, run, clone=None):
        commit, lander, remote = self.landings[run]
        line = self.repos["origin" if remote else "a"].git("rev-list", "main")
        if commit in line and run not in self.forgotten:
            clone = clone if clone and remote else lander  # the other's own main may be old
            self.oracle.check_claims(self.repos[clone], run, commit, remote)

    def collect_garbage(self, name):
        self.repos[name].git("gc", "-q", "--prune=now")
        self._unchecked |= {name} & set(CLONES)
        for run, (_, clone, remote) in self.landings.items():
            if name in (clone, remote):
                self.check_claims(run)

    def check_environments(self):
        """Call this once the hints have been followed to the end."""
        for clone, where in (("a", {"local": True}), ("b", {"remote": "origin"})):
            with Store.open(self.repos[clone].path) as store:
                listed = store.environments(**where)
            is_shared = "remote" in where
            theirs = [one for one in listed if bool(one.shared_through) == is_shared]
            self.oracle.environments.check_free("origin" if is_shared else clone, theirs)

    def check_stores(self):
        while self._unchecked:
            with Store.open(self.repos[self._unchecked.pop()].path) as store:
                problems = store.fsck().problems
            require(not problems, "fsck", problems)


def _is_for_many(args):
    return args[0] == "land" or args[:2] == ("resume", "--all")
