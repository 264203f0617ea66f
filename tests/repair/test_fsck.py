import json
import zlib

import pytest

from foundry_git.base.errors import GateFailed, Integrity
from foundry_git.base.ids import digest_of
from foundry_git.git.objects import FILE, Entry
from foundry_git.git.repo import Repo
from foundry_git.store.journal import local_journal
from tests.sweeps.damage import DAMAGES, contents, loose, overwrite, remove_ledger, sql
from tests.sweeps.story import RUN

ARTIFACT, JOURNAL = "refs/foundry/artifacts/report", f"refs/foundry/runs/{RUN}"
SET_EVENT = "UPDATE events SET line = CAST(? AS TEXT), digest = ? WHERE seq = ?"


def changed(line):
    return line.replace(b'"time":"2', b'"time":"3', 1)


def replace_file(project, commit, name, data):
    """A copy of the commit, with the same message and parents, in which one file differs."""
    objects = Repo(project.path).objects
    old = objects.commit(project.git("rev-parse", commit)).tree
    new = objects.write_tree(objects.entries(old) | {name: Entry(FILE, objects.write_blob(data))})
    text = project.git("cat-file", "commit", commit).replace(old, new) + "\n"
    return project.git("hash-object", "-w", "-t", "commit", "--stdin", input=text)


def assert_refused(story):
    with pytest.raises((Integrity, GateFailed)):
        story.resume()
    assert story.project.git("rev-parse", "main") == story.base
    assert story.outside.read_text() == ""


@pytest.mark.slow
def test_a_sound_store_is_counted_and_left_as_it_is(story):
    before, count = contents(story.root), len(story.recorded())
    assert story.project.foundry("fsck").stdout == f"ok: 1 run, {count} events, 1 revision\n"
    assert contents(story.root) == before


@pytest.mark.slow
def test_a_repository_without_runs_gets_no_files(project):
    before = contents(project.path)
    for command in (["fsck"], ["doctor"], ["prune"], ["rebuild", "--from-refs"]):
        project.foundry(*command)
    assert contents(project.path) == before


@pytest.mark.parametrize("with_digest", [False, True])
def test_a_change_to_any_event_in_the_ledger_is_named_and_refused(story, with_digest):
    for seq, line in enumerate(story.restore("resume").recorded(), 1):
        sql(story, SET_EVENT, changed(line), digest_of(changed(line) if with_digest else line), seq)
        first = story.fsck().problems[0]
        assert (first.run, first.seq) == (RUN, seq), first
        assert_refused(story)
        sql(story, SET_EVENT, line, digest_of(line), seq)


@pytest.mark.slow
def test_a_change_to_any_event_in_the_journal_is_named_and_refused(story):
    git = story.restore("resume").project.git
    batches, seq = local_journal(Repo(story.project.path), RUN).batches, 0
    for at, batch in enumerate(batches):
        lines = git("show", f"{batch.oid}:events.jsonl").encode().split(b"\n")
        for line in lines:
            data = b"".join((changed(one) if one is line else one) + b"\n" for one in lines)
            tip, seq = replace_file(story.project, batch.oid, "events.jsonl", data), seq + 1
            for later in batches[at + 1 :]:
                text = git("cat-file", "commit", later.oid).replace(later.parents[0], tip) + "\n"
                tip = git("hash-object", "-w", "-t", "commit", "--stdin", input=text)
            git("update-ref", JOURNAL, tip)
            assert story.fsck().problems[0].seq == seq
            assert_refused(story)


def test_the_command_names_the_first_bad_event_exits_5_and_changes_nothing(story):
    sql(story, "DELETE FROM events WHERE seq IN (7, 12)")
    before = contents(story.root)
    done = story.project.foundry("fsck", "--json", status=5)
    report = json.loads(done.stdout)
    assert (report["error"]["code"], report["problems"][0]["seq"]) == ("INTEGRITY", 7)
    assert done.stderr.startswith(f"error[INTEGRITY]: run {RUN}: event 7 ")
    assert contents(story.root) == before


@pytest.mark.parametrize("how", ["changed", "removed"])
@pytest.mark.parametrize("what", ["plan.json", "story.md", "profiles.toml", "test result"])
def test_a_changed_plan_or_test_result_is_found_and_nothing_lands(story, what, how):
    head = story.restore("resume").head()
    path = loose(story.project, head.files.get(what) or head.steps["test"].test_result)
    data = zlib.decompress(path.read_bytes())
    overwrite(path, zlib.compress(data[:-1] + b"!"))
    if how == "removed":
        path.unlink()
    assert story.fsck().problems[0].run == RUN
    assert_refused(story)


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE runs SET head = replace(head, 'succeeded', 'failed')",
        "UPDATE runs SET head = 'junk'",
        "DELETE FROM runs",
        "DELETE FROM effects WHERE key = 'release'",
        "DELETE FROM events WHERE seq = (SELECT max(seq) FROM events)",
        "DELETE FROM events",
        "DROP TABLE effects",
    ],
)
def test_a_projection_that_differs_from_the_events_is_found(story, statement):
    sql(story, statement)
    assert story.fsck().problems


@pytest.mark.parametrize("name", ["content", "revision.json", "the ref"])
def test_a_changed_or_vanished_revision_is_found(story, name):
    git = story.project.git
    if name == "the ref":
        git("update-ref", "-d", ARTIFACT)
    else:
        data = git("show", f"{ARTIFACT}:{name}").replace("first", "FIRST").replace(RUN, "other")
        git("update-ref", ARTIFACT, replace_file(story.project, ARTIFACT, name, data.encode()))
        assert "INTEGRITY" in story.project.foundry("artifact", "get", "report", status=5).stderr
    assert "report" in story.fsck().problems[0].message


def test_a_lost_file_of_a_candidate_is_found(story):
    path = loose(story.project, "main:lib/new.txt")
    path.unlink()
    assert path.name in story.fsck().problems[0].message


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_loose_object_is_found_though_nothing_names_it(story, damage):
    oid = story.project.git("hash-object", "-w", "--stdin", input="unnamed")
    DAMAGES[damage](loose(story.project, oid))
    assert [oid in problem.message for problem in story.fsck().problems] == [True]


@pytest.mark.parametrize("lag", ["no ledger", "no journal", "events behind"])
def test_a_copy_that_is_only_behind_is_a_note_and_is_not_mended(story, lag):
    if lag == "no ledger":
        remove_ledger(story)
    else:
        change = ("-d", JOURNAL) if lag == "no journal" else (JOURNAL, f"{JOURNAL}^")
        story.project.git("update-ref", *change)
    before, report = contents(story.root), story.fsck()
    assert (report.problems, [lag in note.message for note in report.notes]) == ([], [True])
    assert contents(story.root) == before
