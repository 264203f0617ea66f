"""Recognising pre-commit, husky and lefthook, and running their checks on a candidate."""

import os
import re
from typing import NamedTuple

from foundry_git.git.repo import Repo
from foundry_git.git.settings import configured_hooks
from foundry_git.setup.projects.project import Folder

MESSAGE_HOOKS = ("prepare-commit-msg", "commit-msg")
_LEFTHOOK_FILES = tuple(
    f"{start}lefthook.{end}"
    for start in ("", ".", ".config/")
    for end in ("yml", "yaml", "toml", "json", "jsonc")
)

_PRE_COMMIT = 'pre-commit run --from-ref "$GIT_FOUNDRY_BASE" --to-ref HEAD --show-diff-on-failure'
# A workspace shares the user's stash, hooks and config, and lefthook and lint-staged write to them.
_ON_STAGED_FILES = """\
set -e
# Stage the change in a throwaway clone, so that your stash, hooks and config are out of reach.
clone=$(mktemp -d); trap 'rm -rf "$clone"' EXIT
git clone -q --bare --shared . "$clone"
cp -p "$(git rev-parse --git-path index)" "$clone/index"
export GIT_DIR="$clone" GIT_WORK_TREE="$PWD" PATH="$PWD/node_modules/.bin:$PATH"
git config core.bare false
git update-ref --no-deref HEAD "$GIT_FOUNDRY_BASE"
{check}
git diff --exit-code --diff-filter=a "$GIT_FOUNDRY_COMMIT"  # what a fixer rewrote"""
_HUSKY = """\
mkdir -p .husky/_; touch .husky/_/husky.sh  # hooks from before husky 9 read it
sh -e .husky/pre-commit"""


class Manager(NamedTuple):
    name: str
    #: Its pre-commit checks, as a test step's command, if it has any.
    check: str | None
    has_message_hook: bool
    #: A shell line that keeps a package manager from installing its hooks in the user's repository.
    before_npm: str | None = None


def hook_managers(folder: Folder) -> list[Manager]:
    found, root = [], folder.path
    if folder.has(name := ".pre-commit-config.yaml"):
        config = _settings(folder, name)
        found.append(Manager("pre-commit", _PRE_COMMIT, "commit-msg" in config))
    if os.path.isdir(root / ".husky"):
        has_checks = os.path.isfile(root / ".husky/pre-commit")
        found.append(
            Manager(
                "husky",
                _ON_STAGED_FILES.format(check=_HUSKY) if has_checks else None,
                any(os.path.isfile(root / ".husky" / hook) for hook in MESSAGE_HOOKS),
                "export HUSKY=0",
            )
        )
    if config := "\n".join(filter(None, (_settings(folder, name) for name in _LEFTHOOK_FILES))):
        # The last two keys bring in files that are not read here.
        has_checks = _has_key(config, "pre-commit", "extends", "remotes")
        check = _ON_STAGED_FILES.format(check="lefthook run pre-commit --no-auto-install")
        found.append(
            Manager(
                "lefthook",
                check if has_checks else None,
                _has_key(config, *MESSAGE_HOOKS),
                "export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=core.hooksPath "
                'GIT_CONFIG_VALUE_0="$PWD/node_modules/.hooks"',
            )
        )
    return found


def has_message_hook(repo: Repo) -> bool:
    """Tell whether Git would run a commit message hook."""
    if configured_hooks(repo.git, *MESSAGE_HOOKS):
        return True
    hooks = repo.hooks_dir()
    if hooks.parts[-2:] == (".husky", "_"):  # it has a stub for every hook, in use or not
        return any(os.path.isfile(hooks.parent / hook) for hook in MESSAGE_HOOKS)
    return any(os.access(hooks / hook, os.X_OK) for hook in MESSAGE_HOOKS)


def _settings(folder: Folder, name: str) -> str:
    """Return a file's text, less its comments."""
    return re.sub(r"(?m)(^|[ \t])(#|//).*", "", folder.text(name))


def _has_key(config: str, *keys: str) -> bool:
    """Tell by sight whether YAML, TOML or JSON has one of the keys."""
    return bool(re.search(rf"""(?m)(^|["'\[])({"|".join(keys)})["']? *[:.=\]]""", config))
