"""The inbox of ten waiting runs, among 100 finished ones and among 10,000."""

import json
from functools import cache

from tests.bench.harness import at_most, duration, row

FEW, MANY, WAITING = 100, 10_000, 10
TEST = {"name": "test", "kind": "test", "run": "true"}


@cache
def filled(bench, finished):
    """The finished runs are copies of one real run. Half of the waiting ones are older."""
    path = bench.repository([TEST])
    bench.run(path, "git", "foundry", "run", "Finish", "--id", "model")
    with (path / ".foundry/profiles.toml").open("a") as file:
        file.write('[[profiles.default.steps]]\nname = "review"\nkind = "checkpoint"\n')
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
