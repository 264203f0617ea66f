import signal
import subprocess
from datetime import timedelta

import pytest
from msgspec.structs import replace

from foundry_git.base.ids import digest_of
from foundry_git.programs.plumbing import custom_event
from foundry_git.steering import intervene
from foundry_git.steering.intervene import resolve_effect
from foundry_git.store import leases, ledger
from foundry_git.store.events import EffectReserved, LeaseReleased
from tests.helpers import wait_for
from tests.store.support import RUN, acquire, ledger_lines, race, refused

NOTE = custom_event("x.note", 1)
HOLD = """
    with Store.open() as store, store.control("job", ttl_s=3600) as controller:
        controller.effect("first", lambda: 1)
        say("holding")
        hear()
"""


def expire(runs, monkeypatch):
    later = runs.ledger.head(RUN).lease.expires_at + timedelta(seconds=1)
    monkeypatch.setattr(leases, "now", lambda: later)


def test_a_living_holder_keeps_the_run_and_its_death_is_seen_at_once(runs, store, spawn):
    holder = spawn(HOLD)
    holder.hear()
    with refused("LEASE_HELD", f"pid {holder.process.pid}"):
        acquire(runs)
    assert store.get_run(RUN).status == "running"
    holder.kill()
    assert store.get_run(RUN).status == "interrupted"
    assert acquire(runs).token == 2


def test_a_lease_from_the_command_line_outlives_its_process(runs, project):
    project.foundry("lease", "acquire", RUN, "--ttl", "1h")
    with refused("LEASE_HELD"):
        acquire(runs)


def test_expiry_permits_a_takeover_but_fences_nothing(runs, monkeypatch):
    first = acquire(runs)
    expire(runs, monkeypatch)
    first.append(NOTE)
    second = acquire(runs)
    before = ledger_lines(runs)
    for write in (lambda: first.append(NOTE), first.renew, first.release):
        with refused("FENCED", "holds token 2"):
            write()
    assert ledger_lines(runs) == before
    second.release()
    with refused("FENCED", "nobody holds"):
        second.append(NOTE)


def test_resolve_needs_the_lease_and_cancel_takes_it_over(runs):
    session = acquire(runs)
    session.append(EffectReserved("charge", digest_of(b"")))
    with refused("LEASE_HELD"):
        resolve_effect(runs, RUN, "charge", "receipt", token=None, remote=None)
    assert intervene.cancel(runs, RUN, remote=None).head.outcome == "cancelled"
    with refused("FENCED"):
        session.append(NOTE)
    head = resolve_effect(runs, RUN, "charge", "receipt", token=None, remote=None).head
    assert (head.token, head.lease, head.reserved) == (3, None, {})


def test_a_holder_renews_by_itself(runs):
    with acquire(runs, locked=True, ttl_s=0.05) as session:
        first = runs.ledger.head(RUN).lease.expires_at
        wait_for(lambda: runs.ledger.head(RUN).lease.expires_at > first)
    assert session.head.lease is None
    assert not list(runs.repo.locks_dir.iterdir())


@pytest.mark.slow
def test_of_eight_that_start_together_after_a_crash_one_acts(spawn, runs, project):
    crashed = spawn(HOLD)
    crashed.hear()
    crashed.kill()
    code = """
        def act():
            with open("acted", "a") as file:
                file.write("x")
        store = Store.open()
        say("ready"), hear()
        try:
            with store.control("job") as controller:
                controller.effect("first", act)
                controller.effect("second", act)
                say("acted"), hear()
        except FoundryError as error:
            say(error.code)
    """
    children = [spawn(code) for _ in range(8)]
    assert [child.hear() for child in children] == ["ready"] * 8
    assert sorted(race(children)) == ["LEASE_HELD"] * 7 + ["acted"]
    assert (project.path / "acted").read_text() == "x"
    assert runs.verified(RUN).head.token == 2


@pytest.mark.slow
def test_each_race_for_a_free_lease_has_one_winner(spawn, runs):
    code = """
        from foundry_git.sharing.session import Session
        runs = Store.open()._runs
        while hear():
            try:
                state = runs.get("job")
                say(Session(runs, state, None).acquire(takeover=False, locked=False).token)
            except FoundryError as error:
                say(error.code)
    """
    children = [spawn(code) for _ in range(4)]
    for token in range(1, 31):
        assert sorted(race(children, "go"), key=str) == [token, *["LEASE_HELD"] * 3]
        runs.ledger.append(RUN, [LeaseReleased()], token=token, guard=lambda _: None)
    assert runs.verified(RUN).head.token == 30


def test_a_controller_that_is_suspended_and_replaced_wakes_fenced(spawn, runs, store, monkeypatch):
    sleeper = spawn("""
        try:
            with Store.open() as store, store.control("job", ttl_s=3600) as controller:
                say("holding"), hear()
                controller.effect("charge", lambda: say("charged"))
        except FoundryError as error:
            say(error.code)
    """)
    sleeper.hear()
    sleeper.pause()
    expire(runs, monkeypatch)
    with store.control(RUN) as controller:
        controller.record("x.replaced")
    before = ledger_lines(runs)
    sleeper.wake()
    assert race([sleeper]) == ["FENCED"]
    assert sleeper.wait() == 0
    assert ledger_lines(runs) == before


def test_a_process_that_has_a_dead_holders_pid_is_left_alone(runs, spawn):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        holder = spawn(f"os.getpid = lambda: {stranger.pid}\nif True:{HOLD}")
        holder.hear()
        holder.process.send_signal(signal.SIGKILL)
        holder.wait()
        assert f"pid {stranger.pid}" in runs.ledger.head(RUN).lease.holder
        assert acquire(runs).token == 2
    assert stranger.returncode == 0


def test_order_and_tokens_keep_rising_when_the_clock_goes_back(runs, store, spawn):
    program = spawn("""
        import datetime
        from foundry_git.store import ledger
        class Fast(datetime.datetime):
            now = lambda zone: datetime.datetime.now(zone) + datetime.timedelta(hours=1)
        ledger.datetime = Fast
        with Store.open() as store, store.control("job") as controller:
            controller.effect("first", lambda: "before")
            os.kill(os.getpid(), 9)
    """)
    assert program.wait() == -9
    with store.control(RUN) as controller:
        assert [controller.effect(key, lambda: "after") for key in ("first", "second")] == [
            "before",
            "after",
        ]
    events = list(store.events(RUN))
    for field, in_order in (("seq", True), ("token", True), ("time", False)):
        values = [event[field] for event in events]
        assert (values == sorted(values)) == in_order
    assert runs.verified(RUN).head.token == 2


def test_a_lease_from_another_machine_is_never_taken_for_dead(runs):
    lease = acquire(runs).lease
    assert leases.is_live(runs.repo, replace(lease, locked=True))  # its lock file is not here
    assert not leases.is_live(runs.repo, replace(lease, expires_at=ledger.now()))
