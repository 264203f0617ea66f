"""Five processes compete for one run while they are paused and woken at random."""

import json
import random
import time
from collections import Counter

import pytest

from tests.helpers import FULL, TIMEOUT_S
from tests.store.support import RUN, journal_lines, ledger_lines

WRITES = 10_500 if FULL else 500
TTL_S = 0.1

WRITER = f"""
    import itertools, time
    from foundry_git.programs.plumbing import custom_event
    from foundry_git.sharing.session import Session

    runs, numbers = Store.open()._runs, itertools.count()
    while not os.path.exists("stop"):
        try:
            state = runs.get("job")
            with Session(runs, state, None).acquire(takeover=False, ttl_s={TTL_S}) as held:
                for number in itertools.islice(numbers, 60):
                    write = [os.getpid(), number, held.token]
                    held.append(custom_event("x.write", write))
                    say(write)
                    time.sleep(0.001)  # so that most pauses fall between transactions
        except FoundryError as error:
            if error.code != "LEASE_HELD":
                say(error.code)
        time.sleep({TTL_S / 4})
"""


@pytest.mark.slow
def test_no_acknowledged_write_is_lost_and_none_is_stale(runs, project, spawn, tmp_path):
    log, chance, pauses = tmp_path / "log", random.Random(0), 0
    with log.open("a") as file:
        writers = {w.process.pid: w for w in (spawn(WRITER, stdout=file) for _ in range(5))}

    def said():
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]]

    deadline = time.monotonic() + TIMEOUT_S * WRITES / 250
    while len(heard := said()) - heard.count("FENCED") < WRITES or heard.count("FENCED") < 3:
        assert time.monotonic() < deadline, "too few writes or fencings"
        latest = [item[0] for item in heard[-1:] if isinstance(item, list)]
        victims = {writers[pid] for pid in (*latest, chance.choice(list(writers)))}
        for victim in victims:
            victim.pause()
        time.sleep(chance.uniform(0.5, 3) * TTL_S)
        for victim in victims:
            victim.wake()
        pauses += len(victims)
        time.sleep(chance.uniform(0, 2) * TTL_S)
    (project.path / "stop").touch()
    assert [writer.wait() for writer in writers.values()] == [0] * 5

    acknowledged = [item for item in said() if isinstance(item, list)]
    errors = Counter(item for item in said() if isinstance(item, str))
    stored, current, takeovers = [], None, 0
    for event in map(json.loads, ledger_lines(runs)):  # judged here, not by the rules under test
        if event["type"] == "lease.acquired":
            takeovers += current is not None
            current = event["token"]
        elif event["type"] == "lease.released":
            current = None
        elif event["type"] == "x.write":
            assert event["data"][2] == event["token"] == current
            stored.append(event["data"])
    assert sorted(stored) == sorted(acknowledged)
    assert len({token for _, _, token in stored}) == len({(p, token) for p, _, token in stored})
    assert errors.keys() == {"FENCED"}
    assert min(pauses, takeovers, errors["FENCED"]) >= 3
    assert len(stored) >= WRITES
    assert runs.verified(RUN).head.seq == len(journal_lines(runs))
    print(f"{len(stored)} writes, {pauses} pauses, {takeovers} takeovers, {errors}")
