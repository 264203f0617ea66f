"""aider. It prints words already, and has no stream to read."""

from foundry_git.agents.agent import Agent


class Aider(Agent):
    # It has no setting that moves its cache. If Git has no identity, it writes a made-up one into
    # the repository's config. It takes a message that starts with "!" for a shell command, so a
    # fixed line goes before the story. Its model writes files only as edits, and is told to ask for
    # the files that it wants to see, which the briefing could turn into a question for a person.
    run = """\
trap 'rm -rf .aider.tags.cache.v*' EXIT
export GIT_CONFIG_COUNT=2 GIT_CONFIG_KEY_0=user.name GIT_CONFIG_KEY_1=user.email
export GIT_CONFIG_VALUE_0=aider GIT_CONFIG_VALUE_1=aider@localhost
{ echo 'Create any new file, FOUNDRY_*.md too, in your usual edit format.'
  echo 'To see a file, name it in your reply; that needs no decision from a person.'
  echo 'Make this change:'; cat; } | aider --message-file /dev/stdin --yes-always \\
  --no-auto-commits --no-gitignore --chat-history-file /dev/null --input-history-file /dev/null \\
  --no-suggest-shell-commands --no-detect-urls --no-check-update --no-show-release-notes \\
  --no-show-model-warnings --no-analytics --no-pretty"""
    writable = ("~/.aider",)
