"""Submodules in a workspace: the pinned content, without a change to the repository's config."""

import os
from pathlib import Path

from foundry_git.git.command import Git
from foundry_git.model.ids import Oid


def declared(git: Git) -> dict[str, str]:
    """The name of each submodule in `.gitmodules`, by path."""
    if not (git.cwd / ".gitmodules").is_file():
        return {}
    done = git.attempt(
        "config", "-f", ".gitmodules", "-z", "--get-regexp", r"^submodule\..*\.path$"
    )
    rows = (row.partition("\n") for row in os.fsdecode(done.stdout).split("\0") if row)
    return {path: key.removeprefix("submodule.").removesuffix(".path") for key, _, path in rows}


def check_out(git: Git, source_git_dir: Path) -> None:
    """Fill and clean every submodule, from the user's own clone of it where that has the commit."""
    for path, name in declared(git).items():
        staged = git.fields("ls-files", "-z", "--stage", "--", f":(literal){path}")
        if not staged or not staged[0].startswith("160000") or ".." in Path(name).parts:
            continue
        commit, local = staged[0].split()[1], source_git_dir / "modules" / name
        settings = {f"submodule.{name}.active": "true"}
        # A module's config names its checkout, which may be gone.
        where = (f"--git-dir={local}", f"--work-tree={git.cwd}")
        if local.is_dir() and not Git(local, where).attempt("cat-file", "-e", commit).returncode:
            settings |= {f"submodule.{name}.url": str(local), "protocol.file.allow": "always"}
        overrides = [f"--config-env={key}=FOUNDRY_{n}" for n, key in enumerate(settings)]
        values = {f"FOUNDRY_{n}": value for n, value in enumerate(settings.values())}
        update = Git(git.cwd, (*git.options, *overrides), {"GIT_TERMINAL_PROMPT": "0", **values})
        flags = ("--init", "--checkout", "--force")
        update.output("submodule", "--quiet", "update", *flags, "--", f":(literal){path}")
        inner = git._replace(cwd=git.cwd / path)
        inner.output("clean", "-ffdxq")
        check_out(inner, local)


def unrecordable(git: Git, old: Oid, new: Oid) -> str | None:
    """Why the snapshot `new` would lose work that was done in a repository inside this one."""
    known = declared(git)
    for path in known:
        inner = git._replace(cwd=git.cwd / path)
        if (inner.cwd / ".git").exists() and inner.output("status", "--porcelain"):
            return f"it edited files in the submodule {path}, which a commit here cannot hold"
    changes = git.fields(
        "diff-tree", "-r", "-z", "--no-renames", "--ignore-submodules=none", old, new
    )
    for change, path in zip(changes[::2], changes[1::2], strict=True):
        _, mode, _, commit, _ = change.split()
        if mode != "160000":
            continue
        if path not in known:
            return f"it left a Git repository at {path}, which a commit here cannot hold"
        inner = git._replace(cwd=git.cwd / path)
        published = ("for-each-ref", "--count=1", "--contains", commit, "refs/remotes", "refs/tags")
        if not inner.attempt(*published).stdout:
            return f"it moved the submodule {path} to a commit that exists nowhere else"
    return None
