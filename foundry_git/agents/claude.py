"""Claude Code."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import astuple

from foundry_git.agents.agent import Agent, reported
from foundry_git.base.errors import SandboxUnavailable
from foundry_git.plan.head import AgentUsage

_TOKENS_IN = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_MODEL_TOKENS_IN = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")
#: With one of these, it does not use the sign-in that it has stored.
_OTHER_SIGN_INS = (
    *("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
    *("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY"),
)


class Claude(Agent):
    # With -p nobody is asked, so what is not allowed here is refused: acceptEdits allows edits in
    # the workspace, Bash lets it run the tests, and --add-dir opens the outputs to its file tools.
    # The words go before the story, which would be taken for a command if it began like "/login".
    # ~/.claude is not `writable`, since a step could leave hooks there for the user's next session.
    run = """\
claude -p 'Make this change:' --output-format stream-json --verbose \\
  --permission-mode acceptEdits --allowedTools Bash --add-dir "$GIT_FOUNDRY_OUT\""""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._messages: set[str] = set()
        self._session, self._counted, self._last_text = None, AgentUsage(), ""

    @staticmethod
    def check_sign_in(env: Mapping[str, str], writable: Sequence[str]) -> None:
        name = env.get("CLAUDE_CONFIG_DIR") or "~/.claude"
        folder = Path(os.path.expanduser(name)).resolve()
        if any(map(env.get, _OTHER_SIGN_INS)) or not os.path.exists(folder / ".credentials.json"):
            return
        if not any(folder.is_relative_to(Path(os.path.expanduser(p)).resolve()) for p in writable):
            raise SandboxUnavailable(
                "in the sandbox, Claude Code cannot save a renewed sign-in, and may sign you out",
                "set CLAUDE_CODE_OAUTH_TOKEN (from `claude setup-token`) or ANTHROPIC_API_KEY, and "
                f"resume the run; or add {name} to the profile's writable, and fork it",
            )

    def read(self, line: Any) -> Iterator[str]:
        match line:
            case {"type": "assistant", "message": {"content": [*blocks]} as message}:
                self.is_refused = line.get("error") == "authentication_failed"
                # Each block of a message repeats its usage. It serves if no result ever comes.
                if message.get("id") not in self._messages:
                    self._count(line, _usage_of(message), is_total=False)
                    self._messages.update(filter(None, [message.get("id")]))
                yield from map(self._block, blocks)
            case {"type": "user", "message": {"content": [*blocks]}}:
                yield from (self._block(block) for block in blocks if block.get("is_error"))
            case {"type": "result"}:
                self._count(line, _usage_of(line), is_total=True)
                self.error, text = None, line.get("result") or ""
                if line.get("is_error"):
                    yield self.gave_up(
                        text or " ".join(line.get("errors", ())) or line.get("subtype")
                    )
                elif text != self._last_text:
                    yield text
            case {"type": "system", "subtype": "api_retry"}:
                yield self.trouble(f"the model did not answer ({line.get('error')}); asking again")
            case {
                "type": "system" | "user" | "stream_event" | "rate_limit_event" | "tool_progress"
            }:
                pass
            case _:
                raise ValueError

    def _block(self, block: Any) -> str:
        match block:
            case {"type": "text", "text": str(text)}:
                self._last_text = text
                return text
            case {"type": "tool_use"}:
                return self.tool(block["name"], block.get("input", {}))
            case {"type": "tool_result", "content": [{"text": text}, *_] | text}:
                return self.trouble(text)
        return ""

    def _count(self, line: Any, usage: AgentUsage, *, is_total: bool) -> None:
        """Take in a message's usage, or a total of its session, less what was counted already."""
        if (session := line.get("session_id")) != self._session:
            self._session, self._counted = session, AgentUsage()
        if is_total:
            pairs = zip(astuple(usage), astuple(self._counted), strict=True)
            usage = AgentUsage(*(max((new or 0) - (old or 0), 0) for new, old in pairs))
        self.used(usage)
        is_over = is_total and session is None
        self._counted = AgentUsage() if is_over else AgentUsage.total([self._counted, usage])


def _usage_of(part: Any) -> AgentUsage:
    cost_usd, usage = part.get("total_cost_usd"), part.get("usage") or {}
    if models := (part.get("modelUsage") or {}).values():  # unlike `usage`, it covers subagents
        tokens_in = [model.get(name) for model in models for name in _MODEL_TOKENS_IN]
        return reported(tokens_in, [model.get("outputTokens") for model in models], cost_usd)
    return reported([*map(usage.get, _TOKENS_IN)], [usage.get("output_tokens")], cost_usd)
