"""Gemini CLI. It reports tokens only at its end, and never a cost."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from foundry_git.agents.agent import LONGEST_LINE_BYTES, Agent, reported
from foundry_git.base.errors import SandboxUnavailable

#: Where it finds a key without the keyring, below its home.
_KEY_FILES = (".gemini/gemini-credentials.json", ".gemini/.env", ".env")
_NOT_SIGNED_IN = 41  # its exit status


class Gemini(Agent):
    # A workspace is a new folder, and in one that it does not trust Gemini refuses to edit.
    # auto_edit allows the edits, but the model is offered no shell unless that is allowed by name.
    # Its file tools reach only the workspace and the included folders. It has commands, as "/init".
    run = """\
{ echo 'Make this change:'; cat; } | gemini --output-format stream-json --skip-trust \\
  --approval-mode auto_edit --allowed-tools run_shell_command \\
  --include-directories "$GIT_FOUNDRY_OUT\""""
    writable = ("~/.gemini",)
    # With this, it hides nearly every variable from its shell, Foundry's own too.
    withheld = ("GITHUB_SHA",)

    _message = ""  # it comes in parts, and a secret may be cut between two

    @staticmethod
    def check_sign_in(env: Mapping[str, str], writable: Sequence[str]) -> None:
        home = Path(env.get("GEMINI_CLI_HOME") or os.path.expanduser("~"))
        if env.get("GEMINI_API_KEY") or any(os.path.exists(home / name) for name in _KEY_FILES):
            return
        with suppress(OSError):
            if b'"gemini-api-key"' in (home / ".gemini/settings.json").read_bytes():
                raise SandboxUnavailable(
                    "Gemini CLI keeps a key that was typed in the keyring, which the sandbox hides",
                    "set GEMINI_API_KEY, and resume the run",
                )

    def lacks_sign_in(self, exit_code: int | None) -> bool:
        return exit_code == _NOT_SIGNED_IN

    def held_back(self) -> str:
        text, self._message = self._message, ""
        return text

    def read(self, line: Any) -> Iterator[str]:
        match line:
            case {"type": "message", "role": "assistant", "content": text}:
                self._message += text
                if not line.get("delta") or len(self._message) > LONGEST_LINE_BYTES:
                    yield self.held_back()
            case {"type": "tool_use"}:
                call = self.tool(line["tool_name"], line.get("parameters", {}))
                yield from (self.held_back(), call)
            case {"type": "tool_result", "error": {"message": text}} | {
                "type": "error",
                "message": text,
            }:
                yield from (self.held_back(), self.trouble(text))
            case {"type": "result"}:
                stats = line.get("stats") or {}
                tokens_in, tokens_out = stats.get("input_tokens"), stats.get("output_tokens")
                # Only the total has the tokens of thought.
                rest = (stats.get("total_tokens") or 0) - (tokens_in or 0) - (tokens_out or 0)
                self.used(reported([tokens_in], [tokens_out, max(rest, 0)]))
                self.error = None
                yield self.held_back()
                if line.get("status") == "error":
                    yield self.gave_up((line.get("error") or {}).get("message"))
            case {"type": "init" | "message" | "tool_result"}:
                pass
            case _:
                raise ValueError
