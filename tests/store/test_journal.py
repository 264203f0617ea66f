"""Journals come from remotes, so the reader must answer anything with Foundry's own errors."""

import json
import random
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import pytest

from foundry_git.base.errors import Integrity, SchemaTooNew
from foundry_git.base.ids import digest_of
from foundry_git.git.objects import FILE, Entry
from foundry_git.git.repo import FOUNDRY_IDENTITY
from foundry_git.plan.fold import FOLD
from foundry_git.store.journal import EVENTS_FILE, Journal
from tests.plan.script import STORY, Script
from tests.store.support import JOURNAL, RUN, acquire, lose_ledger, refused, stored_files

ODD_VALUES = [
    None,
    True,
    -1,
    0,
    2,
    10**30,
    1e308,
    "",
    "\0",
    "../x",
    "work",
    [],
    {},
    [[]],
    "a" * 600,
]
ODD_VALUES += ["0" * 40, "blake3:" + "0" * 64, "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59Z"]


def damaged(data, chance):
    at, length = chance.randrange(len(data)), chance.choice([0, 1, 1, 8])
    insert = chance.choice([b"", b"\n", b'"', b"\xff", b"9" * 30, chance.randbytes(1)])
    return data[:at] + insert + data[at + length :]


def rechained(events):
    lines = []
    for event in events:
        prev = digest_of(lines[-1]) if lines else None
        lines.append(json.dumps({**event, "seq": len(lines) + 1, "prev": prev}).encode())
    return lines


def recommit(runs, *, entries=None, parents=None, message=None):
    """The journal's last commit, with something changed."""
    objects = runs.repo.objects
    tip = objects.commit(runs.repo.refs.read(JOURNAL))
    changed = objects.entries(tip.tree) | (entries or {})
    return objects.write_commit(
        objects.write_tree({name: entry for name, entry in changed.items() if entry}),
        parents(tip.parents) if parents else tip.parents,
        message(tip.message) if message else tip.message,
        author=FOUNDRY_IDENTITY,
        when=datetime.now(UTC),
    )


@pytest.mark.slow
def test_damaged_bytes_are_always_found():
    lines, chance = Script(*STORY).until(None).lines, random.Random(1)
    for _ in range(2000):
        at = chance.randrange(len(lines) - 1)  # the last is held by its commit, below
        if (line := damaged(lines[at], chance)) != lines[at]:
            with pytest.raises((Integrity, SchemaTooNew)):
                FOLD.replay("run", [*lines[:at], line, *lines[at + 1 :]])


@pytest.mark.slow
def test_forged_events_with_a_sound_chain_give_only_foundrys_errors():
    lines, chance, accepted = Script(*STORY).until(None).lines, random.Random(2), 0
    for _ in range(2000):
        events = [json.loads(line) for line in lines]
        holder = chance.choice([events, *events[1:], *events[1:], *events[1:]])
        key = chance.choice(range(1, len(holder)) if holder is events else list(holder))
        while isinstance(holder[key], dict) and holder[key] and holder is not events:
            holder, key = holder[key], chance.choice(list(holder[key]))
        if chance.random() < 0.2:
            del holder[key]
        else:
            holder[key] = chance.choice(events if holder is events else ODD_VALUES)
        # The first line stays as it is: its plan is held by a digest of its own.
        forged = lines[:1]
        for event in events[1:]:
            chain = {"seq": len(forged) + 1, "prev": digest_of(forged[-1])}
            forged.append(json.dumps(event | chain, separators=(",", ":")).encode())
        with suppress(Integrity):
            accepted += bool(FOLD.replay("run", forged))
    assert 0 < accepted < 1000


def test_a_forged_plan_gives_only_foundrys_errors():
    first, second, *_ = Script(*STORY).lines
    chance, accepted = random.Random(3), 0
    for _ in range(1000):
        event = json.loads(first)
        plan = event["data"]["plan"]
        holder = chance.choice([event["data"], plan, *plan["steps"]])
        holder[chance.choice([*holder, "repair", "attempts"])] = chance.choice(ODD_VALUES)
        event["data"]["planDigest"] = digest_of(json.dumps(event["data"]["plan"]).encode())
        with suppress(Integrity, SchemaTooNew):
            accepted += bool(FOLD.replay("run", rechained([event, json.loads(second)])))
    assert 0 < accepted < 500


def test_a_damaged_last_commit_is_always_found(runs, project):
    acquire(runs).release()
    objects, chance = runs.repo.objects, random.Random(4)
    whole = Journal(objects, RUN, runs.repo.refs.read(JOURNAL)).replay(FOLD)
    batch = project.git("show", f"{JOURNAL}:{EVENTS_FILE}").encode() + b"\n"
    for _ in range(60):
        if (data := damaged(batch, chance)) != batch:
            tip = recommit(runs, entries={EVENTS_FILE: Entry(FILE, objects.write_blob(data))})
            with refused("INTEGRITY"):
                Journal(objects, RUN, tip).replay(FOLD)
        tip = recommit(runs, message=lambda m: damaged(m.encode(), chance).decode(errors="replace"))
        with suppress(Integrity, SchemaTooNew):  # its subject means nothing
            assert Journal(objects, RUN, tip).replay(FOLD) == whole


def test_a_commit_holds_just_what_its_events_name(runs, project):
    objects, head = runs.repo.objects, project.git("rev-parse", "HEAD")
    blob = objects.write_blob(b"stowaway")
    assert Journal(objects, RUN, recommit(runs)).replay(FOLD).head.base == head
    for tip in (
        recommit(runs, entries={"extra": Entry(FILE, blob)}),
        recommit(runs, entries={EVENTS_FILE: None}),
        recommit(runs, parents=lambda old: old[:1]),
        recommit(runs, parents=lambda old: old[::-1]),
        recommit(runs, parents=lambda old: (*old, project.commit({"more": "x"}))),
        recommit(runs, parents=lambda old: ()),
        head,
        blob,
    ):
        with refused("INTEGRITY"):
            Journal(objects, RUN, tip).replay(FOLD)


def test_a_newer_journal_is_refused_and_nothing_is_written(runs, project):
    newer = recommit(runs, message=lambda text: text.replace("Format: 3", "Format: 99"))
    project.git("update-ref", JOURNAL, newer)
    runs.close()
    before = stored_files(project)
    assert project.error("lease", "acquire", RUN, status=5)["code"] == "SCHEMA_TOO_NEW"
    assert stored_files(project) == before
    lose_ledger(runs)
    with refused("SCHEMA_TOO_NEW"):
        runs.get(RUN)
    assert runs.ledger.ids() == []


def test_a_history_in_format_1_stays_valid():
    """Never write this file again: it stands for the journals that users have."""
    lines = Path(__file__).with_name("format-1.jsonl").read_bytes().splitlines()
    assert FOLD.replay("run", lines).head.outcome == "succeeded"
