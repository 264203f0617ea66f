"""The second back end beside pygit2. Needs FOUNDRY_TEST_CURRENT_GIT, whose Git serves all rows."""

import os
from functools import partial
from unittest import mock

from tests.bench.harness import at_most
from tests.bench.throughput import EFFECTS, STEPS, time_steps, timed_loop

KINDS = {
    "pygit2": ("sha1", "files"),
    "SHA-256": ("sha256", "files"),
    "reftable and SHA-256": ("sha256", "reftable"),
}


def second(bench):
    effects, steps = timed_loop(bench, "with_foundry", "effects"), partial(time_steps, bench)

    def within(kind, measure):
        path = os.pathsep.join([os.environ["FOUNDRY_TEST_CURRENT_GIT"], bench.env["PATH"]])
        names = ("PATH", "GIT_DEFAULT_HASH", "GIT_DEFAULT_REF_FORMAT")
        return mock.patch.dict(bench.env, zip(names, (path, *kind), strict=True))(measure)

    for work, measure in {f"{EFFECTS:,} effects": effects, f"{STEPS} work steps": steps}.items():
        took = bench.medians({name: within(kind, measure) for name, kind in KINDS.items()})
        for name in list(KINDS)[1:]:
            at_most(f"{work}, {name}", took[name], "pygit2", took["pygit2"], 1.5)
