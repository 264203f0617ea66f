"""The inbox of ten waiting runs, among 100 finished ones and among 10,000; and a team's."""

import json
from functools import cache

from tests.bench.harness import at_most, duration, row

FEW, MANY, WAITING = 100, 10_000, 10
TEST = {"name": "test", "kind": "test", "run": "true"}
REVIEW = '[[profiles.default.steps]]\nname = "review"\nkind = "checkpoint"\n'


@cache
def filled(bench, finished):
    """The finished runs are copies of one real run. Half of the waiting ones are older."""
    path = bench.repository([TEST])
    bench.run(path, "git", "foundry", "run", "Finish", "--id", "model")
    with (path / ".foundry/profiles.toml").open("a") as file:
        file.write(REVIEW)
    bench.run(path, "git", "commit", "-qam", "Review")
    for number in range(WAITING):
        if number == WAITING // 2:
            bench.run(path, *bench.program("inbox_with_foundry", "fill", finished - 1))
        bench.run(path, "git", "foundry", "run", f"Wait {number}", status=3)
    return path


def inbox(bench):
    stores = {count: filled(bench, count) for count in (FEW, MANY)}

    def command(count):
        done = bench.run(stores[count], "git", "foundry", "inbox", "--json")
        assert len(json.loads(done.stdout)) == WAITING
        return done.seconds

    def method(count):
        return float(bench.run(stores[count], *bench.program("inbox_with_foundry", "time")).stdout)

    first_s = command(MANY)
    command(FEW)
    for what, measure in (("`inbox`", command), ("`Store.inbox`", method)):
        took = bench.medians({n: lambda n=n, measure=measure: measure(n) for n in stores})
        at_most(f"{what}, {MANY:,} finished runs", took[MANY], f"with {FEW}", took[FEW], 2)
    row(f"The first `inbox` of a store with {MANY:,} finished runs", duration(first_s))


def _team(bench, finished):
    """A teammate's clone of a remote with that many finished runs, and ten that wait."""
    origin, clone = bench.folder(), bench.folder()
    path = bench.repository([TEST])
    profiles = path / ".foundry/profiles.toml"
    bench.run(origin, "git", "init", "-q", "--bare")
    bench.run(path, "git", "remote", "add", "origin", origin)

    def commit(text):
        profiles.write_text(text)
        bench.run(path, "sh", "-ec", "git commit -qam Profile && git push -q origin main")

    commit(f'shared = "{origin}"\n{profiles.read_text()}')
    bench.run(path, "git", "foundry", "run", "Finish", "--id", "model")
    commit(profiles.read_text() + REVIEW)
    for number in range(WAITING):
        bench.run(path, "git", "foundry", "run", f"Wait {number}", status=3)
    bench.run(path, *bench.program("inbox_with_foundry", "fill", finished - 1))
    bench.run(path, "git", "push", "-q", "origin", "refs/foundry/runs/*")
    bench.run(origin, "git", "gc", "-q")  # as a forge does
    bench.run(clone, "git", "clone", "-q", f"file://{origin}", ".")
    return clone


def shared(bench):
    clones = {count: _team(bench, count) for count in (200, 2_000)}

    def command(count):
        done = bench.run(clones[count], "git", "foundry", "inbox", "--json")
        assert len(json.loads(done.stdout)) == WAITING
        return done.seconds

    first = {count: command(count) for count in clones}
    took = bench.medians({count: lambda count=count: command(count) for count in clones})
    at_most("`inbox`, 2,000 finished shared runs", took[2_000], "with 200", took[200], 2)
    beside = f"with 200: {duration(first[200])}"
    row("A new clone's first `inbox` among them", duration(first[2_000]), beside)
