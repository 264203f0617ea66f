"""opencode."""

from collections.abc import Iterator
from typing import Any

from foundry_git.agents.agent import Agent, reported


class Opencode(Agent):
    # It edits and runs commands by default, and has no flag for one more folder. Once it refuses a
    # path outside, it would end with status 0 and half of the work, unless it is told to continue.
    run = """\
OPENCODE_CONFIG_CONTENT='{
  "permission": {"external_directory": {"{env:GIT_FOUNDRY_OUT}/*": "allow"}},
  "experimental": {"continue_loop_on_deny": true}
}' opencode run --format json"""
    # It makes all four when it first starts, and stops if it cannot.
    writable = tuple(
        f"~/{parent}/opencode" for parent in (".cache", ".config", ".local/share", ".local/state")
    )

    def read(self, line: Any) -> Iterator[str]:
        match line:
            case {"type": "text", "part": {"text": text}}:
                yield text
            case {"type": "tool_use", "part": {"tool": name, "state": state}}:
                yield self.tool(name, state.get("input", {}))
                if state.get("status") == "error":
                    yield self.trouble(state.get("error"))
            case {"type": "step_finish", "part": part}:
                tokens = part.get("tokens") or {}
                tokens_in = [
                    tokens.get("input"),
                    *map(tokens.get("cache", {}).get, ("read", "write")),
                ]
                tokens_out = [tokens.get("output"), tokens.get("reasoning")]
                self.used(reported(tokens_in, tokens_out, part.get("cost")))
                if part.get("reason") in ("stop", "tool-calls"):
                    self.error, self.is_refused = None, False
            case {"type": "error", "error": error}:
                name, data = error.get("name"), error.get("data", {})
                self.is_refused = name == "ProviderAuthError" or data.get("statusCode") == 401
                yield self.gave_up(data.get("message") or name)
            case {"type": "step_start" | "reasoning"}:
                pass
            case _:
                raise ValueError
