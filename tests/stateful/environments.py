"""Who was in each environment, and when, by the steps' own log.

The spans are worked out here from the profile. A run's status is asked only for what no step can
log: that it has ended, or that an effect is in doubt.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.stateful.violation import require

ENDS = ("succeeded", "rejected", "cancelled", "undone")
VERBS = ("began", "undoing", "ended", "failed")
_NEEDS_NO_PERSON = (None, "resume", "runner", "merge", "parent", "environment", "time")


class Span(NamedTuple):
    environment: str
    steps: list  # their keys, as in the profile
    is_named: bool

    @property
    def names(self):
        return [step["name"] for step in self.steps]

    def has_effect(self, name):
        return any(step["name"] == name and step["kind"] == "effect" for step in self.steps)


class Note(NamedTuple):
    """A line of the log. `steps/common.sh` writes them."""

    run: str
    step: str
    verb: str
    hour: int
    environment: str  # as the step was told, like the next
    previous: str
    line: list  # its commit, and all the ancestors


@dataclass
class Place:
    """An environment, in the repository that decides for it."""

    inside: str | None = None
    entered: list = field(default_factory=list)  # runs, in that order
    newest: set = field(default_factory=set)  # several only after --out-of-order
    #: The commits of which one was the last to pass: after a kill, the log cannot tell which.
    there: set | None = None
    deployed: str | None = None  # the commit of the last effect
    passing: str | None = None  # the commit of the run inside, once its last step has ended


def spans_of(steps):
    kinds = [step["kind"] for step in steps]
    after_landing = range(kinds.index("land") + 1, len(steps)) if "land" in kinds else ()
    outside = [at for at in after_landing if kinds[at] in ("effect", "publish")]
    naming = defaultdict(list)
    for at, step in enumerate(steps):
        if "environment" in step:
            naming[step["environment"]].append(at)
    if not naming:
        return [Span("main", steps[outside[0] : outside[-1] + 1], False)] if outside else []
    spans = [Span(name, steps[ats[0] : ats[-1] + 1], True) for name, ats in naming.items()]
    rest = (steps[at] for at in outside if not any(steps[at] in span.steps for span in spans))
    return spans + [Span(f"of {step['name']}", [step], False) for step in rest]


def _has_passed(run, span):
    statuses = (step.status for step in run.steps if step.name in span.names)
    doubts = {key.removesuffix(":undo") for key in run.in_doubt}
    return doubts.isdisjoint(span.names) and set(statuses) == {"succeeded"}


def _has_left(run, span):
    return _has_passed(run, span) or (run.status in (*ENDS, "failed") and not run.in_doubt)


def _home(known):
    return "origin" if known.run.shared_through else known.home


class Environments:
    def __init__(self):
        self.notes = []  # not yet judged
        self.landed = {}  # by run: the commit, and the repository
        self.asked = set()  # the runs that a person has sent in with --out-of-order
        self.places, self.counts = defaultdict(Place), Counter()
        self._overtaken, self._hours, self._last_step = set(), {}, {}
        self._span_inside, self._published = {}, {}

    def judge(self, before, now, steps_of, *, was_killed):
        """Judge what a command has logged. `before` and `now` are the runs, by name."""
        notes, self.notes = self.notes, []
        for at, note in enumerate(notes):
            self._check_delay(note, steps_of(note.run))
            if not (span := self._span(steps_of, note.run, note.step)):
                continue
            key = _home(now[note.run]), span.environment
            place = self.places[key]
            if note.verb in ("began", "undoing"):
                if place.inside not in (None, note.run):
                    self._check_left(key, note, notes[at:], now)
                if note.verb == "undoing":
                    self._check_undo(place, span, note)
                elif place.inside != note.run:
                    self._check_turn(place, note, notes, before, now, steps_of)
                    self._enter(place, note)
                if note.verb == "began":
                    self._last_step[note.run] = note.step
                self._check_variables(place, span, note)
                place.inside, place.passing, self._span_inside[key] = note.run, None, span
            elif note.verb == "ended":
                self._end(place, span, note)
        for key, place in self.places.items():
            if place.inside and self._is_out(key, now):
                has_passed = _has_passed(now[place.inside].run, self._span_inside[key])
                if place.passing and has_passed and not was_killed:
                    place.there = {place.passing}
                place.inside = None
        waiting = {name for name, known in now.items() if known.run.needs == "environment"}
        self.counts["waits for an environment"] += sum(
            name not in before or before[name].needs != "environment" for name in waiting
        )

    def _end(self, place, span, note):
        """A run that only ends its checks, after another's deploy, has put nothing there."""
        if span.has_effect(note.step):
            place.deployed = note.line[0]
        if note.step == span.names[-1]:
            place.passing = note.line[0] if place.deployed == note.line[0] else None
            place.there = place.there and place.there | {note.line[0]}

    def _span(self, steps_of, run, step):
        return next((span for span in spans_of(steps_of(run)) if step in span.names), None)

    def _is_out(self, key, now):
        """A run that is shared halfway leaves its clone's record for the remote's."""
        known = now[self.places[key].inside]
        return _home(known) != key[0] or _has_left(known.run, self._span_inside[key])

    def _check_left(self, key, note, later, now):
        other, names = self.places[key].inside, self._span_inside[key].names
        goes_on = any(one.run == other and one.step in names for one in later)
        what = f"{note.run} began {note.step} while {other} was in {key[1]}"
        require(self._is_out(key, now) and not goes_on, "two runs in one environment", what)

    def _enter(self, place, note):
        # A run that was sent in may have been killed there before any step of it could log.
        sent_in = {self.landed[run][0] for run in self.asked - {note.run} if run in self.landed}
        is_in_order = not place.newest or not (place.newest | sent_in).isdisjoint(note.line)
        what = f"{note.run} began {note.step} after {place.entered[-1:]}"
        require(is_in_order or note.run in self.asked, "an older commit entered", what)
        if place.entered[-1:] not in ([], [note.run]):
            self.counts["entries in order" if is_in_order else "entries out of order"] += 1
        place.entered.append(note.run)
        place.newest = {note.line[0]}

    def _check_turn(self, place, note, notes, before, now, steps_of):
        """A run that landed earlier goes first, unless it needs a person's help to get there."""
        home = _home(now[note.run])
        for other, (commit, where) in self.landed.items():
            if commit not in note.line[1:] or other in place.entered or other not in before:
                continue
            was, is_now = before[other], now[other].run
            is_excused = (
                other in self._overtaken
                or note.run in self.asked
                or not (where == home == _home(now[other]))
                or steps_of(other) != steps_of(note.run)
                or was.needs not in _NEEDS_NO_PERSON
                or was.in_doubt
                or any(s.kind == "checkpoint" and s.status != "succeeded" for s in was.steps)
                or is_now.status in ENDS
                or any(one.run == other and one.verb == "failed" for one in notes)
                or any(step.kind == "publish" for step in is_now.steps)  # which logs nothing
                or (place.newest and commit in place.newest)  # a run with no change took it there
                or (place.newest and place.newest.isdisjoint(note.line[note.line.index(commit) :]))
            )
            require(is_excused, "overtaken", f"{note.run} began {note.step} before {other}")
            self._overtaken.add(other)

    def _check_undo(self, place, span, note):
        what = f"{note.run} undid {note.step}"
        is_last = place.entered[-1:] in ([], [note.run])
        require(is_last, "undone under another run", f"{what} after {place.entered[-1:]}")
        last_step = self._last_step.get(note.run, note.step)
        require(last_step in span.names, "undone after leaving", f"{what} after {last_step}")

    def _check_variables(self, place, span, note):
        if span.has_effect(note.step) and span.is_named:
            require(note.environment == span.environment, "wrong environment", note[:5])
            is_right = place.there is None or note.previous in place.there
            require(is_right, "wrong previous commit", f"{note[:6]}, and not {place.there}")

    def _check_delay(self, note, steps):
        """Each delay is an hour, and the clock moves only between commands."""
        names = [step["name"] for step in steps]
        at = names.index(note.step)
        if note.verb == "began" and "delay" in steps[at]:
            ended = self._hours.get((note.run, names[at - 1]), -1)
            require(note.hour > ended, "a delay was cut short", f"{note.step} of {note.run}")
            self.counts["delays waited out"] += 1
        self._hours[note.run, note.step] = note.hour

    def publish(self, known, steps, line):
        """A publish step logs nothing, so only the order of its revisions is judged."""
        if any("publish" in span.names for span in spans_of(steps)):
            last = self._published.get(_home(known))
            is_allowed = last is None or last in line or self.asked
            require(is_allowed, "an older commit entered", f"{known.run.id} published")
            self._published[_home(known)] = line[0]

    def owed_undos(self, run, steps):
        """Name the effects with an undo, in the span that the run had reached and not passed."""
        span = self._span(lambda _: steps, run.id, self._last_step.get(run.id))
        if span is None or self._last_step[run.id] != span.names[-1] or run.status != "undone":
            return []
        return [step["name"] for step in span.steps if "undo" in step]

    def check_free(self, home, listed):
        """`listed` is what `environments` gives there, once every run has been finished."""
        for one in listed:
            require(not one.holder, "an environment stays held", f"{one.name} by {one.holder}")
            there = self.places.get((home, one.name), Place()).there
            is_right = there is None or one.name == "main" or one.commit in there
            require(is_right, "wrong commit listed", f"{one.name} has {one.commit}, not {there}")
