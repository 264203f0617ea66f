"""Time and memory as a run's history, an artifact or a log grows."""

import os
import statistics

from tests.bench.harness import MIB, duration, row, size

FEW, MANY = 10_000, 100_000
CRASHED = 9


def events(bench):
    def life(count):
        path, effects = bench.repository(), count // 2
        crash = bench.program("with_foundry", "crash", effects)
        return {
            "append": bench.run(path, *crash, status=CRASHED),
            "resume": bench.run(path, *bench.program("with_foundry", "recover", effects)),
            "`fsck`": bench.run(path, "git", "foundry", "fsck"),
            "`rebuild`": bench.run(path, "git", "foundry", "rebuild"),
            "`rebuild --from-refs`": bench.run(path, "git", "foundry", "rebuild", "--from-refs"),
        }

    rounds = [(life(FEW), life(MANY)) for _ in range(min(bench.rounds, 3))]
    for name in rounds[0][0]:
        few, many = (statistics.median(pair[i][name].seconds for pair in rounds) for i in (0, 1))
        peak = max(pair[1][name].peak_bytes for pair in rounds)
        row(
            f"{MANY:,} events in a run: {name}",
            f"{duration(many)}, {size(peak)}",
            f"{FEW:,} events: {duration(few)}",
            f"{many / few:.1f}x",
            "at most 12x, under 200 MiB",
            many / few <= 12 and peak < 200 * MIB,
        )


def gibibyte(bench):
    big = bench.folder() / "big"
    with big.open("wb") as file:
        file.writelines(os.urandom(MIB) for _ in range(1024))  # random bytes do not compress
    path = bench.repository([{"name": "loud", "kind": "test", "run": f"cat {big}", "log": "full"}])
    commands = {
        "`artifact publish`": f"git foundry artifact publish big {big} --expect none",
        "`artifact get`": f"git foundry artifact get big | cmp - {big}",
        "a step's log, kept in full": "git foundry run Loud",
        "`logs`": f"git foundry logs | cmp - {big}",
    }
    for name, command in commands.items():
        took = bench.run(path, "sh", "-c", command)
        shown = f"{duration(took.seconds)}, {size(took.peak_bytes)}"
        row(f"1 GiB: {name}", shown, target="under 100 MiB", met=took.peak_bytes < 100 * MIB)
