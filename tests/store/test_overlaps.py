"""Two things at once that a writer must keep apart. Each overlap is arranged, never timed."""

import threading
from contextlib import closing

import apsw
import pytest

from foundry_git.base.ids import digest_of
from foundry_git.sharing.session import Session
from foundry_git.store import effects, leases
from foundry_git.store.events import EffectExited
from foundry_git.store.writer import Writer
from tests.store.support import RUN, acquire, refused

REQUEST = digest_of(b"null")


def is_marked(runs, writer):
    return leases.lease_file(runs.repo, writer.lease.nonce).read_bytes().startswith(b"fenced")


@pytest.mark.parametrize("has_exited_again", [False, True])
def test_a_probes_finding_does_not_free_a_later_try(runs, has_exited_again):
    first = acquire(runs)
    effects.begin(first, "charge", REQUEST)
    first.append(EffectExited("charge", "exit 1"))
    second = Session(runs, runs.get(RUN), None).borrow(first.token)

    def slow_probe():
        assert effects.begin(first, "charge", REQUEST, probe=lambda: False) is None
        if has_exited_again:
            first.append(EffectExited("charge", "exit 1"))
        return False

    with refused("EFFECT_IN_DOUBT"):
        effects.begin(second, "charge", REQUEST, probe=slow_probe)


def test_a_ledger_that_is_restored_under_its_writer_repeats_nothing(store, runs, tmp_path):
    calls = []
    with refused("INTEGRITY"), store.control(RUN) as controller:
        runs.ledger.database.back_up(tmp_path / "backup")
        controller.effect("charge", lambda: calls.append(1))
        with (
            closing(apsw.Connection(str(tmp_path / "backup"))) as backup,
            closing(apsw.Connection(str(runs.ledger_path))) as ledger,
            ledger.backup("main", backup, "main") as restoring,
        ):
            restoring.step()
        controller.effect("charge", lambda: calls.append(2))
    with refused("EFFECT_IN_DOUBT"), store.control(RUN) as controller:
        controller.effect("charge", lambda: calls.append(3))
    assert calls == [1]


def test_a_run_that_is_shared_during_a_race_is_not_written_without_its_remote(
    runs, project, monkeypatch
):
    project.add_origin()
    late, append = Session(runs, runs.verified(RUN), None), runs.ledger.append
    acquire(runs).release()

    def share_after_the_lost_race(*args, **keys):
        monkeypatch.undo()
        try:
            return append(*args, **keys)
        finally:
            project.foundry("share", RUN)

    with monkeypatch.context() as monkeypatch, refused("LEASE_HELD", "is shared"):
        monkeypatch.setattr(runs.ledger, "append", share_after_the_lost_race)
        late.acquire(takeover=False)


def test_commands_are_stopped_though_the_first_successor_died_before_it_could(runs, monkeypatch):
    with refused("FENCED"), acquire(runs, locked=True) as suspended:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(leases, "fence", lambda *_: 1 / 0)
            acquire(runs, takeover=True, locked=True)
        assert not is_marked(runs, suspended)
        acquire(runs)
        assert is_marked(runs, suspended)


def test_a_renewal_behind_a_release_stops_no_command(runs, monkeypatch):
    woke, renew, holding = threading.Event(), Writer.renew, threading.Event()

    def late_renewal(writer):
        holding.wait()
        woke.set()
        writer._released.wait()
        renew(writer)

    monkeypatch.setattr(Writer, "renew", late_renewal)
    with acquire(runs, locked=True, ttl_s=0.05) as writer:
        effects.begin(writer, "charge", REQUEST)
        holding.set()
        woke.wait()
    assert not is_marked(runs, writer)
