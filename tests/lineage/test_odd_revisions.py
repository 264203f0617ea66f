"""Whatever is typed for a revision, the answer is a result or an error that names the cause."""

import pytest

from foundry_git import FoundryError, Store

NO_COMMIT = [
    *("^HEAD", "^^HEAD", "^", "^HEAD:app.txt", "^@{0}", "HEAD^!", "HEAD^@", "HEAD^-", "HEAD^9"),
    *("HEAD^{tree}", "HEAD^{blob}", "HEAD^{", "HEAD^{/(}", "HEAD:app.txt", "HEAD:", ":app.txt"),
    *(
        ":/(",
        ":/no such words",
        ":",
        "@{",
        "@{u}",
        "@{-9}",
        "@{999}",
        "nope@{0}",
        "HEAD~" + "9" * 30,
    ),
    *("-", "--", "--all", "--output=x", "*", "refs/heads/*", " ", "HEAD HEAD", "HEAD\nHEAD"),
    *("origin/", "origin/^main", "/", "../..", "0" * 40, "f" * 64, "\udcff", "\ud800", "a\0b"),
    *("x" * 300, "x/" * 1500 + "x", "x" * 200_000, "base^..^HEAD", "^base..", "base..main..HEAD"),
]
ODD_BUT_POSSIBLE = ["", "..", "base..", "..base", "HEAD..HEAD", "@", "HEAD^0", ":/Story", "@{0}"]


def calls(store, text, remote):
    on = {"remote": remote}
    yield lambda: store.verify(text, **on)
    yield lambda: store.verify(f"{text}..HEAD", **on)
    yield lambda: store.verify(f"base..{text}", require="all", **on)
    yield lambda: store.seal("Story", base=text, **on)
    yield lambda: store.seal(None, source=text, **on)
    yield lambda: store.seal(None, source="fixed", base=text, **on)
    yield lambda: store.amend("open", source=text)
    yield lambda: store.resume("open", trust=[text])


@pytest.mark.slow
@pytest.mark.parametrize("remote", [None, "origin"])
def test_no_revision_gives_an_internal_error(world, remote):
    world.ask("open", *(["--remote", remote, "--base", "base"] if remote else []))
    found = []
    with Store.open(world.path) as store:
        for text in NO_COMMIT + ODD_BUT_POSSIBLE:
            for number, call in enumerate(calls(store, text, remote)):
                try:
                    call()
                except FoundryError as error:
                    if error.code in ("INTERNAL", "INTEGRITY", "REMOTE_UNAVAILABLE"):
                        found.append((text[:30], number, error.code, error.message[:90]))
                except Exception as error:
                    found.append((text[:30], number, repr(error)[:90]))
    assert not found, "\n".join(map(repr, found))


@pytest.mark.parametrize("text", ["^HEAD", "^HEAD..HEAD", "HEAD^{tree}"])
def test_what_is_not_one_commit_is_not_found(world, text):
    assert world.error("verify", text)["code"] == "NOT_FOUND"


def test_a_ref_is_not_moved_to_an_excluded_commit(world):
    world.json("create", "Mine", "--id", "mine")
    token = world.json("lease", "acquire", "mine")["token"]
    for new, expect in (("^HEAD", "none"), ("HEAD", "^HEAD")):
        words = ("mine", "refs/tags/v1", new, "--expect", expect, "--token", token)
        assert world.error("ref", "update", *words)["code"] == "NOT_FOUND"


def test_a_commit_may_be_named_by_the_words_of_its_message(world):
    assert world.verdict(":/Story of fix").oid == world.oid("fixed")
