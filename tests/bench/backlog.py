"""A backlog: what more jobs gain, and how the scheduler's time grows with the stories."""

import json

from tests.bench.harness import MIB, at_most, row, size


def _drain(bench, stories, wait_s, jobs):
    """Take that many stories from their files to their reviews."""
    agent = f'sleep {wait_s}; touch "$GIT_FOUNDRY_RUN"'
    steps = [
        {"name": "work", "kind": "work", "run": agent},
        {"name": "test", "kind": "test", "run": "true"},
        {"name": "review", "kind": "checkpoint", "carry": True},
        {"name": "land", "kind": "land", "rebase": True},
    ]
    path, folder = bench.repository(steps), bench.folder()
    files = [folder / f"story-{number:03}.md" for number in range(stories)]
    for file in files:
        file.write_text(f"Do {file.stem}\n")
    words = ("git", "foundry", "run", "--each", *files, "--jobs", str(jobs), "--json")
    done = bench.run(path, *words, status=3)
    assert [run["needs"] for run in json.loads(done.stdout)] == ["approval"] * stories
    return done


def jobs(bench):
    took = {count: _drain(bench, 12, 5, count).seconds for count in (4, 1)}
    at_most("12 stories whose agent waits 5 s, `--jobs 4`", took[4], "`--jobs 1`", took[1], 0.3)


def stories(bench):
    few, many = (_drain(bench, count, 0, 4) for count in (50, 500))
    at_most("500 stories, `--jobs 4`", many.seconds, "50 stories", few.seconds, 11)
    peak = many.peak_bytes
    row("Its peak memory", size(peak), target="under 200 MiB", met=peak < 200 * MIB)
