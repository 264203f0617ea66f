"""Submodules in a workspace: the pinned content, without a change to the repository's config."""

import os
import shlex
from pathlib import Path
from urllib.parse import quote

from foundry_git.git.command import Git, failure, said
from foundry_git.git.worktree_links import linked_admin
from foundry_git.model.errors import Hint, RemoteUnavailable


def declared(git: Git) -> dict[str, str]:
    """The name of each submodule in `.gitmodules`, by path."""
    if not (git.cwd / ".gitmodules").is_file():
        return {}
    paths = _settings(git, "-f", ".gitmodules")
    return {path: key.removesuffix(".path") for key, path in paths.items() if key.endswith(".path")}


def check_out(
    git: Git, user_git_dirs: list[Path], user_checkout: Path | None, *, may_link: bool = True
) -> None:
    """Fill and clean every submodule, from the user's own clone of it where that has the commit.

    Without `may_link`, no file is a hard link, through which a step could write to that clone.
    """
    known = declared(git)
    wishes = _settings(git, "-f", ".gitmodules") | _settings(git) if known else {}
    for path, name in known.items():
        staged = git.output("ls-files", "-z", "--stage", "--", f":(literal){path}")
        facts, _, found = os.fsdecode(staged).partition("\0")[0].partition("\t")
        if found != path or not facts.startswith("160000") or ".." in Path(name).parts:
            continue
        theirs = user_checkout / path if user_checkout else None
        clones = [folder / "modules" / name for folder in user_git_dirs]
        clones += [linked_admin(theirs)] if theirs else []
        source = next((clone for clone in clones if _holds(clone, facts.split()[1])), None)
        unwanted = wishes.get(f"{name}.update") == "none" or wishes.get(f"{name}.active") == "false"
        if source is None and unwanted:
            continue
        address = None if source is None else str(source) if may_link else source.as_uri()
        _update(git, path, name, address)
        inner = git._replace(cwd=git.cwd / path)
        if source and (url := (_in(source).ask("config", "remote.origin.url") or b"").strip()):
            # A step may fetch there, and a nested submodule's address may be relative to it.
            inner.output("config", "--", "remote.origin.url", os.fsdecode(url))
        inner.output("clean", "-ffdxq")
        check_out(inner, clones, theirs, may_link=may_link)


def _update(git: Git, path: str, name: str, source: str | None) -> None:
    # In place of `--init`, which would write to the config that all worktrees share.
    settings = {f"submodule.{name}.active": "true"}
    # With `extensions.submodulePathConfig`, the config would name the folder of the user's clone.
    modules = git.text("rev-parse", "--path-format=absolute", "--git-path", "modules")
    settings[f"submodule.{name}.gitdir"] = f"{modules}/{quote(os.fsencode(name), safe='')}"
    if source:
        settings |= {f"submodule.{name}.url": source, "protocol.file.allow": "always"}
    overrides = [f"--config-env={key}=GIT_FOUNDRY_{n}" for n, key in enumerate(settings)]
    values = {f"GIT_FOUNDRY_{n}": value for n, value in enumerate(settings.values())}
    update = git._replace(
        options=(*git.options, *overrides), env={"GIT_TERMINAL_PROMPT": "0", **values}
    )
    flags = ("--checkout", "--force")
    done = update.attempt("submodule", "--quiet", "update", *flags, "--", f":(literal){path}")
    if done.returncode and source:
        raise failure("submodule", done.stderr)
    if done.returncode:
        key = shlex.quote(f"submodule.{name}.update")
        raise RemoteUnavailable(
            f"the submodule {path} is not here, and cannot be fetched: {said(done.stderr)}",
            "git submodule update --init --recursive, then resume",
            Hint("to leave it empty", f"git config --global {key} none"),
        )


def _settings(git: Git, *where: str) -> dict[str, str]:
    """The `submodule.*` settings, without that prefix."""
    done = git.attempt("config", *where, "-z", "--get-regexp", r"^submodule\.")
    # A candidate may have broken its `.gitmodules`, which then declares nothing.
    if done.returncode not in (0, 1) and not (where and b"bad config line" in done.stderr):
        raise failure("config", done.stderr)
    listed = done.stdout
    rows = (row.partition("\n") for row in os.fsdecode(listed).split("\0") if row)
    return {key.removeprefix("submodule."): value for key, _, value in rows}


def _in(clone: Path) -> Git:
    # A module's config names its checkout, which may be gone.
    return Git(clone, (f"--git-dir={clone}", f"--work-tree={clone}"))


def _holds(clone: Path, commit: str) -> bool:
    return clone.is_dir() and not _in(clone).attempt("cat-file", "-e", commit).returncode
