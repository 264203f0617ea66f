"""Submodules in a workspace: filling them, making them safe to enter, and finding work in them.

The repository's own config is never changed.
"""

import os
import re
import shlex
import shutil
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from foundry_git.base import files
from foundry_git.base.errors import Hint, RemoteUnavailable, StepFailed, StoreIo
from foundry_git.base.ids import Oid
from foundry_git.git import settings
from foundry_git.git.changes import changes_between
from foundry_git.git.command import Git, failure, said
from foundry_git.git.objects import GITLINK
from foundry_git.workspace import index
from foundry_git.workspace.git_folder import NO_PUSH, linked_admin

#: For a `Git` in a submodule: if that is no repository, Git must not look in the folders above.
EXACTLY_HERE = ("--git-dir=.git", "--work-tree=.")
_HARMLESS = re.compile(
    r"core\.(repositoryformatversion|filemode|ignorecase|symlinks|precomposeunicode)"
    r"|remote\..*\.(url|fetch)|branch\..*\.(remote|merge)|submodule\..*\.(active|url)"
    r"|extensions\.(objectformat|refstorage)"
)
# The reflog entries of commands that bring commits from elsewhere, or only move among them.
_MAKES_NO_COMMIT = re.compile(r"(clone|fetch|checkout|reset|branch)\b|.*: [Ff]ast-forward$|$")


def declared(git: Git) -> dict[str, str]:
    """Return the name of each submodule in `.gitmodules`, by path."""
    if not (git.cwd / ".gitmodules").is_file():
        return {}
    paths = _settings(git, "-f", ".gitmodules")
    return {path: key.removesuffix(".path") for key, path in paths.items() if key.endswith(".path")}


def check_out(
    git: Git, user_git_dirs: list[Path], user_checkout: Path | None, *, may_link: bool
) -> None:
    """Fill and clean every submodule, from the user's own clone of it where that has the commit.

    Without `may_link`, no file is a hard link, through which a step could write to that clone.
    """
    if not (known := declared(git)):
        return
    wishes, pins = (
        _settings(git, "-f", ".gitmodules") | _settings(git),
        index.with_mode(git, GITLINK),
    )
    for path, name in known.items():
        if path not in pins or ".." in Path(name).parts:
            continue
        theirs = user_checkout / path if user_checkout else None
        clones = [folder / "modules" / name for folder in user_git_dirs]
        clones += [linked_admin(theirs)] if theirs else []
        source = next((clone for clone in clones if _holds(clone, pins[path])), None)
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
    chosen = {f"submodule.{name}.active": "true"}
    # With `extensions.submodulePathConfig`, the config would name the folder of the user's clone.
    modules = git.text("rev-parse", "--path-format=absolute", "--git-path", "modules")
    chosen[f"submodule.{name}.gitdir"] = f"{modules}/{quote(os.fsencode(name), safe='')}"
    if source:
        chosen |= {f"submodule.{name}.url": source, "protocol.file.allow": "always"}
    overrides = [f"--config-env={key}=GIT_FOUNDRY_{n}" for n, key in enumerate(chosen)]
    values = {f"GIT_FOUNDRY_{n}": value for n, value in enumerate(chosen.values())}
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
    """Return the `submodule.*` settings, without that prefix."""
    done = git.attempt("config", *where, "-z", "--get-regexp", r"^submodule\.")
    # A candidate may have broken its `.gitmodules`, which then declares nothing.
    if done.returncode not in (0, 1) and not (where and b"bad config line" in done.stderr):
        raise failure("config", done.stderr)
    rows = (row.partition("\n") for row in os.fsdecode(done.stdout).split("\0") if row)
    return {key.removeprefix("submodule."): value for key, _, value in rows}


def _in(clone: Path) -> Git:
    # A module's config names its checkout, which may be gone.
    return Git(clone, (f"--git-dir={clone}", f"--work-tree={clone}"))


def _holds(clone: Path, commit: str) -> bool:
    return clone.is_dir() and not _in(clone).attempt("cat-file", "-e", commit).returncode


def disarm(git: Git, top: Path, *, with_credentials: bool) -> None:
    """Disarm each submodule that the index of `git` has, and theirs. All are below `top`.

    `git add` and `git status` run Git in each submodule, with that one's config. A step can write
    it, and a filter or hook named there would run outside the sandbox.
    """
    for path in index.with_mode(git, GITLINK):
        folder = git.cwd / path
        if os.path.realpath(folder) != str(folder):
            if git.cwd != top:  # this index is the step's own
                raise StepFailed(f"it put a link in the place of the submodule {path}")
        elif disarm_repository(folder, top, with_credentials=with_credentials):
            inner = Git(folder, EXACTLY_HERE).with_config("core.fsmonitor=false")
            if not inner.attempt("ls-files", "--", ".git").returncode:  # else none can read it
                disarm(inner, top, with_credentials=with_credentials)


def disarm_repository(folder: Path, top: Path, *, with_credentials: bool) -> bool:
    """Leave only harmless settings in the repository at `folder`. False if there is none."""
    link = folder / ".git"
    if not os.path.lexists(link):
        return False
    files.open_up(folder)
    own = link
    if files.is_regular(link):
        own = linked_admin(folder)
        # Git might read an odd file as naming another folder, so only a plain one may stay.
        plain = b"gitdir: %s/\n" % os.fsencode(os.path.relpath(own, folder))
        if not os.access(link, os.R_OK) or files.tail_of(link, len(plain) + 1) != plain:
            link.unlink()  # another one may be the same file
            link.write_bytes(plain)
    if own.is_symlink() or not (os.path.isdir(own) and own.is_relative_to(top)) or own == folder:
        link.unlink()
        return False
    own.chmod(0o700)
    config, kept = own / "config", []
    if files.is_regular(config):
        with suppress(StoreIo):
            found = settings.read(Git(Path("/")), "--no-includes", "-f", str(config))
            kept = [one for one in found if _is_harmless(one)]
    for path in (config, own / "commondir"):
        files.remove_tree(path)
    if not files.is_regular(own / "index"):
        files.remove_tree(own / "index")
    kept = kept if with_credentials else settings.without_credentials(kept)
    config.write_bytes(settings.as_file([*kept, *NO_PUSH]))
    return True


def _is_harmless(one: settings.Setting) -> bool:
    names_a_folder = one.key == "extensions.refstorage" and ":" in (one.value or "")
    return bool(_HARMLESS.fullmatch(one.key)) and not names_a_folder


def unrecordable(git: Git, unbound: Git, old: Oid, new: Oid) -> str | None:
    """Say why the snapshot `new` would lose work in a repository inside this one, if it would."""
    known = declared(git)
    for change in changes_between(git, old, new):
        path, commit = change.path, change.new_oid
        if change.new_mode != GITLINK:
            continue
        if path not in known:
            return f"it left a Git repository at {path}, which a commit here cannot hold"
        inner = unbound._replace(cwd=git.cwd / path)
        if not ((inner.cwd / ".git").exists() and _is_published(inner, commit)):
            return f"it moved the submodule {path} to a commit that exists nowhere else"
    return _left_inside(git, unbound, "")


def detach(git: Git, admin: Path) -> None:
    """Move each submodule's Git folder out of `admin` and into its checkout, with its commits."""
    for path in declared(git):
        link = git.cwd / path / ".git"
        if not (link.is_file() and link.resolve().is_relative_to(git.cwd)):
            continue
        folder = linked_admin(link.parent)
        if folder.is_dir() and folder.is_relative_to(admin.resolve() / "modules"):
            detach(git._replace(cwd=link.parent), admin)
            Git(Path("/")).attempt("config", "-f", f"{folder}/config", "--unset", "core.worktree")
            link.unlink()
            shutil.move(folder, link)


def _left_inside(git: Git, unbound: Git, above: str) -> str | None:
    for name, pin in index.with_mode(git, GITLINK).items():
        inner, path = unbound._replace(cwd=git.cwd / name), above + name
        edited = f"it edited files in the submodule {path}, which a commit here cannot hold"
        if not os.access(inner.cwd, os.R_OK | os.X_OK) and inner.cwd.exists():
            return f"it left what Git cannot read ({path})"
        if not (inner.cwd / ".git").exists():
            if inner.cwd.is_dir() and any(inner.cwd.iterdir()):
                return edited
            continue
        index.clear(inner)
        flags = ("--porcelain", "--untracked-files=normal", "--ignore-submodules=none")
        status = inner.attempt("status", *flags)
        if status.returncode:
            raise failure("status", status.stderr)
        if status.stdout or b"could not open directory" in status.stderr:
            return edited
        if inner.ask("rev-parse", "-q", "--verify", "HEAD") != f"{pin}\n".encode():
            return f"it moved the submodule {path}, which Git is set to ignore"
        if not all(_is_published(inner, commit) for commit in _made_here(inner)):
            return f"it made a commit in the submodule {path} that exists nowhere else"
        if why := _left_inside(inner, unbound, f"{path}/"):
            return why
    return None


def _made_here(git: Git) -> set[str]:
    """Find the commits that were made in this clone, still have a name, and are not pushed."""
    if not (unpushed := set(git.text("rev-list", "--all", "--not", "--remotes").split())):
        return set()
    entries = git.text("log", "--walk-reflogs", "--all", "--no-show-signature", "--format=%H %gs")
    rows = (row.partition(" ") for row in entries.split("\n"))
    return unpushed & {commit for commit, _, why in rows if not _MAKES_NO_COMMIT.match(why)}


def _is_published(git: Git, commit: str) -> bool:
    if git.ask("cat-file", "-e", commit) is None:
        return False
    holding = ("for-each-ref", "--format=%(objectname)", "--contains", commit)
    if git.output(*holding, "--count=1", "refs/remotes"):
        return True
    # A tag looks the same whether it was fetched or made here, so the remote has to say.
    # If it cannot be reached, the work is refused and kept.
    tags = set(git.text(*holding, "refs/tags").split())
    asking = git._replace(env={**git.env, "GIT_TERMINAL_PROMPT": "0"})
    return bool(tags) and not tags.isdisjoint(
        os.fsdecode(asking.attempt("ls-remote", "--tags", "origin").stdout).split()
    )
