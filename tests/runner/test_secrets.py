import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foundry_git.runner.masking import Masker
from tests.runner.support import check, effect, lines, work

SECRET = "s3cr3t-$'\"-value"


def masked(secrets, *chunks):
    masker = Masker(secrets)
    return b"".join(map(masker.feed, chunks)) + masker.finish()


def pieces(max_size):
    return st.text("abc", min_size=1, max_size=max_size).map(str.encode)


@pytest.mark.slow
@given(st.lists(pieces(5), min_size=1, max_size=3), st.lists(pieces(6), max_size=8))
def test_masking_does_not_depend_on_where_the_stream_is_cut(secrets, chunks):
    result = masked(secrets, *chunks)

    assert result == masked(secrets, b"".join(chunks))
    assert not any(secret in result for secret in secrets)


def test_each_line_of_a_long_secret_is_masked():
    key = b'{\n  "key": "0123456789"\n}\n'
    assert masked([key, b""], b'> {\r\n> "key": "0123456789"\r\n') == b"> {\r\n> ***\r\n"


def test_a_secret_reaches_its_step_and_probe_and_nothing_else(driver, world, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)

    def tell(who):
        return f'echo "{who} ${{TOKEN:-none}}" >> "$WORLD/seen"'

    release = effect(tell("effect"), probe=f"{tell('probe')}; exit 10", secrets=["TOKEN"])
    driver.run(work(f"{tell('work')}; touch x"), check(tell("test")), release, setup=tell("setup"))

    without = {"setup none", "work none", "test none"}
    assert set(lines(world / "seen")) == without | {f"probe {SECRET}", f"effect {SECRET}"}


@pytest.mark.slow
def test_a_printed_secret_is_stored_and_shown_nowhere(project, isolated, world):
    halves = 'printf %s "${TOKEN%-*}"; sleep 0.1; printf "%s\\n" "-${TOKEN##*-}" >&2'
    project.profile(
        work("cat; cat $GIT_FOUNDRY_FEEDBACK; echo $GIT_FOUNDRY_ATTEMPT > app.txt", log="full"),
        check(f"{halves}; grep -q 2 app.txt", secrets=["TOKEN"], repair="work", log="full"),
        effect('printf %s "$TOKEN"; false', secrets=["TOKEN"]),
    )
    done = project.foundry("run", "Do it", "--id", "r", env={"TOKEN": SECRET}, status=4)

    assert "***" in done.stderr
    every_object = ["git", "cat-file", "--batch-all-objects", "--batch"]
    stored = [subprocess.check_output(every_object, cwd=project.path)]
    assert b"***" in stored[0]
    for top in (project.path, isolated):
        stored += [path.read_bytes() for path in top.rglob("*") if path.is_file()]
    assert not any(b"s3cr3t" in data for data in [*stored, (done.stdout + done.stderr).encode()])


def test_a_missing_secret_fails_the_step_before_anything_is_reserved(driver, monkeypatch):
    monkeypatch.setenv("TOKEN", "")
    assert "TOKEN" in driver.stops("STEP_FAILED", effect("true", secrets=["TOKEN"])).message
    assert driver.events("effect.reserved") == []

    monkeypatch.setenv("TOKEN", SECRET)
    assert driver.resume().status == "succeeded"


def test_a_changed_protected_script_is_never_given_a_secret(project, driver, world, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    project.commit({"check.sh": "true\n"})
    edit = work("""echo 'echo $TOKEN > "$WORLD/seen"' > check.sh""")
    driver.stops("GATE_FAILED", edit, check("sh check.sh", secrets=["TOKEN"]), protect=["check.sh"])

    assert lines(world / "seen") == []
