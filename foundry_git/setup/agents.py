"""The coding agents that `git foundry init` knows, and how each is run."""

from typing import NamedTuple


class Agent(NamedTuple):
    run: str  # reads its task on stdin, may edit the workspace, and exits without asking anything
    writable: tuple[str, ...]  # what else it must write, for a sandbox to allow


# aider has no setting that moves its cache. If Git has no identity, it writes a made-up one into
# the repository's config. It takes a message that starts with "!" for a shell command, so a fixed
# line goes before the story. Its model writes files only as edits, and is told to ask for the files
# that it wants to see, which the briefing could turn into a question for a person.
_AIDER = """\
trap 'rm -rf .aider.tags.cache.v*' EXIT
export GIT_CONFIG_COUNT=2 GIT_CONFIG_KEY_0=user.name GIT_CONFIG_KEY_1=user.email
export GIT_CONFIG_VALUE_0=aider GIT_CONFIG_VALUE_1=aider@localhost
{ echo 'Create any new file, FOUNDRY_*.md too, in your usual edit format.'
  echo 'To see a file, name it in your reply; that needs no decision from a person.'
  echo 'Make this change:'; cat; } | aider --message-file /dev/stdin --yes-always \\
  --no-auto-commits --no-gitignore --chat-history-file /dev/null --input-history-file /dev/null \\
  --no-suggest-shell-commands --no-detect-urls --no-check-update --no-show-release-notes \\
  --no-show-model-warnings --no-analytics --no-pretty"""

# With -p nobody is asked, so what is not allowed here is refused: acceptEdits allows edits in the
# workspace, Bash lets it run the tests, and --add-dir lets its file tools reach the outputs. The
# words go before the story, which would be taken for a command if it began like "/login fails".
_CLAUDE = """\
claude -p 'Make this change:' --permission-mode acceptEdits --allowedTools Bash \\
  --add-dir "$GIT_FOUNDRY_OUT\""""

# workspace-write allows edits and commands, in a sandbox of Codex's own that --add-dir opens to the
# outputs. Inside ours that one cannot always be made, as for root. Every tool call would fail, with
# an exit status of 0, so there ours has to do alone.
_CODEX = """\
mode=workspace-write
if [ "$GIT_FOUNDRY_ISOLATION" = sandbox ] && ! bwrap --unshare-user --ro-bind / / true 2>/dev/null
then mode=danger-full-access; fi
codex exec --sandbox $mode --add-dir "$GIT_FOUNDRY_OUT" -"""

# A workspace is a new folder, and in one that it does not trust Gemini refuses to edit. auto_edit
# allows the edits, but the model is offered no shell unless that is allowed by name. Its file tools
# reach only the workspace and the included folders. It too has commands, such as "/init".
_GEMINI = """\
{ echo 'Make this change:'; cat; } | gemini --skip-trust --approval-mode auto_edit \\
  --allowed-tools run_shell_command --include-directories "$GIT_FOUNDRY_OUT\""""

# opencode edits and runs commands by default, and has no flag for one more folder. Once it refuses
# a path outside, it would end with status 0 and half of the work, unless it is told to continue.
_OPENCODE = """\
OPENCODE_CONFIG_CONTENT='{
  "permission": {"external_directory": {"{env:GIT_FOUNDRY_OUT}/*": "allow"}},
  "experimental": {"continue_loop_on_deny": true}
}' opencode run"""
# It makes all four when it first starts, and stops if it cannot.
_OPENCODE_FOLDERS = tuple(
    f"~/{parent}/opencode" for parent in (".cache", ".config", ".local/share", ".local/state")
)

AGENTS: dict[str, Agent] = {
    # It can do without ~/.claude, where a step could leave hooks for the user's next session.
    "claude": Agent(_CLAUDE, ()),
    "codex": Agent(_CODEX, ("~/.codex",)),
    "gemini": Agent(_GEMINI, ("~/.gemini",)),
    "opencode": Agent(_OPENCODE, _OPENCODE_FOLDERS),
    "aider": Agent(_AIDER, ("~/.aider",)),
}
