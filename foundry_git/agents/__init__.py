"""The coding agents that Foundry knows. Each file has one's command, and reads what it prints."""

from foundry_git.agents import aider, claude, codex, gemini, opencode
from foundry_git.agents.agent import Agent

AGENTS: dict[str, type[Agent]] = {
    "claude": claude.Claude,
    "codex": codex.Codex,
    "gemini": gemini.Gemini,
    "opencode": opencode.Opencode,
    "aider": aider.Aider,
}
