import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foundry_git.base.errors import FoundryError, LimitExceeded
from foundry_git.base.text import printable
from foundry_git.plan.fold import check_plan
from foundry_git.plan.keys import Place
from foundry_git.profile import file_keys
from foundry_git.profile.resolve import read_policy, same_profile
from foundry_git.profile.toml_file import read
from tests.profile.sources import (
    STORY,
    History,
    overlay_file,
    pin,
    plan_of,
    profiles,
    refusal,
    upgrade,
)

STEP = "[[profiles.default.steps]]\nname = 'a'\nkind = 'work'\n"
PROFILES = profiles(*STORY, keep=["a"], protect=[":!b"]) + "[verify]\nbranches = ['main']\n"
OVERLAY = (
    "generation = 2 # now\nsteps.implement.run = '''\nx\n'''\nsteps.implement.env = { A = 'b' }\n"
    "[[tests]]\nname = 'types'\nrun = \"y\"\ntimeout = '1m'\n"
)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_line_endings_and_a_byte_order_mark_change_no_command(newline, encoding):
    text = STEP + "run = '''\necho é\necho 二\n'''\n"
    assert plan_of(text.replace("\n", newline).encode(encoding)).steps[0].run == "echo é\necho 二\n"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b"run = make test", 'write key = "text"'),
        ("run = “make”".encode(), r"replace '\u201c'"),
        ("run =\u00a0'make'".encode(), r"replace '\xa0'"),
        (b'run = "grep \\d"', "single quotes"),
        (b"run = '''make", "left open"),
        (b"name = 'b'", "each key once"),
        (b"```", "Markdown fence"),
        (b"<<<<<<< HEAD", "merge conflict"),
        (b"run = 'caf\xe9'", "save the file as UTF-8"),
    ],
)
def test_broken_toml_is_reported_with_its_line(line, words):
    said = refusal(STEP.encode() + line + b"\n")
    assert ", line 4:" in said and words in said


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("#" * (256 * 1024 + 1), id="size"),
        pytest.param("a = " + "[\n" * 100_000, id="lists"),
        pytest.param("a = " + "{a=" * 80_000, id="tables"),
        pytest.param("a = " + "[" * 65 + "]" * 65, id="just too deep"),
        pytest.param("a." * 120_000 + "a = 1", id="key"),
        pytest.param("[" + "'a' . " * 40_000 + "a]", id="header"),
        pytest.param('a = ["""x"""", ' + "[" * 100_000, id="after a string"),
    ],
)
def test_input_past_a_limit_is_refused(text, monkeypatch):
    if text.count(".") > 1000:  # tomllib would take minutes
        monkeypatch.delattr(tomllib, "loads")
    assert "limit of" in refusal(None, text, LimitExceeded)


@pytest.mark.parametrize("quote", ["'", '"', "'''", '"""'])
def test_strings_and_comments_do_not_count_as_nesting(quote):
    noise = "[{." * 100
    assert plan_of(f"{STEP}run = {quote}{noise}{quote} # {noise}").steps[0].run == noise


@pytest.mark.parametrize("number", ["9" * 5000, "0x" + "f" * 5000], ids=["decimal", "hex"])
def test_a_huge_number_is_an_ordinary_error(number):
    assert "profiles.toml" in refusal(f"generation = {number}")


def only_our_errors(action):
    try:
        action()
    except FoundryError as error:
        said = error.message + error.hint
        assert error.exit_status == 2 and error.hint and printable(said) == said


PIECES = st.sampled_from([*"[]{}.,=#'\"\\\n\r\0\x1b 1", "'''", '"""', "\\u0000", "\\u001b", "é"])


@st.composite
def damaged(draw, text):
    data = text.encode()
    for _ in range(draw(st.integers(0, 2))):
        at = draw(st.integers(0, len(data)))
        piece = draw(PIECES.map(str.encode) | st.binary(max_size=2))
        data = data[:at] + piece + data[at + draw(st.integers(0, 6)) :]
    return data


@pytest.mark.slow
@settings(max_examples=300)
@given(damaged(PROFILES))
def test_damaged_profiles_give_only_our_errors(data):
    history = History(data)
    only_our_errors(lambda: check_plan(history.resolve().plan))
    only_our_errors(lambda: read_policy(history, history.tip))
    only_our_errors(lambda: same_profile(history, "default", history.tip, history.tip))


@pytest.mark.slow
@settings(max_examples=300)
@given(damaged(OVERLAY))
def test_damaged_overlays_give_only_our_errors(data):
    history = History(PROFILES)

    def there_and_back():
        steps = history.resolve(data).plan.steps
        pinned = pin(history, overlay_file(data), history.tip)
        upgraded = upgrade(history, overlay_file(pinned), history.tip)
        assert history.resolve(pinned).plan.steps == history.resolve(upgraded).plan.steps == steps

    only_our_errors(there_and_back)


def slots(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from slots(node[key])


@pytest.mark.parametrize(("shape", "text"), [("Profiles", PROFILES), ("Overlay", OVERLAY)])
def test_any_value_in_any_place_gives_only_our_errors(shape, text):
    odd = tomllib.loads(
        'a = ["", "\\u001b", -1, nan, true, 2024-01-01, [], [[]], [{}], {}, {"\\u001b" = {}}]'
    )["a"]
    document = tomllib.loads(text)
    for parent, key in list(slots(document)):
        for value in (*odd, parent[key]):
            parent[key] = value
            only_our_errors(lambda: read(getattr(file_keys, shape), document, Place("file")))
