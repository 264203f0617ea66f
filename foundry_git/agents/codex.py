"""Codex. It reports tokens only when a turn is complete, and never a cost."""

from collections.abc import Iterator
from typing import Any

from foundry_git.agents.agent import Agent, reported


class Codex(Agent):
    # workspace-write allows edits and commands, in a sandbox of Codex's own that --add-dir opens to
    # the outputs. Inside ours that one cannot always be made, as for root. Every tool call would
    # fail, with an exit status of 0, so there ours has to do alone.
    run = """\
mode=workspace-write
if [ "$GIT_FOUNDRY_ISOLATION" = sandbox ] && ! bwrap --unshare-user --ro-bind / / true 2>/dev/null
then mode=danger-full-access; fi
codex exec --json --sandbox $mode --add-dir "$GIT_FOUNDRY_OUT" -"""
    writable = ("~/.codex",)

    def read(self, line: Any) -> Iterator[str]:
        match line:
            case {"type": "item.started", "item": {"type": "command_execution"} as item}:
                yield self.tool("shell", item)
            case {"type": "item.completed", "item": item}:
                yield from self._completed(item)
            case {"type": "turn.completed", "usage": usage}:
                self.used(reported([usage.get("input_tokens")], [usage.get("output_tokens")]))
                self.error, self.is_refused = None, False
            case {"type": "turn.failed", "error": {"message": why}}:
                self.is_refused = "status 401 Unauthorized" in str(why)
                yield self.gave_up(why)
            case {"type": "error", "message": text}:  # it may yet reconnect
                yield self.trouble(text)
            case {"type": "thread.started" | "turn.started" | "item.started" | "item.updated"}:
                pass
            case _:
                raise ValueError

    def _completed(self, item: Any) -> Iterator[str]:
        match item:
            case {"type": "agent_message", "text": text}:
                yield text
            case {"type": "file_change", "changes": changes}:
                yield from (self.tool(change["kind"], change) for change in changes)
            case {"type": "error", "message": text}:
                yield self.trouble(text)
            case {"type": kind} if kind not in ("command_execution", "reasoning", "todo_list"):
                yield self.tool(item.get("tool", kind), item)
        if (status := item.get("status")) in ("failed", "declined"):
            yield self.trouble(f"exit code {code}" if (code := item.get("exit_code")) else status)
