import pytest

from foundry_git.base.ids import digest_of
from foundry_git.store import effects, leases
from foundry_git.store.events import EffectExited
from tests.store.support import RUN, acquire, journal_lines, ledger_lines, race, refused

REQUEST, OTHER = digest_of(b"one"), digest_of(b"other")
CRASH = """
    with Store.open() as store, store.control("job", ttl_s=3600) as controller:
        controller.reserve("charge")
        say("reserved"), hear()
"""


def complete(session, result):
    effects.complete(session, effects.completion("charge", result, by="controller"))


@pytest.fixture
def session(runs):
    """A session that has reserved `charge`."""
    session = acquire(runs)
    assert effects.begin(session, "charge", REQUEST) is None
    return session


def test_the_journal_holds_the_reservation_before_the_work_starts(session, runs):
    assert b"effect.reserved" in journal_lines(runs)[-1]


def test_a_completion_stands(session, runs):
    complete(session, "receipt")
    before = ledger_lines(runs)
    complete(session, "receipt")
    assert effects.begin(session, "charge", REQUEST) == "receipt"
    with refused("EFFECT_COMPLETION_CONFLICT"):
        complete(session, "another receipt")
    with refused("EFFECT_COMPLETION_CONFLICT"):
        effects.abandon(session, "charge", "a change of mind")
    assert ledger_lines(runs) == before


def test_a_key_is_bound_to_its_request(session):
    with refused("EFFECT_REQUEST_CONFLICT"):
        effects.begin(session, "charge", OTHER, idempotent=True)
    complete(session, "receipt")
    with refused("EFFECT_REQUEST_CONFLICT"):
        effects.begin(session, "charge", OTHER)


def test_an_abandoned_key_may_be_reserved_anew(session):
    effects.abandon(session, "charge", "it did not happen")
    assert effects.begin(session, "charge", OTHER) is None


def test_an_effect_in_doubt_runs_again_only_if_it_is_idempotent(session, runs):
    successor = acquire(runs, takeover=True)
    for probe in (None, lambda: None, lambda: False):
        with refused("EFFECT_IN_DOUBT") as caught:
            effects.begin(successor, "charge", REQUEST, probe=probe)
        assert "git foundry resolve job charge --done" in caught.value.hint
    assert effects.begin(successor, "charge", REQUEST, idempotent=True) is None


@pytest.mark.parametrize("key", ["charge", "never tried"])
def test_done_is_always_believed(session, key):
    assert effects.begin(session, key, REQUEST, probe=lambda: effects.Found("found")) == "found"
    assert effects.begin(session, key, REQUEST) == "found"


def test_not_done_is_believed_once_the_exit_is_recorded(session):
    session.append(EffectExited("charge", "exit 1"))
    assert effects.begin(session, "charge", REQUEST, probe=lambda: False) is None


@pytest.mark.slow
def test_not_done_is_believed_only_when_every_earlier_process_is_gone(runs, spawn, monkeypatch):
    monkeypatch.setattr(leases, "CLEANUP_WAIT_S", 0)
    controller = spawn(CRASH)
    command = spawn("""
        from foundry_git.base import locks
        from foundry_git.store import leases
        locks.wait_for_lock(leases.commands_file(Store.open()._repo, "job"), "", shared=True)
        say("running"), hear()
    """)
    controller.hear(), command.hear()
    session, request = acquire(runs, takeover=True), digest_of(b"null")
    for survivor in (controller, command):
        with refused("EFFECT_IN_DOUBT", "may still be running"):
            effects.begin(session, "charge", request, probe=lambda: False)
        survivor.kill()
    assert effects.begin(session, "charge", request, probe=lambda: False) is None


def test_a_process_that_ends_during_the_probe_may_have_acted_after_it_looked(runs, spawn):
    controller = spawn(CRASH)
    controller.hear()
    session = acquire(runs, takeover=True)
    with refused("EFFECT_IN_DOUBT"):
        effects.begin(session, "charge", digest_of(b"null"), probe=lambda: bool(controller.kill()))


def test_a_reservation_that_cannot_be_flushed_is_given_back(runs, monkeypatch):
    session = acquire(runs)

    def full_disk(*_):
        raise OSError("no space")

    monkeypatch.setattr("foundry_git.store.writer.flush_journal", full_disk)
    with pytest.raises(OSError, match="no space"):
        effects.begin(session, "charge", REQUEST)
    assert not runs.ledger.head(RUN).reserved


@pytest.mark.slow
def test_processes_that_share_a_token_never_both_act(runs, spawn):
    acquire(runs)
    code = """
        from foundry_git.sharing.open_run import with_token
        from foundry_git.store import effects
        runs = Store.open()._runs
        while key := hear():
            try:
                say(effects.begin(with_token(runs, "job", 1), key, "blake3:" + "0" * 64) or "act")
            except FoundryError as error:
                say(error.code)
    """
    children = [spawn(code) for _ in range(3)]
    for number in range(20):
        assert sorted(race(children, f"key {number}")) == [*["EFFECT_IN_DOUBT"] * 2, "act"]
