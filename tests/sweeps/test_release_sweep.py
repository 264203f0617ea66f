"""A kill at any write of a release with a parameter and two signers, and of a key of `once`.

FOUNDRY_TEST_FULL=1 skips no point.
"""

import shutil
from itertools import count

import pytest

from foundry_git import Store
from tests.engine.support import check, effect, lines
from tests.helpers import FULL, Project, step
from tests.outside_programs import needs, ssh_key
from tests.stateful import commands
from tests.store.support import as_original

pytestmark = pytest.mark.slow

ORIGIN = ("--remote", "origin")


class Sweep:
    """Two clones and their remote. All that commands touch is under `top`."""

    def __init__(self, tmp_path, monkeypatch):
        self.top, self._saved = tmp_path / "top", tmp_path / "saved"
        self.first = Project.create(self.top / "first")
        self.second = Project(self.top / "second")
        monkeypatch.setenv("WORLD", str(self.top))

    def share(self):
        self.first.add_origin().clone("second")

    def call(self, clone, *words):
        return commands.run(clone.path, words)

    def kills(self, clone, *words, first, stride, name="*"):
        """Yields after each kill, and ends with the command done whole, from the same start."""
        shutil.rmtree(self._saved, ignore_errors=True)
        shutil.copytree(self.top, self._saved, symlinks=True)
        for point in count(1) if FULL else count(first, stride):
            outcome = commands.start(clone.path, words, f"{'*' if FULL else name}:{point}")()
            if outcome.code != "killed":
                assert outcome.code == "ok" and point > first, outcome
                return
            yield point
            for one in (self.first, self.second):
                with Store.open(one.path) as store:
                    assert store.fsck().problems == [], point
            shutil.rmtree(self.top)
            shutil.copytree(self._saved, self.top, symlinks=True)
            as_original(self.top)

    def obey(self, clone, outcome, start):
        """Run the hint that starts with those words."""
        hints = (line.partition("git foundry ")[2] for line in outcome.hint.splitlines())
        words = next(hint for hint in hints if start in hint).split()
        assert self.call(clone, *words).code == "ok"


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    return Sweep(tmp_path, monkeypatch)


SAMPLES = {
    "here": {"name": "ledger.committed", "first": 3, "stride": 1},
    "probed": {"first": 30, "stride": 27},
    "elsewhere": {"name": "push.*", "first": 2, "stride": 2},
}


@pytest.mark.parametrize("place", SAMPLES)
def test_a_key_acts_once_after_a_kill_at_any_write(sweep, place):
    sweep.share()
    acts, doubts = sweep.top / "acts", 0
    probe = ("--probe", 'test -e "$WORLD/acts" || exit 10') * (place == "probed")
    where = ("--local",) if place == "here" else ORIGIN
    call = ("once", "k", *where, *probe, "--", "sh", "-c", 'echo x >> "$WORLD/acts"')
    clone = sweep.second if place == "elsewhere" else sweep.first

    for point in sweep.kills(sweep.first, *call, **SAMPLES[place]):
        if (outcome := sweep.call(clone, *call)).code == "LEASE_HELD" and place == "elsewhere":
            sweep.obey(clone, outcome, "lease release")
            outcome = sweep.call(clone, *call)
        if outcome.code == "EFFECT_IN_DOUBT" and not probe:
            doubts += 1
            sweep.obey(clone, outcome, "--done" if acts.exists() else "--retry")
            outcome = sweep.call(clone, *call)
        assert (outcome.code, lines(acts)) == ("ok", ["x"]), (point, outcome)
        again = sweep.call(sweep.first, *call)
        assert (again.code, lines(acts)) == ("ok", ["x"]), (point, again)
    assert doubts or probe


@needs("ssh-keygen")
def test_a_release_keeps_its_value_and_needs_both_signers_after_a_kill_at_any_write(
    sweep, tmp_path, monkeypatch
):
    first, second, shipped = sweep.first, sweep.second, sweep.top / "shipped"
    listed = ""
    for name in ("first", "second"):
        listed += f"{name} {ssh_key(tmp_path / name)}"
    first.commit({".foundry/allowed_signers": listed})
    first.profile(
        check('echo "$GIT_FOUNDRY_PARAM_VERSION" > "$GIT_FOUNDRY_OUT/version"', "build"),
        step("sign-off", "checkpoint", signed=True, approvals=2),
        effect(
            'echo $(cat "$GIT_FOUNDRY_IN/build/version") "$GIT_FOUNDRY_PARAM_VERSION" '
            '>> "$WORLD/shipped"',
            probe='test -e "$WORLD/shipped" || exit 10',
        ),
        params={"version": {}},
    )
    sweep.share()
    for clone in (first, second):
        clone.git("config", "foundry.signingKey", tmp_path / clone.path.name)
    monkeypatch.setenv("GIT_FOUNDRY_PARAM_VERSION", "of-the-shell")
    start = ("run", "--id", "r", *ORIGIN, "--param", "version=2.1")

    def signers():
        run = sweep.call(second, "status", "r", *ORIGIN).result
        return run["request"]["signedBy"] if run["request"] else run["steps"][1]["signedBy"]

    def sign():
        request = sweep.call(second, "status", "r", *ORIGIN).result["request"]["digest"]
        return ("approve", "r", "--request", request, "--sign", *ORIGIN)

    for point in sweep.kills(first, *start, first=40, stride=70):
        assert sweep.call(first, *start).result["params"] == {"version": "2.1"}, point
        assert sweep.call(second, *start[:-1], "version=2.2").code == "RUN_EXISTS", point
    approve = sign()
    for point in sweep.kills(first, *approve, first=8, stride=15):
        assert sweep.call(first, *approve).code == "ok" and signers() == ["first"], point
        assert sweep.call(second, "resume", "r").result["needs"] == "approval", point
        assert not shipped.exists()
    for point in sweep.kills(second, *approve, first=15, stride=30):
        assert sweep.call(second, *approve).code == "ok", point
        assert sweep.call(first, "resume", "r").result["status"] == "succeeded", point
        assert (signers(), lines(shipped)) == (["first", "second"], ["2.1 2.1"]), point
    for point in sweep.kills(first, "resume", "r", first=25, stride=40):
        assert sweep.call(first, "resume", "r").result["status"] == "succeeded", point
        assert lines(shipped) == ["2.1 2.1"], point
