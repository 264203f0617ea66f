import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from foundry_git.review import report
from foundry_git.review.text import inline, visible
from tests.helpers import step
from tests.review.support import CHECKPOINT, STEERING, WORK, review_of, screen, start

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
#: What a forge makes a mention, a link, an emoji or a formula of, outside code.
LIVE = re.compile(r"[@#$<>\[\]`|]|www\.|://|GH-\d|:\w+:")
PIECES = ["`", "```", "~~~", "\n", "\r", " ", "\\", "*", "_", "<b>", "@a", "#1", "[a](b)", "|", "a"]
awkward = st.lists(st.sampled_from(PIECES), min_size=1).map("".join)


def spans(text):
    return [child for token in PARSER.parse(text) for child in token.children or ()]


def check_inert(text):
    own = r"<details>\n<summary>[\w ()]+</summary>\n|</details>\n"
    blocks = [token.content for token in PARSER.parse(text) if token.type == "html_block"]
    assert all(re.fullmatch(own, block) for block in blocks)
    assert sum(block.startswith("<details>") for block in blocks) * 2 == len(blocks)
    assert {span.type for span in spans(text)} <= {
        "text",
        "code_inline",
        "strong_open",
        "strong_close",
    }
    assert not [s.content for s in spans(text) if s.type == "text" and LIVE.search(s.content)]


@given(awkward)
def test_any_text_comes_back_from_a_code_span_and_a_fence(text):
    [span] = spans(report.code(text, 10_000))
    assert (span.type, span.content.strip()) == ("code_inline", inline(text).strip())
    tokens = PARSER.parse("- item\n\n" + report.fence(text, indent="  ") + "after")
    assert [t.content for t in tokens if t.type == "fence"] == [visible(text) + "\n"]
    assert tokens[-2].content == "after"
    check_inert(f"said {report.words(text)}")


@pytest.mark.slow
def test_other_peoples_text_makes_no_link_mention_or_html(marked_up):
    text = report.as_markdown(marked_up)
    check_inert(text)
    assert "The checkpoint says: `</pre>" in text
    assert "@someone" in text and not set(STEERING) & set(text)


@pytest.mark.slow
def test_a_huge_run_is_cut_to_fit_and_says_how_to_see_the_rest(project):
    tests = {f"tests/{'語' * 60}{number}.py": f"{number}\n" for number in range(520)}
    project.commit(tests)
    project.profile(WORK, step("test", "test", run="seq 300000", log="full"), CHECKPOINT)
    files = {name: f"``` {name}\n" * 9 for name in tests}
    files |= {"a-long": "語\n" * 30_000 + "the end\n", "a-wide": "`" * 100_000, "b": "small\n"}
    start(project, files, story="語 word " * 9000)
    review = review_of(project)

    text = report.as_markdown(review)
    assert 30_000 < len(text.encode()) <= report.MOST_BYTES < 65_536
    check_inert(text)
    assert "+small" in text and "For the rest: `git foundry review it`" in text
    assert review.commands["approve"] in text

    html = report.render_report(review, "html")
    assert len(html.encode()) < 3_000_000
    for note in ("Cut short", "23 more files changed", "Only the end is here", "500 more"):
        assert note in html
    assert ">small<" in html and "\n300000<" in html and "the end<" not in html

    shown = screen(review)
    assert "+the end" in shown, "the terminal gets every line"
    assert shown[: shown.index("approve:")].count("\n") < 45
