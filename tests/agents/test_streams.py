"""Each agent's stream becomes words and usage, and no line can break that."""

import json
from pathlib import Path

import pytest
from msgspec.structs import astuple

from foundry_git.agents import AGENTS
from foundry_git.agents.agent import LONGEST_LINE_BYTES
from foundry_git.plan.head import AgentUsage

SECRET = 's3cr"et/\\-v\U0001f511lue'


def stream(*lines):
    return b"".join(
        one if isinstance(one, bytes) else json.dumps(one).encode() + b"\n" for one in lines
    )


def read(name, data, size=7):
    agent = AGENTS[name](lambda text: text.replace(SECRET, "***"), Path("/top"))
    chunks = [agent.feed(data[at : at + size]) for at in range(0, len(data), size)]
    return b"".join([*chunks, agent.finish()]), astuple(agent.usage), agent.error


def said(block, message_id="m", **usage):
    message = {"id": message_id, "content": [block], "usage": usage}
    return {"type": "assistant", "message": message, "session_id": "s"}


def result(cost_usd=0.5, session="s", **usage):
    return {"type": "result", "total_cost_usd": cost_usd, "usage": usage, "session_id": session}


def text(words):
    return {"type": "text", "text": words}


def test_claude_counts_each_message_once_until_its_result_has_the_total():
    call = {"type": "tool_use", "name": "Edit", "input": {"file_path": "/top/a.py"}}
    lines = [said(text("Looking"), input_tokens=5), said(call, input_tokens=5)]
    assert read("claude", stream(*lines)) == (b"Looking\n> Edit: a.py\n", (5, None, None), None)
    lines += [result(input_tokens=9, cache_read_input_tokens=1, output_tokens=2)] * 2
    assert read("claude", stream(*lines))[1] == (10, 2, 0.5)
    models = {name: {"inputTokens": 3, "outputTokens": 1} for name in ("main", "subagent")}
    lines += [result(0.25, "another", input_tokens=3) | {"modelUsage": models}]
    assert read("claude", stream(*lines))[1] == (16, 4, 0.75)


GIVING_UP = {
    "claude": ({"type": "result", "is_error": True, "result": "no\nquota"}, result()),
    "codex": (
        {"type": "turn.failed", "error": {"message": "no quota"}},
        {"type": "turn.completed", "usage": {}},
    ),
    "gemini": (
        {"type": "result", "status": "error", "error": {"message": "no quota"}},
        {"type": "result", "status": "success"},
    ),
    "opencode": (
        {"type": "error", "error": {"name": "APIError", "data": {"message": "no quota"}}},
        {"type": "step_finish", "part": {"reason": "stop", "cost": 0}},
    ),
}


@pytest.mark.parametrize("name", GIVING_UP)
def test_an_error_counts_unless_the_agent_gets_further(name):
    error, success = GIVING_UP[name]
    assert read(name, stream(error)) == (b"error: no quota\n", (None, None, None), "no quota")
    assert read(name, stream(error, success))[2] is None


UNREADABLE = [
    b"plain text\n",
    b"\xff\xfe\x00\n",
    b'{"type": "result", "cut off\n',
    b"[" * 5000 + b"\n",
    b'{"type": "result", "usage": {"input_tokens": ' + b"9" * 5000 + b"}}\n",
    *(stream(line) for line in (3, None, [], {"type": "new"}, {"type": ["result"]})),
    *(stream(result(cost)) for cost in (-1, 1e300, float("nan"), float("inf"), "1", True)),
    *(stream(result(input_tokens=count)) for count in (-1, 2**64, 1.5, "7", [1])),
    stream({"type": "result", "usage": 7}),
    stream({"type": "user", "message": {"content": [7]}}),
]


def test_what_cannot_be_read_is_passed_through_and_counts_for_nothing():
    data = b"".join(UNREADABLE) + b"no newline"
    assert read("claude", data, 1000) == (data, (None, None, None), None)


def test_a_huge_line_is_passed_through_and_the_next_is_read():
    huge = stream(said(text("x" * LONGEST_LINE_BYTES), input_tokens=1))
    assert read("claude", huge + stream(result()), 65536) == (huge, (None, None, 0.5), None)


def test_a_secret_is_masked_however_it_is_escaped_cut_or_split():
    call = {"type": "tool_use", "name": "Bash", "input": {"command": "x" * 190 + SECRET + "y" * 9}}
    escaped = json.dumps({"type": "new", "is": SECRET}).replace("s3", "\\u00733").encode() + b"\n"
    shown = read("claude", stream(said(text(SECRET)), said(call), escaped))[0]
    assert shown.count(b"***") == 3 and b"3cr" not in shown
    part = {"type": "message", "role": "assistant", "delta": True}
    parts = stream(part | {"content": SECRET[:5]}, b"noise\n", part | {"content": SECRET[5:]})
    assert read("gemini", parts)[0] == b"noise\n***\n"


def test_an_agents_text_cannot_steer_a_terminal():
    shown = read("opencode", stream({"type": "text", "part": {"text": "\x1b]0;t\x07\ud800<b>"}}))[0]
    assert shown == b"\\x1b]0;t\\x07\\ud800<b>\n"


def test_usages_add_up_what_is_known():
    total = AgentUsage.total([AgentUsage(1200, 300, 0.1), AgentUsage(), AgentUsage(cost_usd=0.2)])
    assert (total, total.text) == (AgentUsage(1200, 300, 0.3), "$0.30, 1,200 tokens in, 300 out")
    assert (AgentUsage.total([]), AgentUsage.total([AgentUsage()]).text) == (AgentUsage(), "")
