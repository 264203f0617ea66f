"""10,000 archived runs: archiving them, and what they then cost a fetch, a CI job and `verify`."""

import os
import shutil
from functools import cache

from tests.bench.harness import at_most, duration, row
from tests.bench.many_runs import STORY

RUNS = int(os.environ.get("FOUNDRY_BENCH_RUNS", 10_000))
RELEASE = {"name": "release", "kind": "effect", "run": "true", "runner": "ci"}
SHARED = ("--remote", "origin")


def _team(bench, steps):
    laptop, origin = bench.repository(steps), bench.folder()
    bench.run(origin, "git", "init", "-q", "--bare")
    bench.run(laptop, "git", "remote", "add", "origin", origin.as_uri())
    bench.run(laptop, "git", "push", "-q", "-u", "origin", "main")
    return laptop, origin


def _land(bench, laptop, run_id, status=0):
    bench.run(laptop, "git", "foundry", "run", "Land it", "--id", run_id, *SHARED, status=status)
    bench.run(laptop, "git", "pull", "-q")


@cache
def _store(bench, runs):
    """A laptop and its remote, with that many archived runs and one that waits for CI."""
    laptop, origin = _team(bench, [*STORY, RELEASE])
    _land(bench, laptop, "the-template", status=3)
    bench.run(laptop, "git", "foundry", "resume", "the-template", "--runner", "ci")
    if runs:
        bench.run(origin, *bench.program("copies_with_foundry", "the-template", runs - 1))
        pushes = bench.folder() / "pushes"
        counting = f"echo >> {pushes}; git-receive-pack"
        bench.run(laptop, "git", "config", "remote.origin.receivepack", counting)
        flags = ("--older-than", "0s", *SHARED)
        done = bench.run(laptop, "git", "foundry", "archive", *flags)
        assert f"archived {runs:,} runs" in done.stdout, done.stdout
        took = f"{duration(done.seconds)}, {len(pushes.read_text())} pushes"
        row(f"`archive` of a remote's {runs:,} runs, from a clone that has none of them", took)
    else:
        for place in (laptop, origin):
            bench.run(place, "git", "update-ref", "-d", "refs/foundry/runs/the-template")
        shutil.rmtree(laptop / ".git/foundry")
    _land(bench, laptop, "waiting", status=3)
    return laptop, origin


def fetch(bench):
    """In the clone that archived them, before any `git gc`."""
    places = {"many": _store(bench, RUNS)[0], "none": _store(bench, 0)[0]}
    contenders = {
        name: lambda place=place: bench.run(place, "git", "fetch", "-q").seconds
        for name, place in places.items()
    }
    took = bench.medians(contenders, bench.rounds * 5)
    work = f"What {RUNS:,} archived runs add to `git fetch`"
    at_most(work, max(0.0, took["many"] - took["none"]), "a fetch with none", took["none"], 2)


def ci(bench):
    """The clone, and the `resume --all` that finds the one run and does its one step."""

    def job(origin, identity):
        ref = "refs/foundry/runs/waiting"
        waiting = bench.run(origin, "git", "rev-parse", ref).stdout.strip()

        def measure():
            bench.run(origin, "git", "update-ref", ref, waiting)
            clone = bench.folder()
            cloned = bench.run(clone, "git", "clone", "-q", "--depth=1", origin.as_uri(), ".")
            bench.run(clone, "git", "config", "remote.origin.foundryIdentity", identity.as_uri())
            done = bench.run(clone, "git", "foundry", "resume", "--all", *SHARED, "--runner", "ci")
            assert "succeeded" in done.stdout, done.stdout
            return cloned.seconds + done.seconds

        return measure

    none, many = _store(bench, 0)[1], _store(bench, RUNS)[1]
    took = bench.medians({"none": job(none, none), "many": job(many, many)}, bench.rounds * 2)
    work = f"A fresh CI clone finds its work among {RUNS:,} archived runs"
    at_most(work, took["many"], "among none", took["none"], 1.5)


def verify(bench, commits=100):
    laptop, origin = _team(bench, [STORY[0], STORY[-1]])
    for number in range(commits):
        _land(bench, laptop, f"run-{number}")
    bench.run(laptop, "git", "foundry", "archive", *(f"run-{n}" for n in range(0, commits, 2)))
    clone, calls = bench.folder(), bench.folder() / "calls"
    bench.run(clone, "git", "clone", "-q", origin.as_uri(), ".")
    counting = f"echo >> {calls}; git-upload-pack"
    bench.run(clone, "git", "config", "remote.origin.uploadpack", counting)
    done = bench.run(clone, "git", "foundry", "verify", f"HEAD~{commits}..HEAD", *SHARED)
    made = len(calls.read_text())
    work = f"`verify --remote` of {commits} commits, half of them archived"
    ours = f"{made} connections, {duration(done.seconds)}"
    row(work, ours, target="at most 3 connections", met=made <= 3)
