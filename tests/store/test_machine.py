"""The store against a model that fits on a page."""

import copy
import shutil
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from foundry_git import Store
from foundry_git.base.ids import digest_of
from foundry_git.git.repo import Repo
from foundry_git.programs import plumbing
from foundry_git.runs.runs import Runs
from foundry_git.sharing.open_run import with_token
from foundry_git.steering.intervene import resolve_effect
from foundry_git.store import effects, leases, ledger, writer
from foundry_git.store.reconcile import flush_journal
from tests.store.support import (
    RUN,
    acquire,
    as_original,
    journal_lines,
    ledger_lines,
    lose_ledger,
    refused,
)

KEYS, TEXTS = st.sampled_from("ab"), st.sampled_from("xy")
STALE = st.sampled_from([False, False, False, True])


@dataclass
class Model:
    token: int = 0
    expires_s: int | None = None  # None: nobody holds the lease
    reserved: dict = field(default_factory=dict)
    completed: dict = field(default_factory=dict)
    notes: list = field(default_factory=list)


class Machine(RuleBasedStateMachine):
    def __init__(self, template, clock, seen):
        super().__init__()
        self.path = Path(tempfile.mkdtemp(dir=template.parent))
        shutil.copytree(template, self.path, dirs_exist_ok=True)
        as_original(self.path)
        self.runs, self.clock, self.seen = Runs(Repo(self.path)), clock, seen
        self.model, self.flushed, self.revisions = Model(), Model(), []

    def teardown(self):
        assert self.runs.verified(RUN).head.token == self.model.token
        self.runs.close()
        shutil.rmtree(self.path)

    def expect(self, code):
        self.seen.add(code)
        return refused(code) if code else nullcontext()

    def is_fenced(self, stale, write):
        """Check that a stale or released token writes nothing."""
        if not stale and self.model.expires_s is not None:
            return False
        with self.expect("FENCED"):
            write(self.model.token - stale)
        return True

    def session(self, token):
        return with_token(self.runs, RUN, token)

    def has_flushed(self):
        self.flushed = copy.deepcopy(self.model)

    @initialize()
    def begin(self):
        self.acquire(takeover=False)

    @rule(takeover=st.booleans())
    def acquire(self, takeover):
        held = not takeover and (self.model.expires_s or 0) > self.clock.seconds
        with self.expect("LEASE_HELD" if held else None):
            assert acquire(self.runs, takeover=takeover, ttl_s=60).token == self.model.token + 1
            self.model.token, self.model.expires_s = self.model.token + 1, self.clock.seconds + 60
            self.has_flushed()

    @rule(seconds=st.sampled_from([-30, 30, 61]))
    def wait(self, seconds):
        self.clock.seconds += seconds

    @rule(stale=STALE)
    def renew(self, stale):
        if not self.is_fenced(stale, write := lambda token: self.session(token).renew()):
            write(self.model.token)
            self.model.expires_s = self.clock.seconds + 60

    @rule(stale=STALE)
    def release(self, stale):
        if not self.is_fenced(stale, write := lambda token: self.session(token).release()):
            write(self.model.token)
            self.model.expires_s = None
            self.has_flushed()

    @rule(stale=STALE, text=TEXTS)
    def record(self, stale, text):
        fact = plumbing.custom_event("x.note", text)
        if not self.is_fenced(stale, write := lambda token: self.session(token).append(fact)):
            write(self.model.token)
            self.model.notes.append(text)

    @rule(stale=STALE, key=KEYS, request=TEXTS)
    def reserve(self, stale, key, request):
        def write(token):
            return effects.begin(self.session(token), key, digest_of(request.encode()))

        if self.is_fenced(stale, write):
            return
        model = self.model
        earlier, result = model.completed.get(key, (model.reserved.get(key, request), None))
        doubt = "EFFECT_IN_DOUBT" if key in model.reserved else None
        with self.expect("EFFECT_REQUEST_CONFLICT" if earlier != request else doubt):
            assert write(model.token) == result
            if result is None:
                model.reserved[key] = request
                self.has_flushed()

    def settle(self, key, result, write):
        model = self.model
        code = None if key in model.reserved else "NOT_FOUND"
        if key in model.completed:
            code = None if model.completed[key][1] == result else "EFFECT_COMPLETION_CONFLICT"
        with self.expect(code):
            write(model.token)
            if (request := model.reserved.pop(key, None)) and result:
                model.completed[key] = request, result
        return code is None

    @rule(stale=STALE, key=KEYS, result=TEXTS)
    def complete(self, stale, key, result):
        def write(token):
            effects.complete(self.session(token), effects.completion(key, result, by="controller"))

        if not self.is_fenced(stale, write):
            self.settle(key, result, write)

    @rule(stale=STALE, key=KEYS, result=st.none() | TEXTS)
    def resolve(self, stale, key, result):
        def write(token):
            resolve_effect(self.runs, RUN, key, result, token=token, remote=None)

        if not self.is_fenced(stale, write) and self.settle(key, result, write):
            self.has_flushed()

    @rule(text=TEXTS, on_latest=st.booleans())
    def publish(self, text, on_latest):
        (self.path / "file").write_text(text)
        expected = self.revisions[0] if self.revisions and on_latest else None
        store = Store(self.runs)
        with self.expect("ARTIFACT_CONFLICT" if self.revisions and not on_latest else None):
            made = store.publish_artifact("report", self.path / "file", expected=expected)
            self.revisions.insert(0, made.digest)
        assert [found.digest for found in store.artifact_history("report")] == self.revisions

    @rule()
    def flush(self):
        flush_journal(self.runs.repo, self.runs.ledger, RUN)
        self.has_flushed()

    @rule()
    def lose_the_ledger(self):
        lose_ledger(self.runs)
        self.model = copy.deepcopy(self.flushed)

    @rule()
    def reopen(self):
        self.runs.close()
        self.runs = Runs(self.runs.repo)

    @invariant()
    def the_store_is_as_the_model_says(self):
        head, model = self.runs.get(RUN).head, self.model
        expires_s = head.lease and (head.lease.expires_at - self.clock.start).total_seconds()
        assert (head.token, expires_s) == (model.token, model.expires_s)
        assert head.reserved.keys() == model.reserved.keys()
        for key in "ab":
            found = effects.recorded(self.runs.ledger, RUN, key, None)
            assert found == model.completed.get(key, (None, None))[1]
        events = Store(self.runs).events(RUN)
        assert [event["data"] for event in events if event["type"] == "x.note"] == model.notes
        copied = journal_lines(self.runs)
        assert ledger_lines(self.runs)[: len(copied)] == copied


class Clock:
    start, seconds = ledger.now(), 10_000

    def __call__(self):
        return self.start + timedelta(seconds=self.seconds)


@pytest.mark.slow
def test_the_store_behaves_as_its_model(runs, project, monkeypatch):
    runs.close()
    clock, seen = Clock(), set()
    for module in (ledger, leases, writer):
        monkeypatch.setattr(module, "now", clock)
    run_state_machine_as_test(
        lambda: Machine(project.path, clock, seen),
        settings=settings(max_examples=40, stateful_step_count=50),
    )
    assert seen >= {
        "ARTIFACT_CONFLICT",
        "EFFECT_COMPLETION_CONFLICT",
        "EFFECT_IN_DOUBT",
        "EFFECT_REQUEST_CONFLICT",
        "FENCED",
        "LEASE_HELD",
    }
